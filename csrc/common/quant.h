// What the fake-quantization kernels of every device are handed.
//
// Elements are numbered in the memory order of the dense tensor that a kernel writes. Bit `i % 8`
// of byte `i / 8` of the mask says that element `i` was not clipped.
#pragma once

#include "common/layout.h"

namespace torch_ops {

// A scale or a zero point: a number, or a tensor with one value a channel.
struct QuantParameter {
  const void* data;  // [channels], or null for `number`
  DType dtype;
  int64_t stride;
  double number;

  template <class T>
  TORCH_OPS_HOST_DEVICE T stored(int64_t channel) const {
    return static_cast<const T*>(data)[channel * stride];
  }

  template <class Real>
  TORCH_OPS_HOST_DEVICE Real at(int64_t channel) const {
    if (!data) return number;
    switch (dtype) {
      case DType::kFloat16:
        return widen(stored<Half>(channel));
      case DType::kBFloat16:
        return widen(stored<BFloat16>(channel));
      case DType::kFloat32:
        return stored<float>(channel);
      case DType::kFloat64:
        return stored<double>(channel);
      case DType::kUInt8:
        return stored<uint8_t>(channel);
      case DType::kInt8:
        return stored<int8_t>(channel);
      case DType::kInt16:
        return stored<int16_t>(channel);
      case DType::kInt32:
        return stored<int32_t>(channel);
      default:
        return stored<int64_t>(channel);
    }
  }
};

// The values that one channel can take: (q - zero_point) * scale for each integer q in range.
template <class Real>
struct Grid {
  Real scale, zero_point;
};

// Which grid each element is rounded to. Element `i` lies in channel `i / run % channels`.
struct Grids {
  QuantParameter scale, zero_point;
  Divider run, channels;
  int64_t quant_min, quant_max;
  // q = rne(fma(x, 1/s, z)) with z as given, in place of q = rne(x * (1/s)) + rne(z).
  bool fractional_zero_point;

  // A channel, and how many elements are left in it.
  struct Position {
    int64_t channel, left;
  };

  TORCH_OPS_HOST_DEVICE Position locate(int64_t index) const {
    const Divider::Result split = run.divide(index);
    const bool wraps = split.quotient >= channels.divisor();  // never on the outermost axis
    return {wraps ? channels.divide(split.quotient).remainder : split.quotient,
            run.divisor() - split.remainder};
  }

  TORCH_OPS_HOST_DEVICE Position next_run(Position position) const {
    return {position.channel + 1 == channels.divisor() ? 0 : position.channel + 1, run.divisor()};
  }

  template <class Real>
  TORCH_OPS_HOST_DEVICE Grid<Real> at(int64_t channel) const {
    const Real zero = zero_point.at<Real>(channel);
    return {scale.at<Real>(channel), fractional_zero_point ? zero : std::rint(zero)};
  }
};

// Every kept dimension has a size of 2 or more, so a 64-bit element count never needs more.
using QuantLayout = Layout<1, 63>;

// An elementwise pass from a tensor of any layout to a dense one.
struct QuantPass {
  DType dtype;
  int64_t count;
  const void* source;  // [count] through `source_layout`
  QuantLayout source_layout;
  void* destination;  // [count], aligned to kPackBytes
};

struct QuantForward {
  QuantPass pass;  // input to output
  Grids grids;
  uint8_t* mask;  // [ceil(count / 8)] or null
};

struct QuantBackward {
  QuantPass pass;       // incoming gradient to the input's gradient
  const uint8_t* mask;  // [ceil(count / 8)]
};

}  // namespace torch_ops
