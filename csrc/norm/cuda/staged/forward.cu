// The staged forward path, which runs the resident kernel on tiles that the whole block copies to
// and from shared memory. It handles odd widths, misaligned tensors, and transposed layouts, in
// which the columns are contiguous instead of the rows. tiling.h describes the tiles.
#include "norm/cuda/resident/forward.cuh"
#include "norm/cuda/staged/tensor.cuh"

namespace torch_ops::cuda {
namespace {

// The Row class (see resident/forward.cuh) of the staged path. It handles an addend itself, in a
// run-time branch, so that a fused add needs no kernels of its own.
template <class In, class Out, class Parameter, int kPacks>
class StagedRow : public RowShare<In, Out, Parameter, kPacks> {
 public:
  using Real = Compute<In>;
  using Map = Tiling<NormForward>;
  static constexpr int N = kPackSize<In, Out>;
  static constexpr bool kClustered = true, kBranchFree = false;
  static constexpr int kMaxThreads = kMaxBlockThreads, kMinBlocks = 1;

  TORCH_OPS_DEVICE StagedRow(const NormForward& args, const Map& tiling)
      : args_(args),
        tiling_(tiling),
        columns_(BlockColumns::of<kClustered>(args.width, tiling.block_width)),
        tile_(tiling, blockIdx.x, columns_) {
    this->column = columns_.first + pack_column<N>(0);
    this->left = exists() ? body() - pack_column<N>(0) : 0;
    pdl_wait();
    tile_.fetch(shared_memory());
  }

  TORCH_OPS_DEVICE bool exists() const { return tile_.has_row(); }
  TORCH_OPS_DEVICE int64_t moments_offset() const { return tile_.moments_offset(); }
  TORCH_OPS_DEVICE int samples() const {
    const unsigned width = args_.width;
    return width / N + width % N;
  }

  TORCH_OPS_DEVICE void finish_loading() {
    commit_copies();
    await_copies_but<0>();
    __syncthreads();
    const StagedTensor<N> input = tensor(NormForward::kInput);
    input.template read<In, kPacks>(this->left,
                                    [&](int pack, Pack<In, N> read) { this->x[pack] = read; });
    for_each_slot([&](Real& x, int index) { x = widen(input.template read<In>(body(), index)); });

    const NormTensor& addend = args_.tensors[NormForward::kAddend];
    if (addend) dispatch_addend<In>(addend.dtype, [&](auto type) { add<decltype(type)>(); });
    // The results reuse the shared memory of the inputs, so all threads must finish reading first.
    if (tiling_.written_bytes > 0) __syncthreads();
    if (addend) write_summed();
  }

  template <class Use>
  TORCH_OPS_DEVICE void for_each_edge(Use use) {
    const StagedTensor<N> output = tensor(NormForward::kOutput);
    for_each_slot([&](Real x, int index) {
      use(columns_.first + body() + index, x, [&](Out y) { output.write(body(), index, y); });
    });
  }

  template <class T>
  TORCH_OPS_DEVICE auto writer(int written) const {
    return [write = tensor(written).writer()](int pack, Pack<T, N> y, bool) { write(pack, y); };
  }

  TORCH_OPS_DEVICE void finish_writing() { tile_.flush(shared_memory()); }

 private:
  // Returns how many of the block's columns lie in whole packs.
  TORCH_OPS_DEVICE int body() const { return columns_.count & -N; }

  TORCH_OPS_DEVICE StagedTensor<N> tensor(int tensor) const {
    return tile_.tensor(tensor, shared_memory());
  }

  // Calls `use(element, index)` for this thread's share of the elements after the last whole pack.
  // The team's threads take those elements in turn.
  template <class Use>
  TORCH_OPS_DEVICE void for_each_slot(Use use) {
    const int count = exists() ? columns_.count - body() : 0;
#pragma unroll
    for (int slot = 0; slot < N - 1; ++slot) {
      const int index = slot * blockDim.x + threadIdx.x;
      if (index >= count) break;
      use(tail_[slot], index);
    }
  }

  template <class Addend>
  TORCH_OPS_DEVICE void add() {
    const StagedTensor<N> addend = tensor(NormForward::kAddend);
    addend.template read<Addend, kPacks>(
        this->left, [&](int pack, Pack<Addend, N> read) { this->x[pack] = this->x[pack] + read; });
    for_each_slot([&](Real& x, int index) {
      x = widen(narrow<In>(x + widen(addend.template read<Addend>(body(), index))));
    });
  }

  TORCH_OPS_DEVICE void write_summed() {
    const StagedTensor<N> summed = tensor(NormForward::kSummed);
    const auto write = summed.writer();
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (!this->has(pack)) break;
      write(pack, this->x[pack]);
    }
    for_each_slot([&](Real x, int index) { summed.write(body(), index, narrow<In>(x)); });
  }

  const NormForward& args_;
  const Map& tiling_;
  BlockColumns columns_;
  StagedTile<NormForward, N> tile_;
  Real tail_[N - 1];
};

}  // namespace

bool try_staged(const NormCall<NormForward>& call) {
  return dispatch_norm_with_parameter(
      call.args, NormForward::kOutput, [&](auto in, auto out, auto param) {
        using In = decltype(in);
        using Out = decltype(out);
        constexpr int N = kPackSize<In, Out>;
        const Tiler<NormForward> tiler(call, N);
        const auto needs = tiler.needs();
        if (!needs) return false;
        const int limit =
            dynamic_shared_limit<typename ForwardTeam<Compute<In>, true>::Shared>(call.device);
        const auto plan = plan_staged_forward(call.args.width, N, *needs, limit, call.device);
        if (!plan) return false;

        const int block_width = plan->block_packs * N;
        const auto tiling = tiler.tile(plan->block, block_width, block_width + call.args.width % N);
        const int shared_bytes = std::max(tiling.read_bytes, tiling.written_bytes);
        if (shared_bytes > limit || tiling.count > INT32_MAX) return false;
        dispatch_constant<4, 6>(plan->packs_per_thread, [&](auto packs) {
          launch_forward<StagedRow<In, Out, decltype(param), packs.value>>(
              call, *plan, tiling.count, tiling, shared_bytes);
        });
        return true;
      });
}

}  // namespace torch_ops::cuda
