// The CUDA kernel for dynamic schemes whose groups have any size and layout. It keeps no group in
// registers, and reads it again for each step of the pass.
#include "quant/dynamic/cuda/passes.cuh"
#include "quant/static/cuda/elementwise.cuh"

namespace torch_ops::cuda {
namespace {

// `load_vec` and `store_vec` move a Vec8 whose elements lie `step` apart. At least `left` elements
// of the group's row exist from `address` on. The two are not inlined, because each pass has
// several loops that would each get a copy.
template <class T>
__device__ __noinline__ Vec8<T> load_vec(const T* address, int64_t step, int left) {
  Vec8<T> vec;
#pragma unroll
  for (int i = 0; i < vec.kPacks; ++i) {
    const int first = min(i * vec.N, left - 1);
    vec.packs[i] = load_part(address + first * step, step, {0, left - first});
  }
  return vec;
}

template <class T>
__device__ __noinline__ void store_vec(T* address, int64_t step, int left, Vec8<T> vec) {
#pragma unroll
  for (int i = 0; i < vec.kPacks; ++i) {
    store_part(address + i * vec.N * step, step, {0, left - i * vec.N}, vec.packs[i]);
  }
}

// The `Group` (see passes.cuh) of this kernel. Each `visit` loads the thread's Vec8s from memory.
template <class T, Writes kWritesOf>
class StreamedGroup {
 public:
  static constexpr Writes kWrites = kWritesOf;
  static constexpr bool kBackward = kWrites == Writes::kGradient;
  TORCH_OPS_DEVICE static constexpr bool is_aligned() { return false; }

  TORCH_OPS_DEVICE StreamedGroup(const SchemeCall<T>& call, StreamingPlan plan)
      : pass_(call.pass), layout_(call.layout), plan_(plan) {
    lane_ = plan.across ? threadIdx.x / kWarpSize : threadIdx.x % plan.lanes;
    const int team = plan.across ? threadIdx.x % kWarpSize : threadIdx.x / plan.lanes;
    const int64_t own = int64_t{blockIdx.x} * (blockDim.x / plan.lanes) + team;
    start_ = layout_.start_of(smaller(own, layout_.count - 1));
    members_ = own < layout_.count ? layout_.members : 0;
    pdl_wait();
  }

  TORCH_OPS_DEVICE int64_t number() const { return start_[GroupLayout::kNumber]; }
  TORCH_OPS_DEVICE int64_t place() const { return start_[GroupLayout::kWritten]; }
  TORCH_OPS_DEVICE bool leads() const { return lane_ == 0 && members_ > 0; }

  template <class Value, class Merge>
  TORCH_OPS_DEVICE Value merge(Value own, Merge merge) const {
    if (!plan_.across) own = merge_in_warp(own, plan_.lanes, merge);
    if (!plan_.across && plan_.lanes <= kWarpSize) return own;
    const int columns = plan_.across ? kWarpSize : 1;
    return merge_warps<kMaxStreamingThreads>(own, threadIdx.x & (columns - 1), columns, merge);
  }

  template <class Visit>
  TORCH_OPS_DEVICE void visit(Visit visit) const {
    const int64_t vecs = members_ > 0 ? plan_.row_vecs.divisor() * layout_.rows : 0;
#pragma unroll 1
    for (int64_t vec = lane_; vec < vecs; vec += plan_.lanes) {
      const auto [row, in_row] =
          layout_.rows > 1 ? plan_.row_vecs.divide(vec) : Divider::Result{0, vec};
      const auto offset_of = [&, row = row, column = in_row * kVecSize](GroupLayout::Role role) {
        return start_[role] + row * layout_.row_steps[role] + column * layout_.steps[role];
      };
      const int left = smaller(members_ - in_row * kVecSize, 2 * kVecSize);
      const auto load = [&](const void* data, GroupLayout::Role role) {
        return load_vec(static_cast<const T*>(data) + offset_of(role), layout_.steps[role], left);
      };
      Part<T> part;
      part.count = min(left, kVecSize);
      part.place = offset_of(GroupLayout::kWritten);
      part.x = load(pass_.input, GroupLayout::kInput);
      if (kBackward) part.grad = load(pass_.grad, GroupLayout::kGrad);
      visit(part);
    }
  }

  template <class Make>
  TORCH_OPS_DEVICE void write(Make make) const {
    visit([&](const Part<T>& part) {
      const Rounded<T> y = make(part);
      store_vec(static_cast<T*>(pass_.written) + part.place, layout_.steps[GroupLayout::kWritten],
                part.count, y.values);
      if (!kBackward && pass_.mask) pass_.mask[part.place >> 3] = y.unclipped;
    });
  }

 private:
  const SchemePass& pass_;
  const GroupLayout& layout_;
  const StreamingPlan plan_;
  GroupLayout::Start start_;
  int64_t members_;
  int lane_;
};

template <class T, class Pass, Writes kWrites>
__global__ void __launch_bounds__(kMaxStreamingThreads)
    dynamic_fake_quantize_streaming(const __grid_constant__ SchemeCall<T> call,
                                    const StreamingPlan plan) {
  StreamedGroup<T, kWrites> group(call, plan);
  Pass::run(call, group);
}

}  // namespace

void launch_streaming(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout,
                      Stream stream) {
  const StreamingPlan plan = plan_streaming(layout);
  dispatch_floating(pass.dtype, [&](auto element) {
    dispatch_variant(scheme, [&](auto variant) {
      using T = decltype(element);
      using Variant = decltype(variant);
      return dispatch_writes<Variant>(pass, [&](auto writes) {
        Launch(ceil_div(layout.count, plan.threads / plan.lanes), plan.threads, stream)
            .run(dynamic_fake_quantize_streaming<T, GroupPass<Variant>, decltype(writes)::value>,
                 SchemeCall<T>(pass, scheme, layout), plan);
        return true;
      });
    });
  });
}

}  // namespace torch_ops::cuda
