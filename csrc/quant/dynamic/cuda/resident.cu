// The CUDA kernel for dynamic schemes whose groups are contiguous and fit in registers. It reads
// each group once.
#include "quant/dynamic/cuda/passes.cuh"

namespace torch_ops::cuda {
namespace {

// Prefetches into the L2 cache the input of a block's groups, `lookahead` groups further on. It is
// not inlined, because every thread would then compute an address that only one of them needs.
template <class T>
__device__ __noinline__ void prefetch_block(const T* input, int64_t start, int members,
                                            int64_t groups_left, int lookahead) {
  constexpr int N = kPackSize<T>;
  if (lookahead + blockDim.y > groups_left) return;
  prefetch_to_l2(input + ((start + lookahead * members) & -N),
                 members * blockDim.y / N * N * sizeof(T));
}

// The `Group` (see passes.cuh) of this kernel. A block holds blockDim.y groups. The blockDim.x
// lanes of a group take its Vec8s in turn, or with kUnaligned its single elements. With
// kSkipsEmpty, `write` branches around a Vec8 that is empty in every lane.
template <class T, int kVecs, Writes kWritesOf, bool kUnaligned, bool kSkipsEmpty>
class ResidentGroup {
 public:
  static constexpr Writes kWrites = kWritesOf;
  static constexpr bool kBackward = kWrites == Writes::kGradient;
  TORCH_OPS_DEVICE static constexpr bool is_aligned() { return !kUnaligned; }

  TORCH_OPS_DEVICE explicit ResidentGroup(const SchemeCall<T>& call, int lookahead)
      : pass_(call.pass), layout_(call.layout) {
    const int64_t own = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
    start_ = layout_.start_of(smaller(own, layout_.count - 1));
    members_ = own < layout_.count ? layout_.members : 0;
    pdl_wait();
#pragma unroll
    for (int k = 0; k < kVecs; ++k) {
      parts_[k].count = count(k);
      parts_[k].place = place() + column(k);
      parts_[k].x = load(pass_.input, GroupLayout::kInput, k);
      if (kBackward) parts_[k].grad = load(pass_.grad, GroupLayout::kGrad, k);
    }
    if (!kBackward && lookahead && threadIdx.x == 0 && threadIdx.y == 0) {
      prefetch_block(static_cast<const T*>(pass_.input), start_[GroupLayout::kInput], members_,
                     layout_.count - own, lookahead);
    }
  }

  TORCH_OPS_DEVICE int64_t number() const { return start_[GroupLayout::kNumber]; }
  TORCH_OPS_DEVICE int64_t place() const { return start_[GroupLayout::kWritten]; }
  TORCH_OPS_DEVICE bool leads() const { return threadIdx.x == 0 && members_ > 0; }

  template <class Value, class Merge>
  TORCH_OPS_DEVICE Value merge(Value own, Merge merge) const {
    own = merge_in_warp(own, blockDim.x, merge);
    if (blockDim.x <= kWarpSize) return own;
    return merge_warps<kMaxResidentLanes / kWarpSize>(own, 0, 1, merge);
  }

  template <class Visit>
  TORCH_OPS_DEVICE void visit(Visit visit) const {
#pragma unroll
    for (const Part<T>& part : parts_) visit(part);
  }

  template <class Make>
  TORCH_OPS_DEVICE void write(Make make) const {
#pragma unroll
    for (int k = 0; k < kVecs; ++k) {
      if (kSkipsEmpty && pack_distance<kVecSize>(k) >= layout_.members) break;
      const Rounded<T> y = make(parts_[k]);
      const int64_t offset = parts_[k].place;
      T* written = static_cast<T*>(pass_.written) + offset;
      if constexpr (kUnaligned) {
#pragma unroll
        for (int i = 0; i < kVecSize; ++i) {
          if (exists(k, i)) written[i * blockDim.x] = y.values.packs[i / N].element(i % N);
        }
      } else {
#pragma unroll
        for (int i = 0; i < Vec8<T>::kPacks; ++i) {
          store(written + i * N, y.values.packs[i], exists(k));
        }
        if (!kBackward && pass_.mask && exists(k)) pass_.mask[offset >> 3] = y.unclipped;
      }
    }
  }

 private:
  static constexpr int N = Vec8<T>::N;

  TORCH_OPS_DEVICE static int column(int k, int i = 0) {
    return kUnaligned ? (k * kVecSize + i) * blockDim.x + threadIdx.x : pack_column<kVecSize>(k);
  }
  TORCH_OPS_DEVICE bool exists(int k, int i = 0) const { return column(k, i) < members_; }

  TORCH_OPS_DEVICE int count(int k) const {
    if (!kUnaligned) return exists(k) ? kVecSize : 0;
    int count = 0;
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) count += exists(k, i);
    return count;
  }

  TORCH_OPS_DEVICE Vec8<T> load(const void* data, GroupLayout::Role role, int k) const {
    const T* group = static_cast<const T*>(data) + start_[role];
    const auto address = [&](int i) { return group + (exists(k, i) ? column(k, i) : 0); };
    Vec8<T> vec;
#pragma unroll
    for (int pack = 0; pack < Vec8<T>::kPacks; ++pack) {
      if constexpr (kUnaligned) {
        T elements[N];
#pragma unroll
        for (int i = 0; i < N; ++i) elements[i] = *address(pack * N + i);
        vec.packs[pack] = Pack<T, N>::of_elements(elements);
      } else {
        vec.packs[pack] = load_once<N>(address(0) + pack * N);
      }
    }
    return vec;
  }

  const SchemePass& pass_;
  const GroupLayout& layout_;
  GroupLayout::Start start_;
  int members_;
  Part<T> parts_[kVecs];
};

template <class T, class Pass, int kVecs, Writes kWrites, bool kUnaligned = false,
          bool kSkipsEmpty = kUnaligned>
__global__ void __launch_bounds__(kMaxResidentLanes)
    dynamic_fake_quantize_resident(const __grid_constant__ SchemeCall<T> call, int lookahead) {
  ResidentGroup<T, kVecs, kWrites, kUnaligned, kSkipsEmpty> group(call, lookahead);
  Pass::run(call, group);
}

template <class T>
using Kernel = void (*)(SchemeCall<T>, int);

// Returns the kernel for a plan, or null if that kernel is not built. The call then goes to a more
// general one.
template <class T, class Variant, Writes kWrites>
Kernel<T> kernel_for(const ResidentPlan& plan) {
  using Pass = GroupPass<Variant>;
  constexpr int kFew = kFewVecs<T>, kMany = 2 * kFew;
  constexpr bool kBackward = kWrites == Writes::kGradient;
  if (plan.is_unaligned) {
    // The block formats get no unaligned kernel, because their group sizes are multiples of 8.
    if constexpr (Variant::kHasBackward && kWrites != Writes::kCodes) {
      return dynamic_fake_quantize_resident < T, Pass, kBackward ? kFew : kMany, kWrites, true > ;
    }
  } else if constexpr (!kBackward) {
    return plan.holds_many ? dynamic_fake_quantize_resident<T, Pass, kMany, kWrites>
                           : dynamic_fake_quantize_resident<T, Pass, kFew, kWrites>;
  } else if constexpr (Variant::kOrigin == Origin::kMinimum ||
                       Variant::kOrigin == Origin::kGivenZeroPoint) {
    // Only these two get an aligned backward kernel. For aligned groups, the other variants save a
    // mask and do not read the input again.
    return dynamic_fake_quantize_resident<T, Pass, kFew, kWrites>;
  }
  return nullptr;
}

// This kernel is limited by arithmetic, whereas the others are limited by memory. It therefore
// gains by skipping empty Vec8s.
template <class T>
Kernel<T> after_float8_kernel(const ResidentPlan& plan) {
  constexpr int kFew = kFewVecs<T>, kMany = 2 * kFew;
  constexpr Writes kValues = Writes::kValues;
  if (plan.has_empty_vecs)
    return dynamic_fake_quantize_resident<T, AfterFloat8Pass, kMany, kValues, false, true>;
  return plan.holds_many ? dynamic_fake_quantize_resident<T, AfterFloat8Pass, kMany, kValues>
                         : dynamic_fake_quantize_resident<T, AfterFloat8Pass, kFew, kValues>;
}

template <class T>
bool launch_resident(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout,
                     Stream stream) {
  const std::optional<ResidentPlan> plan = plan_resident<T>(pass, scheme.after_float8, layout);
  if (!plan) return false;
  const auto run = [&](Kernel<T> kernel) {
    if (!kernel) return false;
    const int teams = plan->threads / plan->lanes;
    Launch(ceil_div(layout.count, teams), dim3(plan->lanes, teams), stream)
        .run(kernel, SchemeCall<T>(pass, scheme, layout), plan->lookahead);
    return true;
  };
  if (scheme.after_float8) return !pass.grad && run(after_float8_kernel<T>(*plan));
  return dispatch_variant(scheme, [&](auto variant) {
    using Variant = decltype(variant);
    return dispatch_writes<Variant>(pass, [&](auto writes) {
      return run(kernel_for<T, Variant, decltype(writes)::value>(*plan));
    });
  });
}

}  // namespace

bool launch_resident(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout,
                     Stream stream) {
  return dispatch_floating(pass.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) < 8) return launch_resident<T>(pass, scheme, layout, stream);
    return false;
  });
}

}  // namespace torch_ops::cuda
