#include "common/norm/arguments.h"
#include "max_pool/problem.h"

namespace torch_ext::max_pool {
namespace {

using torch::headeronly::ScalarType;

constexpr const char* kOp = "max_pool2d";

// Keeps the kernels' arithmetic on coordinates within 32 bits.
constexpr int64_t kSizeLimit = int64_t{1} << 29;

// `window` has each axis's kernel size, then each stride, each padding and each dilation.
Axis read_axis(const Argument& image, const Argument& pooled, const Ints& window, int d) {
  const Axis axis{int(image.sizes[2 + d]), int(pooled.sizes[2 + d]), int(window[d]),
                  int(window[2 + d]),      int(window[4 + d]),       int(window[6 + d])};
  if (std::min({axis.input, axis.output, axis.kernel, axis.stride, axis.dilation}) < 1 ||
      int64_t(axis.kernel - 1) * axis.dilation >= kSizeLimit || axis.padding > axis.kernel / 2 ||
      int64_t(axis.output - 1) * axis.stride >= axis.input + axis.padding) {
    fail(kOp, "expected windows that start within the input and span under 2^29, got ",
         Listed{window}, " from ", Listed{image.sizes}, " to ", Listed{pooled.sizes});
  }
  return axis;
}

Problem read_problem(const Argument& image, const Argument& pooled, const Argument& winners,
                     const Ints& window) {
  const auto is_sane = [](int64_t value) { return value >= 0 && value < kSizeLimit; };
  if (window.size() != 8 || !std::ranges::all_of(window, is_sane) ||
      window[0] * window[1] >= kSizeLimit) {
    fail(kOp, "expected 8 numbers and a window's area from 0 to 2^29 - 1, got ", Listed{window});
  }
  for (const Argument* one : {&image, &pooled}) {
    if (one->dim() != 4 || !std::ranges::all_of(one->sizes, is_sane)) {
      fail(kOp, "expected ", one->name, " of shape [N, C, H, W], each under 2^29, got ",
           Listed{one->sizes});
    }
  }
  pooled.expect_like(image).expect_sizes(
      {image.sizes[0], image.sizes[1], pooled.sizes[2], pooled.sizes[3]});
  Problem p{.dtype = image.dtype(),
            .channels_last = image.is_channels_last(),
            .batch = int(image.sizes[0]),
            .channels = int(image.sizes[1]),
            .h = read_axis(image, pooled, window, 0),
            .w = read_axis(image, pooled, window, 1),
            .image = image.view(),
            .pooled = pooled.view()};
  if (winners) {
    winners.expect_device_of(image).expect_sizes(pooled.sizes);
    const Ints& strides =
        winners.expect_dtype(p.winner_is_byte() ? ScalarType::Byte : ScalarType::Int).strides;
    p.winners = {winners.data, {}, strides[0], strides[1], strides[2], strides[3]};
  }
  return p;
}

void start(const Problem& p, const Argument& result) {
  const DeviceScope device(result);
  result.prefer_huge_pages();
  if (result.numel() > 0) last_kernel = run(p, device);
}

// With `statistics`, it pools activation(norm(input)).
void forward(Tensor input_tensor, Tensor output_tensor, OptionalTensor winners_tensor, Ints window,
             OptionalTensor statistics, OptionalTensor norm_weight, OptionalTensor norm_bias,
             int64_t activation, double negative_slope) {
  const Argument input(kOp, "input", input_tensor), output(kOp, "output", output_tensor);
  const Argument winners(kOp, "winners", winners_tensor);
  Problem p = read_problem(input, output, winners, window);
  p.norms.before = measured_norm(input, p.channels, statistics, norm_weight, norm_bias);
  p.norms.input_activation = Activation::from_code(kOp, activation, negative_slope);
  expect_separate({&output, &winners}, {&input});
  start(p, output);
}

void backward(Tensor grad_output_tensor, Tensor winners_tensor, Tensor grad_input_tensor,
              Ints window) {
  const Argument grad_output(kOp, "grad_output", grad_output_tensor);
  const Argument winners(kOp, "winners", winners_tensor);
  const Argument grad_input(kOp, "grad_input", grad_input_tensor);
  Problem p = read_problem(grad_input, grad_output, winners, window);
  p.backward = true;
  expect_separate({&grad_input}, {&grad_output, &winners});
  start(p, grad_input);
}

}  // namespace

#ifndef USE_CUDA
STABLE_TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def(
      "_max_pool_forward(Tensor input, Tensor(a!) output, Tensor(b!)? winners, int[] window, "
      "Tensor? statistics, Tensor? norm_weight, Tensor? norm_bias, int activation, "
      "float negative_slope) -> ()");
  library.def(
      "_max_pool_backward(Tensor grad_output, Tensor winners, Tensor(a!) grad_input, "
      "int[] window) -> ()");
}
#endif

TORCH_EXT_KERNELS(library) {
  library.impl("_max_pool_forward", TORCH_BOX(&forward));
  library.impl("_max_pool_backward", TORCH_BOX(&backward));
}

}  // namespace torch_ext::max_pool
