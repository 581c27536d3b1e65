// The work that a team of CUDA threads does on one group of a dynamic scheme. The five kernels
// share this code, and differ only in how they hold a group's elements.
//
// Each kernel supplies a `Group` class with these members:
//
// - `number()` returns the group's index among the scales.
// - `place()` returns the offset of its first element in the written tensor. Tiles do not need it.
// - `leads()` is true for the one thread that writes the group's qparams.
// - `merge(value, combine)` reduces a value over the team, and gives every thread the result.
// - `visit(f)` calls `f` on each `Part` of the group that belongs to this thread.
// - `write(f)` does the same, and stores the `Rounded` that `f` returns.
// - `is_aligned()` promises that every Part is either whole or empty, and that its codes start at a
//   multiple of 8.
#pragma once

#include "core/cuda/merge.cuh"
#include "core/cuda/runtime.cuh"
#include "quant/dynamic/cuda/codes.cuh"
#include "quant/dynamic/cuda/plan.h"
#include "quant/static/cuda/range.cuh"

namespace torch_ops::cuda {

// What a kernel is compiled to write. A kernel that chose at run time would need more registers.
enum class Writes { kValues, kCodes, kGradient };

// Calls `body` with a compile-time constant that says what the pass writes, and returns its result.
// Returns false if the variant has no such pass.
template <class Variant, class Body>
bool dispatch_writes(const SchemePass& pass, Body body) {
  if constexpr (Variant::kHasBackward) {
    if (pass.grad) return body(std::integral_constant<Writes, Writes::kGradient>{});
  }
  if constexpr (Variant::kOrigin != Origin::kGivenZeroPoint) {
    if (pass.writes_codes) return body(std::integral_constant<Writes, Writes::kCodes>{});
  }
  return !pass.grad && !pass.writes_codes &&
         body(std::integral_constant<Writes, Writes::kValues>{});
}

// Up to eight elements of a group, which one thread holds. Only the first `count` exist. The others
// repeat elements of the group, so they do no harm in a range but must be left out of sums.
template <class T>
struct Part {
  Vec8<T> x, grad;
  int count;
  int64_t place;  // the offset of its first element, or code, in the written tensor
};

// The values that a pass writes for a Part, and the Part's bits of the mask.
template <class T>
struct Rounded {
  Vec8<T> values;
  uint32_t unclipped;
};

// The arguments of a kernel. `float8_rules` serves the first stage of `after_float8`.
template <class T>
struct SchemeCall {
  SchemePass pass;
  SchemeRules<T> rules, float8_rules;
  GroupLayout layout;

  SchemeCall(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout)
      : pass(pass),
        rules(scheme, pass.dtype),
        float8_rules(Scheme::float8_stage(pass.dtype), pass.dtype),
        layout(layout) {}
};

template <class Real>
struct Totals {
  Real first, second, third;
};

template <class Real, class Group>
TORCH_OPS_DEVICE Totals<Real> add_up(Group& group, Totals<Real> own) {
  return group.merge(own, [](Totals<Real> a, Totals<Real> b) {
    return Totals<Real>{a.first + b.first, a.second + b.second, a.third + b.third};
  });
}

template <class T>
TORCH_OPS_DEVICE Pair<Compute<T>> range_of(const Vec8<T>& x) {
  Pair<Compute<T>> range = range_of(x.packs[0]);
#pragma unroll
  for (int i = 1; i < x.kPacks; ++i) range = merge_ranges(range, range_of(x.packs[i]));
  return range;
}

template <class T>
TORCH_OPS_DEVICE Compute<T> largest_of(const Vec8<T>& x) {
#if __CUDA_ARCH__ >= 860
  if constexpr (sizeof(T) == 2) {
    const uint32_t* words = x.packs[0].words;
    const Pack<T, 2> two{half2_max_magnitude<T>(half2_max_magnitude<T>(words[0], words[1]),
                                                half2_max_magnitude<T>(words[2], words[3]))};
    return max_nan(fabs(two[0]), fabs(two[1]));
  }
#endif
  Compute<T> largest = fabs(x[0]);
#pragma unroll
  for (int i = 1; i < kVecSize; ++i) largest = max_nan<Compute<T>>(largest, fabs(x[i]));
  return largest;
}

template <class T, class Group>
TORCH_OPS_DEVICE Compute<T> largest_in(Group& group) {
  Compute<T> largest = 0;
  group.visit([&](const Part<T>& part) { largest = max_nan(largest, largest_of(part.x)); });
  return group.merge(largest, max_nan<Compute<T>>);
}

template <class T, class Group>
TORCH_OPS_DEVICE Pair<Compute<T>> range_in(Group& group) {
  Pair<Compute<T>> range{INFINITY, -INFINITY};
  group.visit([&](const Part<T>& part) { range = merge_ranges(range, range_of(part.x)); });
  return group.merge(range, merge_ranges<Compute<T>>);
}

// Returns the group's first element that has the largest magnitude, with its sign.
template <class T, class Group>
TORCH_OPS_DEVICE Compute<T> peak_in(Group& group) {
  const Compute<T> largest = largest_in<T>(group);
  // The key is twice the Part's offset in the group plus the element's sign bit. The least key
  // therefore has the sign of the first such element.
  uint32_t first = ~0u;
  group.visit([&](const Part<T>& part) {
    Compute<T> own = NAN;
#pragma unroll
    for (int i = kVecSize - 1; i >= 0; --i) own = fabs(part.x[i]) == largest ? part.x[i] : own;
    if (own == own) first = min(first, 2 * uint32_t(part.place - group.place()) + signbit(own));
  });
  return group.merge(first, [](uint32_t a, uint32_t b) { return min(a, b); }) & 1 ? -largest
                                                                                  : largest;
}

// Returns the range that `SchemeRules::qparams` expects. A variant that needs only the largest
// magnitude gets {-largest, largest}, which is faster to find.
template <class Variant, class T, class Group>
TORCH_OPS_DEVICE Pair<Compute<T>> measure(Group& group) {
  if constexpr (Variant::kScaling == Scaling::kHalfUp) {
    const Compute<T> peak = peak_in<T>(group);
    return {peak, peak};
  } else if constexpr (Variant::kOrigin == Origin::kZero) {
    const Compute<T> largest = largest_in<T>(group);
    return {-largest, largest};
  } else {
    return range_in<T>(group);
  }
}

template <class T, class Variant>
TORCH_OPS_DEVICE Rounded<T> fake_quantize(const Codec<T, Variant>& codec, const Vec8<T>& x) {
  const auto encoded = codec.encode(x.widened());
  return {Vec8<T>::of(codec.decode(encoded.levels)), encoded.unclipped};
}

template <class T, class Variant, class Group>
TORCH_OPS_DEVICE void write_codes(const Codec<T, Variant>& codec, uint8_t* codes, Group& group) {
  group.visit([&](const Part<T>& part) {
    const Wide8<Compute<T>> levels = codec.encode(part.x.widened()).levels;
    const bool packs = codec.rules.packs_codes;
    if constexpr (!Group::is_aligned()) {
      const uint64_t bytes =
          packs ? nibbles_of(codec, levels) : bits_as<uint64_t>(bytes_of(codec, levels));
      for (int i = 0; i < part.count >> packs; ++i)
        codes[(part.place >> packs) + i] = bytes >> 8 * i;
    } else if (packs) {
      const uint32_t nibbles = nibbles_of(codec, levels);
      if (part.count) *reinterpret_cast<uint32_t*>(codes + (part.place >> 1)) = nibbles;
    } else {
      const uint2 bytes = bytes_of(codec, levels);
      if (part.count) *reinterpret_cast<uint2*>(codes + part.place) = bytes;
    }
  });
}

template <class T>
TORCH_OPS_DEVICE Rounded<T> select_grad(const Part<T>& part, uint32_t unclipped) {
  return {Vec8<T>::of(from_lanes([&](int i) { return unclipped >> i & 1 ? part.grad[i] : 0; }))};
}

// The backward pass of kMinMax. The scale depends on the group's lowest and highest element, so
// those receive its gradient on top of their own. Elements that tie for one end share it equally.
template <class T, class Variant, class Group>
TORCH_OPS_DEVICE void differentiate_range(const Codec<T, Variant>& codec, Pair<Compute<T>> range,
                                          Group& group) {
  using Real = Compute<T>;
  // The sums are the scale's gradient, and the numbers of elements that equal the lowest and the
  // highest.
  Totals<Real> own{};
  group.visit([&](const Part<T>& part) {
    const Wide8<Real> units = codec.template scaled<true>(part.x.widened());
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      if (i >= part.count) break;
      own.first += part.grad[i] * (rint(units[i]) - units[i]);
      own.second += part.x[i] == range.first;
      own.third += part.x[i] == range.second;
    }
  });
  const Totals<Real> totals = add_up(group, own);
  const Real by_range = codec.rules.through_range(range, totals.first);
  const Real for_lowest = -by_range / totals.second, for_highest = by_range / totals.third;
  const bool is_finite = codec.qparams.scale < INFINITY;
  group.write([&](const Part<T>& part) {
    const Wide8<Real> grad = from_lanes([&](int i) {
      Real sum = part.grad[i];
      if (part.x[i] == range.first) sum += for_lowest;
      if (part.x[i] == range.second) sum += for_highest;
      return sum;
    });
    return Rounded<T>{is_finite ? Vec8<T>::of(grad) : Vec8<T>{}};
  });
}

// The backward pass of kGiven. It also computes the gradients of the scale and the zero point, as
// in LSQ.
template <class T, class Variant, class Group>
TORCH_OPS_DEVICE void differentiate_given(const Codec<T, Variant>& codec, const SchemePass& pass,
                                          Group& group) {
  using Real = Compute<T>;
  const Real scale = codec.qparams.scale, inverse_scale = 1 / scale;
  // The sums are the scale's gradient, and the incoming gradient of the clipped elements.
  Totals<Real> own{};
  group.write([&](const Part<T>& part) {
    const auto [levels, unclipped] = codec.encode(part.x.widened());
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      if (i >= part.count || levels[i] != levels[i]) continue;
      const bool passes = unclipped >> i & 1;
      const Real residual = fma(levels[i], scale, -part.x[i]) * inverse_scale;
      own.first += part.grad[i] * (passes ? residual : levels[i]);
      own.second += passes ? 0 : part.grad[i];
    }
    return select_grad(part, unclipped);
  });
  const Totals<Real> totals = add_up(group, own);
  if (group.leads()) pass.store_grads(group.number(), totals.first, 0 - totals.second * scale);
}

// Runs the forward or the backward pass on one group, for any scheme without `after_float8`.
template <class Variant>
struct GroupPass {
  static constexpr Origin kOrigin = Variant::kOrigin;

  template <class T, class Group>
  TORCH_OPS_DEVICE static void run(const SchemeCall<T>& call, Group& group) {
    const SchemePass& pass = call.pass;
    Pair<Compute<T>> range{};
    const auto own = [&] { return measure<Variant, T>(group); };
    const Codec<T, Variant> codec(call.rules,
                                  pass.qparams<Variant>(call.rules, group.number(), own, range));
    constexpr bool kIsBackward = Group::kWrites == Writes::kGradient;
    if constexpr (kIsBackward && kOrigin == Origin::kMinimum) {
      differentiate_range(codec, range, group);
    } else if constexpr (kIsBackward && kOrigin == Origin::kGivenZeroPoint) {
      differentiate_given(codec, pass, group);
    } else if constexpr (Group::kWrites == Writes::kCodes) {
      write_codes(codec, static_cast<uint8_t*>(pass.written), group);
    } else {
      group.write([&](const Part<T>& part) {
        const Rounded<T> y = fake_quantize(codec, part.x);
        return kIsBackward ? select_grad(part, y.unclipped) : y;
      });
    }
    // A pass that writes codes always stores the qparams. One that writes values stores them only
    // for torchao's integers, since no other caller asks for them.
    constexpr bool kShows = kOrigin == Origin::kZeroPoint && Group::kWrites == Writes::kValues;
    if ((kShows || Group::kWrites == Writes::kCodes) && group.leads()) {
      pass.store_qparams<Variant>(call.rules, group.number(), codec.qparams);
    }
  }
};

// Runs both stages of `after_float8` in one forward pass. The team holds a whole row, which it
// rounds to fp8. Each integer group within the row lies in neighbouring lanes of one warp, so
// shuffles find its largest magnitude.
struct AfterFloat8Pass {
  template <class T, class Group>
  TORCH_OPS_DEVICE static void run(const SchemeCall<T>& call, Group& group) {
    static_assert(Group::kWrites == Writes::kValues,
                  "its backward pass works from a mask, or in two stages");
    using Real = Compute<T>;
    const SchemeRules<T>&rules = call.rules, &float8 = call.float8_rules;
    const Codec<T, FloatVariant> first(float8, {float8.scale_for(largest_in<T>(group))});
    const int lanes = static_cast<unsigned>(call.pass.inner_members) / kVecSize;
    group.write([&](const Part<T>& part) -> Rounded<T> {
      const Vec8<T> x = fake_quantize(first, part.x).values;
      const Real largest = merge_in_warp(largest_of(x), lanes, max_nan<Real>);
      const Codec<T, IntVariant> second(rules, rules.qparams_of(rules.scale_for(largest), 0));
#if __CUDA_ARCH__ >= 900
      // If the scale has type T too, half2 instructions give the same bits, and only a third as
      // many are needed.
      if constexpr (sizeof(T) == 2) {
        if (rules.rounds_products && rules.quant_max - rules.quant_min < Narrow8<T>::kShift / 3 &&
            second.qparams.inverse_scale < FLT_MAX) {
          const auto encoded = second.encode(Narrow8<T>{x.packs[0]});
          return {{second.decode(encoded.levels).pack}, encoded.unclipped};
        }
      }
#endif
      return fake_quantize(second, x);
    });
  }
};

// Each of these three launches its kernel and returns true, or does nothing and returns false if
// the kernel does not take the call.
bool launch_resident(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout,
                     Stream stream);
bool launch_crosswise(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout,
                      Stream stream);
bool launch_tiles(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout,
                  Stream stream);

// The streaming kernel takes any layout, and any scheme without `after_float8`.
void launch_streaming(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout,
                      Stream stream);

// The kernel for the schemes that search for their scales takes any layout too.
void launch_search(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout,
                   Stream stream);

}  // namespace torch_ops::cuda
