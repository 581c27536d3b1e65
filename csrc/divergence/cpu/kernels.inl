// The CPU kernel of the KL divergence. It reads a row three times, from the cache after the first.

#include "divergence/terms.inl"

// Returns the largest element of a row. It skips a NaN, which makes the row's sums NaN anyway.
template <class T>
Compute<T> largest_logit(const T* row, int64_t width) {
  Compute<T> largest = -INFINITY;
  Lanes<T> lanes = broadcast(largest);
  int64_t i = 0;
  for (; i + kLanes<T> <= width; i += kLanes<T>) lanes = at_least(lanes, load(row + i, Full{}));
  for (; i < width; ++i) largest = at_least(largest, widen(row[i]));
  for (int lane = 0; lane < kLanes<T>; ++lane) largest = at_least(largest, lanes[lane]);
  return largest;
}

template <class T>
void divergence_of_row(const Divergence& args, int64_t row) {
  using Real = Compute<T>;
  const T* const input = static_cast<const T*>(args.input) + row * args.width;
  const T* const target = static_cast<const T*>(args.target) + row * args.width;
  const Real input_top = largest_logit(input, args.width);
  const Real target_top = largest_logit(target, args.width);
  const auto terms_at = [&](int64_t i, auto count) {
    return divergence_terms(load(input + i, count) - input_top,
                            load(target + i, count) - target_top);
  };
  const auto [input_powers, target_powers, gaps] =
      sum_vectors<Real, 3>(args.width, [&](int64_t i, auto count, Lanes<Real>* sums) {
        const auto terms = terms_at(i, count);
        sums[0] += keep_first(terms.input_power, count);
        sums[1] += keep_first(terms.target_power, count);
        sums[2] += keep_first(terms.gap, count);
      });
  const DivergenceSums<double> sums{input_powers, target_powers, gaps};
  static_cast<Real*>(args.output)[row] = sums.divergence();
  if (!args.grad_input) return;

  T* const grad = static_cast<T*>(args.grad_input) + row * args.width;
  const Real input_share = 1 / input_powers, target_share = 1 / target_powers;
  for_each_vector<T>(args.width, [&](int64_t i, auto count) {
    const auto terms = terms_at(i, count);
    store(grad + i, terms.input_power * input_share - terms.target_power * target_share, count);
  });
}

void divergence(const Divergence& args, int64_t begin, int64_t end) {
  dispatch_floating(args.dtype, [&](auto element) {
    for (int64_t row = begin; row < end; ++row) divergence_of_row<decltype(element)>(args, row);
  });
}
