// The ways to run a norm on a GPU, and the questions about a layout that choose among them.
#pragma once

#include <optional>

#include "core/cuda/launch.h"
#include "norm/cuda/spread/plan.h"

namespace torch_ops::cuda {

template <class Args>
struct NormCall {
  const Args& args;
  const NormLayout<Args>& layout;
  Workspace workspace;
  Stream stream;
  Device device;  // as much of it as the stream has

  // Whether the tensor's rows are whole, aligned packs of `size` elements. True if it is absent.
  bool is_packed(int tensor, int size) const {
    return !args.tensors[tensor] ||
           (args.width % size == 0 && is_pack_aligned(args.tensors[tensor].data) &&
            layout.columns.has_step(tensor, 1) && layout.rows.has_multiples_of(tensor, size));
  }

  bool are_all_packed(int size) const {
    for (int tensor = 0; tensor < Args::kTensors; ++tensor) {
      if (!is_packed(tensor, size)) return false;
    }
    return has_aligned_parameters();
  }

  bool has_aligned_parameters() const {
    return is_pack_aligned(args.weight) && is_pack_aligned(args.bias) &&
           (args.sets.weight_pitch | args.sets.bias_pitch) * element_bytes(args.parameter) %
                   kPackBytes ==
               0;
  }

  // Whether every tensor is contiguous, and starts at a pack.
  bool is_dense() const {
    for (int tensor = 0; tensor < Args::kTensors; ++tensor) {
      if (args.tensors[tensor] && !layout.rows.has_step(tensor, args.width)) return false;
    }
    return are_all_packed(1) && layout.rows.has_step(layout.kMoments, 1);
  }

  // Where the rows of the tensors that are read begin.
  using RowMap = Layout<Args::kFirstWritten, 3>;

  // For the direct kernels, which write the rows and their moments in order.
  std::optional<RowMap> direct_rows(int pack_size) const {
    if (!are_all_packed(pack_size) || !layout.rows.has_step(layout.kMoments, 1))
      return std::nullopt;
    for (int tensor = Args::kFirstWritten; tensor < Args::kTensors; ++tensor) {
      if (args.tensors[tensor] && !layout.rows.has_step(tensor, args.width)) return std::nullopt;
    }
    RowMap map;
    for (int dim = 0; dim < layout.rows.rank(); ++dim) {
      typename RowMap::Strides strides;
      for (int tensor = 0; tensor < Args::kFirstWritten; ++tensor) {
        strides[tensor] = layout.rows.strides(dim)[tensor];
      }
      if (!map.add_outer(layout.rows.size(dim), strides)) return std::nullopt;
    }
    return map;
  }
};

// These read each tensor once. They return false, with no result written, where the rows do not
// suit them.
bool try_spread(const NormCall<NormForward>& call, AllReduceBuffer buffer);
bool try_spread(const NormCall<NormBackward>& call, AllReduceBuffer buffer);
bool try_direct(const NormCall<NormForward>& call);
bool try_direct(const NormCall<NormBackward>& call);
bool try_gated(const NormCall<NormForward>& call);
bool try_gated(const NormCall<NormBackward>& call);
bool try_from_output(const NormCall<NormBackward>& call);
bool try_images(const NormCall<NormForward>& call);
bool try_images(const NormCall<NormBackward>& call);
bool try_peeled(const NormCall<NormForward>& call);
bool try_peeled(const NormCall<NormBackward>& call);
bool try_crosswise(const NormCall<NormForward>& call);
bool try_crosswise(const NormCall<NormBackward>& call);
bool try_staged(const NormCall<NormForward>& call);
bool try_staged(const NormCall<NormBackward>& call);

// The streaming kernels take anything, and read it twice. These return what `launch` does.
int64_t run_streaming(const NormCall<NormForward>& call);
int64_t run_streaming(const NormCall<NormBackward>& call);

}  // namespace torch_ops::cuda
