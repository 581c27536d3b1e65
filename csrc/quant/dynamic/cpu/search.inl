// The CPU kernel of the schemes that search for their scales. quant/dynamic/search.inl has the
// search itself.

#include "quant/dynamic/search.inl"

// The `Group` of the search: dense elements, and their importances or null.
template <class T>
struct WeightedGroup {
  using Real = Compute<T>;
  using V = Lanes<T>;

  const T* input;
  const Real* importance;
  int64_t size;

  template <int N, class Terms>
  Sums<Real, N> sums(Terms terms) const {
    if (size <= kSearchRun) return sums_of_run<N>(0, terms);
    Sums<Real, N> totals[kSearchTotals] = {};
    for (int64_t run = 0; run * kSearchRun < size; ++run) {
      add(totals[run % kSearchTotals], sums_of_run<N>(run * kSearchRun, terms));
    }
    return add_halves<kSearchTotals>(totals);
  }

 private:
  template <class Value, int N>
  static void add(Sums<Value, N>& total, const Sums<Value, N>& more) {
    for (int i = 0; i < N; ++i) total.of[i] += more.of[i];
  }

  // Adds the second half of the array to the first until one entry is left.
  template <int kCount, class Entry>
  static Entry add_halves(Entry* entries) {
    if constexpr (kCount == 1) {
      return entries[0];
    } else {
#pragma GCC unroll 16
      for (int i = 0; i < kCount / 2; ++i) add(entries[i], entries[i + kCount / 2]);
      return add_halves<kCount / 2>(entries);
    }
  }

  template <int N, class Terms>
  Sums<Real, N> sums_of_run(int64_t first, Terms terms) const {
    constexpr int kVectors = kSearchRun / kLanes<T>;
    const auto terms_at = [&](int64_t i, auto count) {
      const V weights = importance ? load(importance + i, count) : broadcast<Real>(1);
      return terms(load(input + i, count), weights);
    };
    Sums<V, N> vectors[kVectors];
#pragma GCC unroll 4
    for (int k = 0; k < kVectors; ++k) {
      const int64_t i = first + k * kLanes<T>, left = size - i;
      vectors[k] = left >= kLanes<T> ? terms_at(i, Full{})
                   : left > 0        ? terms_at(i, Partial{int(left)})
                                     : Sums<V, N>{};
    }
    const Sums<V, N> lanes = add_halves<kVectors>(vectors);
    Sums<Real, N> found;
    for (int i = 0; i < N; ++i) found.of[i] = sum_lanes<Real, kLanes<T>>(lanes.of[i]);
    return found;
  }
};

// Runs the pass on the groups [begin, end).
template <class Variant, class T>
__attribute__((flatten)) void search_groups(const SchemePass pass, const SchemeRules<T> rules,
                                            const GroupLayout layout, int64_t begin, int64_t end,
                                            T* scratch) {
  using Real = Compute<T>;
  for (int64_t index = begin; index < end; ++index) {
    DenseGroup<T> group(pass, layout, index, scratch);
    const int64_t number = group.number();
    WeightedGroup<T> weighted{group.input, pass.importance.of_group<Real>(number), group.size()};
    const Pair<Real> range =
        Variant::kIsFloat ? group.template measure<Variant>(rules.rule) : group.range();
    const Codec<T, Variant> codec(rules, search<Variant>(pass, rules, number, range, weighted));
    write_group(pass, codec, range, group);
  }
}

void search_pass(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout,
                 int64_t begin, int64_t end, void* scratch) {
  dispatch_floating(pass.dtype, [&](auto element) {
    using T = decltype(element);
    dispatch_variant(scheme, [&](auto variant) {
      using Variant = decltype(variant);
      if constexpr (Variant::kCanSearch) {
        search_groups<Variant>(pass, SchemeRules<T>(scheme, pass.dtype), layout, begin, end,
                               static_cast<T*>(scratch));
      }
      return true;
    });
  });
}
