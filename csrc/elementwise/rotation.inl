// The arithmetic of a rotary position embedding (RoPE), which the CPU and all CUDA kernels share.
//
// V is a number on the GPU and a vector on the CPU. Each back end defines `multiply_add`, and then
// includes this file inside its own namespace.

// Maps a pair (a, b) to (a * cos_a - b * sin_a, b * cos_b + a * sin_b). The two members of a pair
// each have their own table entries, although in most models these are equal.
template <class V>
struct Rotation {
  V cos_a, sin_a, cos_b, sin_b;

  // Returns the transposed map, which takes the output's gradient to the input's.
  TORCH_OPS_DEVICE Rotation transposed() const { return {cos_a, -sin_b, cos_b, -sin_a}; }

  TORCH_OPS_DEVICE V first(V a, V b) const { return multiply_add(a, cos_a, -(b * sin_a)); }
  TORCH_OPS_DEVICE V second(V a, V b) const { return multiply_add(b, cos_b, a * sin_b); }
};
