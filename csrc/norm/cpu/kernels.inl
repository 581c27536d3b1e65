// The CPU kernels of the plain layer norm and RMS norm, which process a tile one row at a time.
// Only the first pass over a row reads from memory, and the later ones find it in the cache. The
// last pass therefore prefetches the next row, to keep memory busy.

#include "norm/activation.inl"
#include "norm/arithmetic.inl"

template <class In>
Moments<Compute<In>> row_moments(const In* input, int64_t width, bool centered) {
  using Real = Compute<In>;
  if (!centered) {
    const auto [squares] = sum_vectors<Real, 1>(width, [&](int64_t i, auto count, auto& sums) {
      const Lanes<Real> x = load(input + i, count);
      sums[0] = multiply_add(x, x, sums[0]);
    });
    return {0, 0, static_cast<Real>(squares / width)};
  }
  const auto [total] = sum_vectors<Real, 1>(
      width, [&](int64_t i, auto count, auto& sums) { sums[0] += load(input + i, count); });
  const Real pivot = total / width;
  const auto [offsets, squares] =
      sum_vectors<Real, 2>(width, [&](int64_t i, auto count, auto& sums) {
        add_offset(sums, keep_first(load(input + i, count) - pivot, count));
      });
  return moments_about(pivot, offsets / width, squares / width);
}

template <class Real>
Real rstd_of(Real variance, double eps) {
  // If the variance has overflowed, an rstd of 0 would give zeros that look like a valid result. So
  // this returns NaN instead.
  return std::isinf(variance) ? NAN : 1 / std::sqrt(variance + eps);
}

// Reads a weight or a bias from element `first` on, and adds `offset` to it. If the call has no
// such parameter, every element reads as `absent`.
template <class Parameter>
class TileParameter {
 public:
  using Real = Compute<Parameter>;

  TileParameter(const void* data, int64_t first, Real absent, Real offset = 0)
      : data_(data ? static_cast<const Parameter*>(data) + first : nullptr),
        constant_(broadcast(data ? offset : absent)) {}

  template <class Count>
  Lanes<Real> at(int64_t index, Count count) const {
    return data_ ? load(data_ + index, count) + constant_ : constant_;
  }

 private:
  const Parameter* data_;
  Lanes<Real> constant_;
};

template <class Parameter, class Args>
TileParameter<Parameter> weight_of(const Args& args, const NormTile<Args>& tile, int64_t row) {
  const int64_t set = args.sets.of_row(tile.moments_offset(row));
  return {args.weight, set * args.sets.weight_pitch + tile.first_column, 1,
          Compute<Parameter>(args.weight_offset)};
}

template <class In, class Addend>
__attribute__((flatten, noinline)) void add_row(const In* input, const Addend* addend, In* summed,
                                                int64_t width) {
  for_each_vector<Compute<In>>(width, [&](int64_t i, auto count) {
    store(summed + i, load(input + i, count) + load(addend + i, count), count);
  });
}

template <class In, class Out, class Parameter>
__attribute__((flatten)) void norm_forward_tile(const NormForward& args,
                                                const NormTile<NormForward>& tile, NormSteps steps,
                                                Moments<Compute<In>>* moments) {
  using Real = Compute<In>;
  const int64_t width = tile.columns;
  const NormTensor& addend = args.tensors[NormForward::kAddend];
  const int source = addend ? NormForward::kSummed : NormForward::kInput;
  for (int64_t row = 0; row < tile.rows; ++row) {
    In* input = tile.row<In>(source, row);
    if (steps.measure && addend) {
      dispatch_addend<In>(addend.dtype, [&](auto type) {
        add_row(tile.row<In>(NormForward::kInput, row),
                tile.row<decltype(type)>(NormForward::kAddend, row), input, width);
      });
    }
    if (steps.measure) moments[row] = row_moments(input, width, args.centered);
    if (!steps.apply) continue;

    const int64_t set = args.sets.of_row(tile.moments_offset(row));
    const TileParameter<Parameter> weight = weight_of<Parameter>(args, tile, row),
                                   bias(args.bias, set * args.sets.bias_pitch + tile.first_column,
                                        0);
    const auto normalize =
        Normalizer<Real>::of(moments[row], rstd_of(moments[row].variance, args.eps));
    const In* next = tile.row<In>(steps.measure ? NormForward::kInput : source, row + 1);
    Out* output = tile.row<Out>(NormForward::kOutput, row);
    for_each_vector<Real>(width, [&](int64_t i, auto count) {
      __builtin_prefetch(next + i);
      const Lanes<Real> normal = normalize(load(input + i, count));
      store(output + i, affine(normal, weight.at(i, count), bias.at(i, count)), count);
    });
  }
}

// Accumulates a parameter's gradient over the rows of a tile. Up to eight rows are summed in
// `recent` before they are added to `totals`, which limits the rounding error.
template <class Real>
class ColumnSums {
 public:
  ColumnSums(Real* totals, Real* recent) : totals_(totals), recent_(recent) {}

  void start_row(int64_t row, int64_t rows) {
    constexpr int kRecentRows = 8;
    opens_ = row % kRecentRows == 0;
    closes_ = (row + 1) % kRecentRows == 0 || row + 1 == rows;
  }

  template <class Count>
  void add(int64_t index, Count count, Lanes<Real> term) const {
    if (!opens_) term += load(recent_ + index, count);
    if (closes_) term += load(totals_ + index, count);
    store((closes_ ? totals_ : recent_) + index, term, count);
  }

 private:
  Real *totals_, *recent_;
  bool opens_ = true, closes_ = true;
};

template <class In, class Grad, class Parameter>
__attribute__((flatten)) void norm_backward_tile(const NormBackward& args,
                                                 const NormTile<NormBackward>& tile,
                                                 NormSteps steps, GradientSums* row_sums,
                                                 ParameterSums sums) {
  using Real = Compute<In>;
  const int64_t width = tile.columns;
  const bool sums_weight = args.grad_weight, sums_bias = args.grad_bias;
  Real* totals = static_cast<Real*>(sums.totals) + tile.first_column;
  ColumnSums<Real> weight_sums(totals, static_cast<Real*>(sums.recent)),
      bias_sums(totals + args.width, static_cast<Real*>(sums.recent) + width);
  const bool writes = bool(args.tensors[NormBackward::kGradInput]);
  const bool adds = bool(args.tensors[NormBackward::kGradSummed]);
  for (int64_t row = 0; row < tile.rows; ++row) {
    const In* input = tile.row<In>(NormBackward::kInput, row);
    const Grad* grad = tile.row<Grad>(NormBackward::kGradOutput, row);
    const TileParameter<Parameter> weight = weight_of<Parameter>(args, tile, row);
    const Moments<Real> moments = saved_moments<Real>(args, tile.moments_offset(row));
    const Real rstd = rstd_of(moments.variance, args.eps);
    const auto normalize = [&](int64_t i, auto count) {
      return keep_first(renormalize(load(input + i, count), moments.mean, rstd), count);
    };

    if (steps.measure && writes) {
      row_sums[row] = sum_vectors<Real, 2>(width, [&](int64_t i, auto count, auto& lanes) {
        add_gradient_terms(lanes, load(grad + i, count) * weight.at(i, count), normalize(i, count));
      });
    }
    if (!steps.apply) continue;

    weight_sums.start_row(row, tile.rows);
    bias_sums.start_row(row, tile.rows);
    const GradientSums row_totals = writes ? row_sums[row] : GradientSums{};
    const RowGradient<Real> row_gradient{Real(args.centered ? row_totals[0] / args.width : 0),
                                         Real(row_totals[1] / args.width)};
    const In* next_input = tile.row<In>(NormBackward::kInput, row + 1);
    const Grad* next_grad = tile.row<Grad>(NormBackward::kGradOutput, row + 1);
    const In* grad_summed = tile.row<In>(NormBackward::kGradSummed, row);
    In* grad_input = tile.row<In>(NormBackward::kGradInput, row);
    for_each_vector<Real>(width, [&](int64_t i, auto count) {
      __builtin_prefetch(next_input + i);
      __builtin_prefetch(next_grad + i);
      const Lanes<Real> g = load(grad + i, count), normal = normalize(i, count);
      if (writes) {
        Lanes<Real> gradient = row_gradient(g * weight.at(i, count), normal) * rstd;
        if (adds) gradient += load(grad_summed + i, count);
        store(grad_input + i, gradient, count);
      }
      if (sums_weight) weight_sums.add(i, count, g * normal);
      if (sums_bias) bias_sums.add(i, count, g);
    });
    for_each_input_gradient<In>(args, [&](auto type, auto tensor) {
      if constexpr (tensor.value == NormBackward::kGradAddend) {
        auto* copy = tile.row<decltype(type)>(tensor, row);
        for_each_vector<Real>(width, [&](int64_t i, auto count) {
          store(copy + i, load(grad_input + i, count), count);
        });
      }
    });
  }
}

// These two dispatch on the dtypes of a call. fusions.inl has the entry points that call them.
__attribute__((noinline)) void plain_forward(const NormForward& args,
                                             const NormTile<NormForward>& tile, NormSteps steps,
                                             void* moments) {
  dispatch_norm_with_parameter(args, NormForward::kOutput, [&](auto in, auto out, auto parameter) {
    norm_forward_tile<decltype(in), decltype(out), decltype(parameter)>(
        args, tile, steps, static_cast<Moments<Compute<decltype(in)>>*>(moments));
  });
}

__attribute__((noinline)) void plain_backward(const NormBackward& args,
                                              const NormTile<NormBackward>& tile, NormSteps steps,
                                              GradientSums* row_sums, ParameterSums sums) {
  dispatch_norm_with_parameter(
      args, NormBackward::kGradOutput, [&](auto in, auto grad, auto parameter) {
        norm_backward_tile<decltype(in), decltype(grad), decltype(parameter)>(args, tile, steps,
                                                                              row_sums, sums);
      });
}
