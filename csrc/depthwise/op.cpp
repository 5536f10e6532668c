#include "activation/op.h"
#include "common/tensor.h"
#include "depthwise/plan.h"

namespace torch_ext::depthwise {
namespace {

// Keeps the kernels' arithmetic on coordinates within 32 bits.
constexpr int64_t kSizeLimit = int64_t{1} << 30;

// For one axis or for two, `window` has each stride, then the padding before and after each, and
// then each dilation.
const char* name_of_op(const Ints& window) {
  if (window.size() == 4) return "depthwise_conv1d";
  if (window.size() == 8) return "depthwise_conv2d";
  fail("depthwise_conv2d", "expected a window of 4 or 8 numbers, got ", Listed{window});
}

// A sequence is an image of one row.
View view_of(const Argument& tensor) {
  View view = tensor.view();
  if (tensor.dim() == 3) std::swap(view.h, view.w);
  return view;
}

Axis read_axis(const Argument& input, const Argument& weight, const Ints& window, int d) {
  const int axes = window.size() / 4;
  const char *op = input.op, *name = axes == 1 ? "length" : d == 0 ? "height" : "width";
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

Problem read_problem(const Argument& input, const Argument& weight, const Ints& window) {
  const char* const op = input.op;
  const int axes = window.size() / 4;
  if (input.dim() != 2 + axes) {
    fail(op, "expected input of shape ",
         axes == 1 ? "[N, C, L] or [C, L]" : "[N, C, H, W] or [C, H, W]", ", got ",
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
         axes == 1 ? "K" : "kH, kW", "], got ", Listed{weight.sizes});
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
          .h = axes == 1 ? Axis{1, 1, 1, 1, 0, 1} : read_axis(input, weight, window, 0),
          .w = read_axis(input, weight, window, axes - 1),
          .input = view_of(input),
          .weight = view_of(weight)};
}

Ints output_sizes(const Problem& p, const Argument& input) {
  if (input.dim() == 3) return {p.batch, p.out_channels(), p.w.output};
  return {p.batch, p.out_channels(), p.h.output, p.w.output};
}

Tensor allocate_image(const Argument& input, const Ints& sizes) {
  return input.allocate(sizes, dense_strides(sizes, input.is_channels_last()), input.dtype());
}

// How allocate_image would lay a tensor out, for planning before it exists.
View planned_image(const Argument& input, const Ints& sizes) {
  alignas(16) static char somewhere;
  const Ints strides = dense_strides(sizes, input.is_channels_last());
  const int64_t row = sizes.size() == 4 ? strides[2] : 0;
  return {&somewhere, input.dtype(), strides[0], strides[1], row, strides.back()};
}

Tensor forward_into(const Tensor& input_tensor, const Tensor& weight_tensor,
                    const OptionalTensor& bias_tensor, const Ints& window, int64_t activation,
                    double negative_slope, OptionalTensor out) {
  const char* const op = name_of_op(window);
  const Argument input(op, "input", input_tensor), weight(op, "weight", weight_tensor);
  const Argument bias(op, "bias", bias_tensor);
  Problem p = read_problem(input, weight, window);
  p.bias = bias.expect_parameter_of(input).expect_sizes({p.out_channels()}).view();
  p.activation = Activation::from_code(op, activation, negative_slope);
  if (const Argument given(op, "out", out); given) {
    given.expect_like(input).expect_sizes(output_sizes(p, input));
    expect_separate({&given}, {&input, &weight, &bias});
  }

  const DeviceScope device(input);
  if (!out) out = allocate_image(input, output_sizes(p, input));
  p.output = view_of(Argument(op, "out", out));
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
  p.grad_output = view_of(grad_output.expect_like(input).expect_sizes(output_sizes(p, input)));
  return p;
}

// With an activation, `grad_tensor` is the gradient of the activation's output.
std::tuple<OptionalTensor, OptionalTensor, OptionalTensor> backward(
    Tensor grad_tensor, Tensor input_tensor, Tensor weight_tensor, OptionalTensor bias_tensor,
    Ints window, bool needs_input, bool needs_weight, bool needs_bias, int64_t activation,
    double negative_slope) {
  const char* const op = name_of_op(window);
  const Argument grad_output(op, "grad_output", grad_tensor), input(op, "input", input_tensor);
  const Argument weight(op, "weight", weight_tensor), bias(op, "bias", bias_tensor);
  Problem p = read_backward(grad_output, input, weight, window);
  p.bias = bias.expect_parameter_of(input).expect_sizes({p.out_channels()}).view();
  p.activation = Activation::from_code(op, activation, negative_slope);

  const DeviceScope device(input);
  OptionalTensor grad_input, grad_weight, grad_bias, replaced, workspace;
  if (needs_input) grad_input = allocate_image(input, input.sizes);
  if (needs_weight) grad_weight = weight.allocate_like();
  if (needs_bias && bias) grad_bias = bias.allocate_like();
  p.grad_input = view_of(Argument(op, "grad_input", grad_input));
  p.grad_weight = view_of(Argument(op, "grad_weight", grad_weight));
  p.grad_bias = Argument(op, "grad_bias", grad_bias).view();
  Plan plan = make_plan(p, device.limits);

  // Autograd may hand over a gradient in any layout. One copy costs less than a slower kernel.
  Problem in_order = p;
  in_order.grad_output = planned_image(input, grad_output.sizes);
  const Plan best = plan.kernel == Kernel::general || plan.kernel == Kernel::lattice
                        ? make_plan(in_order, device.limits)
                        : plan;
  if (p.activation && !best.recomputes()) {
    // Convolving again costs two passes over memory, and saves keeping a second tensor.
    const Tensor values =
        forward_into(input_tensor, weight_tensor, bias_tensor, window, 0, 0, std::nullopt);
    replaced = activation::apply(std::exchange(p.activation, {}), values, grad_tensor);
  } else if (best.kernel != plan.kernel) {
    replaced = allocate_image(input, grad_output.sizes);
    torch::stable::copy_(*replaced, grad_tensor);
  }
  if (replaced) {
    p.grad_output = view_of(Argument(op, "grad_output", replaced));
    plan = make_plan(p, device.limits);
  }
  if (!plan.recomputes()) p.bias = {};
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
  const char* const op = name_of_op(window);
  const Argument grad_output(op, "grad_output", grad_tensor), input(op, "input", input_tensor);
  const Argument weight(op, "weight", weight_tensor);
  const Argument grad_input(op, "grad_input", grad_input_tensor);
  const Argument grad_weight(op, "grad_weight", grad_weight_tensor);
  const Argument grad_bias(op, "grad_bias", grad_bias_tensor);
  const Argument workspace(op, "workspace", workspace_tensor);
  Problem p = read_backward(grad_output, input, weight, window);
  p.grad_input = view_of(grad_input.expect_like(input).expect_sizes(input.sizes));
  p.grad_weight = view_of(grad_weight.expect_parameter_of(input).expect_sizes(weight.sizes));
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
  const char* const op = name_of_op(window);
  const Argument input(op, "input", input_tensor), weight(op, "weight", weight_tensor);
  Problem p = read_problem(input, weight, window);
  p.backward = backward;
  (backward ? p.grad_output : p.output) = planned_image(input, output_sizes(p, input));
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
      "int[] window, bool needs_input, bool needs_weight, bool needs_bias=True, "
      "int activation=0, float negative_slope=0.) -> (Tensor?, Tensor?, Tensor?)");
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
