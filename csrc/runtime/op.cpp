#include "common/host/costs.h"
#include "common/host/switches.h"
#include "common/host/tensor.h"
#include "runtime/probe.h"

namespace torch_ext {
namespace {

// For the library of the tensor's device.
void set_switches(Tensor, int64_t bits) { switches = bits; }
std::string take_last_kernel(Tensor) { return std::exchange(last_kernel, ""); }

// A line for each: its model, its name and its value.
std::string list_costs(Tensor) {
  std::ostringstream lines;
  for (const Cost* cost : Cost::all())
    lines << cost->model << ' ' << cost->name << ' ' << cost->value << '\n';
  return lines.str();
}

void set_cost(Tensor, int64_t index, double value) {
  if (uint64_t(index) >= Cost::all().size() || !(value > 0 && value < 1e12)) {
    fail("refit", "expected the index of a cost and a positive value, got ", index, " and ", value);
  }
  Cost::all()[index]->value = value, ++refitting.revision;
}

// Returns a hash of the plans that were searched for since the last call.
int64_t replan(Tensor, int64_t runner_up) {
  refitting.runner_up = runner_up, ++refitting.revision;
  return refitting.picks.exchange(0);
}

}  // namespace

#ifndef USE_CUDA
STABLE_TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def("_set_switches(Tensor beside, int bits) -> ()");
  library.def("_take_last_kernel(Tensor beside) -> str");
  library.def("_list_costs(Tensor beside) -> str");
  library.def("_set_cost(Tensor beside, int index, float value) -> ()");
  library.def("_replan(Tensor beside, int runner_up) -> int");
}
#endif

TORCH_EXT_KERNELS(library) {
  library.impl("_set_switches", TORCH_BOX(&set_switches));
  library.impl("_take_last_kernel", TORCH_BOX(&take_last_kernel));
  library.impl("_list_costs", TORCH_BOX(&list_costs));
  library.impl("_set_cost", TORCH_BOX(&set_cost));
  library.impl("_replan", TORCH_BOX(&replan));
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
