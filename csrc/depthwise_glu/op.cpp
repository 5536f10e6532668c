#include "common/host/tensor.h"
#include "depthwise_glu/problem.h"

namespace torch_ext::depthwise_glu {
namespace {

constexpr const char* kOp = "depthwise_conv2d_glu";

// Keeps the kernels' arithmetic on coordinates within 32 bits.
constexpr int64_t kSizeLimit = int64_t{1} << 29;

// The output; or given its gradient, the gradient of the convolution's result.
Tensor gated(Tensor input_tensor, Tensor weight_tensor, OptionalTensor bias_tensor, Ints padding,
             int64_t input_activation, int64_t gate, double negative_slope, bool interleaved,
             OptionalTensor grad_tensor) {
  const Argument input(kOp, "input", input_tensor), weight(kOp, "weight", weight_tensor);
  const Argument bias(kOp, "bias", bias_tensor), grad_output(kOp, "grad_output", grad_tensor);
  const Ints& sizes = input.sizes;
  if (input.dim() != 4 || sizes[1] == 0 || sizes[1] % 2 != 0 ||
      std::ranges::max(sizes) >= kSizeLimit) {
    fail(kOp,
         "expected input of shape [N, C, H, W] or [C, H, W], with an even C and each under 2^29, "
         "got ",
         Listed{sizes});
  }
  if (padding.size() != 2 || std::ranges::min(padding) < 0 ||
      std::ranges::max(padding) >= kSizeLimit) {
    fail(kOp, "expected padding of two numbers from 0 to 2^29 - 1, got ", Listed{padding});
  }
  Problem p{
      .dtype = input.dtype(),
      .batch = int(sizes[0]),
      .pairs = int(sizes[1] / 2),
      .height = int(sizes[2]),
      .width = int(sizes[3]),
      .pad_h = int(padding[0]),
      .pad_w = int(padding[1]),
      .interleaved = interleaved,
      .input_activation = Activation::from_code(kOp, input_activation, negative_slope),
      .gate = Activation::from_code(kOp, gate, negative_slope),
      .input = input.view(),
      .weight =
          weight.expect_parameter_of(input).expect_sizes({sizes[1], 1, kFilter, kFilter}).view(),
      .bias = bias.expect_parameter_of(input).expect_sizes({sizes[1]}).view()};
  if (std::min({p.height, p.width, p.out_height(), p.out_width()}) < 1) {
    fail(kOp, "expected input that is 3x3 or larger once padded by ", Listed{padding}, ", got ",
         Listed{sizes});
  }
  Ints result_sizes{p.batch, p.pairs, p.out_height(), p.out_width()};
  p.grad_output = grad_output.expect_like(input).expect_sizes(result_sizes).view();
  if (grad_output) result_sizes[1] *= 2;

  const DeviceScope device(input);
  Tensor result =
      input.allocate(result_sizes, dense_strides(result_sizes, input.is_channels_last()), p.dtype);
  p.target = Argument(kOp, "result", result).view();
  last_kernel = device.limits.is_gpu() ? "walk" : "cpu";
  if (p.batch > 0) run(p, device);
  return result;
}

}  // namespace

#ifndef USE_CUDA
STABLE_TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def(
      "_glu(Tensor input, Tensor weight, Tensor? bias, int[] padding, int input_activation, "
      "int gate, float negative_slope, bool interleaved, Tensor? grad_output) -> Tensor");
}
#endif

TORCH_EXT_KERNELS(library) { library.impl("_glu", TORCH_BOX(&gated)); }

}  // namespace torch_ext::depthwise_glu
