// The element types of tensors, the conversions between them, and the dispatch from a run-time
// dtype to a C++ type. Both the CPU and the CUDA kernels use this file.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <type_traits>

#ifdef __CUDACC__
#define TORCH_OPS_HOST_DEVICE __host__ __device__ __forceinline__
#define TORCH_OPS_DEVICE __device__ __forceinline__
#else
#define TORCH_OPS_HOST_DEVICE inline
#define TORCH_OPS_DEVICE inline
#endif

namespace torch_ops {

enum class DType { kFloat16, kBFloat16, kFloat32, kFloat64, kUInt8, kInt8, kInt16, kInt32, kInt64 };

constexpr bool is_16_bit_float(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

constexpr bool is_floating(DType dtype) {
  return is_16_bit_float(dtype) || dtype == DType::kFloat32 || dtype == DType::kFloat64;
}

// Returns the size of one element. The dtype must be a floating one.
constexpr int element_bytes(DType dtype) {
  return is_16_bit_float(dtype) ? 2 : dtype == DType::kFloat32 ? 4 : 8;
}

// The two 16-bit types only store bits. To compute with one, `widen` it to a float first.
struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// The compute type of T: arithmetic on elements of type T is done in this type. Throughout the
// kernels, a compute type is called `Real`.
template <class T>
using Compute = std::conditional_t<std::is_same_v<T, double>, double, float>;

// The unsigned integer type that has the same size as `Real`.
template <class Real>
using Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;

constexpr DType compute_dtype(DType dtype) {
  return dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

// Reinterprets the bits of a value as another type, as std::bit_cast does in C++20.
template <class To, class From>
TORCH_OPS_HOST_DEVICE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// `widen` converts an element to its compute type, which is always exact.
TORCH_OPS_HOST_DEVICE float widen(float value) {
  return value;
}

TORCH_OPS_HOST_DEVICE double widen(double value) {
  return value;
}

TORCH_OPS_HOST_DEVICE float widen(BFloat16 value) {
  return bits_as<float>(uint32_t{value.bits} << 16);
}

// The difference between the exponent biases of fp32 and fp16, in fp32's exponent field.
constexpr uint32_t kHalfRebias = (127 - 15) << 23;

TORCH_OPS_HOST_DEVICE float widen(Half value) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#else
  const uint32_t magnitude = value.bits & 0x7fff;
  uint32_t wide = (magnitude << 13) + kHalfRebias;
  if (magnitude >= 0x7c00) wide |= 0x7f800000;                             // inf or NaN
  if (magnitude < 0x0400) wide = bits_as<uint32_t>(magnitude * 0x1p-24f);  // subnormal
  return bits_as<float>(wide | (value.bits & 0x8000u) << 16);
#endif
}

// Drops the low `kDropped` bits, rounding half to even.
template <int kDropped>
TORCH_OPS_HOST_DEVICE uint16_t round_off_bits(uint32_t bits) {
  const uint32_t just_under_half = (1u << (kDropped - 1)) - 1;
  return static_cast<uint16_t>((bits + just_under_half + (bits >> kDropped & 1)) >> kDropped);
}

// Converts a value from the compute type to T, rounding half to even.
template <class T>
TORCH_OPS_HOST_DEVICE T narrow(Compute<T> value) {
  return value;
}

constexpr uint16_t kBFloat16NaN = 0x7fc0;

template <>
TORCH_OPS_HOST_DEVICE BFloat16 narrow<BFloat16>(float value) {
  return {value != value ? kBFloat16NaN : round_off_bits<16>(bits_as<uint32_t>(value))};
}

template <>
TORCH_OPS_HOST_DEVICE Half narrow<Half>(float value) {
  uint16_t bits;
#ifdef __CUDA_ARCH__
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
  const float magnitude = std::fabs(value);
  if (value != value) {
    bits = 0x7e00;
  } else if (magnitude >= 65520.0f) {  // halfway between the largest fp16 and 2^16
    bits = 0x7c00;
  } else if (magnitude < 0x1p-14f) {  // subnormal
    bits = static_cast<uint16_t>(std::nearbyint(magnitude * 0x1p24f));
  } else {
    bits = round_off_bits<13>(bits_as<uint32_t>(magnitude) - kHalfRebias);
  }
  if (std::signbit(value)) bits |= 0x8000;
#endif
  return {bits};
}

// Rounds a value to the precision of T, and returns it in the compute type.
template <class T>
TORCH_OPS_HOST_DEVICE Compute<T> rounded_to(Compute<T> value) {
#if __CUDA_ARCH__ >= 800
  // A bf16 in the high half of a word, with zeros below it, is already the float that we want.
  if constexpr (std::is_same_v<T, BFloat16>) {
    uint32_t word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(value), "f"(0.0f));
    return __uint_as_float(word);
  }
#endif
  return widen(narrow<T>(value));
}

// Rounds a float to the precision of a dtype that is only known at run time. A double is returned
// unchanged.
template <class Real>
TORCH_OPS_HOST_DEVICE Real rounded_to(DType dtype, Real value) {
  if constexpr (std::is_same_v<Real, float>) {
    if (dtype == DType::kBFloat16) return rounded_to<BFloat16>(value);
    if (dtype == DType::kFloat16) return rounded_to<Half>(value);
  }
  return value;
}

// Returns a * b, rounded on its own: the compiler cannot fuse it with a later addition into an FMA.
// On the host a plain product is enough, because host code is built with -ffp-contract=off.
template <class Real>
TORCH_OPS_HOST_DEVICE Real rounded_product(Real a, Real b) {
#ifdef __CUDA_ARCH__
  return sizeof(Real) == 4 ? Real(__fmul_rn(a, b)) : Real(__dmul_rn(a, b));
#else
  return a * b;
#endif
}

// `min_nan` and `max_nan` return NaN if either operand is NaN, whereas fmin and fmax ignore it.
template <class Real>
TORCH_OPS_HOST_DEVICE Real min_nan(Real a, Real b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<Real, float>) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return a < b || a != a ? a : b;
}

template <class Real>
TORCH_OPS_HOST_DEVICE Real max_nan(Real a, Real b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<Real, float>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return a > b || a != a ? a : b;
}

// Calls `body` with a value of the C++ type that `dtype` names.
template <class Body>
auto dispatch_floating(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kFloat16:
      return body(Half{});
    case DType::kBFloat16:
      return body(BFloat16{});
    case DType::kFloat32:
      return body(float{});
    case DType::kFloat64:
      return body(double{});
    default:
      throw std::logic_error("torch_ops: a kernel was handed a dtype that is not floating");
  }
}

}  // namespace torch_ops
