// The CUDA kernel for dynamic schemes whose groups are two-dimensional tiles. Each tile stays in
// the registers of one block, so it is read once.
#include "quant/dynamic/cuda/passes.cuh"

namespace torch_ops::cuda {
namespace {

// The `Group` (see passes.cuh) of this kernel. A thread holds the same eight columns of several
// rows.
template <class T, Writes kWritesOf>
class TileGroup {
 public:
  static constexpr Writes kWrites = kWritesOf;
  TORCH_OPS_DEVICE static constexpr bool is_aligned() { return true; }

  TORCH_OPS_DEVICE TileGroup(const SchemeCall<T>& call, int lane_bits)
      : pass_(call.pass),
        layout_(call.layout),
        start_(layout_.start_of(blockIdx.x)),
        lane_bits_(lane_bits) {
    pdl_wait();
#pragma unroll
    for (int k = 0; k < kVecs; ++k) {
      const T* address = static_cast<const T*>(pass_.input) +
                         (exists(k) ? offset(GroupLayout::kInput, k) : start_[GroupLayout::kInput]);
#pragma unroll
      for (int i = 0; i < Vec8<T>::kPacks; ++i) vecs_[k].packs[i] = load_once<N>(address + i * N);
    }
  }

  TORCH_OPS_DEVICE int64_t number() const { return start_[GroupLayout::kNumber]; }
  TORCH_OPS_DEVICE bool leads() const { return threadIdx.x == 0; }

  template <class Value, class Merge>
  TORCH_OPS_DEVICE Value merge(Value own, Merge merge) const {
    own = merge_in_warp(own, kWarpSize, merge);
    return merge_warps<kMaxTileThreads / kWarpSize>(own, 0, 1, merge);
  }

  template <class Visit>
  TORCH_OPS_DEVICE void visit(Visit visit) const {
#pragma unroll
    for (int k = 0; k < kVecs; ++k) {
      visit(Part<T>{vecs_[k], {}, exists(k) ? kVecSize : 0, offset(GroupLayout::kWritten, k)});
    }
  }

  template <class Make>
  TORCH_OPS_DEVICE void write(Make make) const {
    visit([&](const Part<T>& part) {
      const Vec8<T> y = make(part).values;
#pragma unroll
      for (int i = 0; i < Vec8<T>::kPacks; ++i) {
        store(static_cast<T*>(pass_.written) + part.place + i * N, y.packs[i], part.count);
      }
    });
  }

 private:
  static constexpr int N = Vec8<T>::N, kVecs = kTileVecs<T>;

  TORCH_OPS_DEVICE int row(int k) const { return (k * blockDim.x + threadIdx.x) >> lane_bits_; }
  TORCH_OPS_DEVICE int column() const { return (threadIdx.x & ((1 << lane_bits_) - 1)) * kVecSize; }

  TORCH_OPS_DEVICE bool exists(int k) const {
    return row(k) < int(layout_.rows) && column() < int(layout_.members);
  }

  TORCH_OPS_DEVICE int64_t offset(GroupLayout::Role role, int k) const {
    return start_[role] + column() + row(k) * layout_.row_steps[role];
  }

  const SchemePass& pass_;
  const GroupLayout& layout_;
  const GroupLayout::Start start_;
  const int lane_bits_;
  Vec8<T> vecs_[kVecs];
};

template <class T, Writes kWrites>
__global__ void __launch_bounds__(kMaxTileThreads, 2)
    dynamic_fake_quantize_tiles(const __grid_constant__ SchemeCall<T> call, int lane_bits) {
  TileGroup<T, kWrites> group(call, lane_bits);
  GroupPass<FloatVariant>::run(call, group);
}

}  // namespace

bool launch_tiles(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout,
                  Stream stream) {
  if (!FloatVariant::serves(scheme)) return false;
  return dispatch_floating(pass.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) < 8) {
      if (const std::optional<TilePlan> plan = plan_tiles<T>(pass, layout)) {
        Launch(layout.count, plan->threads, stream)
            .run(pass.writes_codes ? dynamic_fake_quantize_tiles<T, Writes::kCodes>
                                   : dynamic_fake_quantize_tiles<T, Writes::kValues>,
                 SchemeCall<T>(pass, scheme, layout), plan->lane_bits);
        return true;
      }
    }
    return false;
  });
}

}  // namespace torch_ops::cuda
