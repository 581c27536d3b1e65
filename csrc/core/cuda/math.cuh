// The primitives that the formulas in the files named *.inl are written in. The CPU has functions
// of the same names for vectors, in core/cpu/vector.inl.
#pragma once

#include "core/element.h"

namespace torch_ops::cuda {

template <class Real>
TORCH_OPS_DEVICE Real multiply_add(Real a, Real b, Real c) {
  return fma(a, b, c);
}

template <class Real>
TORCH_OPS_DEVICE Real broadcast(Real value) {
  return value;
}

template <class Real>
TORCH_OPS_DEVICE Real absolute(Real x) {
  return fabs(x);
}

TORCH_OPS_DEVICE float exponential(float x) {
  return expf(x);
}
TORCH_OPS_DEVICE double exponential(double x) {
  return exp(x);
}

// Computes exp(x) with an error of up to about |x| ulps. Here and in `reciprocal`, the .ftz form
// flushes subnormal numbers to zero, which saves the instructions that scale them.
TORCH_OPS_DEVICE float fast_exponential(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504f));
  return x;
}
TORCH_OPS_DEVICE double fast_exponential(double x) {
  return exp(x);
}

// Computes 1 / x to within an ulp.
TORCH_OPS_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
TORCH_OPS_DEVICE double reciprocal(double x) {
  return 1 / x;
}

TORCH_OPS_DEVICE float sigmoid(float x) {
  return reciprocal(1 + fast_exponential(-x));
}
TORCH_OPS_DEVICE double sigmoid(double x) {
  return reciprocal(1 + exponential(-x));
}

}  // namespace torch_ops::cuda
