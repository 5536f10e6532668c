// Launching a kernel, with its errors checked.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <climits>

#include "common/device.h"

namespace torch_ext {

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  fail("cuda", cudaGetErrorString(status));
}

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  // The kernel may start early. It must call await_previous_kernel() before it touches memory.
  bool overlaps_previous = false;
  int cluster = 1;  // consecutive blocks
};

template <auto kKernel, typename... Arguments>
cudaError_t try_launch(bool is_cooperative, const Device& device, const Grid& grid,
                       const Arguments&... arguments) {
  if (grid.blocks == 0) return cudaSuccess;
  if (grid.blocks > INT_MAX) fail("cuda", "expected under 2^31 blocks, got ", grid.blocks);

  // A kernel asks once on each device for more than the default 48 KB of shared memory.
  static std::atomic<uint64_t> devices_asked;
  const uint64_t this_device = device.index < 64 ? uint64_t{1} << device.index : 0;
  if (grid.shared_bytes > 48 * 1024 && !(devices_asked & this_device)) {
    check_cuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    device.limits.shared_per_block));
    devices_asked |= this_device;
  }

  cudaLaunchAttribute attributes[3];
  unsigned count = 0;
  const auto add = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    attributes[count].id = id;
    return attributes[count++].val;
  };
  if (is_cooperative) add(cudaLaunchAttributeCooperative).cooperative = 1;
  // No driver before CUDA 13's has been seen to take both attributes.
  const bool may_overlap = !is_cooperative || CUDART_VERSION >= 13000;
  if (grid.overlaps_previous && may_overlap && device.limits.capability >= 90) {
    add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed =
        1;
  }
  if (grid.cluster > 1) {
    add(cudaLaunchAttributeClusterDimension).clusterDim = {unsigned(grid.cluster), 1, 1};
  }

  const cudaLaunchConfig_t config{.gridDim = dim3(grid.blocks),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = size_t(grid.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(device.stream),
                                  .attrs = attributes,
                                  .numAttrs = count};
  return cudaLaunchKernelEx(&config, kKernel, arguments...);
}

template <auto kKernel, typename... Arguments>
void launch(const Device& device, const Grid& grid, const Arguments&... arguments) {
  check_cuda(try_launch<kKernel>(false, device, grid, arguments...));
}

// Launches a grid whose blocks all run at once. False if this process may not use that much of the
// GPU, as under MPS.
template <auto kKernel, typename... Arguments>
bool try_cooperative_launch(const Device& device, const Grid& grid, const Arguments&... arguments) {
  const cudaError_t status = try_launch<kKernel>(true, device, grid, arguments...);
  if (status == cudaErrorCooperativeLaunchTooLarge) return cudaGetLastError(), false;
  check_cuda(status);
  return true;
}

}  // namespace torch_ext
