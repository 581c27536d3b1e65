// The facts about a GPU that launch plans depend on.
#pragma once

namespace torch_ops::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffff;
constexpr int kPortableClusterBlocks = 8;
constexpr int kMaxClusterBlocks = 16;  // where the GPU has room for it
constexpr int kMaxDevices = 128;       // torch's device index is an int8_t

// A block of `teams` teams (see team.cuh) with `lanes` threads each.
struct BlockShape {
  int lanes, teams;

  int threads() const { return lanes * teams; }
};

struct Stream {
  int device;
  void* handle;
};

struct Device {
  int sm_count;
  int shared_bytes;  // the most that one block can opt in to
  // Clusters and dependent launches. An sm_90 card that runs older PTX has neither.
  bool runs_sm90_code;
  bool launches_cooperatively;
  // How many clusters of each size run at once, when a block fills an SM. A cluster
  // cannot span two groups of SMs, so most sizes leave some idle.
  int resident_clusters[kMaxClusterBlocks + 1];
};

// Queried once for each device, which must be current.
const Device& device_facts(int device);

// What a stream can use of the device: a green context has fewer SMs. A trial launch would not
// tell, because graph capture accepts any launch, which later fails or hangs.
Device stream_facts(Stream stream);

}  // namespace torch_ops::cuda
