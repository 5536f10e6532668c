// What plans and launchers know of the device.
#pragma once

#include <algorithm>
#include <compare>

#include "common/base.h"

namespace torch_ext {

constexpr int kLargestCluster = 8;

// All zero for the CPU.
struct DeviceLimits {
  static constexpr int kReservedPerBlock = 1024;  // bytes of shared memory

  int multiprocessors = 0;
  int shared_per_block = 0;  // bytes
  int capability = 0;        // of the code that runs: 90 for sm_90
  int largest_cluster = 1;   // blocks that run at once and can read each other's shared memory

  auto operator<=>(const DeviceLimits&) const = default;
  bool is_gpu() const { return multiprocessors > 0; }

  // Blocks that the whole GPU runs at once, if registers allow `most` on each multiprocessor.
  int resident_blocks(int shared_bytes, int most) const {
    const int fit = (shared_per_block + kReservedPerBlock) / (shared_bytes + kReservedPerBlock);
    return multiprocessors * std::clamp(fit, 1, most);
  }

  // The most shared memory with which `blocks` fit on one multiprocessor.
  int shared_for_each(int blocks) const {
    return (shared_per_block + kReservedPerBlock) / blocks - kReservedPerBlock;
  }
};

struct Device {
  DeviceLimits limits;
  int index = 0;
  void* stream = nullptr;
};

// Of the current GPU, whose index it must be given. Defined in the CUDA library only.
const DeviceLimits& cuda_limits(int index);

}  // namespace torch_ext
