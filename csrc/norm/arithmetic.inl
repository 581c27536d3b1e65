// The formulas of the layer norm and the RMS norm, which the CPU and all CUDA kernels share.
//
// V is a number on the GPU and a vector on the CPU. Each back end defines `multiply_add` and
// `broadcast`, and then includes this file inside its own namespace. Throughout the kernels, `rstd`
// is 1 / sqrt(variance + eps), and `normal` is the normalized input, (x - mean) * rstd.

// Adds `offset` to sums[0], and its square to sums[1]. The offset is x - pivot, where the pivot is
// a first estimate of the mean (see `moments_about` in moments.h).
template <class TwoSums, class V>
TORCH_OPS_DEVICE void add_offset(TwoSums& sums, V offset) {
  sums[0] += offset;
  sums[1] = multiply_add(offset, offset, sums[1]);
}

// Takes the sums of `add_offset` over `count` elements, and returns what they would be if the pivot
// were lower by `distance`.
template <class TwoSums, class Real>
TORCH_OPS_DEVICE TwoSums move_pivot(TwoSums sums, Real count, Real distance) {
  const Real moved = multiply_add(distance, count, sums[0]);
  return {moved, multiply_add(distance, moved + sums[0], sums[1])};
}

// Maps x to (x - mean) * rstd. `shift` corrects for the rounding error of `mean`.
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

// Normalizes x again in the backward pass. The mean's rounding error is not saved, so this cannot
// correct for it.
template <class V, class Real>
TORCH_OPS_DEVICE V renormalize(V x, Real mean, Real rstd) {
  return (x - mean) * rstd;
}

// The input's gradient is rstd * (g - mean(g) - normal * mean(g * normal)), where g is the gradient
// of the normalized input. An RMS norm leaves out mean(g). This function adds one element to the
// sums behind the two means.
template <class TwoSums, class V>
TORCH_OPS_DEVICE void add_gradient_terms(TwoSums& sums, V g, V normal) {
  sums[0] += g;
  sums[1] = multiply_add(g, normal, sums[1]);
}

// Computes g - mean(g) - normal * mean(g * normal) from a row's two means. A kernel can multiply
// the result by rstd. The formula is linear, so it can also pass in g * rstd, after scaling the
// means with `times`.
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
