#include "common/host/switches.h"
#include "common/host/tensor.h"
#include "runtime/probe.h"

namespace torch_ext {
namespace {

// For the library of the tensor's device.
void set_switches(Tensor, int64_t bits) { switches = bits; }
std::string take_last_kernel(Tensor) { return std::exchange(last_kernel, ""); }

}  // namespace

#ifndef USE_CUDA
STABLE_TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def("_set_switches(Tensor beside, int bits) -> ()");
  library.def("_take_last_kernel(Tensor beside) -> str");
}
#endif

TORCH_EXT_KERNELS(library) {
  library.impl("_set_switches", TORCH_BOX(&set_switches));
  library.impl("_take_last_kernel", TORCH_BOX(&take_last_kernel));
}

}  // namespace torch_ext

#ifdef USE_CUDA
namespace torch_ext {
namespace {

int checked_gpu(int64_t index) {
  if (index < 0 || index >= gpu_count()) {
    fail("cuda", "expected the index of one of ", gpu_count(), " GPUs, got ", index);
  }
  return index;
}

std::string cuda_problem(int64_t device) {
  const torch::stable::accelerator::DeviceGuard guard(checked_gpu(device));
  return why_kernels_cannot_run();
}

Ints limits_of(int64_t device) {
  const torch::stable::accelerator::DeviceGuard guard(checked_gpu(device));
  const DeviceLimits& limits = cuda_limits(device);
  return {limits.multiprocessors, limits.shared_per_block, limits.capability,
          limits.largest_cluster};
}

int64_t gpu_at(int64_t address) { return gpu_holding(reinterpret_cast<const void*>(address)); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def("_cuda_problem(int device) -> str");
  library.def("_outdated_driver() -> int");
  library.def("_cuda_limits(int device) -> int[]");
  library.def("_gpu_at(int address) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(torch_ext, CompositeExplicitAutograd, library) {
  library.impl("_cuda_problem", TORCH_BOX(&cuda_problem));
  library.impl("_outdated_driver", TORCH_BOX(&outdated_driver));
  library.impl("_cuda_limits", TORCH_BOX(&limits_of));
  library.impl("_gpu_at", TORCH_BOX(&gpu_at));
}

}  // namespace torch_ext
#endif
