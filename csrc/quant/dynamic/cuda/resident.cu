// Dynamic fake quantization of groups that stay in registers, so that each is read once.
#include "quant/dynamic/cuda/passes.cuh"

namespace torch_ops::cuda {
namespace {

// blockDim.x lanes take a group's Vec8s in turn, or with kUnaligned its single elements. A block
// holds blockDim.y groups. kSkipsEmpty branches around a Vec8 that no lane has.
template <class T, int kVecs, bool kBackward, bool kUnaligned, bool kSkipsEmpty>
class ResidentGroup {
 public:
  static constexpr bool kIsBackward = kBackward;
  static constexpr bool kIsAligned = !kUnaligned, kWritesCodes = kIsAligned;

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
    const bool leads_block = threadIdx.x == 0 && threadIdx.y == 0;
    if (!kBackward && leads_block && lookahead && own + lookahead + blockDim.y <= layout_.count) {
      const int block_members = members_ * blockDim.y;
      const int64_t ahead = start_[GroupLayout::kInput] + lookahead * members_;
      prefetch_to_l2(static_cast<const T*>(pass_.input) + (ahead & -N),
                     (block_members & -N) * sizeof(T));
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

template <class T, class Pass, int kVecs, bool kBackward, bool kUnaligned = false,
          bool kSkipsEmpty = kUnaligned>
__global__ void __launch_bounds__(kMaxResidentLanes)
    dynamic_fake_quantize_resident(const __grid_constant__ SchemeCall<T> call, int lookahead) {
  ResidentGroup<T, kVecs, kBackward, kUnaligned, kSkipsEmpty> group(call, lookahead);
  Pass::run(call, group);
}

// Null for what is not built.
template <class T, class Pass>
auto kernel_for(const ResidentPlan& plan, bool is_backward) -> void (*)(SchemeCall<T>, int) {
  constexpr int kFew = kFewVecs<T>, kMany = 2 * kFew;
  if constexpr (std::is_same_v<Pass, AfterFloat8Pass>) {
    // The others are bound by memory, and do not notice empty Vec8s.
    if (plan.has_empty_vecs && !is_backward) {
      return dynamic_fake_quantize_resident<T, Pass, kMany, false, false, true>;
    }
  }
  if (plan.is_unaligned) {
    if constexpr (Pass::kTakesOddRows) {
      return is_backward ? dynamic_fake_quantize_resident<T, Pass, kFew, true, true>
                         : dynamic_fake_quantize_resident<T, Pass, kMany, false, true>;
    }
    return nullptr;
  }
  if (!is_backward) {
    return plan.holds_many ? dynamic_fake_quantize_resident<T, Pass, kMany, false>
                           : dynamic_fake_quantize_resident<T, Pass, kFew, false>;
  }
  if constexpr (Pass::kNeedsInput) {
    return dynamic_fake_quantize_resident<T, Pass, kFew, true>;
  } else {
    return nullptr;
  }
}

template <class T, class Pass>
bool launch_pass(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout,
                     Stream stream) {
  const std::optional<ResidentPlan> plan = plan_resident<T>(pass, scheme.after_float8, layout);
  if (!plan) return false;
  const auto kernel = kernel_for<T, Pass>(*plan, pass.grad);
  if (!kernel) return false;
  const int teams = plan->threads / plan->lanes;
  Launch(ceil_div(layout.count, teams), dim3(plan->lanes, teams), stream)
      .run(kernel, SchemeCall<T>(pass, scheme, layout), plan->lookahead);
  return true;
}

}  // namespace

bool launch_resident(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout,
                     Stream stream) {
  return dispatch_floating(pass.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) < 8) {
      if (scheme.after_float8) return launch_pass<T, AfterFloat8Pass>(pass, scheme, layout, stream);
      return dispatch_variant(scheme, [&](auto variant) {
        return launch_pass<T, GroupPass<decltype(variant)>>(pass, scheme, layout, stream);
      });
    }
    return false;
  });
}

}  // namespace torch_ops::cuda
