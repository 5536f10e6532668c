#include "common/tensor.h"
#include "runtime/probe.h"

#ifdef USE_CUDA
namespace torch_ext {
namespace {

std::string cuda_problem(int64_t device) {
  const torch::stable::accelerator::DeviceGuard guard(device);
  return why_kernels_cannot_run();
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def("_cuda_problem(int device) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(torch_ext, CompositeExplicitAutograd, library) {
  library.impl("_cuda_problem", TORCH_BOX(&cuda_problem));
}

}  // namespace torch_ext
#endif
