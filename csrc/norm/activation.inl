// The activations that a norm can be fused with, and their derivatives.
//
// As in arithmetic.inl, V is a number on the GPU and a vector on the CPU. Each back end defines
// `sigmoid` and `multiply_add` before it includes this file.

// An activation's value at some point, and its derivative there.
template <class V>
struct Activated {
  V value, slope;
};

template <class V>
TORCH_OPS_DEVICE Activated<V> silu(V x) {
  const V s = sigmoid(x), value = x * s;
  return {value, multiply_add(value, 1 - s, s)};
}

template <class V>
TORCH_OPS_DEVICE Activated<V> activate(Activation activation, V x) {
  const V s = sigmoid(x), value = activation == Activation::kSilu ? x * s : s;
  return {value, multiply_add(value, 1 - s, activation == Activation::kSilu ? s : V{})};
}
