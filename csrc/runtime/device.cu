#include <vector>

#include "common/launch.cuh"
#include "runtime/probe.h"

namespace torch_ext {
namespace {

__global__ void probe() {}

DeviceLimits read_limits(int index) {
  const auto attribute = [&](cudaDeviceAttr name) {
    int value;
    check_cuda(cudaDeviceGetAttribute(&value, name, index));
    return value;
  };
  return {attribute(cudaDevAttrMultiProcessorCount),
          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          10 * attribute(cudaDevAttrComputeCapabilityMajor) +
              attribute(cudaDevAttrComputeCapabilityMinor)};
}

}  // namespace

const DeviceLimits& cuda_limits(int index) {
  static const std::vector<DeviceLimits> all = [] {
    int count;
    check_cuda(cudaGetDeviceCount(&count));
    std::vector<DeviceLimits> limits;
    for (int i = 0; i < count; ++i) limits.push_back(read_limits(i));
    return limits;
  }();
  return all.at(index);
}

std::string why_kernels_cannot_run() {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe);
  cudaGetLastError();
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

}  // namespace torch_ext
