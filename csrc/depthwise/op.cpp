#include "common/tensor.h"
#include "depthwise/plan.h"

namespace torch_ext::depthwise {
namespace {

constexpr const char* kOp = "depthwise_conv2d";

// Keeps the kernels' arithmetic on coordinates within 32 bits.
constexpr int64_t kSizeLimit = int64_t{1} << 30;

// `window` is [stride h, stride w, pad top, pad bottom, pad left, pad right, dilation h,
// dilation w], and `d` is 0 for the height or 1 for the width.
Axis read_axis(const Argument& input, const Argument& weight, const Ints& window, int d) {
  const char* name = d == 0 ? "height" : "width";
  const int64_t size = input.sizes[2 + d], filter = weight.sizes[2 + d];
  const int64_t stride = window[d], dilation = window[6 + d];
  const int64_t before = window[2 + 2 * d], after = window[3 + 2 * d];
  const auto expect_range = [&](const char* what, int64_t value, int64_t least) {
    if (value < least || value >= kSizeLimit) {
      fail(kOp, "expected ", what, " ", name, " from ", least, " to 2^30 - 1, got ", value);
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
    fail(kOp, "expected a padded input ", name, " of at least ", reach,
         ", which the dilated filter spans, got ", padded);
  }
  return {int(size),    int((padded - reach) / stride + 1), int(filter), int(stride), int(before),
          int(dilation)};
}

Problem read_problem(const Argument& input, const Argument& weight, const Ints& window) {
  if (input.dim() != 4) {
    fail(kOp, "expected input of shape [N, C, H, W] or [C, H, W], got ", Listed{input.sizes});
  }
  const int64_t batch = input.sizes[0], channels = input.sizes[1];
  if (channels == 0 || channels >= kSizeLimit || batch >= kSizeLimit) {
    fail(kOp, "expected input with 1 to 2^30 - 1 channels and under 2^30 images, got ",
         Listed{input.sizes});
  }
  if (weight.dim() != 4 || weight.sizes[0] == 0 || weight.sizes[0] % channels != 0 ||
      weight.sizes[1] != 1) {
    fail(kOp, "expected weight of shape [a multiple of the input's ", channels,
         " channels, 1, kH, kW], got ", Listed{weight.sizes});
  }
  if (weight.numel() >= kSizeLimit) {
    fail(kOp, "expected weight with under 2^30 elements, got ", Listed{weight.sizes});
  }
  if (window.size() != 8) fail(kOp, "expected a window of 8 numbers, got ", Listed{window});
  const DType dtype = input.dtype();
  weight.expect_parameter_of(input);
  return {.dtype = dtype,
          .batch = int(batch),
          .channels = int(channels),
          .multiplier = int(weight.sizes[0] / channels),
          .h = read_axis(input, weight, window, 0),
          .w = read_axis(input, weight, window, 1),
          .input = input.view(),
          .weight = weight.view()};
}

Ints output_sizes(const Problem& p) { return {p.batch, p.out_channels(), p.h.output, p.w.output}; }

Tensor allocate_image(const Argument& input, const Ints& sizes) {
  return input.allocate(sizes, dense_strides(sizes, input.is_channels_last()), input.dtype());
}

// How allocate_image would lay a tensor out, for planning before it exists.
View planned_image(const Argument& input, const Ints& sizes) {
  alignas(16) static char somewhere;
  const Ints strides = dense_strides(sizes, input.is_channels_last());
  return {&somewhere, input.dtype(), strides[0], strides[1], strides[2], strides[3]};
}

Tensor forward_into(const Tensor& input_tensor, const Tensor& weight_tensor,
                    const OptionalTensor& bias_tensor, const Ints& window, int64_t activation,
                    double negative_slope, OptionalTensor out) {
  const Argument input(kOp, "input", input_tensor), weight(kOp, "weight", weight_tensor);
  const Argument bias(kOp, "bias", bias_tensor);
  Problem p = read_problem(input, weight, window);
  p.bias = bias.expect_parameter_of(input).expect_sizes({p.out_channels()}).view();
  p.activation = Activation::from_code(kOp, activation, negative_slope);
  if (const Argument given(kOp, "out", out); given) {
    given.expect_like(input).expect_sizes(output_sizes(p));
    expect_separate({&given}, {&input, &weight, &bias});
  }

  const DeviceScope device(input);
  if (!out) out = allocate_image(input, output_sizes(p));
  p.output = Argument(kOp, "out", out).view();
  if (p.batch > 0) run(p, make_plan(p, device.limits), device);
  return *out;
}

Tensor forward(Tensor input, Tensor weight, OptionalTensor bias, Ints window, int64_t activation,
               double negative_slope) {
  return forward_into(input, weight, bias, window, activation, negative_slope, std::nullopt);
}

void forward_out(Tensor input, Tensor weight, OptionalTensor bias, Ints window, int64_t activation,
                 double negative_slope, Tensor out) {
  forward_into(input, weight, bias, window, activation, negative_slope, out);
}

Problem read_backward(const Argument& grad_output, const Argument& input, const Argument& weight,
                      const Ints& window) {
  Problem p = read_problem(input, weight, window);
  p.backward = true;
  p.grad_output = grad_output.expect_like(input).expect_sizes(output_sizes(p)).view();
  return p;
}

// `bias` is given only if its gradient is wanted.
std::tuple<OptionalTensor, OptionalTensor, OptionalTensor> backward(
    Tensor grad_tensor, Tensor input_tensor, Tensor weight_tensor, OptionalTensor bias_tensor,
    Ints window, bool needs_input, bool needs_weight) {
  const Argument grad_output(kOp, "grad_output", grad_tensor), input(kOp, "input", input_tensor);
  const Argument weight(kOp, "weight", weight_tensor), bias(kOp, "bias", bias_tensor);
  Problem p = read_backward(grad_output, input, weight, window);
  bias.expect_parameter_of(input).expect_sizes({p.out_channels()});

  const DeviceScope device(input);
  OptionalTensor grad_input, grad_weight, grad_bias, reordered, workspace;
  if (needs_input) grad_input = allocate_image(input, input.sizes);
  if (needs_weight) grad_weight = weight.allocate_like();
  if (bias) grad_bias = bias.allocate_like();
  p.grad_input = Argument(kOp, "grad_input", grad_input).view();
  p.grad_weight = Argument(kOp, "grad_weight", grad_weight).view();
  p.grad_bias = Argument(kOp, "grad_bias", grad_bias).view();
  Plan plan = make_plan(p, device.limits);

  // Autograd may hand over a gradient in any layout. One copy costs less than the general kernel.
  if (plan.kernel == Kernel::general) {
    Problem in_order = p;
    in_order.grad_output = planned_image(input, grad_output.sizes);
    if (make_plan(in_order, device.limits).kernel != Kernel::general) {
      reordered = allocate_image(input, grad_output.sizes);
      torch::stable::copy_(*reordered, grad_tensor);
      p.grad_output = Argument(kOp, "grad_output", reordered).view();
      plan = make_plan(p, device.limits);
    }
  }
  if (plan.workspace_bytes > 0) {
    workspace = input.allocate_bytes(plan.workspace_bytes);
    p.workspace = workspace->data_ptr();
  }
  run(p, plan, device);
  return {grad_input, grad_weight, grad_bias};
}

void backward_out(Tensor grad_tensor, Tensor input_tensor, Tensor weight_tensor, Ints window,
                  OptionalTensor grad_input_tensor, OptionalTensor grad_weight_tensor,
                  OptionalTensor grad_bias_tensor, Tensor workspace_tensor) {
  const Argument grad_output(kOp, "grad_output", grad_tensor), input(kOp, "input", input_tensor);
  const Argument weight(kOp, "weight", weight_tensor);
  const Argument grad_input(kOp, "grad_input", grad_input_tensor);
  const Argument grad_weight(kOp, "grad_weight", grad_weight_tensor);
  const Argument grad_bias(kOp, "grad_bias", grad_bias_tensor);
  const Argument workspace(kOp, "workspace", workspace_tensor);
  Problem p = read_backward(grad_output, input, weight, window);
  p.grad_input = grad_input.expect_like(input).expect_sizes(input.sizes).view();
  p.grad_weight = grad_weight.expect_parameter_of(input).expect_sizes(weight.sizes).view();
  p.grad_bias = grad_bias.expect_parameter_of(input).expect_sizes({p.out_channels()}).view();
  expect_separate({&grad_input, &grad_weight, &grad_bias, &workspace},
                  {&grad_output, &input, &weight});

  workspace.expect_device_of(input);
  const DeviceScope device(input);
  const Plan plan = make_plan(p, device.limits);
  p.workspace = workspace.expect_workspace(plan.workspace_bytes).data;
  run(p, plan, device);
}

std::string plan(Tensor input_tensor, Tensor weight_tensor, Ints window, bool backward,
                 Ints limits) {
  const Argument input(kOp, "input", input_tensor), weight(kOp, "weight", weight_tensor);
  Problem p = read_problem(input, weight, window);
  p.backward = backward;
  (backward ? p.grad_output : p.output) = planned_image(input, output_sizes(p));
  if (backward) p.grad_input = planned_image(input, input.sizes), p.grad_weight = p.weight;
  return to_json(make_plan(p, limits_for_plan(input, limits)));
}

}  // namespace

#ifndef USE_CUDA
STABLE_TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def(
      "_depthwise_forward(Tensor input, Tensor weight, Tensor? bias, int[] window, "
      "int activation, float negative_slope) -> Tensor");
  library.def(
      "_depthwise_forward_out(Tensor input, Tensor weight, Tensor? bias, int[] window, "
      "int activation, float negative_slope, Tensor(a!) out) -> ()");
  library.def(
      "_depthwise_backward(Tensor grad_output, Tensor input, Tensor weight, Tensor? bias, "
      "int[] window, bool needs_input, bool needs_weight) -> (Tensor?, Tensor?, Tensor?)");
  library.def(
      "_depthwise_backward_out(Tensor grad_output, Tensor input, Tensor weight, int[] window, "
      "Tensor(a!)? grad_input, Tensor(b!)? grad_weight, Tensor(c!)? grad_bias, "
      "Tensor(d!) workspace) -> ()");
  library.def(
      "_depthwise_plan(Tensor input, Tensor weight, int[] window, bool backward, int[] limits) "
      "-> str");
}
#endif

TORCH_EXT_KERNELS(library) {
  library.impl("_depthwise_forward", TORCH_BOX(&forward));
  library.impl("_depthwise_forward_out", TORCH_BOX(&forward_out));
  library.impl("_depthwise_backward", TORCH_BOX(&backward));
  library.impl("_depthwise_backward_out", TORCH_BOX(&backward_out));
  library.impl("_depthwise_plan", TORCH_BOX(&plan));
}

}  // namespace torch_ext::depthwise
