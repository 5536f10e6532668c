// Checks a convolution's tensors and reads them into a problem, for the op*.cpp files.
#pragma once

#include "common/host/request.h"
#include "depthwise/plan.h"

namespace torch_ext::depthwise {

// Keeps the kernels' arithmetic on coordinates within 32 bits.
constexpr int64_t kSizeLimit = int64_t{1} << 30;

// For one axis or for two, `window` has each stride, then the padding before and after each, and
// then each dilation.
inline const char* name_of_op(const Ints& window) {
  if (window.size() == 4) return "depthwise_conv1d";
  if (window.size() == 8) return "depthwise_conv2d";
  fail("depthwise_conv2d", "expected a window of 4 or 8 numbers, got ", Listed{window});
}

// A sequence is an image of one row.
inline View view_of(const Argument& tensor) {
  View view = tensor.view();
  if (tensor.dim() == 3) std::swap(view.h, view.w);
  return view;
}

inline Axis read_axis(const Argument& input, const Argument& weight, const Ints& window, int d) {
  const int axes = window.size() / 4;
  constexpr const char* kNames[] = {"depth", "height", "width"};
  const char *op = input.op, *name = axes == 1 ? "length" : kNames[3 - axes + d];
  const int64_t size = input.sizes[2 + d], filter = weight.sizes[2 + d];
  const int64_t stride = window[d], dilation = window[3 * axes + d];
  const int64_t before = window[axes + 2 * d], after = window[axes + 2 * d + 1];
  const auto expect_range = [&](const char* what, int64_t value, int64_t least) {
    if (value < least || value >= kSizeLimit) {
      fail(op, "expected ", what, " ", name, " from ", least, " to 2^30 - 1, got ", value);
    }
  };
  expect_range("input", size, 1);
  expect_range("weight", filter, 1);
  expect_range("stride along the", stride, 1);
  expect_range("dilation along the", dilation, 1);
  expect_range("padding along the", before, 0);
  expect_range("padding along the", after, 0);
  const int64_t padded = size + before + after, reach = (filter - 1) * dilation + 1;
  expect_range("padded input", padded, 1);
  if (padded < reach) {
    fail(op, "expected a padded input ", name, " of at least ", reach,
         ", which the dilated filter spans, got ", padded);
  }
  return {int(size),    int((padded - reach) / stride + 1), int(filter), int(stride), int(before),
          int(dilation)};
}

// Of three axes it reads the last two.
inline Problem read_problem(const Argument& input, const Argument& weight, const Ints& window) {
  const char* const op = input.op;
  const int axes = window.size() / 4;
  if (input.dim() != 2 + axes) {
    const char* const names = axes == 1 ? "L" : axes == 2 ? "H, W" : "D, H, W";
    fail(op, "expected input of shape [N, C, ", names, "] or [C, ", names, "], got ",
         Listed{input.sizes});
  }
  const int64_t batch = input.sizes[0], channels = input.sizes[1];
  if (channels == 0 || channels >= kSizeLimit || batch >= kSizeLimit) {
    fail(op, "expected input with 1 to 2^30 - 1 channels and under 2^30 images, got ",
         Listed{input.sizes});
  }
  if (weight.dim() != 2 + axes || weight.sizes[0] == 0 || weight.sizes[0] % channels != 0 ||
      weight.sizes[1] != 1) {
    fail(op, "expected weight of shape [a multiple of the input's ", channels, " channels, 1, ",
         axes == 1   ? "K"
         : axes == 2 ? "kH, kW"
                     : "kD, kH, kW",
         "], got ", Listed{weight.sizes});
  }
  if (weight.numel() >= kSizeLimit) {
    fail(op, "expected weight with under 2^30 elements, got ", Listed{weight.sizes});
  }
  const DType dtype = input.dtype();
  weight.expect_parameter_of(input);
  return {.dtype = dtype,
          .batch = int(batch),
          .channels = int(channels),
          .multiplier = int(weight.sizes[0] / channels),
          .h = axes == 1 ? Axis{1, 1, 1, 1, 0, 1} : read_axis(input, weight, window, axes - 2),
          .w = read_axis(input, weight, window, axes - 1),
          .input = view_of(input),
          .weight = view_of(weight)};
}

inline Ints output_sizes(const Problem& p, const Argument& input) {
  if (input.dim() == 3) return {p.batch, p.out_channels(), p.w.output};
  return {p.batch, p.out_channels(), p.h.output, p.w.output};
}

inline Tensor allocate_image(const Argument& input, const Ints& sizes) {
  return input.allocate(sizes, dense_strides(sizes, input.is_channels_last()), input.dtype());
}

// How allocate_image would lay a tensor out, for planning before it exists.
inline View planned_image(DType dtype, const Ints& sizes, bool channels_last) {
  alignas(16) static char somewhere;
  const Ints strides = dense_strides(sizes, channels_last);
  const int64_t row = sizes.size() == 4 ? strides[2] : 0;
  return {&somewhere, dtype, strides[0], strides[1], row, strides.back()};
}

inline View planned_image(const Argument& input, const Ints& sizes) {
  return planned_image(input.dtype(), sizes, input.is_channels_last());
}

inline Problem read_backward(const Argument& grad_output, const Argument& input,
                             const Argument& weight, const Ints& window) {
  Problem p = read_problem(input, weight, window);
  p.backward = true;
  p.grad_output = view_of(grad_output.expect_like(input).expect_sizes(output_sizes(p, input)));
  return p;
}

inline void read_epilogue(Problem& p, const Argument& input, const Argument& bias,
                          int64_t activation, double negative_slope) {
  p.bias = bias.expect_parameter_of(input).expect_sizes({p.out_channels()}).view();
  p.activation = Activation::from_code(input.op, activation, negative_slope);
}

// The gradients that a backward op returns. Each is null unless it is needed.
struct Gradients {
  OptionalTensor input, weight, bias;

  Gradients(Problem& p, const Argument& of_input, const Argument& of_weight,
            const Argument& of_bias, bool needs_input, bool needs_weight, bool needs_bias) {
    if (needs_input) input = allocate_image(of_input, of_input.sizes);
    if (needs_weight) weight = of_weight.allocate_like();
    if (needs_bias && of_bias) bias = of_bias.allocate_like();
    p.grad_input = view_of(Argument(of_input.op, "grad_input", input));
    p.grad_weight = view_of(Argument(of_input.op, "grad_weight", weight));
    p.grad_bias = Argument(of_input.op, "grad_bias", bias).view();
  }
};

}  // namespace torch_ext::depthwise
