// The activations of `act_and_mul`, and their derivatives, for elements of type T.
//
// As in rotation.inl, V is a number on the GPU and a vector on the CPU. core/cuda/math.cuh and
// core/cpu/vector.inl define the primitives.
//
// No formula here subtracts a probability from 1 where the result is small, so the tails keep their
// relative accuracy. Only results below 1e-35 (1e-304 in float64) may be flushed to zero. As in
// torch, the value at minus infinity and the slope at both infinities are NaN, because the formulas
// multiply the infinity by zero.

template <class V>
struct ValueAndSlope {
  V value, slope;
};

// A number that is held as the sum of its rounded value and a small correction.
//
// The exponential function turns an absolute error of its argument into a relative error of its
// result, so rounding an argument near 80 costs a float32 result 40 ulps. The correction recovers
// them, on any processor with a fused multiply-add. The 16-bit types have no need of it.
template <class V>
struct Corrected {
  V rounded, correction;
};

template <class V>
TORCH_OPS_DEVICE Corrected<V> corrected_product(V a, Corrected<V> b) {
  const V product = a * b.rounded;
  return {product, multiply_add(a, b.correction, multiply_add(a, b.rounded, -product))};
}

// Computes exp(-x).
template <class T, class V>
TORCH_OPS_DEVICE V decay(Corrected<V> x) {
  if constexpr (std::is_same_v<T, float>) {
    const V power = exponential(-x.rounded);
    return multiply_add(-power, x.correction, power);
  } else {
    return fast_exponential(-x.rounded);
  }
}

// Returns |x|, or `most` if that is smaller.
template <class V, class Real>
TORCH_OPS_DEVICE V capped_magnitude(V x, Real most) {
  const V magnitude = absolute(x);
  return magnitude < most ? magnitude : broadcast(most);
}

// Evaluates x * sigmoid(u), where u is a function of x that has the same sign. `power` is
// exp(-|u|), and `inner_slope` is the derivative of u.
template <class V>
TORCH_OPS_DEVICE ValueAndSlope<V> times_sigmoid(V x, V power, V inner_slope) {
  const V large = reciprocal(1 + power), small = power * large, share = x < 0 ? small : large;
  return {x * share, multiply_add(x * (large * small), inner_slope, share)};
}

template <class T, class V>
TORCH_OPS_DEVICE ValueAndSlope<V> evaluate_silu(V x) {
  const V exponent = -absolute(x);
  const V power = std::is_same_v<T, float> ? exponential(exponent) : fast_exponential(exponent);
  return times_sigmoid(x, power, broadcast(Compute<T>{1}));
}

// The usual formula is x * (1 + tanh(u / 2)) / 2, with u = kLinear * x + kCubic * x^3. That equals
// x * sigmoid(u).
template <class T, class V>
TORCH_OPS_DEVICE ValueAndSlope<V> evaluate_gelu_tanh(V x) {
  using Real = Compute<T>;
  constexpr double kLinear = 1.5957691216057307, kCubic = kLinear * 0.044715;
  // In float32, kLinear is rounded to a multiple of 2^-20, which makes the subtraction below exact.
  constexpr Real kRoundedLinear = sizeof(Real) == 4 ? int(kLinear * 0x1p20) * 0x1p-20 : kLinear;
  const V a = capped_magnitude(x, Real{30}), cubic = broadcast(Real(kCubic));
  const V linear = broadcast(kRoundedLinear);
  const Corrected<V> square = corrected_product(a, {a, V{}});
  const V factor = multiply_add(cubic, square.rounded, linear);
  const V of_constants = multiply_add(broadcast(Real(kCubic - Real(kCubic))), square.rounded,
                                      broadcast(Real(kLinear - kRoundedLinear)));
  const V of_rounding =
      multiply_add(cubic, square.correction, multiply_add(cubic, square.rounded, linear - factor));
  const V power = decay<T>(corrected_product(a, {factor, of_constants + of_rounding}));
  const V inner_slope =
      multiply_add(broadcast(Real(3 * kCubic)), square.rounded, broadcast(Real(kLinear)));
  return times_sigmoid(x, power, inner_slope);
}

// Evaluates a polynomial, whose coefficients are given from the highest power down.
template <class V, class Real, class... Rest>
TORCH_OPS_DEVICE V polynomial(V x, Real highest, Rest... rest) {
  V sum = broadcast(highest);
  ((sum = multiply_add(sum, x, broadcast(rest))), ...);
  return sum;
}

// Returns exp(a^2 / 2) times the probability that a standard normal variable exceeds `a`. The
// polynomials interpolate (a + 4) times that function at Chebyshev nodes. They are within 1e-8 of
// it for a in [0, 14], and within 2e-17 for a in [0, 39].
template <class Real, class V>
TORCH_OPS_DEVICE V scaled_normal_tail(V a) {
  const V scale = reciprocal(a + 4), q = (a - 4) * scale;
  if constexpr (sizeof(Real) == 4) {
    return scale * polynomial(q, -0.000120184399f, 0.000201261733f, 0.00157231791f, -0.00352618378f,
                              -0.00752925081f, 0.0604066886f, -0.186522678f, 0.387136698f,
                              -0.607896626f, 0.755285144f);
  } else {
    return scale * polynomial(q, -9.653425420228504e-10, 7.26954547902669e-11,
                              1.392402399350171e-08, 1.457859334703646e-08, -7.63808205349045e-08,
                              -1.5426320536771075e-07, 2.6368248576407624e-07,
                              1.0198048518135172e-06, -6.25132104047868e-07, -5.918892731763236e-06,
                              7.150055959216099e-07, 3.5144181157760973e-05,
                              -1.9078665316613576e-06, -0.0002310948183193762,
                              0.00013334425401904912, 0.0016308184418903596, -0.0034796923622425332,
                              -0.007540188965593059, 0.06039657489069947, -0.18652185795969417,
                              0.38713740074221886, -0.6078966419718917, 0.7552851304157515);
  }
}

// GELU is x times the probability that a standard normal variable is below x.
template <class T, class V>
TORCH_OPS_DEVICE ValueAndSlope<V> evaluate_gelu(V x) {
  using Real = Compute<T>;
  constexpr Real kUnderflow = sizeof(Real) == 4 ? 15 : 39;  // `bell` is zero from here on
  constexpr Real kDensityAtZero = 0.3989422804014327;
  const V a = capped_magnitude(x, kUnderflow);
  const V bell = decay<T>(corrected_product(a, {a * Real{0.5}, V{}}));
  const V tail = bell * scaled_normal_tail<Real>(a), below = x < 0 ? tail : 1 - tail;
  return {x * below, multiply_add(x * kDensityAtZero, bell, below)};
}

template <GateActivation kActivation, class T, class V>
TORCH_OPS_DEVICE ValueAndSlope<V> evaluate(V x) {
  if constexpr (kActivation == GateActivation::kSilu) {
    return evaluate_silu<T>(x);
  } else if constexpr (kActivation == GateActivation::kGelu) {
    return evaluate_gelu<T>(x);
  } else {
    return evaluate_gelu_tanh<T>(x);
  }
}

// The gradients of activation(gate) * up.
template <class V>
struct GateAndUpGrads {
  V gate, up;
};

template <GateActivation kActivation, class T, class V>
TORCH_OPS_DEVICE GateAndUpGrads<V> act_and_mul_grads(V grad_output, V gate, V up) {
  const ValueAndSlope<V> activated = evaluate<kActivation, T>(gate);
  return {grad_output * (up * activated.slope), grad_output * activated.value};
}
