// The small CUDA kernels that add up the group norm's partial sums. They produce each group's
// statistics, each group's pull (see GroupPull), or each channel's parameter gradients.
#include "group_norm/cuda/walk.cuh"

namespace torch_ops::cuda {
namespace {

// Returns the index of the group or the channel that this thread's team adds up.
TORCH_OPS_DEVICE int64_t own_result() {
  return int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
}

// Adds `term(0)` to `term(count - 1)` over a team, in double. `leads` is true for the one thread
// that should write the result, and for none in a team beyond the last of the `results`. With
// `are_ready`, the terms do not come from the previous kernel, so the wait for that kernel comes
// after the sum.
struct Total {
  Sums<double, 2> sums{};
  bool leads;

  template <class Term>
  TORCH_OPS_DEVICE Total(int64_t results, int64_t count, Term term, bool are_ready = false) {
    __shared__ Team<double, kMaxBlockThreads>::Shared shared;
    const auto wait = [] {
      pdl_wait();
      pdl_launch_dependents();
    };
    if (!are_ready) wait();
    const bool exists = own_result() < results;
#pragma unroll 4
    for (int64_t index = threadIdx.x; index < (exists ? count : 0); index += blockDim.x) {
      auto part = term(index);
      sums = sums + Sums<double, 2>{part[0], part[1]};
    }
    sums = Team<double, kMaxBlockThreads>(shared).sum(sums);
    if (are_ready) wait();
    leads = exists && threadIdx.x == 0;
  }
};

template <class In>
__global__ void __launch_bounds__(kMaxBlockThreads)
    group_norm_statistics(const __grid_constant__ GroupNormForward args, Divider groups,
                          PartialSums<double> partials) {
  const int64_t count = args.group_channels.divisor() * partials.parts;
  Total total(args.batch * args.groups, count,
              [&](int64_t index) { return partials.sums[own_result() * count + index]; });
  if (!total.leads) return;
  const auto [image, group] = groups.divide(own_result());
  const auto pivot = args.pivot_of<In>(image, group * args.group_channels.divisor());
  args.statistics_of<Compute<In>>(own_result()) =
      args.statistics_from(pivot, total.sums[0], total.sums[1]);
}

template <class Real>
__global__ void __launch_bounds__(kMaxBlockThreads)
    group_norm_pulls(const __grid_constant__ GroupNormBackward args, Divider groups, Divider parts,
                     PartialSums<Real> partials, GroupPull<Real>* pulls) {
  const int64_t channels = args.group_channels.divisor(), count = channels * partials.parts;
  const int64_t first_channel = groups.divide(own_result()).remainder * channels;
  Total total(args.batch * args.groups, count, [&](int64_t index) {
    auto part = partials.sums[own_result() * count + index];
    const Real weight = args.weight_of<Real>(first_channel + parts.divide(index).quotient);
    return Sums<Real, 2>{part[0] * weight, part[1] * weight};
  });
  if (!total.leads) return;
  pulls[own_result()] =
      GroupPull<Real>::of(args.statistics_of<Real>(own_result()), total.sums[0] / args.group_size(),
                          total.sums[1] / args.group_size());
}

template <class Real>
__global__ void __launch_bounds__(kMaxBlockThreads)
    group_norm_parameter_grads(const __grid_constant__ GroupNormBackward args, Divider parts,
                               PartialSums<Real> partials, bool are_ready) {
  Total total(
      args.channels, args.batch * partials.parts,
      [&](int64_t index) {
        const auto [image, part] = parts.divide(index);
        return partials.of(args, image, own_result())[part];
      },
      are_ready);
  if (total.leads) args.write_grads<Real>(own_result(), total.sums[0], total.sums[1]);
}

template <class Kernel, class... Args>
void launch_teams(Kernel kernel, int64_t results, int64_t count, Stream stream,
                  const Args&... args) {
  const BlockShape block = block_of_teams(power_of_two(ceil_div(count, 4), kMaxBlockThreads), 128);
  Launch(ceil_div(results, block.teams), dim3(block.lanes, block.teams), stream)
      .run(kernel, args...);
}

}  // namespace

void finish_statistics(const GroupNormForward& args, PartialSums<double> partials, Stream stream) {
  dispatch_floating(args.input.dtype, [&](auto in) {
    launch_teams(group_norm_statistics<decltype(in)>, args.batch * args.groups,
                 args.group_channels.divisor() * partials.parts, stream, args, Divider(args.groups),
                 partials);
  });
}

template <class Real>
void finish_pulls(const GroupNormBackward& args, PartialSums<Real> partials, GroupPull<Real>* pulls,
                  Stream stream) {
  launch_teams(group_norm_pulls<Real>, args.batch * args.groups,
               args.group_channels.divisor() * partials.parts, stream, args, Divider(args.groups),
               Divider(partials.parts), partials, pulls);
}

template <class Real>
void finish_parameter_grads(const GroupNormBackward& args, PartialSums<Real> partials,
                            bool are_ready, Stream stream) {
  if (!args.grad_weight && !args.grad_bias) return;
  launch_teams(group_norm_parameter_grads<Real>, args.channels, args.batch * partials.parts, stream,
               args, Divider(partials.parts), partials, are_ready);
}

template void finish_pulls(const GroupNormBackward&, PartialSums<float>, GroupPull<float>*, Stream);
template void finish_pulls(const GroupNormBackward&, PartialSums<double>, GroupPull<double>*,
                           Stream);
template void finish_parameter_grads(const GroupNormBackward&, PartialSums<float>, bool, Stream);
template void finish_parameter_grads(const GroupNormBackward&, PartialSums<double>, bool, Stream);

}  // namespace torch_ops::cuda
