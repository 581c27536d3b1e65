// What a team of threads does with one group, wherever the group's elements are kept.
//
// A `Group` has its `number`, says which thread `leads` it, can `merge` a value over the team, and
// hands a thread its own `Part`s: to `visit`, and to `write` what a function makes of them.
#pragma once

#include "core/cuda/runtime.cuh"
#include "quant/dynamic/cuda/codec.cuh"
#include "quant/dynamic/cuda/plan.h"

namespace torch_ops::cuda {

// Elements from `count` on repeat others of the group, and must not be added to anything.
template <class T>
struct Part {
  Vec8<T> x, grad;
  int count;
};

template <class T>
struct SchemeCall {
  SchemePass pass;
  SchemeRules<T> rules, inner_rules;
  GroupLayout layout;

  SchemeCall(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout)
      : pass(pass),
        rules(scheme.codec == Codec::kE4M3ThenInt ? scheme.float8_stage() : scheme, pass.dtype),
        inner_rules(scheme.int_stage(), pass.dtype),
        layout(layout) {}
};

template <class Value, class Merge>
__device__ __forceinline__ Value merge_in_warp(Value own, int lanes, Merge merge) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= lanes) break;
    uint32_t words[sizeof(Value) / 4];
    memcpy(words, &own, sizeof(own));
#pragma unroll
    for (uint32_t& word : words) word = __shfl_xor_sync(kAllLanes, word, distance);
    Value other;
    memcpy(&other, words, sizeof(other));
    own = merge(own, other);
  }
  return own;
}

// Over the warps of a block, in a fixed order. A thread's value goes with that of the same `column`
// in each warp. A kernel may call it once for each type of value.
template <int kSlots, class Value, class Merge>
__device__ __forceinline__ Value merge_warps(Value own, int column, int columns, Merge merge) {
  __shared__ Value slots[kSlots];
  if (threadIdx.x % kWarpSize == column) slots[threadIdx.x / kWarpSize * columns + column] = own;
  __syncthreads();
  own = slots[column];
#pragma unroll 1
  for (int warp = 1; warp < blockDim.x / kWarpSize; ++warp) {
    own = merge(own, slots[warp * columns + column]);
  }
  return own;
}

template <class Real>
struct Totals {
  Real first, second, third;
};

template <class Real, class Group>
__device__ __forceinline__ Totals<Real> add_up(Group& group, Totals<Real> own) {
  return group.merge(own, [](Totals<Real> a, Totals<Real> b) {
    return Totals<Real>{a.first + b.first, a.second + b.second, a.third + b.third};
  });
}

template <class T, class Group>
__device__ __forceinline__ Pair<Compute<T>> range_of(const SchemeCall<T>& call, Group& group) {
  using Range = Pair<Compute<T>>;
  if (call.pass.range) return *static_cast<const Range*>(call.pass.range);
  Range range{INFINITY, -INFINITY};
  group.visit([&](const Part<T>& part) { range = merge_ranges(range, part.x.range()); });
  return group.merge(range, merge_ranges<Compute<T>>);
}

template <class T>
__device__ __forceinline__ Rounded<T> select_grad(const Part<T>& part, uint32_t inside) {
  Compute<T> grad[kVecSize];
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) grad[i] = inside >> i & 1 ? part.grad[i] : 0;
  return {Vec8<T>::of(grad)};
}

// The output, or in a backward pass the gradient where the output was not clipped.
template <class T, class Group, class Codec>
__device__ __forceinline__ void write_through(Group& group, const Codec& codec) {
  group.write([&](const Part<T>& part) {
    const Rounded<T> y = codec.round(part.x);
    return Group::kIsBackward ? select_grad(part, y.inside) : y;
  });
}

struct IntPass {
  template <class T, class Group>
  __device__ __forceinline__ static void run(const SchemeCall<T>& call, Group& group) {
    const IntCodec<T> codec(call.rules, range_of(call, group));
    write_through<T>(group, codec);
    if (!Group::kIsBackward && group.leads()) {
      call.pass.store_qparams(group.number(), codec.qparams, call.rules.scale_dtype);
    }
  }
};

struct Float8Pass {
  template <class T, class Group>
  __device__ __forceinline__ static void run(const SchemeCall<T>& call, Group& group) {
    write_through<T>(group, Float8Codec<T>(call.rules, range_of(call, group)));
  }
};

// The group is a row, whose inner groups each lie in neighbouring lanes of one warp.
struct Float8ThenIntPass {
  template <class T, class Group>
  __device__ __forceinline__ static void run(const SchemeCall<T>& call, Group& group) {
    static_assert(!Group::kIsBackward, "its backward pass works from a mask, or in two stages");
    using Real = Compute<T>;
    const Float8Codec<T> first(call.rules, range_of(call, group));
    const int lanes = static_cast<unsigned>(call.pass.inner_members) / kVecSize;
    group.write([&](const Part<T>& part) {
      const Vec8<T> x = first.round(part.x).values;
      const Pair<Real> own = x.range();
      const Real largest = merge_in_warp(max_nan(-own.first, own.second), lanes, max_nan<Real>);
      return IntCodec<T>(call.inner_rules, {0, largest}).round_in_half2(x);
    });
  }
};

struct MinMaxPass {
  template <class T, class Group>
  __device__ __forceinline__ static void run(const SchemeCall<T>& call, Group& group) {
    const MinMaxCodec<T> codec(call.rules, range_of(call, group));
    if constexpr (Group::kIsBackward) {
      differentiate(codec, group);
    } else {
      write_through<T>(group, codec);
    }
  }

  // Elements that tie for an end of the range share its gradient.
  template <class T, class Group>
  __device__ __forceinline__ static void differentiate(const MinMaxCodec<T>& codec, Group& group) {
    using Real = Compute<T>;
    const Real low = codec.range.first, high = codec.range.second;
    Totals<Real> own{};  // the scale's gradient, and the ties for the lowest and the highest
    group.visit([&](const Part<T>& part) {
      Real steps[kVecSize];
      codec.find_steps(part.x, steps);
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) {
        if (i >= part.count) break;
        own.first += part.grad[i] * (rint(steps[i]) - steps[i]);
        own.second += part.x[i] == low;
        own.third += part.x[i] == high;
      }
    });
    const Totals<Real> totals = add_up(group, own);
    const Real by_range = codec.rules.through_range(codec.range, totals.first);
    const Real for_lowest = -by_range / totals.second, for_highest = by_range / totals.third;
    const bool is_finite = codec.scale < INFINITY;
    group.write([&](const Part<T>& part) {
      Real grad[kVecSize];
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) {
        grad[i] = part.grad[i];
        if (part.x[i] == low) grad[i] += for_lowest;
        if (part.x[i] == high) grad[i] += for_highest;
      }
      return Rounded<T>{is_finite ? Vec8<T>::of(grad) : Vec8<T>{}};
    });
  }
};

struct GivenPass {
  template <class T, class Group>
  __device__ __forceinline__ static void run(const SchemeCall<T>& call, Group& group) {
    const GivenCodec<T> codec(call.rules, call.pass, group.number());
    if constexpr (Group::kIsBackward) {
      differentiate(codec, call.pass, group);
    } else {
      write_through<T>(group, codec);
    }
  }

  // LSQ's gradients.
  template <class T, class Group>
  __device__ __forceinline__ static void differentiate(const GivenCodec<T>& codec,
                                                       const SchemePass& pass, Group& group) {
    using Real = Compute<T>;
    const Real scale = codec.qparams.scale, inverse_scale = 1 / scale;
    Totals<Real> own{};  // the scale's gradient, and the incoming one at clipped elements
    group.write([&](const Part<T>& part) {
      Real steps[kVecSize];
      const uint32_t inside = codec.find_steps(part.x, steps);
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) {
        if (i >= part.count || steps[i] != steps[i]) continue;
        const bool is_inside = inside >> i & 1;
        const Real residual = fma(steps[i], scale, -part.x[i]) * inverse_scale;
        own.first += part.grad[i] * (is_inside ? residual : steps[i]);
        own.second += is_inside ? 0 : part.grad[i];
      }
      return select_grad(part, inside);
    });
    const Totals<Real> totals = add_up(group, own);
    if (group.leads()) pass.store_grads(group.number(), totals.first, 0 - totals.second * scale);
  }
};

// Calls `body` with the pass for `codec`.
template <class Body>
void dispatch_pass(Codec codec, Body body) {
  switch (codec) {
    case Codec::kAsymmetric:
    case Codec::kSymmetric:
      return body(IntPass{});
    case Codec::kMinMax:
      return body(MinMaxPass{});
    case Codec::kE4M3:
    case Codec::kE5M2:
      return body(Float8Pass{});
    case Codec::kE4M3ThenInt:
      return body(Float8ThenIntPass{});
    case Codec::kGiven:
      return body(GivenPass{});
  }
}

// For any layout, and any codec but kE4M3ThenInt.
void launch_streaming(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout,
                      Stream stream);

}  // namespace torch_ops::cuda
