// The facts about a GPU that launch plans depend on.
#pragma once

namespace torch_ops::cuda {

constexpr int kWarpSize = 32;
constexpr int kMaxClusterBlocks = 8;  // the largest portable cluster
constexpr int kMaxDevices = 128;      // torch's device index is an int8_t

struct Device {
  int multiprocessors;
  int shared_bytes;  // the most that one block can opt in to
  // Clusters and dependent launches. An sm_90 card that runs older PTX has neither.
  bool runs_sm90_code;
};

// Queried once for each device, which must be current.
const Device& device_facts(int device);

}  // namespace torch_ops::cuda
