// Loads qparams and flags from global memory. A thread's time is set by its longest chain of
// dependent loads, so this code starts all of its loads before it uses any of them.
#pragma once

#include "quant/static/cuda/quantizer.cuh"

namespace torch_ops::cuda {

// Reads a Switch in two steps. The constructor starts the load, and only `is_on` waits for it.
class LateSwitch {
 public:
  TORCH_OPS_DEVICE explicit LateSwitch(Switch flag) {
    asm volatile("{ .reg .pred given; setp.ne.b64 given, %1, 0; @given ld.global.u8 %0, [%1]; }"
                 : "+r"(value_)
                 : "l"(flag.low_byte));
  }

  TORCH_OPS_DEVICE bool is_on() const {
    uint32_t value = value_;
    asm volatile("" : "+r"(value));
    return value != 0;
  }

 private:
  uint32_t value_ = 1;
};

// Returns the element at `offset`, or the number that stands in for the tensor. It uses predicated
// loads, because a branch on the dtype would keep the loads from overlapping. Dtypes of 8 bytes are
// supported only with `kWide`.
template <class Real, bool kWide>
TORCH_OPS_DEVICE Real load_any(const QParamTensor& parameter, int64_t offset) {
  const int bytes = parameter.bytes;
  const char* address = static_cast<const char*>(parameter.data) + offset * bytes;
  int64_t eight = 0;
  uint32_t four = 0, two = 0, one = 0;
  if constexpr (kWide) {
    asm volatile("{ .reg .pred is; setp.eq.s32 is, %2, 8; @is ld.global.u64 %0, [%1]; }"
                 : "+l"(eight)
                 : "l"(address), "r"(bytes));
  }
  asm volatile(
      "{ .reg .pred is;"
      "  setp.eq.s32 is, %4, 4; @is ld.global.u32 %0, [%3];"
      "  setp.eq.s32 is, %4, 2; @is ld.global.u16 %1, [%3];"
      "  setp.eq.s32 is, %4, 1; @is ld.global.u8 %2, [%3]; }"
      : "+r"(four), "+r"(two), "+r"(one)
      : "l"(address), "r"(bytes));
  const int unused = parameter.dtype == DType::kUInt8 ? 0 : (32 - 8 * bytes) & 31;
  // Shifting the bits to the top of the word turns a bfloat16 into a float32. Shifting them back
  // extends an integer's sign.
  const int raised = (four | two | one) << unused;
  const float half = widen(Half{static_cast<uint16_t>(two)});
  Real floating = parameter.dtype == DType::kFloat16 ? half : __int_as_float(raised);
  Real integer = raised >> unused;
  if (kWide && bytes == 8) floating = __longlong_as_double(eight), integer = eight;
  const Real stored = is_floating(parameter.dtype) ? floating : integer;
  return bytes == 0 ? static_cast<Real>(parameter.number) : stored;
}

// Loads the qparams at `offsets`, `offsets + step` and so on into `quantizers`. Only `count` of
// them exist, and the remaining quantizers repeat the last one.
template <class Real, int kCount>
TORCH_OPS_DEVICE void look_up(const QParamTable& qparams, QParamOffsets offsets, QParamOffsets step,
                              int count, Quantizer<Real> (&quantizers)[kCount]) {
  QParams<Real> found[kCount];
  const auto each = [&](auto load) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      found[i] = load();
      if (i + 1 < count) offsets.advance(1, step);
    }
  };
  const QParamTensor &scale = qparams.scale, &zero_point = qparams.zero_point;
  const auto each_of_any_dtype = [&](auto wide) {
    each([&] {
      return qparams.of<Real>(load_any<Real, wide.value>(scale, offsets[0]),
                              load_any<Real, wide.value>(zero_point, offsets[1]));
    });
  };
  // The usual cases have branches of their own: torch's default dtypes, plain numbers, and the
  // float32 pairs of learned qparams.
  if (scale.dtype == DType::kFloat32 && zero_point.dtype == DType::kInt32) {
    each([&] {
      return QParams<Real>{scale.stored<float>(offsets[0]),
                           static_cast<Real>(zero_point.stored<int32_t>(offsets[1]))};
    });
  } else if (scale.bytes == 0 && zero_point.bytes == 0) {
    each([&] { return qparams.of<Real>(scale.number, zero_point.number); });
  } else if (scale.dtype == DType::kFloat32 && zero_point.dtype == DType::kFloat32) {
    each([&] {
      return qparams.of<Real>(scale.stored<float>(offsets[0]),
                              zero_point.stored<float>(offsets[1]));
    });
  } else if (std::is_same_v<Real, float> && scale.bytes <= 4 && zero_point.bytes <= 4) {
    each_of_any_dtype(std::false_type{});
  } else {
    each_of_any_dtype(std::true_type{});
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) quantizers[i] = Quantizer<Real>::of(found[i]);
}

}  // namespace torch_ops::cuda
