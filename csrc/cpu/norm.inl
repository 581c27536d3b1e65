// Layer norm, a row at a time. Later passes over a row find it in the cache, and would leave the
// memory bus idle: the last one prefetches the next row.

template <class In>
Moments<Compute<In>> row_moments(const In* input, int64_t width) {
  using Real = Compute<In>;
  const auto [total] = sum_vectors<Real, 1>(
      width, [&](int64_t i, auto count, auto& sums) { sums[0] += load(input + i, count); });
  const Real pivot = total / width;
  const auto [offsets, squares] =
      sum_vectors<Real, 2>(width, [&](int64_t i, auto count, auto& sums) {
        const Lanes<Real> offset = keep_first(load(input + i, count) - pivot, count);
        sums[0] += offset;
        sums[1] = multiply_add(offset, offset, sums[1]);
      });
  return moments_about(pivot, offsets / width, squares / width);
}

template <class Real>
Real inverse_deviation(Real variance, double eps) {
  // An overflowed variance would pass for a constant row.
  return std::isinf(variance) ? NAN : 1 / std::sqrt(variance + eps);
}

template <class Parameter, class Count>
Lanes<Parameter> load_parameter(const Parameter* parameter, int64_t index, Count count,
                                Compute<Parameter> absent) {
  return parameter ? load(parameter + index, count) : broadcast(absent);
}

template <class In, class Out, class Parameter>
__attribute__((flatten)) void norm_forward_rows(const NormForward& args, int64_t begin,
                                                int64_t end) {
  using Real = Compute<In>;
  const int64_t width = args.shape.width;
  const auto* weight = static_cast<const Parameter*>(args.weight);
  const auto* bias = static_cast<const Parameter*>(args.bias);
  for (int64_t row = begin; row < end; ++row) {
    const In* input = static_cast<const In*>(args.input) + row * width;
    Out* output = static_cast<Out*>(args.output) + row * width;
    const Moments<Real> moments = row_moments(input, width);
    if (args.mean) {
      static_cast<Real*>(args.mean)[row] = moments.mean;
      static_cast<Real*>(args.variance)[row] = moments.variance;
    }
    const Lanes<Real> scale = broadcast(inverse_deviation(moments.variance, args.eps));
    const Lanes<Real> shift = -moments.mean_residual * scale;
    for_each_vector<Real>(width, [&](int64_t i, auto count) {
      __builtin_prefetch(input + width + i);
      const Lanes<Real> normal = multiply_add(load(input + i, count) - moments.mean, scale, shift);
      store(output + i,
            multiply_add(normal, load_parameter(weight, i, count, 1),
                         load_parameter(bias, i, count, 0)),
            count);
    });
  }
}

template <class In, class Grad, class Parameter>
__attribute__((flatten)) void norm_backward_rows(const NormBackward& args, int64_t begin,
                                                 int64_t end, Compute<In>* parameter_sums) {
  using Real = Compute<In>;
  const int64_t width = args.shape.width;
  const auto* weight = static_cast<const Parameter*>(args.weight);
  Real* weight_sums = args.grad_weight ? parameter_sums : nullptr;
  Real* bias_sums = args.grad_bias ? parameter_sums + width : nullptr;
  for (int64_t row = begin; row < end; ++row) {
    const In* input = static_cast<const In*>(args.input) + row * width;
    const Grad* grad = static_cast<const Grad*>(args.grad_output) + row * width;
    const Real mean = static_cast<const Real*>(args.mean)[row];
    const Real scale = inverse_deviation(static_cast<const Real*>(args.variance)[row], args.eps);
    In* grad_input = args.grad_input ? static_cast<In*>(args.grad_input) + row * width : nullptr;
    const auto normalize = [&](int64_t i, auto count) {
      return keep_first((load(input + i, count) - mean) * scale, count);
    };

    std::array<double, 2> totals{};
    if (grad_input) {
      totals = sum_vectors<Real, 2>(width, [&](int64_t i, auto count, auto& sums) {
        const Lanes<Real> scaled = load(grad + i, count) * load_parameter(weight, i, count, 1);
        sums[0] += scaled;
        sums[1] = multiply_add(scaled, normalize(i, count), sums[1]);
      });
    }
    const Real offset = totals[0] / width;
    const Lanes<Real> slope = broadcast<Real>(-totals[1] / width);
    for_each_vector<Real>(width, [&](int64_t i, auto count) {
      __builtin_prefetch(input + width + i);
      __builtin_prefetch(grad + width + i);
      const Lanes<Real> g = load(grad + i, count), normal = normalize(i, count);
      if (grad_input) {
        const Lanes<Real> scaled = g * load_parameter(weight, i, count, 1);
        store(grad_input + i, multiply_add(normal, slope, scaled - offset) * scale, count);
      }
      if (weight_sums)
        store(weight_sums + i, multiply_add(g, normal, load(weight_sums + i, count)), count);
      if (bias_sums) store(bias_sums + i, load(bias_sums + i, count) + g, count);
    });
  }
}

void norm_forward(const NormForward& args, int64_t begin, int64_t end) {
  dispatch_norm(args.shape, [&](auto in, auto out, auto parameter) {
    norm_forward_rows<decltype(in), decltype(out), decltype(parameter)>(args, begin, end);
  });
}

void norm_backward(const NormBackward& args, int64_t begin, int64_t end, void* sums) {
  dispatch_norm(args.shape, [&](auto in, auto grad, auto parameter) {
    norm_backward_rows<decltype(in), decltype(grad), decltype(parameter)>(
        args, begin, end, static_cast<Compute<decltype(in)>*>(sums));
  });
}
