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
    Sums<Real, N> totals[kSearchTotals];
    const int count = power_of_two(ceil_div(size, kSearchRun), kSearchTotals);
    std::fill_n(totals, count, Sums<Real, N>{});
    for (int64_t run = 0; run * kSearchRun < size; ++run) {
      add(totals[run % kSearchTotals], sums_of_run<N>(run * kSearchRun, terms));
    }
    for (int half = count / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) add(totals[i], totals[i + half]);
    }
    return totals[0];
  }

  template <class Variant, class Terms>
  Real compare(const Codec<T, Variant>& first, const Codec<T, Variant>& second, Terms terms) const {
    const auto output = [&](const Codec<T, Variant>& codec, V x) {
      return round_lanes_to<T>(codec.decode(codec.encode(x).levels));
    };
    const auto both = [&](Slice slice) {
      terms(slice, output(first, slice.x), output(second, slice.x));
    };
    return sums<1>(both).of[0];
  }

 private:
  // A run's chains fill one `Piece`, or two if a vector has fewer lanes than there are chains.
  static constexpr int kPieceLanes = std::min(kLanes<T>, kSearchChains);
  static constexpr int kPieces = kSearchChains / kPieceLanes;
  using Piece = Vector<Real, kPieceLanes>;

  struct Slice {
    V x, importance;
    Piece* chains;  // one for each sum

    void add(int n, V terms) const {
      Piece pieces[kLanes<T> / kPieceLanes];
      memcpy(pieces, &terms, sizeof(terms));
      for (Piece piece : pieces) chains[n] += piece;
    }

    void add_exact_product(int n, V a, V b) const { add(n, a * b); }
  };

  template <int N>
  static void add(Sums<Real, N>& total, const Sums<Real, N>& more) {
    for (int n = 0; n < N; ++n) total.of[n] += more.of[n];
  }

  template <int N, class Terms>
  Sums<Real, N> sums_of_run(int64_t first, Terms terms) const {
    Piece chains[kPieces][N] = {};
    for_each_vector<T>(smaller(size - first, kSearchRun), [&](int64_t i, auto count) {
      const V weights = importance ? load(importance + first + i, count) : broadcast<Real>(1);
      terms(Slice{load(input + first + i, count), weights, chains[i / kPieceLanes % kPieces]});
    });
    Sums<Real, N> found;
    TORCH_OPS_UNROLL
    for (int n = 0; n < N; ++n) {
      if constexpr (kPieces == 2) chains[0][n] += chains[1][n];
      found.of[n] = sum_lanes<Real, kPieceLanes>(chains[0][n]);
    }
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
    const Pair<Real> whole = global_range<Variant>(pass, rules, number);
    const GroupQParams<Real> plain = rules.template qparams<Variant>(range, whole);
    const GroupQParams<Real> challenger = challenger_of<Variant>(rules, plain, range, weighted);
    const bool wins = improves<T, Variant>({rules, plain}, {rules, challenger}, weighted);
    write_group(pass, Codec<T, Variant>(rules, wins ? challenger : plain), range, group);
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
