// The Row class (see resident/forward.cuh) of the direct forward path, and its launchers. This path
// is for rows of whole, aligned packs, which go straight from global memory to registers and back.
#pragma once

#include "norm/cuda/resident/forward.cuh"

namespace torch_ops::cuda {

// `kFused` is true if the prologue holds a second tensor, such as an addend or a gate. The kernel
// then needs more registers, and so has other launch bounds.
template <class In, class Out, class Parameter, int kPacks, bool kInClusters, bool kFused = false>
class DirectRow : public RowShare<In, Out, Parameter, kPacks> {
  static constexpr Caching kCaching =
      forward_bypasses_l1(kPacks, sizeof(In)) ? Caching::kPastL1 : Caching::kUsual;

 public:
  static constexpr int N = kPackSize<In, Out>;
  static constexpr bool kClustered = kInClusters, kHasSets = forward_has_sets(kPacks);
  static constexpr bool kBranchFree =
      !kFused &&
      forward_is_branch_free(kPacks, sizeof(In), std::max(sizeof(Out), sizeof(Parameter)));
  static constexpr int kMaxThreads = kFused ? kMaxBlockThreads : forward_threads(kPacks);
  static constexpr int kMinBlocks =
      kFused ? 1 : forward_blocks(kPacks, sizeof(Parameter) > sizeof(Out) || sizeof(In) == 8);

  struct Map {
    int block_width;
    NormCall<NormForward>::RowMap rows;
  };

  TORCH_OPS_DEVICE DirectRow(const NormForward& args, const Map& map) : args_(args) {
    const BlockColumns columns = BlockColumns::of<kClustered>(args.width, map.block_width);
    this->column = columns.first + pack_column<N>(0);
    this->left = exists() ? columns.count - pack_column<N>(0) : 0;
    offsets_ = map.rows.offsets_at(row());
    read<true>(NormForward::kInput, this->x);
  }

  // Starts to load the thread's packs of a tensor. The kernel's first load sets kIsFirst, to wait
  // for the previous kernel once the address has been computed.
  template <bool kIsFirst = false, class T>
  TORCH_OPS_DEVICE void read(int tensor, Pack<T, N> (&packs)[kPacks]) const {
    const T* from = in_registers(args_.tensors[tensor].as<T>() + offsets_[tensor] + this->column);
    if (kIsFirst) pdl_wait();
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (this->has(pack)) packs[pack] = load_once<N, kCaching>(from + pack_distance<N>(pack));
    }
  }

  TORCH_OPS_DEVICE bool exists() const { return row() < args_.rows; }
  TORCH_OPS_DEVICE int64_t moments_offset() const { return row(); }
  TORCH_OPS_DEVICE int64_t parameter_set() const { return kHasSets ? args_.sets.of_row(row()) : 0; }
  TORCH_OPS_DEVICE int samples() const { return static_cast<unsigned>(args_.width) / N; }

  template <class T>
  TORCH_OPS_DEVICE auto writer(int tensor) const {
    const int64_t start = row() * static_cast<unsigned>(args_.width);
    T* to = in_registers(args_.tensors[tensor].as<T>() + start + this->column);
    return [to](int pack, Pack<T, N> y, bool present) {
      store<kCaching>(to + pack_distance<N>(pack), y, present);
    };
  }

 private:
  TORCH_OPS_DEVICE static int64_t row() { return int64_t{blockIdx.x} * blockDim.y + threadIdx.y; }

  const NormForward& args_;
  Offsets<NormForward::kFirstWritten> offsets_;
};

// If the direct path can take the call, this calls `launch(plan, tiles, rows)` and returns true.
template <int N, class Parameter, bool kFused, class Launcher>
bool try_direct_forward(const NormCall<NormForward>& call, Launcher launch) {
  const auto rows = call.direct_rows(N);
  if (!rows) return false;
  const bool has_sets = call.args.sets.are_many();
  const auto plan = memoized(2 * call.args.width + has_sets, call.device, [&] {
    return plan_direct_forward(call.args.width / N, N, sizeof(Parameter), kFused, call.device,
                               has_sets);
  });
  if (plan) launch(*plan, ceil_div(call.args.rows, plan->block.teams), *rows);
  return bool(plan);
}

// Tries to launch the direct forward kernel with the prologue `Prologue<Row, Extra...>`.
template <class In, class Out, class Parameter, template <class...> class Prologue, class... Extra>
bool try_fused_forward(const NormCall<NormForward>& call) {
  constexpr int N = kPackSize<In, Out>;
  return try_direct_forward<N, Parameter, true>(call, [&](const ForwardPlan& plan, int64_t tiles,
                                                          const auto& rows) {
    dispatch_constant<2, 3, 4>(plan.packs_per_thread, [&](auto packs) {
      using Row = DirectRow<In, Out, Parameter, packs.value, true, true>;
      launch_forward<Row, Prologue<Row, Extra...>>(call, plan, tiles, {plan.block_packs * N, rows});
    });
  });
}

}  // namespace torch_ops::cuda
