// Shares the work of a group norm among the CPU's threads.
//
// The unit of work is a *slab*, which consists of some whole groups of one image. A slab is
// measured, and its result is then written while its input is still in the cache. Its pixels are
// cut into parts of a fixed size, so no result depends on the number of threads.
#include "core/cpu/launch.h"

#include <vector>

#include "core/cpu/kernels.h"

namespace torch_ops::cpu {
namespace {

template <class Real>
class Slab {
 public:
  Slab(const GroupNormProblem& args, int64_t image, int64_t first_group, int64_t groups, Pool pool)
      : args_(args),
        pool_(pool),
        size_(args.group_channels.divisor()),
        part_pixels_(args.channels_last ? 256 : 8192),
        parts_(ceil_div(args.pixels, part_pixels_)),
        constants_(GroupTile::kConstants * groups * size_),
        whole_{image, first_group * size_, groups * size_, 0, args.pixels, constants_.data()} {}

  // Calls `body(index, channel)` for each channel, with its index in the slab and in the image.
  template <class Body>
  void for_each_channel(Body body) const {
    for (int64_t i = 0; i < whole_.channels; ++i) body(i, whole_.first_channel + i);
  }

  // Calls `body(index, channel)` for the first channel of each group.
  template <class Body>
  void for_each_group(Body body) const {
    for (int64_t i = 0; i < whole_.channels; i += size_) body(i, whole_.first_channel + i);
  }

  Real& constant(int kind, int64_t index) { return constants_[kind * whole_.channels + index]; }

  void set_affine() {
    for_each_channel([&](int64_t i, int64_t channel) {
      const ChannelAffine<Real> affine = args_.affine_of<Real>(whole_.image, channel);
      constant(GroupTile::kMean, i) = affine.mean;
      constant(GroupTile::kScale, i) = affine.scale;
      constant(GroupTile::kShift, i) = affine.shift;
    });
  }

  // Measures every part, and adds the parts in order. The first entries of the result are the sums
  // of the slab's channels.
  template <class Kernel, class Args>
  std::vector<GradientSums> measure(Kernel kernel, const Args& args) const {
    std::vector<GradientSums> sums(parts_ * whole_.channels);
    share([&](int64_t part) { kernel(args, tile(part), &sums[part * whole_.channels]); });
    for (int64_t part = 1; part < parts_; ++part) {
      for_each_channel([&](int64_t i, int64_t) {
        for (int kind : {0, 1}) sums[i][kind] += sums[part * whole_.channels + i][kind];
      });
    }
    return sums;
  }

  template <class Kernel, class Args>
  void apply(Kernel kernel, const Args& args) const {
    share([&](int64_t part) { kernel(args, tile(part), nullptr); });
  }

 private:
  GroupTile tile(int64_t part) const {
    GroupTile tile = whole_;
    tile.first_pixel = part * part_pixels_;
    tile.pixels = std::min(part_pixels_, args_.pixels - tile.first_pixel);
    return tile;
  }

  template <class Body>
  void share(Body body) const {
    pool_.parallel_for(parts_, kGrainElements / (part_pixels_ * whole_.channels),
                       [&](int64_t begin, int64_t end) {
                         for (int64_t part = begin; part < end; ++part) body(part);
                       });
  }

  const GroupNormProblem& args_;
  Pool pool_;
  int64_t size_, part_pixels_, parts_;
  std::vector<Real> constants_;
  GroupTile whole_;
};

// Calls `body(slab, image)` for each slab. A slab has enough groups to reach 8192 elements. In a
// channels-last image the groups are interleaved, so it has all of them.
template <class Real, class Body>
void for_each_slab(const GroupNormProblem& args, Pool pool, Body body) {
  const int64_t groups =
      args.channels_last ? args.groups : std::min(args.groups, ceil_div(8192, args.group_size()));
  const int64_t slabs = ceil_div(args.groups, groups);
  pool.share_tasks(args.batch * slabs, groups * args.group_size(), [&](int64_t task, Pool inner) {
    const int64_t image = task / slabs, first = task % slabs * groups;
    Slab<Real> slab(args, image, first, std::min(groups, args.groups - first), inner);
    body(slab, image);
  });
}

template <class In>
void run(const GroupNormForward& args, Pool pool) {
  using Real = Compute<In>;
  for_each_slab<Real>(args, pool, [&](Slab<Real>& slab, int64_t image) {
    args.for_each_pivot([&](const GroupNormForward& look) {
      slab.for_each_channel([&](int64_t i, int64_t channel) {
        slab.constant(GroupTile::kMean, i) = look.pivot_of<In>(image, channel);
      });
      const auto sums = slab.measure(kernels().group_norm_forward, args);
      slab.for_each_group([&](int64_t first, int64_t channel) {
        GradientSums total{};
        for (int64_t i = first; i < first + args.group_channels.divisor(); ++i) {
          for (int kind : {0, 1}) total[kind] += sums[i][kind];
        }
        args.statistics_of<Real>(args.group_of(image, channel)) =
            args.statistics_from(slab.constant(GroupTile::kMean, first), total[0], total[1]);
      });
    });
    slab.set_affine();
    slab.apply(kernels().group_norm_forward, args);
  });
}

template <class In>
void run(const GroupNormBackward& args, Pool pool) {
  using Real = Compute<In>;
  const int64_t size = args.group_channels.divisor();
  std::vector<std::array<Real, 2>> of_channels(args.batch * args.channels);
  for_each_slab<Real>(args, pool, [&](Slab<Real>& slab, int64_t image) {
    slab.set_affine();
    const auto sums = slab.measure(kernels().group_norm_backward, args);
    slab.for_each_group([&](int64_t first, int64_t channel) {
      const auto group = args.statistics_of<Real>(args.group_of(image, channel));
      GradientSums means{};
      for (int64_t i = 0; i < size; ++i) {
        const GradientSums own = normalize_terms(sums[first + i], group);
        of_channels[image * args.channels + channel + i] = {Real(own[0]), Real(own[1])};
        const double share = double{args.weight_of<Real>(channel + i)} / args.group_size();
        for (int kind : {0, 1}) means[kind] += own[kind] * share;
      }
      const auto pull = GroupPull<Real>::of(group, means[0], means[1]);
      std::fill_n(&slab.constant(GroupTile::kSlope, first), size, pull.slope);
      std::fill_n(&slab.constant(GroupTile::kOffset, first), size, pull.offset);
    });
    if (args.grad_input) slab.apply(kernels().group_norm_backward, args);
  });
  if (!args.grad_weight && !args.grad_bias) return;
  std::vector<GradientSums> totals(args.channels);
  for (int64_t image = 0; image < args.batch; ++image) {
    for (int64_t channel = 0; channel < args.channels; ++channel) {
      for (int kind : {0, 1})
        totals[channel][kind] += of_channels[image * args.channels + channel][kind];
    }
  }
  for (int64_t channel = 0; channel < args.channels; ++channel) {
    args.write_grads<Real>(channel, totals[channel][0], totals[channel][1]);
  }
}

}  // namespace

int64_t launch(const GroupNormForward& args, Workspace, Pool pool) {
  dispatch_floating(args.input.dtype, [&](auto in) { run<decltype(in)>(args, pool); });
  return 0;
}

int64_t launch(const GroupNormBackward& args, Workspace, Pool pool) {
  dispatch_floating(args.input.dtype, [&](auto in) { run<decltype(in)>(args, pool); });
  return 0;
}

}  // namespace torch_ops::cpu
