// The group norm's CPU kernels, which work on a tile of some channels and pixels of one image. Each
// pass has two steps: `measure_group_tile` computes two sums for each channel, and
// `apply_group_tile` writes the result. Vectors run along the channels or the pixels, whichever are
// adjacent in memory.

#include "group_norm/arithmetic.inl"

// Calls `body(channel, pixel, pixels, count)` for each vector of channels in a channels-last tile,
// over up to 16 pixels at a time. So few pixels stay in the cache from one vector to the next, and
// their sums are short enough to be accurate in float.
template <class Real, class Body>
void for_each_run(const GroupTile& tile, Body body) {
  constexpr int64_t kRun = 16;
  for (int64_t pixel = 0; pixel < tile.pixels; pixel += kRun) {
    for_each_vector<Real>(tile.channels, [&](int64_t channel, auto count) {
      body(channel, pixel, std::min(kRun, tile.pixels - pixel), count);
    });
  }
}

// Reads the table of a tile's constants as vectors. With only an index, a method broadcasts the
// constant of that channel. With a count too, it loads those of consecutive channels.
template <class Real>
struct TileConstants {
  const Real* table;
  int64_t channels;

  template <class... Count>
  Lanes<Real> at(int kind, int64_t index, Count... count) const {
    if constexpr (sizeof...(count) == 0) {
      return broadcast(table[kind * channels + index]);
    } else {
      return load(table + kind * channels + index, count...);
    }
  }

  template <class... Place>
  ChannelAffine<Lanes<Real>> affine(Place... place) const {
    return {at(GroupTile::kMean, place...), at(GroupTile::kScale, place...),
            at(GroupTile::kShift, place...)};
  }

  template <class... Place>
  GroupPull<Lanes<Real>> pull(Place... place) const {
    return {at(GroupTile::kSlope, place...), at(GroupTile::kOffset, place...)};
  }
};

// Calls `body(affine, pull, channel, pixel, count)` for each vector of the tile, in memory order.
template <class Real, class Body>
void for_each_with_constants(const GroupNormProblem& args, const GroupTile& tile, Body body) {
  const TileConstants<Real> constants{static_cast<const Real*>(tile.constants), tile.channels};
  if (args.channels_last) {
    for (int64_t pixel = 0; pixel < tile.pixels; ++pixel) {
      for_each_vector<Real>(tile.channels, [&](int64_t channel, auto count) {
        body(constants.affine(channel, count), constants.pull(channel, count), channel, pixel,
             count);
      });
    }
    return;
  }
  for (int64_t channel = 0; channel < tile.channels; ++channel) {
    const auto affine = constants.affine(channel);
    const auto pull = constants.pull(channel);
    for_each_vector<Real>(
        tile.pixels, [&](int64_t pixel, auto count) { body(affine, pull, channel, pixel, count); });
  }
}

// Adds each channel's sums of x - pivot and of its square to `sums`. The vector loops subtract a
// local pivot that lies close to their elements, and `add` converts their sums to the group's pivot
// in double.
template <class In>
__attribute__((flatten)) void measure_group_tile(const GroupNormForward& args,
                                                 const GroupTile& tile, GradientSums* sums) {
  using Real = Compute<In>;
  const auto input = tile.elements<In>(args.input);
  const Real* pivots = static_cast<const Real*>(tile.constants) + GroupTile::kMean * tile.channels;
  const auto add = [&](int64_t channel, double count, double pivot, double offsets,
                       double squares) {
    const double distance = pivot - pivots[channel], moved = offsets + count * distance;
    sums[channel][0] += moved;
    sums[channel][1] += squares + distance * (moved + offsets);
  };
  if (!args.channels_last) {
    for (int64_t channel = 0; channel < tile.channels; ++channel) {
      const In* row = input(channel, 0);
      const auto sums_about = [&](Real pivot) {
        return sum_vectors<Real, 2>(tile.pixels, [&](int64_t i, auto count, auto& own) {
          add_offset(own, keep_first(load(row + i, count) - pivot, count));
        });
      };
      const Real mean = pivots[channel] + sums_about(pivots[channel])[0] / tile.pixels;
      const auto [offsets, squares] = sums_about(mean);
      add(channel, tile.pixels, mean, offsets, squares);
    }
    return;
  }
  for_each_run<Real>(tile, [&](int64_t channel, int64_t first, int64_t pixels, auto count) {
    const Lanes<Real> pivot = load(input(channel, first), count);
    Lanes<Real> own[2] = {};
    for (int64_t pixel = first + 1; pixel < first + pixels; ++pixel) {
      add_offset(own, load(input(channel, pixel), count) - pivot);
    }
    for (int i = 0; i < lanes_in<Real>(count); ++i)
      add(channel + i, pixels, pivot[i], own[0][i], own[1][i]);
  });
}

template <bool kSilu, class In, class Grad>
__attribute__((flatten)) void measure_group_tile(const GroupNormBackward& args,
                                                 const GroupTile& tile, GradientSums* sums) {
  using Real = Compute<In>;
  const TileConstants<Real> constants{static_cast<const Real*>(tile.constants), tile.channels};
  const auto input = tile.elements<In>(args.input);
  const auto grad = tile.elements<Grad>(args.grad_output);
  if (!args.channels_last) {
    for (int64_t channel = 0; channel < tile.channels; ++channel) {
      const auto affine = constants.affine(channel);
      sums[channel] = sum_vectors<Real, 2>(tile.pixels, [&](int64_t pixel, auto count, auto& own) {
        add_channel_terms<kSilu>(own, affine, load(input(channel, pixel), count),
                                 load(grad(channel, pixel), count));
      });
    }
    return;
  }
  for_each_run<Real>(tile, [&](int64_t channel, int64_t first, int64_t pixels, auto count) {
    const auto affine = constants.affine(channel, count);
    Lanes<Real> own[2] = {};
    for (int64_t pixel = first; pixel < first + pixels; ++pixel) {
      add_channel_terms<kSilu>(own, affine, load(input(channel, pixel), count),
                               load(grad(channel, pixel), count));
    }
    for (int i = 0; i < lanes_in<Real>(count); ++i) {
      for (int kind : {0, 1}) sums[channel + i][kind] += own[kind][i];
    }
  });
}

template <bool kSilu, class In, class Out>
__attribute__((flatten)) void apply_group_tile(const GroupNormForward& args,
                                               const GroupTile& tile) {
  const auto input = tile.elements<In>(args.input);
  const auto output = tile.elements<Out>(args.output);
  for_each_with_constants<Compute<In>>(
      args, tile, [&](const auto& affine, const auto&, int64_t channel, int64_t pixel, auto count) {
        store(output(channel, pixel),
              channel_output<kSilu>(affine, load(input(channel, pixel), count)), count);
      });
}

template <bool kSilu, class In, class Grad>
__attribute__((flatten)) void apply_group_tile(const GroupNormBackward& args,
                                               const GroupTile& tile) {
  const auto input = tile.elements<In>(args.input), grad_input = tile.elements<In>(args.grad_input);
  const auto grad = tile.elements<Grad>(args.grad_output);
  for_each_with_constants<Compute<In>>(
      args, tile,
      [&](const auto& affine, const auto& pull, int64_t channel, int64_t pixel, auto count) {
        const auto x = load(input(channel, pixel), count), g = load(grad(channel, pixel), count);
        store(grad_input(channel, pixel), input_gradient<kSilu>(affine, pull, x, g), count);
      });
}

// Calls `body(silu, In{}, Other{})` with a constant for the activation, and the element types of
// the input and of `other`.
template <class Body>
void dispatch_group_norm(const GroupNormProblem& args, const Images& other, Body body) {
  dispatch_floating(args.input.dtype, [&](auto in) {
    dispatch_beside<decltype(in)>(other.dtype, [&](auto type) {
      dispatch_silu(args, [&](auto silu) { body(silu, in, type); });
    });
  });
}

void group_norm_forward(const GroupNormForward& args, const GroupTile& tile, GradientSums* sums) {
  dispatch_group_norm(args, args.output, [&](auto silu, auto in, auto out) {
    sums ? measure_group_tile<decltype(in)>(args, tile, sums)
         : apply_group_tile<silu.value, decltype(in), decltype(out)>(args, tile);
  });
}

void group_norm_backward(const GroupNormBackward& args, const GroupTile& tile, GradientSums* sums) {
  dispatch_group_norm(args, args.grad_output, [&](auto silu, auto in, auto grad) {
    sums ? measure_group_tile<silu.value, decltype(in), decltype(grad)>(args, tile, sums)
         : apply_group_tile<silu.value, decltype(in), decltype(grad)>(args, tile);
  });
}
