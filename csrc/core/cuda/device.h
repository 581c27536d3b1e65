// The properties of a GPU that launch plans depend on. This header needs no CUDA toolkit, so the
// planners can be tested on any machine.
#pragma once

namespace torch_ops::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffff;
constexpr int kPortableClusterBlocks = 8;
constexpr int kMaxClusterBlocks = 16;  // only on GPUs that have room for that many
constexpr int kMaxDevices = 128;       // torch's device index is an int8_t

// The shape of a block that holds `teams` teams (see team.cuh), each with `lanes` threads. These
// become blockDim.y and blockDim.x.
struct BlockShape {
  int lanes, teams;

  int threads() const { return lanes * teams; }
};

// A device index and a cudaStream_t.
struct Stream {
  int device;
  void* handle;
};

struct Device {
  int sm_count;
  int shared_bytes;  // the most shared memory that one block can opt in to
  // Whether clusters and programmatic dependent launch (PDL) are available. An sm_90 card has
  // neither if it runs code that was compiled from PTX for an older architecture.
  bool runs_sm90_code;
  bool launches_cooperatively;
  // For each cluster size, the number of clusters that can run at once if each block fills an SM. A
  // cluster cannot span two GPCs (the hardware's groups of SMs), so most sizes leave some SMs idle.
  int resident_clusters[kMaxClusterBlocks + 1];
};

// Returns the properties of a device, which must be the current one. They are queried once and then
// cached.
const Device& device_facts(int device);

// Returns the properties of the part of the device that a stream can use. The stream of a green
// context has only some of the SMs, so it gets fewer clusters and no cooperative launch. We cannot
// simply try a launch and see whether it fails: graph capture accepts any launch, which then fails
// or hangs when the graph runs.
Device stream_facts(Stream stream);

}  // namespace torch_ops::cuda
