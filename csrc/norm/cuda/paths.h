// Declares the paths of the CUDA norms, and the tests on a layout with which they accept or decline
// a call. A path is a family of kernels for one kind of memory layout, and has a folder of its own.
// The direct, peeled and staged paths share the kernels in resident/, and the rotated path uses the
// backward one. docs/architecture.md compares the paths.
#pragma once

#include <optional>

#include "core/cuda/launch.h"
#include "norm/cuda/spread/plan.h"

namespace torch_ops::cuda {

// Everything that a path needs to know about one call.
template <class Args>
struct NormCall {
  const Args& args;
  const NormLayout<Args>& layout;
  Workspace workspace;
  Stream stream;
  Device device;  // the part of the GPU that the stream can use

  // Returns whether each row of the tensor consists of whole, aligned packs of `size` elements. An
  // absent tensor counts as packed.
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
    const auto is_aligned = [](const void* data, int64_t pitch, DType dtype) {
      return is_pack_aligned(data) && pitch * element_bytes(dtype) % kPackBytes == 0;
    };
    const AddendGate& gate = args.addend_gate;
    return is_aligned(args.weight, args.sets.weight_pitch, args.parameter) &&
           is_aligned(args.bias, args.sets.bias_pitch, args.parameter) &&
           is_aligned(gate.data, gate.pitch, gate.dtype);
  }

  // Returns whether every tensor starts at an address that is aligned to a pack, and is contiguous
  // if its rows are taken in the layout's order.
  bool has_dense_tensors() const {
    for (int tensor = 0; tensor < Args::kTensors; ++tensor) {
      if (args.tensors[tensor] && !layout.rows.has_step(tensor, args.width)) return false;
    }
    return are_all_packed(1);
  }

  // Returns whether, in addition, the layout has the rows in their own order.
  bool is_dense() const { return has_dense_tensors() && layout.rows.has_step(layout.kMoments, 1); }

  // Maps a row's number to its offset in each of the tensors that are read.
  using RowMap = Layout<Args::kFirstWritten, 3>;

  // Returns the RowMap for the direct kernels, or nullopt if they cannot handle the layout. They
  // need every row to consist of aligned packs. The tensors that they read may have gaps between
  // rows, but those that they write, and the moments, must be contiguous.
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

// Each of these functions launches the kernels of one path, which read each tensor from memory only
// once. It returns false, and writes no result, if the call does not suit that path.
bool try_spread(const NormCall<NormForward>& call, AllReduceBuffer buffer);
bool try_spread(const NormCall<NormBackward>& call, AllReduceBuffer buffer);
bool try_direct(const NormCall<NormForward>& call);
bool try_direct(const NormCall<NormBackward>& call);
bool try_gated(const NormCall<NormForward>& call);
bool try_gated(const NormCall<NormBackward>& call);
bool try_gated_add(const NormCall<NormForward>& call);
bool try_gated_add(const NormCall<NormBackward>& call);
bool try_rotated(const NormCall<NormForward>& call);
bool try_rotated(const NormCall<NormBackward>& call);
bool try_from_output(const NormCall<NormBackward>& call);
bool try_images(const NormCall<NormForward>& call);
bool try_images(const NormCall<NormBackward>& call);
bool try_peeled(const NormCall<NormForward>& call);
bool try_peeled(const NormCall<NormBackward>& call);
bool try_crosswise(const NormCall<NormForward>& call);
bool try_crosswise(const NormCall<NormBackward>& call);
bool try_staged(const NormCall<NormForward>& call);
bool try_staged(const NormCall<NormBackward>& call);

// The streaming kernels accept any layout, but read their inputs twice. These functions return 0,
// or launch nothing and return the size of the workspace that they need.
int64_t run_streaming(const NormCall<NormForward>& call);
int64_t run_streaming(const NormCall<NormBackward>& call);

}  // namespace torch_ops::cuda
