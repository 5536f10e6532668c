#pragma once

#include <cstdint>
#include <string>

namespace torch_ext {

int gpu_count();

// If the driver is too old for this library, the CUDA release that it supports, as 12080 for 12.8
// or 0 for none. Otherwise -1.
int64_t outdated_driver();

// CUDA's reason why this library cannot run on the current GPU, or nothing if it can.
std::string why_kernels_cannot_run();

// The index of the GPU whose memory holds an address, or -1.
int gpu_holding(const void* address);

}  // namespace torch_ext
