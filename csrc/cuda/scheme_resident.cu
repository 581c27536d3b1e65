// Dynamic fake quantization of groups that stay in registers, so that each is read once.
#include "cuda/scheme_passes.cuh"

namespace torch_ops::cuda {
namespace {

// blockDim.x lanes take a group's octets in turn, and a block holds blockDim.y groups.
template <class T, int kOctets, bool kBackward>
class ResidentGroup {
 public:
  static constexpr bool kIsBackward = kBackward;

  __device__ __forceinline__ explicit ResidentGroup(const SchemeCall<T>& call, int lookahead)
      : pass_(call.pass) {
    const GroupLayout& layout = call.layout;
    const int64_t own = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
    start_ = layout.start_of(smaller(own, layout.count - 1));
    members_ = own < layout.count ? layout.members : 0;
    await_previous_kernel();
#pragma unroll
    for (int k = 0; k < kOctets; ++k) {
      const int first = exists(k) ? column(k) : 0;
      parts_[k].count = exists(k) ? kOctet : 0;
      parts_[k].x = load(pass_.input, start_[GroupLayout::kInput] + first);
      if (kBackward) parts_[k].grad = load(pass_.grad, start_[GroupLayout::kGrad] + first);
    }
    const bool leads_block = threadIdx.x == 0 && threadIdx.y == 0;
    if (!kBackward && leads_block && lookahead && own + lookahead + blockDim.y <= layout.count) {
      const int64_t ahead = start_[GroupLayout::kInput] + lookahead * members_;
      prefetch_to_l2(static_cast<const T*>(pass_.input) + ahead, members_ * blockDim.y * sizeof(T));
    }
  }

  __device__ __forceinline__ int64_t number() const { return start_[GroupLayout::kNumber]; }
  __device__ __forceinline__ bool leads() const { return threadIdx.x == 0 && members_ > 0; }

  template <class Value, class Merge>
  __device__ __forceinline__ Value merge(Value own, Merge merge) const {
    own = merge_in_warp(own, blockDim.x, merge);
    if (blockDim.x <= kWarpSize) return own;
    return merge_warps<kMaxResidentLanes / kWarpSize>(own, 0, 1, merge);
  }

  template <class Visit>
  __device__ __forceinline__ void visit(Visit visit) const {
#pragma unroll
    for (const Part<T>& part : parts_) visit(part);
  }

  template <class Make>
  __device__ __forceinline__ void write(Make make) const {
#pragma unroll
    for (int k = 0; k < kOctets; ++k) {
      const Rounded<T> y = make(parts_[k]);
      const int64_t offset = start_[GroupLayout::kWritten] + column(k);
#pragma unroll
      for (int i = 0; i < Octet<T>::kPacks; ++i) {
        store(static_cast<T*>(pass_.written) + offset + i * Octet<T>::N, y.values.packs[i],
              exists(k));
      }
      if (!kBackward && pass_.mask && exists(k)) pass_.mask[offset >> 3] = y.inside;
    }
  }

 private:
  __device__ __forceinline__ static int column(int k) { return pack_column<kOctet>(k); }
  __device__ __forceinline__ bool exists(int k) const { return column(k) < members_; }

  __device__ __forceinline__ static Octet<T> load(const void* data, int64_t offset) {
    Octet<T> octet;
#pragma unroll
    for (int i = 0; i < Octet<T>::kPacks; ++i) {
      octet.packs[i] = load_once<Octet<T>::N>(static_cast<const T*>(data) + offset + i * octet.N);
    }
    return octet;
  }

  const SchemePass& pass_;
  GroupLayout::Start start_;
  int members_;
  Part<T> parts_[kOctets];
};

template <class T, class Pass, int kOctets, bool kBackward>
__global__ void __launch_bounds__(kMaxResidentLanes)
    dynamic_fake_quantize_resident(const __grid_constant__ SchemeCall<T> call, int lookahead) {
  ResidentGroup<T, kOctets, kBackward> group(call, lookahead);
  Pass::run(call, group);
}

template <class T, class Pass>
bool launch_resident(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout,
                     Queue queue) {
  const std::optional<ResidentPlan> plan = plan_resident<T>(pass, scheme.codec, layout);
  if (!plan) return false;
  constexpr int kFew = kFewOctets<T>;
  auto kernel = plan->holds_many ? dynamic_fake_quantize_resident<T, Pass, 2 * kFew, false>
                                 : dynamic_fake_quantize_resident<T, Pass, kFew, false>;
  if (pass.grad) {
    // The others have a mask on such a layout.
    if constexpr (std::is_same_v<Pass, MinMaxPass> || std::is_same_v<Pass, GivenPass>) {
      kernel = dynamic_fake_quantize_resident<T, Pass, kFew, true>;
    } else {
      return false;
    }
  }
  const int teams = plan->threads / plan->lanes;
  Launch(ceil_div(layout.count, teams), dim3(plan->lanes, teams), queue)
      .early(device_facts(queue.device))
      .run(kernel, SchemeCall<T>(pass, scheme, layout), plan->lookahead);
  return true;
}

}  // namespace

bool launch(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout, Queue queue) {
  bool is_done = false;
  dispatch_floating(pass.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) < 8) {
      dispatch_pass(scheme.codec, [&](auto kind) {
        is_done = launch_resident<T, decltype(kind)>(pass, scheme, layout, queue);
      });
    }
  });
  if (is_done || scheme.codec == Codec::kE4M3ThenInt) return is_done;
  launch_streaming(pass, scheme, layout, queue);
  return true;
}

}  // namespace torch_ops::cuda
