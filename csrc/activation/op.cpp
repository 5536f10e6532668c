#include "activation/op.h"

#include "activation/problem.h"

namespace torch_ext::activation {
namespace {

constexpr const char* kOp = "activation";

Tensor forward(Tensor input, int64_t code, double negative_slope) {
  return apply(Activation::from_code(kOp, code, negative_slope), input, std::nullopt);
}

Tensor backward(Tensor gradient, Tensor input, int64_t code, double negative_slope) {
  return apply(Activation::from_code(kOp, code, negative_slope), input, gradient);
}

}  // namespace

Tensor apply(const Activation& activation, const Tensor& input_tensor,
             const OptionalTensor& grad_tensor) {
  const Argument input(kOp, "input", input_tensor), gradient(kOp, "grad_output", grad_tensor);
  gradient.expect_like(input).expect_sizes(input.sizes);
  const DeviceScope device(input);

  // The kernel reads flat memory, so a gradient in another order is first copied to the result.
  Tensor result = input.allocate_like();
  const Argument dense(kOp, "result", result);
  const Tensor values = input.is_dense() ? input_tensor : torch::stable::contiguous(input_tensor);
  const bool in_order = !gradient || gradient.has_strides_of(dense);
  if (!in_order) torch::stable::copy_(result, *grad_tensor);
  run({activation, input.dtype(), input.numel(), values.data_ptr(),
       in_order ? gradient.data : dense.data, dense.data},
      device);
  return result;
}

#ifndef USE_CUDA
STABLE_TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def("_activation_forward(Tensor input, int activation, float negative_slope) -> Tensor");
  library.def(
      "_activation_backward(Tensor grad_output, Tensor input, int activation, "
      "float negative_slope) -> Tensor");
}
#endif

TORCH_EXT_KERNELS(library) {
  library.impl("_activation_forward", TORCH_BOX(&forward));
  library.impl("_activation_backward", TORCH_BOX(&backward));
}

}  // namespace torch_ext::activation
