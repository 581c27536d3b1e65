// The CUDA kernel of the schemes that search for their scales. quant/dynamic/search.inl has the
// search itself.
//
// The kernel is limited by arithmetic. Each thread therefore holds a whole run of 32 elements,
// so that the usual groups of 16 or 32 need no shuffles, and a group's scales are computed only
// once.
#include "quant/dynamic/cuda/passes.cuh"

namespace torch_ops::cuda {

#include "quant/dynamic/search.inl"

namespace {

constexpr int kSearchThreads = 128;
static_assert(kSearchChains == 4 && kSearchTotals == kWarpSize, "`sums` adds in this order");

// What a kernel knows about its groups at compile time. The last two kinds are dense, which
// makes them aligned too.
enum class Groups {
  kAny,
  kOneRun,     // each is exactly one run, with any strides, as in a transposed weight
  kAligned,    // they consist of whole and aligned Vec8s
  kWholeRuns,  // they follow each other in memory, and each lane has exactly one run
  kHalfRun,    // they follow each other in memory, and each has half a run
};

// The importances of a run, for a call that has none.
template <class Real>
struct alignas(kPackBytes) Ones {
  Real values[kSearchRun] = {};
  constexpr Ones() {
    for (Real& value : values) value = 1;
  }
};
template <class Real>
__device__ const Ones<Real> kOnes{};

// Returns whether the scale is an ordinary number of type T, and the codes are few enough for a
// Narrow8.
template <class T, class Variant>
TORCH_OPS_DEVICE bool fits_half2(const Codec<T, Variant>& codec) {
  const SchemeRules<T>& rules = codec.rules;
  const bool has_few_codes = rules.quant_max - rules.quant_min < Narrow8<T>::kShift / 3;
  return rules.rounds_products & has_few_codes & codec.by_scale.by.can_divide();
}

// Rounds bfloat16 elements to integers where `fits_half2` holds. It gives the bits of
// `fake_quantize` with fewer instructions. A quotient of two such numbers is never close to a tie
// between two others, so multiplying by the reciprocal is accurate enough.
template <class T, class Variant>
TORCH_OPS_DEVICE Vec8<T> round_with_half2(const Codec<T, Variant>& codec, const Vec8<T>& x) {
  const Narrow8<T> units{Vec8<T>::of(x.widened() * codec.by_scale.by.inverse_scale).packs[0]};
  const Narrow8<T> clipped = at_most(at_least(units, codec.rules.quant_min), codec.rules.quant_max);
  return {codec.decode(round_to_level(clipped)).pack};
}

// This is both the `Group` of passes.cuh and that of the search. A block holds blockDim.y groups,
// and the blockDim.x lanes of a group take its runs in turn. If a lane has one run, that stays in
// registers. Otherwise each visit loads the runs again.
template <class T, Groups kGroups>
class SearchedGroup {
 public:
  using Real = Compute<T>;
  using V = Wide8<Real>;
  static constexpr bool kAligned = kGroups >= Groups::kAligned;
  static constexpr bool kDense = kGroups >= Groups::kWholeRuns;
  // Whether each lane has the same number of whole Vec8s, which stay in its registers.
  static constexpr bool kIsFixed = kDense || kGroups == Groups::kOneRun;
  TORCH_OPS_DEVICE static constexpr bool is_aligned() { return kAligned; }

  TORCH_OPS_DEVICE SearchedGroup(const SchemeCall<T>& call, int64_t teams)
      : pass_(call.pass), layout_(call.layout) {
    const int64_t own = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
    const int64_t index = smaller(own, layout_.count - 1);
    exists_ = own < teams;
    start_ = start_of(index);
    importance_ = pass_.importance.template of_group<Real>(number());
    pdl_wait();
    load(first_column());
  }

  // Moves on by `teams` groups, and returns false if there is no such group. The importances stay.
  TORCH_OPS_DEVICE bool advance(int64_t teams) {
    if (kGroups != Groups::kHalfRun || number() + teams >= layout_.count) return false;
    start_ = start_of(number() + teams);
    load_elements(0);
    return true;
  }

  TORCH_OPS_DEVICE int64_t number() const { return start_[GroupLayout::kNumber]; }
  TORCH_OPS_DEVICE bool leads() const { return threadIdx.x == 0 && exists_; }
  TORCH_OPS_DEVICE bool exists() const { return exists_; }

  template <class Value, class Merge>
  TORCH_OPS_DEVICE Value merge(Value own, Merge merge) const {
    return merge_in_warp(own, lanes(), merge);
  }

  template <class Visit>
  TORCH_OPS_DEVICE void visit(Visit visit) {
    for_each_run([&](int64_t first) {
      for_each_vec(first, [&](int k, int64_t column) {
        visit(Part<T>{x_[k], {}, count_at(column), offset_of(GroupLayout::kWritten, column)});
      });
    });
  }

  // Writes the values of `codec`. A fixed group still has them from `compare`, and `which` says
  // whether they are those of its second codec.
  template <class Variant>
  TORCH_OPS_DEVICE void write(const Codec<T, Variant>& codec, bool which) {
    for_each_run([&](int64_t first) {
      for_each_vec(first, [&](int k, int64_t column) {
        const Vec8<T> values = kIsFixed ? kept(which, k) : fake_quantize(codec, x_[k]).values;
        T* const written =
            static_cast<T*>(pass_.written) + offset_of(GroupLayout::kWritten, column);
        if constexpr (kAligned) {
#pragma unroll
          for (int i = 0; i < Vec8<T>::kPacks; ++i) store(written + i * N, values.packs[i]);
        } else {
          const int64_t step = layout_.steps[GroupLayout::kWritten];
#pragma unroll
          for (int i = 0; i < kVecSize; ++i) {
            if (i < count_at(column)) written[i * step] = values.packs[i / N].element(i % N);
          }
        }
      });
    });
  }

  template <int kSums, class Terms>
  TORCH_OPS_DEVICE Sums<Real, kSums> sums(Terms terms) {
    Sums<Real, kSums> totals{};
    for_each_run([&](int64_t first) {
      Real chains[kSums][kSearchChains] = {};
      for_each_vec(first, [&](int k, int64_t column) {
        const Vec8<T> x = kAligned || kIsFixed ? x_[k] : zero_padded(x_[k], count_at(column));
        terms(Slice{x.widened(), weights_[k], x, outputs_[k], chains});
      });
#pragma unroll
      for (int n = 0; n < kSums; ++n) {
        const Real sum = (chains[n][0] + chains[n][2]) + (chains[n][1] + chains[n][3]);
        totals.of[n] = kIsFixed ? sum : totals.of[n] + sum;
      }
    });
#pragma unroll 1
    for (int distance = lanes() / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (Real& total : totals.of) total += __shfl_xor_sync(kAllLanes, total, distance);
    }
    return totals;
  }

  template <class Variant, class Terms>
  TORCH_OPS_DEVICE Real compare(const Codec<T, Variant>& first, const Codec<T, Variant>& second,
                                Terms terms) {
    const auto with = [&](auto round_first, auto round_second) {
      const auto both = [&](const Slice& slice) {
        slice.outputs[0] = round_first(slice.stored);
        slice.outputs[1] = round_second(slice.stored);
        terms(slice, slice.outputs[0].widened(), slice.outputs[1].widened());
      };
      return sums<1>(both).of[0];
    };
#if __CUDA_ARCH__ >= 900
    if constexpr (kIsFixed && std::is_same_v<T, BFloat16> && !Variant::kIsFloat) {
      if (__all_sync(kAllLanes, fits_half2(first) & fits_half2(second))) {
        return with([&](const Vec8<T>& x) { return round_with_half2(first, x); },
                    [&](const Vec8<T>& x) { return round_with_half2(second, x); });
      }
    }
#endif
    return with([&](const Vec8<T>& x) { return fake_quantize(first, x).values; },
                [&](const Vec8<T>& x) { return fake_quantize(second, x).values; });
  }

 private:
  static constexpr int N = Vec8<T>::N;
  static constexpr int kVecs = kSearchRun / kVecSize / (kGroups == Groups::kHalfRun ? 2 : 1);

  struct Slice {
    V x, importance;
    Vec8<T> stored;    // `x` in its stored type
    Vec8<T>* outputs;  // where `compare` keeps its two outputs
    Real (*chains)[kSearchChains];

    TORCH_OPS_DEVICE void add(int n, V terms) const { add_exact_product(n, terms, V{} + Real{1}); }

    TORCH_OPS_DEVICE void add_exact_product(int n, V a, V b) const {
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) {
        chains[n][i % kSearchChains] = fma(a[i], b[i], chains[n][i % kSearchChains]);
      }
    }
  };

  TORCH_OPS_DEVICE static int lanes() {
    return kGroups == Groups::kHalfRun || kGroups == Groups::kOneRun ? 1 : blockDim.x;
  }
  TORCH_OPS_DEVICE static int first_column() { return lanes() == 1 ? 0 : threadIdx.x * kSearchRun; }

  TORCH_OPS_DEVICE GroupLayout::Start start_of(int64_t index) const {
    const int64_t offset = index * (lanes() * kVecs * kVecSize);
    return kDense ? GroupLayout::Start{{offset, 0, offset, index}} : layout_.start_of(index);
  }

  TORCH_OPS_DEVICE int64_t offset_of(GroupLayout::Role role, int64_t column) const {
    return start_[role] + column * (kAligned ? 1 : layout_.steps[role]);
  }

  // Returns how many of the eight elements from `column` on exist, given that the first does.
  TORCH_OPS_DEVICE int count_at(int64_t column) const {
    return kAligned || kIsFixed ? kVecSize : int(smaller(layout_.members - column, kVecSize));
  }

  TORCH_OPS_DEVICE static Vec8<T> zero_padded(Vec8<T> x, int count) {
#pragma unroll
    for (int i = 0; i < Vec8<T>::kPacks; ++i) x.packs[i] = x.packs[i].within(0, count - i * N);
    return x;
  }

  // Selects word by word, because an index that is not constant would move `outputs_` to memory.
  TORCH_OPS_DEVICE Vec8<T> kept(bool which, int k) const {
    Vec8<T> values;
#pragma unroll
    for (int pack = 0; pack < Vec8<T>::kPacks; ++pack) {
#pragma unroll
      for (int i = 0; i < Pack<T, N>::kWords; ++i) {
        const uint32_t first = outputs_[k][0].packs[pack].words[i];
        const uint32_t second = outputs_[k][1].packs[pack].words[i];
        values.packs[pack].words[i] = which ? second : first;
      }
    }
    return values;
  }

  // Calls `body` with the first column of each of the lane's runs, while that run is in registers.
  template <class Body>
  TORCH_OPS_DEVICE void for_each_run(Body body) {
    if constexpr (kIsFixed) {
      body(first_column());
    } else {
      const int stride = lanes() * kSearchRun;
#pragma unroll 1
      for (int64_t first = first_column(); first < layout_.members; first += stride) {
        if (layout_.members > stride) load(first);
        body(first);
      }
    }
  }

  // Calls `body` with the number and the first column of each Vec8 that a run has.
  template <class Body>
  TORCH_OPS_DEVICE void for_each_vec(int64_t first, Body body) const {
#pragma unroll
    for (int k = 0; k < kVecs; ++k) {
      const int64_t column = first + k * kVecSize;
      if (!kIsFixed && column >= layout_.members) break;
      body(k, column);
    }
  }

  // Loads the run that starts at this column. A Vec8 that is cut short repeats its last element.
  TORCH_OPS_DEVICE void load(int64_t first) {
    load_elements(first);
    load_importances(first);
  }

  TORCH_OPS_DEVICE void load_elements(int64_t first) {
    const T* const input = static_cast<const T*>(pass_.input);
    for_each_vec(first, [&](int k, int64_t column) {
      const int last = count_at(column) - 1;
      if constexpr (kAligned) {
        x_[k] = load_aligned(input + offset_of(GroupLayout::kInput, column));
      } else {
#pragma unroll
        for (int pack = 0; pack < Vec8<T>::kPacks; ++pack) {
          T elements[N];
#pragma unroll
          for (int i = 0; i < N; ++i) {
            elements[i] = input[offset_of(GroupLayout::kInput, column + min(pack * N + i, last))];
          }
          x_[k].packs[pack] = Pack<T, N>::of_elements(elements);
        }
      }
    });
  }

  TORCH_OPS_DEVICE void load_importances(int64_t first) {
    const Real* const weights = importance_ ? importance_ + first : kOnes<Real>.values;
    for_each_vec(first, [&](int k, int64_t column) {
      const int last = count_at(column) - 1;
      if constexpr (kAligned || kIsFixed) {
        weights_[k] = load_aligned(weights + k * kVecSize).widened();
      } else {
        weights_[k] = from_lanes([&](int i) { return weights[k * kVecSize + min(i, last)]; });
      }
    });
  }

  // A thread's next load takes the other half of the same memory sector, so these use the L1 cache.
  template <class Element>
  TORCH_OPS_DEVICE static Vec8<Element> load_aligned(const Element* address) {
    Vec8<Element> vec;
#pragma unroll
    for (int i = 0; i < Vec8<Element>::kPacks; ++i) {
      const uint4 words = reinterpret_cast<const uint4*>(address)[i];
      memcpy(vec.packs[i].words, &words, sizeof(words));
    }
    return vec;
  }

  const SchemePass& pass_;
  const GroupLayout& layout_;
  GroupLayout::Start start_;
  // A thread beyond the last team searches too, so that it joins every shuffle, but writes nothing.
  bool exists_;
  const Real* importance_;
  Vec8<T> x_[kVecs], outputs_[kVecs][2];
  V weights_[kVecs];
};

template <class T, class Variant, Groups kGroups>
__global__ void __launch_bounds__(kSearchThreads)
    dynamic_fake_quantize_search(const __grid_constant__ SchemeCall<T> call, int64_t teams) {
  using Real = Compute<T>;
  SearchedGroup<T, kGroups> group(call, teams);
  const SchemePass& pass = call.pass;
  const SchemeRules<T>& rules = call.rules;
  const Pair<Real> whole = global_range<Variant>(pass, rules, group.number());
  do {
    const Pair<Real> range = Variant::kIsFloat ? measure<Variant, T>(group) : range_in<T>(group);
    const GroupQParams<Real> plain = rules.template qparams<Variant>(range, whole);
    const GroupQParams<Real> challenger = challenger_of<Variant>(rules, plain, range, group);
    const bool wins = improves<T, Variant>({rules, plain}, {rules, challenger}, group);
    if (!group.exists()) return;
    const GroupQParams<Real> best = wins ? challenger : plain;
    if (pass.writes_codes) {
      write_codes(Codec<T, Variant>(rules, best), static_cast<uint8_t*>(pass.written), group);
      if (group.leads()) pass.store_qparams<Variant>(rules, group.number(), best);
    } else {
      group.write(Codec<T, Variant>(rules, best), wins);
    }
  } while (group.advance(teams));
}

// Returns how many threads share the groups of a kHalfRun kernel. For so short a group, it takes
// long to find the importances and the global scale. In a large tensor a thread therefore takes
// several groups that have both in common, which lie a whole number of rows apart.
int64_t half_run_teams(const SchemePass& pass, int64_t groups) {
  constexpr int64_t kLeastTeams = 1 << 17, kMostRounds = 4;
  const Importance& importance = pass.importance;
  const bool has_many_sets = importance.data && importance.groups_per_set.divisor() < groups;
  if (has_many_sets || pass.has_many_amaxes || groups < kLeastTeams) return groups;
  const int64_t rounds = smaller(groups / kLeastTeams, kMostRounds);
  return round_up(ceil_div(groups, rounds),
                  importance.data ? importance.groups_per_row.divisor() : 1);
}

// Launches the most special kernel that takes the call. NVFP4 has groups of 16, MX has groups of
// 32, and only integers have other sizes, so the other combinations are not built.
template <class T, class Variant>
void launch_search(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout,
                   Stream stream) {
  const int lanes = power_of_two(ceil_div(layout.members, kSearchRun), kSearchTotals);
  const auto run = [&](void (*kernel)(SchemeCall<T>, int64_t), int64_t teams) {
    const int in_block = kSearchThreads / lanes;
    Launch(ceil_div(teams, in_block), dim3(lanes, in_block), stream)
        .run(kernel, SchemeCall<T>(pass, scheme, layout), teams);
  };
  if constexpr (sizeof(T) < 8) {
    const bool is_aligned =
        layout.is_adjacent(GroupLayout::kInput) && layout.is_adjacent(GroupLayout::kWritten) &&
        has_aligned_rows<T>(pass, layout) && is_pack_aligned(pass.importance.data);
    const auto has_step = [&](GroupLayout::Role role, int64_t step) {
      return layout.origin[role] == 0 && layout.starts.has_step(role, step);
    };
    const bool is_dense = is_aligned && has_step(GroupLayout::kInput, layout.members) &&
                          has_step(GroupLayout::kWritten, layout.members) &&
                          has_step(GroupLayout::kNumber, 1);
    if constexpr (Variant::kIsFloat) {
      if (is_dense && layout.members == kSearchRun / 2) {
        return run(dynamic_fake_quantize_search<T, Variant, Groups::kHalfRun>,
                   half_run_teams(pass, layout.count));
      }
    }
    if constexpr (!std::is_same_v<Variant, FloatVariant>) {
      if (is_dense && layout.members == lanes * kSearchRun) {
        return run(dynamic_fake_quantize_search<T, Variant, Groups::kWholeRuns>, layout.count);
      }
      if (!is_aligned && layout.members == kSearchRun && is_pack_aligned(pass.importance.data)) {
        return run(dynamic_fake_quantize_search<T, Variant, Groups::kOneRun>, layout.count);
      }
    }
    if (is_aligned) {
      return run(dynamic_fake_quantize_search<T, Variant, Groups::kAligned>, layout.count);
    }
  }
  run(dynamic_fake_quantize_search<T, Variant, Groups::kAny>, layout.count);
}

}  // namespace

void launch_search(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout,
                   Stream stream) {
  dispatch_floating(pass.dtype, [&](auto element) {
    dispatch_variant(scheme, [&](auto variant) {
      using Variant = decltype(variant);
      if constexpr (Variant::kCanSearch) {
        launch_search<decltype(element), Variant>(pass, scheme, layout, stream);
      }
      return true;
    });
  });
}

}  // namespace torch_ops::cuda
