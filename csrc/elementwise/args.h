// The arguments of the elementwise kernels, on the CPU and on CUDA: the gated activation, the
// rotary position embedding (RoPE) and the gated residual add.
//
// All tensors of a call are indexed by one layout, in which a broadcast tensor has strides of 0.
// The dimensions are sorted by the strides of a result, so that the result is written in order.
#pragma once

#include "core/layout.h"

namespace torch_ops {

// `data` is null if the call does not have this tensor.
struct ElementwiseTensor {
  void* data;
  DType dtype;

  TORCH_OPS_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  template <class T>
  TORCH_OPS_HOST_DEVICE T* as() const {
    return static_cast<T*>(data);
  }
};

// What all the ops' arguments have in common. The first kReadCount tensors are read, and the others
// are written.
template <int kTensorCount, int kReadCount>
struct ElementwiseProblem {
  static constexpr int kTensors = kTensorCount, kReads = kReadCount;
  static constexpr int kMaxDims = 25;  // as in torch's own CUDA kernels
  using Strides = Offsets<kTensors>;
  using Dims = Layout<kTensors, kMaxDims>;

  ElementwiseTensor tensors[kTensors];
  // The tensors have this dtype or float32. It is float32 only if all of them are, and it names the
  // compute dtype of the call.
  DType dtype;
  Dims layout;
  int64_t count;  // the number of indices in `layout`
};

// Python uses the same numbers.
enum class GateActivation { kSilu, kGelu, kGeluTanh };

// Calls `body` with a std::integral_constant of the activation.
template <class Body>
void dispatch_activation(GateActivation activation, Body body) {
  using A = GateActivation;
  switch (activation) {
    case A::kSilu:
      return body(std::integral_constant<A, A::kSilu>{});
    case A::kGelu:
      return body(std::integral_constant<A, A::kGelu>{});
    case A::kGeluTanh:
      return body(std::integral_constant<A, A::kGeluTanh>{});
  }
}

// output = activation(gate) * up. All tensors have the same dtype.
struct ActAndMul : ElementwiseProblem<3, 2> {
  enum { kGate, kUp, kOutput };
  GateActivation activation;
};

// Either result may be absent.
struct ActAndMulBackward : ElementwiseProblem<5, 3> {
  enum { kGradOutput, kGate, kUp, kGradGate, kGradUp };
  GateActivation activation;
};

// Rotates the first `rotated` elements of each head, and copies the others. A head is the last
// dimension of the input. `layout` leaves that dimension out, so it indexes the heads.
struct Rope : ElementwiseProblem<4, 3> {
  enum { kInput, kCos, kSin, kOutput };
  int64_t width, rotated;
  Strides column_strides;
  bool interleaved;  // a pair is (2i, 2i + 1), and otherwise (i, i + rotated / 2)
  bool per_pair;     // the tables have one entry for each pair, and otherwise two
  bool transposed;   // the backward pass

  TORCH_OPS_HOST_DEVICE int64_t table_width() const { return per_pair ? rotated / 2 : rotated; }
};

// output = residual + input * gate.
struct GatedAdd : ElementwiseProblem<4, 3> {
  enum { kInput, kGate, kResidual, kOutput };
};

// grad_input = grad_output * gate, and grad_gate is the sum of grad_output * input over the
// dimensions in which the gate is broadcast. Either result may be absent.
//
// Here `layout` has only the gate's own dimensions, in the order of grad_gate's elements. The other
// dimensions are in `summed`.
struct GatedAddBackward : ElementwiseProblem<4, 3> {
  enum { kGradOutput, kInput, kGate, kGradInput };
  void* grad_gate;  // [count], in the gate's dtype
  Dims summed;
  int64_t terms;  // the number of indices in `summed`, which may be 0
};

}  // namespace torch_ops
