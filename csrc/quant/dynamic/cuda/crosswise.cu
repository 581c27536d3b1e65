// The CUDA kernel for dynamic schemes whose groups run across memory, as in a transposed tensor. A
// thread keeps its members of a group in registers, and moves them one at a time. Neighbouring
// threads take neighbouring groups, so each access of a warp is contiguous.
#include "quant/dynamic/cuda/passes.cuh"
#include "quant/static/cuda/elementwise.cuh"

namespace torch_ops::cuda {
namespace {

// The `Group` (see passes.cuh) of this kernel. A block holds blockDim.x groups, and each group has
// blockDim.y lanes.
template <class T, int kVecs, Writes kWritesOf>
class CrosswiseGroup {
 public:
  static constexpr Writes kWrites = kWritesOf;
  static constexpr bool kBackward = kWrites == Writes::kGradient;
  TORCH_OPS_DEVICE static constexpr bool is_aligned() { return true; }

  TORCH_OPS_DEVICE explicit CrosswiseGroup(const SchemeCall<T>& call)
      : pass_(call.pass), layout_(call.layout) {
    const int64_t own = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
    exists_ = own < layout_.count;
    start_ = layout_.start_of(smaller(own, layout_.count - 1));
    pdl_wait();
#pragma unroll
    for (int k = 0; k < kVecs; ++k) {
      // The plan gives a thread four Vec8s only if all of them exist. With two, the second one may
      // lie past the end of the group.
      const bool is_within = k != 1 || kVecs > 2 || member(k) < int(layout_.members);
      parts_[k].count = exists_ && is_within ? kVecSize : 0;
      parts_[k].place = place() + member(k);
      parts_[k].x = load(pass_.input, GroupLayout::kInput, is_within ? k : 0);
      if (kBackward) parts_[k].grad = load(pass_.grad, GroupLayout::kGrad, is_within ? k : 0);
    }
  }

  TORCH_OPS_DEVICE int64_t number() const { return start_[GroupLayout::kNumber]; }
  TORCH_OPS_DEVICE int64_t place() const { return start_[GroupLayout::kWritten]; }
  TORCH_OPS_DEVICE bool leads() const { return threadIdx.y == 0 && exists_; }

  // Merges in a fixed order. A kernel may call this only once for each type of value, because no
  // barrier protects the shared memory from a second call.
  template <class Value, class Merge>
  TORCH_OPS_DEVICE Value merge(Value own, Merge merge) const {
    if (blockDim.y == 1) return own;
    __shared__ Value slots[kMaxCrosswiseGroupThreads];
    slots[threadIdx.y * blockDim.x + threadIdx.x] = own;
    __syncthreads();
    own = slots[threadIdx.x];
#pragma unroll 1
    for (int lane = 1; lane < blockDim.y; ++lane) {
      own = merge(own, slots[lane * blockDim.x + threadIdx.x]);
    }
    return own;
  }

  template <class Visit>
  TORCH_OPS_DEVICE void visit(Visit visit) const {
#pragma unroll
    for (const Part<T>& part : parts_) visit(part);
  }

  template <class Make>
  TORCH_OPS_DEVICE void write(Make make) const {
#pragma unroll
    for (int k = 0; k < kVecs; ++k) {
      if (!parts_[k].count) break;
      const Vec8<T> y = make(parts_[k]).values;
      T* first = first_of(static_cast<T*>(pass_.written), GroupLayout::kWritten, k);
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) {
        *after(first, GroupLayout::kWritten, i) = y.packs[i / N].element(i % N);
      }
    }
  }

 private:
  static constexpr int N = Vec8<T>::N;

  TORCH_OPS_DEVICE static int member(int k) { return (threadIdx.y * kVecs + k) * kVecSize; }

  // Returns the address that lies `members` members after `address`, with a single instruction.
  template <class Element>
  TORCH_OPS_DEVICE Element* after(Element* address, GroupLayout::Role role, int members) const {
    const int bytes = int(layout_.steps[role]) * int(sizeof(T));
    Element* later;
    asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(later) : "r"(bytes), "r"(members), "l"(address));
    __builtin_assume(__isGlobal(later));
    return later;
  }

  template <class Element>
  TORCH_OPS_DEVICE Element* first_of(Element* data, GroupLayout::Role role, int k) const {
    return after(data + start_[role], role, member(k));
  }

  TORCH_OPS_DEVICE Vec8<T> load(const void* data, GroupLayout::Role role, int k) const {
    const T* first = first_of(static_cast<const T*>(data), role, k);
    Vec8<T> vec;
    // The incoming gradient is often contiguous along the group even though the input is not. It
    // can then be loaded as packs.
    if (role == GroupLayout::kGrad && layout_.steps[role] == 1 && bytes_into_pack(first) == 0) {
#pragma unroll
      for (int i = 0; i < vec.kPacks; ++i) vec.packs[i] = load_cached<N>(first + i * N);
      return vec;
    }
#pragma unroll
    for (int pack = 0; pack < Vec8<T>::kPacks; ++pack) {
      T elements[N];
#pragma unroll
      for (int i = 0; i < N; ++i) elements[i] = *after(first, role, pack * N + i);
      vec.packs[pack] = Pack<T, N>::of_elements(elements);
    }
    return vec;
  }

  const SchemePass& pass_;
  const GroupLayout& layout_;
  GroupLayout::Start start_;
  bool exists_;
  Part<T> parts_[kVecs];
};

template <class T, class Variant, int kVecs, Writes kWrites>
__global__ void __launch_bounds__(kMaxCrosswiseGroupThreads, 2)
    dynamic_fake_quantize_crosswise(const __grid_constant__ SchemeCall<T> call) {
  CrosswiseGroup<T, kVecs, kWrites> group(call);
  GroupPass<Variant>::run(call, group);
}

template <class T>
bool launch_crosswise(const SchemeCall<T>& call, const Scheme& scheme, CrosswiseGroupPlan plan,
                      Stream stream) {
  return dispatch_variant(scheme, [&](auto variant) {
    using Variant = decltype(variant);
    return dispatch_writes<Variant>(call.pass, [&](auto writes) {
      constexpr Writes kWrites = decltype(writes)::value;
      constexpr int kMany = kWrites == Writes::kGradient ? 2 : 4;
      Launch(ceil_div(call.layout.count, plan.columns), dim3(plan.columns, plan.lanes), stream)
          .run(plan.vecs == 2 ? dynamic_fake_quantize_crosswise<T, Variant, 2, kWrites>
                              : dynamic_fake_quantize_crosswise<T, Variant, kMany, kWrites>,
               call);
      return true;
    });
  });
}

}  // namespace

bool launch_crosswise(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout,
                      Stream stream) {
  const std::optional<CrosswiseGroupPlan> plan = plan_crosswise_groups(pass, layout);
  if (!plan) return false;
  return dispatch_floating(pass.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) < 8)
      return launch_crosswise(SchemeCall<T>(pass, scheme, layout), scheme, *plan, stream);
    return false;
  });
}

}  // namespace torch_ops::cuda
