// The CUDA kernel of the schemes that search for their scales. quant/dynamic/search.inl has the
// search itself.
//
// The kernel is limited by arithmetic. Each thread therefore holds a whole run of 32 elements,
// so that the usual groups of 16 or 32 need no shuffles, and each candidate is computed only once.
#include "quant/dynamic/cuda/passes.cuh"

namespace torch_ops::cuda {

#include "quant/dynamic/search.inl"

namespace {

constexpr int kSearchThreads = 128, kRunVecs = kSearchRun / kVecSize;
static_assert(kRunVecs == 4 && kSearchTotals == kWarpSize, "`sums` adds in this order");

// This is both the `Group` of passes.cuh and that of the search. A block holds blockDim.y groups,
// and the blockDim.x lanes of a group take its runs in turn. If a lane has one run, that stays in
// registers. Otherwise each visit loads the runs again.
template <class T, bool kAligned>
class SearchedGroup {
 public:
  using Real = Compute<T>;
  using V = Wide8<Real>;
  TORCH_OPS_DEVICE static constexpr bool is_aligned() { return kAligned; }

  TORCH_OPS_DEVICE explicit SearchedGroup(const SchemeCall<T>& call)
      : pass_(call.pass), layout_(call.layout) {
    const int64_t own = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
    start_ = layout_.start_of(smaller(own, layout_.count - 1));
    members_ = own < layout_.count ? layout_.members : 0;
    importance_ = pass_.importance.template of_group<Real>(number());
    pdl_wait();
    load(threadIdx.x * kSearchRun);
  }

  TORCH_OPS_DEVICE int64_t number() const { return start_[GroupLayout::kNumber]; }
  TORCH_OPS_DEVICE bool leads() const { return threadIdx.x == 0 && members_ > 0; }

  template <class Value, class Merge>
  TORCH_OPS_DEVICE Value merge(Value own, Merge merge) const {
    return merge_in_warp(own, blockDim.x, merge);
  }

  template <class Visit>
  TORCH_OPS_DEVICE void visit(Visit visit) {
    for_each_run([&](int64_t first) {
#pragma unroll
      for (int k = 0; k < kRunVecs; ++k) {
        const int64_t column = first + k * kVecSize;
        const int64_t place = offset_of(GroupLayout::kWritten, column);
        if (column < members_) visit(Part<T>{x_[k], {}, count_at(column), place});
      }
    });
  }

  template <class Make>
  TORCH_OPS_DEVICE void write(Make make) {
    visit([&](const Part<T>& part) {
      const Vec8<T> values = make(part).values;
      T* const written = static_cast<T*>(pass_.written) + part.place;
      if constexpr (kAligned) {
#pragma unroll
        for (int i = 0; i < Vec8<T>::kPacks; ++i) store(written + i * N, values.packs[i]);
      } else {
        const int64_t step = layout_.steps[GroupLayout::kWritten];
#pragma unroll
        for (int i = 0; i < kVecSize; ++i) {
          if (i < part.count) written[i * step] = values.packs[i / N].element(i % N);
        }
      }
    });
  }

  template <int kSums, class Terms>
  TORCH_OPS_DEVICE Sums<Real, kSums> sums(Terms terms) {
    Sums<Real, kSums> totals{};
    for_each_run([&](int64_t first) {
      // The first half of the run meets the second in two pairs of Vec8s.
      Sums<V, kSums> pairs[2] = {};
#pragma unroll
      for (int k = 0; k < kRunVecs; ++k) {
        const int64_t column = first + k * kVecSize;
        if (column >= members_) break;
        const int count = count_at(column);
        const V x = from_lanes([&](int i) { return i < count ? x_[k][i] : Real{0}; });
        const Sums<V, kSums> more = terms(x, weights_[k]);
#pragma unroll
        for (int n = 0; n < kSums; ++n) {
          pairs[k % 2].of[n] = k < 2 ? more.of[n] : pairs[k % 2].of[n] + more.of[n];
        }
      }
#pragma unroll
      for (int n = 0; n < kSums; ++n) {
        const V v = pairs[0].of[n] + pairs[1].of[n];
        totals.of[n] += ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
      }
    });
    for (int distance = blockDim.x / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (Real& total : totals.of) total += __shfl_xor_sync(kAllLanes, total, distance);
    }
    return totals;
  }

 private:
  static constexpr int N = Vec8<T>::N;

  TORCH_OPS_DEVICE int64_t offset_of(GroupLayout::Role role, int64_t column) const {
    return start_[role] + column * (kAligned ? 1 : layout_.steps[role]);
  }

  // Returns how many of the eight elements from `column` on exist, given that the first does.
  TORCH_OPS_DEVICE int count_at(int64_t column) const {
    return kAligned ? kVecSize : int(smaller(members_ - column, kVecSize));
  }

  template <class Body>
  TORCH_OPS_DEVICE void for_each_run(Body body) {
    const int stride = blockDim.x * kSearchRun;
#pragma unroll 1
    for (int64_t first = threadIdx.x * kSearchRun; first < members_; first += stride) {
      if (members_ > stride) load(first);
      body(first);
    }
  }

  // Loads the run that starts at this column. A Vec8 that is cut short repeats its last element.
  TORCH_OPS_DEVICE void load(int64_t first) {
    const T* const input = static_cast<const T*>(pass_.input);
#pragma unroll
    for (int k = 0; k < kRunVecs; ++k) {
      const int64_t column = first + k * kVecSize;
      if (column >= members_) break;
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
      if (!importance_) {
        weights_[k] = from_lanes([](int) { return Real{1}; });
      } else if constexpr (kAligned) {
        weights_[k] = load_aligned(importance_ + column).widened();
      } else {
        weights_[k] = from_lanes([&](int i) { return importance_[column + min(i, last)]; });
      }
    }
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
  int64_t members_;
  const Real* importance_;
  Vec8<T> x_[kRunVecs];
  V weights_[kRunVecs];
};

template <class T, class Variant, bool kAligned>
__global__ void __launch_bounds__(kSearchThreads)
    dynamic_fake_quantize_search(const __grid_constant__ SchemeCall<T> call) {
  SearchedGroup<T, kAligned> group(call);
  const SchemePass& pass = call.pass;
  const Pair<Compute<T>> range =
      Variant::kIsFloat ? measure<Variant, T>(group) : range_in<T>(group);
  const Codec<T, Variant> codec(call.rules,
                                search<Variant>(pass, call.rules, group.number(), range, group));
  if (pass.writes_codes) {
    write_codes(codec, static_cast<uint8_t*>(pass.written), group);
    if (group.leads()) pass.store_qparams<Variant>(call.rules, group.number(), codec.qparams);
  } else {
    group.write([&](const Part<T>& part) { return fake_quantize(codec, part.x); });
  }
}

template <class T, class Variant>
void launch_search(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout,
                   Stream stream) {
  void (*kernel)(SchemeCall<T>) = dynamic_fake_quantize_search<T, Variant, false>;
  if constexpr (sizeof(T) < 8) {
    if (layout.is_adjacent(GroupLayout::kInput) && layout.is_adjacent(GroupLayout::kWritten) &&
        has_aligned_rows<T>(pass, layout) && is_pack_aligned(pass.importance.data)) {
      kernel = dynamic_fake_quantize_search<T, Variant, true>;
    }
  }
  const int lanes = power_of_two(ceil_div(layout.members, kSearchRun), kSearchTotals);
  const int teams = kSearchThreads / lanes;
  Launch(ceil_div(layout.count, teams), dim3(lanes, teams), stream)
      .run(kernel, SchemeCall<T>(pass, scheme, layout));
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
