// A norm's arithmetic, for the CPU and for every CUDA path.
//
// V is a number on the GPU and a vector on the CPU. Each back end defines `multiply_add` and
// `broadcast`, and then includes this file in its namespace. `rstd` is 1 / sqrt(variance + eps).

// Adds an element's offset from the pivot (see `moments_about`) to a sum and a sum of squares.
template <class TwoSums, class V>
TORCH_OPS_DEVICE void add_offset(TwoSums& sums, V offset) {
  sums[0] += offset;
  sums[1] = multiply_add(offset, offset, sums[1]);
}

// Turns those sums, over `count` elements, into the sums for a pivot that is `distance` lower.
template <class TwoSums, class Real>
TORCH_OPS_DEVICE TwoSums move_pivot(TwoSums sums, Real count, Real distance) {
  const Real moved = multiply_add(distance, count, sums[0]);
  return {moved, multiply_add(distance, moved + sums[0], sums[1])};
}

// Takes x to (x - mean) * rstd. `shift` corrects for the rounding of the mean.
template <class Real>
struct Normalizer {
  Real mean, rstd, shift;

  TORCH_OPS_DEVICE static Normalizer of(Moments<Real> moments, Real rstd) {
    return {moments.mean, rstd, -moments.mean_residual * rstd};
  }

  template <class V>
  TORCH_OPS_DEVICE V operator()(V x) const {
    return multiply_add(x - mean, broadcast(rstd), broadcast(shift));
  }
};

template <class V>
TORCH_OPS_DEVICE V affine(V normal, V weight, V bias) {
  return multiply_add(normal, weight, bias);
}

// The backward pass has only the saved mean, with no correction.
template <class V, class Real>
TORCH_OPS_DEVICE V renormalize(V x, Real mean, Real rstd) {
  return (x - mean) * rstd;
}

// The input's gradient is rstd * (g - mean(g) - normal * mean(g * normal)), where g is the gradient
// of the normalized input. An RMS norm has no mean(g). This adds an element to the two sums.
template <class TwoSums, class V>
TORCH_OPS_DEVICE void add_gradient_terms(TwoSums& sums, V g, V normal) {
  sums[0] += g;
  sums[1] = multiply_add(g, normal, sums[1]);
}

// The term in brackets. It is linear, so a kernel may multiply by rstd before it or after it.
template <class Real>
struct RowGradient {
  Real mean_g, mean_g_normal;

  TORCH_OPS_DEVICE RowGradient times(Real rstd) const {
    return {rounded_product(mean_g, rstd), mean_g_normal * rstd};
  }

  template <class V>
  TORCH_OPS_DEVICE V operator()(V g, V normal) const {
    return multiply_add(-normal, broadcast(mean_g_normal), g - mean_g);
  }
};
