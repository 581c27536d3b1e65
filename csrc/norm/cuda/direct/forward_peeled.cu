// The peeled forward path, for contiguous tensors whose width is not a multiple of the pack size.
//
// Such rows start at different places within a pack. The kernel moves the aligned middle of each
// row as packs, and peels off the few elements before and after it, called edges, to move them one
// at a time. The matching packs of the weight and the bias are then misaligned, so they are read
// through a PackWindow.
#include "norm/cuda/resident/forward.cuh"

namespace torch_ops::cuda {
namespace {

// A PackWindow reads a few bytes past its pack. So a row's packs stop at least this many columns
// before its end, which keeps those reads inside the weight and the bias.
template <class Parameter>
constexpr int kMargin = PackWindow<Parameter, 4>::kSpareBytes / sizeof(Parameter);

// The Row class (see resident/forward.cuh) of the peeled path.
template <class In, class Out, class Parameter, int kPacks>
class PeeledRow : public RowShare<In, Out, Parameter, kPacks> {
 public:
  using Real = Compute<In>;
  static constexpr int N = kPackSize<In, Out>;
  static constexpr bool kClustered = true, kBranchFree = false;
  static constexpr int kMaxThreads = kMaxBlockThreads, kMinBlocks = 1;

  struct Map {
    int block_width;
  };

  TORCH_OPS_DEVICE PeeledRow(const NormForward& args, const Map& map) : args_(args) {
    const int width = args.width, first = blockIdx.y * map.block_width;
    head_ = -static_cast<unsigned>(start()) % N;
    body_ = (width - head_ - kMargin<Parameter>)&-N;
    this->column = head_ + first + pack_column<N>(0);
    this->left = exists() ? min(map.block_width, body_ - first) - pack_column<N>(0) : 0;
    const In* row = args.tensors[NormForward::kInput].as<In>() + start();
    const In* input = in_registers(row + this->column);
    pdl_wait();
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (this->has(pack)) this->x[pack] = load_once<N>(input + pack_distance<N>(pack));
    }
    for_each_slot([&](In& x, int column) { x = row[column]; });
  }

  TORCH_OPS_DEVICE bool exists() const { return row() < args_.rows; }
  TORCH_OPS_DEVICE int64_t moments_offset() const { return row(); }
  TORCH_OPS_DEVICE int samples() const { return body_ / N + edges(); }

  using LoadedParameter = PackWindow<Parameter, N>;
  TORCH_OPS_DEVICE LoadedParameter load_parameter(const Parameter* address) const {
    return LoadedParameter::at(
        reinterpret_cast<const uint2*>(address - skipped() / sizeof(Parameter)));
  }
  TORCH_OPS_DEVICE Pack<Parameter, N> parameter(const LoadedParameter& loaded) const {
    return loaded.pack(skipped());
  }

  template <class Use>
  TORCH_OPS_DEVICE void for_each_edge(Use use) {
    for_each_slot(
        [&](In x, int column) { use(column, widen(x), [&](Out y) { output()[column] = y; }); });
  }

  template <class>
  TORCH_OPS_DEVICE auto writer(int /*the output*/) const {
    return [output = in_registers(output() + this->column)](int pack, Pack<Out, N> y, bool) {
      store(output + pack_distance<N>(pack), y);
    };
  }

 private:
  TORCH_OPS_DEVICE static int64_t row() { return int64_t{blockIdx.x} * blockDim.y + threadIdx.y; }
  TORCH_OPS_DEVICE int64_t start() const { return row() * static_cast<unsigned>(args_.width); }
  // Returns how many bytes past an 8-byte boundary this row's packs of the parameters start.
  TORCH_OPS_DEVICE unsigned skipped() const {
    return head_ * sizeof(Parameter) % LoadedParameter::kSpareBytes;
  }
  TORCH_OPS_DEVICE int edges() const { return static_cast<int>(args_.width) - body_; }
  TORCH_OPS_DEVICE Out* output() const {
    return args_.tensors[NormForward::kOutput].as<Out>() + start();
  }

  // Calls `use(element, column)` for each of this thread's edges. The team's threads in the first
  // block of the cluster take the edges in turn.
  template <class Use>
  TORCH_OPS_DEVICE void for_each_slot(Use use) {
    const int count = exists() && blockIdx.y == 0 ? edges() : 0;
#pragma unroll
    for (int slot = 0; slot < kPeeledEdgeSlots; ++slot) {
      const int index = slot * blockDim.x + threadIdx.x;
      if (index >= count) break;
      use(edges_[slot], index < head_ ? index : index + body_);
    }
  }

  const NormForward& args_;
  int head_, body_;  // the number of columns before the first pack, and the number inside packs
  In edges_[kPeeledEdgeSlots];
};

template <class In, class Out, class Parameter>
bool try_peeled_as(const NormCall<NormForward>& call) {
  constexpr int N = kPackSize<In, Out>;
  const auto plan =
      plan_peeled_forward(call.args.width / N, 2 * (N - 1) + kMargin<Parameter>, call.device);
  if (!plan) return false;
  dispatch_constant<4, 6, 8>(plan->packs_per_thread, [&](auto packs) {
    launch_forward<PeeledRow<In, Out, Parameter, packs.value>>(
        call, *plan, ceil_div(call.args.rows, plan->block.teams), {plan->block_packs * N});
  });
  return true;
}

}  // namespace

bool try_peeled(const NormCall<NormForward>& call) {
  if (call.args.tensors[NormForward::kAddend] || !call.is_dense()) return false;
  bool launched = false;
  dispatch_norm_with_parameter(call.args, NormForward::kOutput, [&](auto in, auto out, auto param) {
    if constexpr (sizeof(param) >= sizeof(in)) {
      launched = try_peeled_as<decltype(in), decltype(out), decltype(param)>(call);
    }
  });
  return launched;
}

}  // namespace torch_ops::cuda
