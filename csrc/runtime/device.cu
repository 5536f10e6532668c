#include <bit>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "common/cuda/launch.cuh"
#include "runtime/probe.h"

namespace torch_ext {
namespace {

__global__ void probe() {}

// A cluster must fit in one group of multiprocessors, and a small GPU or a MIG slice has small
// groups. This asks for blocks that take a whole multiprocessor each, as the largest do.
int largest_cluster(int shared_bytes) {
  check_cuda(
      cudaFuncSetAttribute(probe, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  const cudaLaunchConfig_t config{.gridDim = dim3(kLargestCluster),
                                  .blockDim = dim3(1024),
                                  .dynamicSmemBytes = size_t(shared_bytes)};
  int blocks;
  check_cuda(cudaOccupancyMaxPotentialClusterSize(&blocks, probe, &config));
  return std::bit_floor(unsigned(std::clamp(blocks, 1, kLargestCluster)));
}

// For the current device.
DeviceLimits read_limits(int index) {
  const auto attribute = [&](cudaDeviceAttr name) {
    int value;
    check_cuda(cudaDeviceGetAttribute(&value, name, index));
    return value;
  };

  // Tests lower this, to run a smaller GPU's plans.
  int shared = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  if (const char* most = std::getenv("_TORCH_EXT_SHARED_BYTES")) {
    shared = std::min(shared, std::atoi(most));
  }

  // A new GPU may be running code that was compiled for an older one.
  cudaFuncAttributes compiled;
  check_cuda(cudaFuncGetAttributes(&compiled, probe));
  const bool has_clusters = compiled.ptxVersion >= 90 && attribute(cudaDevAttrClusterLaunch);
  return {attribute(cudaDevAttrMultiProcessorCount), shared, compiled.ptxVersion,
          has_clusters ? largest_cluster(shared) : 1};
}

}  // namespace

int gpu_count() {
  int count;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : (cudaGetLastError(), 0);
}

int64_t outdated_driver() {
  int count, release = 0;
  const bool is_outdated = cudaGetDeviceCount(&count) == cudaErrorInsufficientDriver;
  cudaDriverGetVersion(&release);
  cudaGetLastError();
  return is_outdated ? release : -1;
}

const DeviceLimits& cuda_limits(int index) {
  struct Entry {
    std::once_flag is_read;
    DeviceLimits limits;
  };
  static std::vector<Entry> all(gpu_count());
  Entry& entry = all.at(index);
  std::call_once(entry.is_read, [&] { entry.limits = read_limits(index); });
  return entry.limits;
}

std::string why_kernels_cannot_run() {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe);
  cudaGetLastError();
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

int gpu_holding(const void* address) {
  cudaPointerAttributes attributes;
  if (cudaPointerGetAttributes(&attributes, address) != cudaSuccess) return cudaGetLastError(), -1;
  const bool is_on_gpu =
      attributes.type == cudaMemoryTypeDevice || attributes.type == cudaMemoryTypeManaged;
  return is_on_gpu ? attributes.device : -1;
}

}  // namespace torch_ext
