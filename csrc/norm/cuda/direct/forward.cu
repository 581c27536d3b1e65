// The resident forward kernel on rows of aligned packs, which go straight to registers and back.
#include "norm/cuda/resident/forward.cuh"

namespace torch_ops::cuda {
namespace {

// `kFused` is for a prologue that holds another tensor, and so needs more registers.
template <class In, class Out, class Parameter, int kPacks, bool kInClusters, bool kFused = false>
class DirectRow : public RowShare<In, Out, Parameter, kPacks> {
  static constexpr Caching kCaching =
      forward_bypasses_l1(kPacks, sizeof(In)) ? Caching::kPastL1 : Caching::kUsual;

 public:
  static constexpr int N = kPackSize<In, Out>;
  static constexpr bool kClustered = kInClusters;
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

  // Starts to load the thread's packs of a tensor. The kernel's first load has to wait for PDL.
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

// `Addend` is void without one.
template <class In, class Addend, class Out, class Parameter>
bool try_direct_as(const NormCall<NormForward>& call) {
  constexpr int N = kPackSize<In, Out>;
  constexpr bool kAdds = !std::is_void_v<Addend>;
  const auto rows = call.direct_rows(N);
  if (!rows) return false;
  const auto plan = memoized(call.args.width, call.device, [&] {
    return plan_direct_forward(call.args.width / N, N, sizeof(Parameter), kAdds, call.device);
  });
  if (!plan) return false;

  const int64_t tiles = ceil_div(call.args.rows, plan->block.teams);
  const auto run = [&](auto packs, auto clustered) {
    launch_forward<DirectRow<In, Out, Parameter, packs.value, clustered.value>>(
        call, *plan, tiles, {plan->block_packs * N, *rows});
  };
  if constexpr (kAdds) {
    dispatch_constant<2, 3, 4>(plan->packs_per_thread, [&](auto packs) {
      using Row = DirectRow<In, Out, Parameter, packs.value, true, true>;
      launch_forward<Row, AddResidual<Row, Addend>>(call, *plan, tiles,
                                                    {plan->block_packs * N, *rows});
    });
  } else if (plan->cluster_blocks > 1) {
    dispatch_constant<6, 8>(plan->packs_per_thread,
                            [&](auto packs) { run(packs, std::true_type{}); });
  } else {
    dispatch_constant<2, 3, 4, 5, 6, 7, 8>(plan->packs_per_thread,
                                           [&](auto packs) { run(packs, std::false_type{}); });
  }
  return true;
}

// Beside a float32 input, only a 16-bit addend brings 16-bit parameters, and all have one type.
template <class In, class Addend, class Out, class Parameter>
constexpr bool kIsBuilt =
    sizeof(Addend) == sizeof(In) ? sizeof(Parameter) >= sizeof(In)
                                 : (sizeof(Out) > 2 || std::is_same_v<Out, Addend>) &&
                                       (sizeof(Parameter) > 2 || std::is_same_v<Parameter, Addend>);

}  // namespace

bool try_direct(const NormCall<NormForward>& call) {
  const NormTensor& addend = call.args.tensors[NormForward::kAddend];
  bool launched = false;
  dispatch_norm_with_parameter(call.args, NormForward::kOutput, [&](auto in, auto out, auto param) {
    using In = decltype(in);
    using Out = decltype(out);
    using Parameter = decltype(param);
    dispatch_addend<In>(addend.dtype, [&](auto type) {
      if constexpr (kIsBuilt<In, decltype(type), Out, Parameter>) {
        if (addend) launched = try_direct_as<In, decltype(type), Out, Parameter>(call);
      }
    });
    if constexpr (kIsBuilt<In, In, Out, Parameter>) {
      if (!addend) launched = try_direct_as<In, void, Out, Parameter>(call);
    }
  });
  return launched;
}

}  // namespace torch_ops::cuda
