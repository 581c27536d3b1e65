// The CPU kernels of the elementwise ops, which process a tile one row at a time.

#include "elementwise/activations.inl"

// A row of a tensor that has either the call's dtype T or float32. The choice is a branch that the
// processor always predicts, and it saves compiling a kernel for each combination of dtypes.
template <class T>
class MixedRow {
 public:
  template <class Args>
  MixedRow(const Args& args, const ElementwiseTile& tile, int tensor, int64_t row)
      : first_(tile.row<char>(tensor, row)),
        is_float_(args.tensors[tensor].dtype == DType::kFloat32) {}

  template <class Count>
  Lanes<T> get(int64_t column, Count count) const {
    if constexpr (sizeof(T) == 2) {
      if (is_float_) return load(reinterpret_cast<const float*>(first_) + column, count);
    }
    return load(reinterpret_cast<const T*>(first_) + column, count);
  }

  template <class Count>
  void set(int64_t column, Lanes<T> values, Count count) const {
    if constexpr (sizeof(T) == 2) {
      if (is_float_) return store(reinterpret_cast<float*>(first_) + column, values, count);
    }
    store(reinterpret_cast<T*>(first_) + column, values, count);
  }

 private:
  char* first_;
  bool is_float_;
};

// An activation is a long chain of dependent instructions, and the processor does not look far
// enough ahead to overlap several. The forward pass therefore takes four vectors at a time. On x86,
// GCC interleaves their instructions only if it is asked to.
#ifdef __clang__
#define TORCH_OPS_INTERLEAVED
#else
#define TORCH_OPS_INTERLEAVED \
  __attribute__((noinline, optimize("schedule-insns", "fp-contract=off")))
#endif

template <GateActivation kActivation, class T>
TORCH_OPS_INTERLEAVED
    __attribute__((flatten)) void act_and_mul_rows(const ActAndMul&, const ElementwiseTile& tile) {
  using A = ActAndMul;
  constexpr int kVectors = 4, kStep = kVectors * kLanes<T>;
  const int64_t grouped = tile.columns / kStep * kStep;
  for (int64_t row = 0; row < tile.rows; ++row) {
    const T *gate = tile.row<T>(A::kGate, row), *up = tile.row<T>(A::kUp, row);
    T* output = tile.row<T>(A::kOutput, row);
    const auto product = [&](int64_t i, auto count) {
      return evaluate<kActivation, T>(load(gate + i, count)).value * load(up + i, count);
    };
    for (int64_t i = 0; i < grouped; i += kStep) {
      Lanes<T> products[kVectors];
#pragma GCC unroll 4
      for (int k = 0; k < kVectors; ++k) products[k] = product(i + k * kLanes<T>, Full{});
      for (int k = 0; k < kVectors; ++k) store(output + i + k * kLanes<T>, products[k], Full{});
    }
    for_each_vector<T>(tile.columns - grouped, [&](int64_t i, auto count) {
      store(output + grouped + i, product(grouped + i, count), count);
    });
  }
}

#undef TORCH_OPS_INTERLEAVED

template <GateActivation kActivation, class T>
__attribute__((flatten)) void act_and_mul_rows(const ActAndMulBackward&,
                                               const ElementwiseTile& tile) {
  using A = ActAndMulBackward;
  for (int64_t row = 0; row < tile.rows; ++row) {
    const T *grad = tile.row<T>(A::kGradOutput, row), *gate = tile.row<T>(A::kGate, row),
            *up = tile.row<T>(A::kUp, row);
    T *grad_gate = tile.row<T>(A::kGradGate, row), *grad_up = tile.row<T>(A::kGradUp, row);
    for_each_vector<T>(tile.columns, [&](int64_t i, auto count) {
      const auto grads = act_and_mul_grads<kActivation, T>(
          load(grad + i, count), load(gate + i, count), load(up + i, count));
      if (grad_gate) store(grad_gate + i, grads.gate, count);
      if (grad_up) store(grad_up + i, grads.up, count);
    });
  }
}

template <class Args>
void act_and_mul(const Args& args, const ElementwiseTile& tile) {
  dispatch_floating(args.dtype, [&](auto type) {
    dispatch_activation(args.activation, [&](auto activation) {
      act_and_mul_rows<activation.value, decltype(type)>(args, tile);
    });
  });
}

// Returns the vector whose lane i is lane `(i ^ kFlip) / kRepeat` of `v`.
template <int kFlip, int kRepeat, class V, size_t... kLane>
V rearranged(V v, std::index_sequence<kLane...>) {
  return V{v[(kLane ^ kFlip) / kRepeat]...};
}

template <class T>
struct Head {
  MixedRow<T> input, cos, sin, output;
};

template <class T>
void rotate_halves(const Rope& args, const Head<T>& head) {
  const int64_t half = args.rotated / 2, second_entry = args.per_pair ? 0 : half;
  const bool transposed = args.transposed;
  for_each_vector<T>(half, [&](int64_t i, auto count) {
    Rotation<Lanes<T>> rotation{head.cos.get(i, count), head.sin.get(i, count),
                                head.cos.get(second_entry + i, count),
                                head.sin.get(second_entry + i, count)};
    if (transposed) rotation = rotation.transposed();
    const Lanes<T> a = head.input.get(i, count), b = head.input.get(half + i, count);
    head.output.set(i, rotation.first(a, b), count);
    head.output.set(half + i, rotation.second(a, b), count);
  });
}

// A vector holds whole pairs here. Each lane is rotated as if it were the first member of its pair,
// which gives the second member's result too if that member's sine is negated.
template <class T>
void rotate_neighbours(const Rope& args, const Head<T>& head) {
  using V = Lanes<T>;
  constexpr auto kAll = std::make_index_sequence<kLanes<T>>{};
  const V signs = keep_lanes(broadcast(Compute<T>{2}), 0x5555) - 1;
  const bool per_pair = args.per_pair, transposed = args.transposed;
  for_each_vector<T>(args.rotated, [&](int64_t i, auto count) {
    const auto entries = [&](const MixedRow<T>& table) {
      if (!per_pair) return table.get(i, count);
      return rearranged<0, 2>(table.get(i / 2, Partial{lanes_in<T>(count) / 2}), kAll);
    };
    const V x = head.input.get(i, count), cos = entries(head.cos), sin = entries(head.sin) * signs;
    const Rotation<V> rotation{cos, transposed ? rearranged<1, 1>(sin, kAll) : sin, V{}, V{}};
    head.output.set(i, rotation.first(x, rearranged<1, 1>(x, kAll)), count);
  });
}

template <class T>
__attribute__((flatten)) void rope_rows(const Rope& args, const ElementwiseTile& tile) {
  const int64_t rotated = args.rotated;
  for (int64_t row = 0; row < tile.rows; ++row) {
    const auto row_of = [&](int tensor) { return MixedRow<T>(args, tile, tensor, row); };
    const Head<T> head{row_of(Rope::kInput), row_of(Rope::kCos), row_of(Rope::kSin),
                       row_of(Rope::kOutput)};
    args.interleaved ? rotate_neighbours(args, head) : rotate_halves(args, head);
    for_each_vector<T>(tile.columns - rotated, [&](int64_t i, auto count) {
      head.output.set(rotated + i, head.input.get(rotated + i, count), count);
    });
  }
}

void rope(const Rope& args, const ElementwiseTile& tile) {
  dispatch_floating(args.dtype, [&](auto type) { rope_rows<decltype(type)>(args, tile); });
}

template <class T>
__attribute__((flatten)) void gated_add_rows(const GatedAdd& args, const ElementwiseTile& tile) {
  using A = GatedAdd;
  for (int64_t row = 0; row < tile.rows; ++row) {
    const MixedRow<T> input(args, tile, A::kInput, row), gate(args, tile, A::kGate, row),
        residual(args, tile, A::kResidual, row), output(args, tile, A::kOutput, row);
    for_each_vector<T>(tile.columns, [&](int64_t i, auto count) {
      output.set(i, multiply_add(input.get(i, count), gate.get(i, count), residual.get(i, count)),
                 count);
    });
  }
}

void gated_add(const GatedAdd& args, const ElementwiseTile& tile) {
  dispatch_floating(args.dtype, [&](auto type) { gated_add_rows<decltype(type)>(args, tile); });
}

template <class T>
__attribute__((flatten)) void gated_add_backward_rows(const GatedAddBackward& args,
                                                      const ElementwiseTile& tile,
                                                      Compute<T>* sums) {
  using A = GatedAddBackward;
  const bool wants_grad_input = bool(args.tensors[A::kGradInput]);
  for (int64_t row = 0; row < tile.rows; ++row) {
    const MixedRow<T> grad(args, tile, A::kGradOutput, row), input(args, tile, A::kInput, row),
        gate(args, tile, A::kGate, row), grad_input(args, tile, A::kGradInput, row);
    for_each_vector<T>(tile.columns, [&](int64_t i, auto count) {
      const Lanes<T> g = grad.get(i, count);
      if (sums) store(sums + i, multiply_add(g, input.get(i, count), load(sums + i, count)), count);
      if (wants_grad_input) grad_input.set(i, g * gate.get(i, count), count);
    });
  }
}

void gated_add_backward(const GatedAddBackward& args, const ElementwiseTile& tile, void* sums) {
  dispatch_floating(args.dtype, [&](auto type) {
    using T = decltype(type);
    gated_add_backward_rows<T>(args, tile, static_cast<Compute<T>*>(sums));
  });
}
