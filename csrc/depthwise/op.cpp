#include "elementwise/op.h"
#include "depthwise/arguments.h"

namespace torch_ext::depthwise {
namespace {

Tensor forward(Tensor input_tensor, Tensor weight_tensor, OptionalTensor bias, Ints window,
               int64_t activation, double negative_slope) {
  const char* const op = name_of_op(window);
  const Argument input(op, "input", input_tensor);
  Problem p = read_problem(input, {op, "weight", weight_tensor}, window);
  read_epilogue(p, input, {op, "bias", bias}, activation, negative_slope);

  const DeviceScope device(input);
  const Tensor output = allocate_image(input, output_sizes(p, input));
  p.output = view_of(Argument(op, "output", output));
  if (p.batch == 0) return output;
  const Plan plan = make_plan(p, device.limits);
  last_kernel = plan.name();
  run(p, plan, device);
  return output;
}

std::string forward_out(const Request& request, Tensor input_tensor, Tensor weight_tensor,
                        OptionalTensor bias_tensor, Ints window, int64_t activation,
                        double negative_slope, Tensor out_tensor) {
  const char* const op = name_of_op(window);
  const Argument input(op, "input", input_tensor), weight(op, "weight", weight_tensor);
  const Argument bias(op, "bias", bias_tensor), out(op, "out", out_tensor);
  Problem p = read_problem(input, weight, window);
  read_epilogue(p, input, bias, activation, negative_slope);
  p.output = view_of(out.expect_like(input).expect_sizes(output_sizes(p, input)));
  expect_separate({&out}, {&input, &weight, &bias});

  const DeviceScope device(input);
  const Plan plan = make_plan(p, request.limits_of(device), request.choice);
  if (request.only_plans()) return plan.to_json();
  if (p.batch > 0) run(p, plan, device);
  return "";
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
  read_epilogue(p, input, bias, activation, negative_slope);

  const DeviceScope device(input);
  const Gradients gradients(p, input, weight, bias, needs_input, needs_weight, needs_bias);
  Plan plan = make_plan(p, device.limits), best = plan;

  // Autograd may hand over a gradient in any layout. One copy costs less than a slower kernel.
  if (plan.loads_elements()) {
    Problem in_order = p;
    in_order.grad_output = planned_image(input, grad_output.sizes);
    best = make_plan(in_order, device.limits);
  }
  OptionalTensor replaced;
  if (p.activation && !best.recomputes()) {
    // Convolving again costs two passes over memory, and saves keeping a second tensor.
    const Tensor values = forward(input_tensor, weight_tensor, bias_tensor, window, 0, 0);
    replaced = elementwise::apply(std::exchange(p.activation, {}), values, grad_tensor);
  } else if (best.kernel != plan.kernel) {
    replaced = allocate_image(input, grad_output.sizes);
    torch::stable::copy_(*replaced, grad_tensor);
  }
  if (replaced) {
    p.grad_output = view_of(Argument(op, "grad_output", replaced));
    plan = make_plan(p, device.limits);
  }
  if (!plan.recomputes()) p.bias = {};
  const Request request;
  p.workspace = request.scratch(plan.workspace_bytes, {&input});
  run(p, plan, device);
  return {gradients.input, gradients.weight, gradients.bias};
}

// Each of the input and the weight matters only to the other's gradient. Without that gradient it
// gives just its shape, and its own gradient may stand in for it.
std::string backward_out(const Request& request, Tensor grad_tensor, Tensor input_tensor,
                         Tensor weight_tensor, Ints window, OptionalTensor grad_input_tensor,
                         OptionalTensor grad_weight_tensor, OptionalTensor grad_bias_tensor) {
  const char* const op = name_of_op(window);
  const Argument grad_output(op, "grad_output", grad_tensor), input(op, "input", input_tensor);
  const Argument weight(op, "weight", weight_tensor);
  const Argument grad_input(op, "grad_input", grad_input_tensor);
  const Argument grad_weight(op, "grad_weight", grad_weight_tensor);
  const Argument grad_bias(op, "grad_bias", grad_bias_tensor);
  Problem p = read_backward(grad_output, input, weight, window);
  p.grad_input = view_of(grad_input.expect_like(input).expect_sizes(input.sizes));
  p.grad_weight = view_of(grad_weight.expect_parameter_of(input).expect_sizes(weight.sizes));
  p.grad_bias = grad_bias.expect_parameter_of(input).expect_sizes({p.out_channels()}).view();
  const Argument* const read_input = grad_weight ? &input : &grad_output;
  const Argument* const read_weight = grad_input ? &weight : &grad_output;
  expect_separate({&grad_input, &grad_weight, &grad_bias}, {&grad_output, read_input, read_weight});

  const DeviceScope device(input);
  const Plan plan = make_plan(p, request.limits_of(device), request.choice);
  if (request.only_plans()) return plan.to_json();
  p.workspace = request.scratch(
      plan.workspace_bytes, {&input, &weight, &grad_output, &grad_input, &grad_weight, &grad_bias});
  run(p, plan, device);
  return "";
}

std::string plan(Tensor input_tensor, Tensor weight_tensor, Ints window, bool backward,
                 Ints limits) {
  const char* const op = name_of_op(window);
  const Argument input(op, "input", input_tensor), weight(op, "weight", weight_tensor);
  Problem p = read_problem(input, weight, window);
  p.backward = backward;
  (backward ? p.grad_output : p.output) = planned_image(input, output_sizes(p, input));
  if (backward) p.grad_input = planned_image(input, input.sizes), p.grad_weight = p.weight;
  return make_plan(p, Request{.limits = limits}.limits_of(DeviceScope(input))).to_json();
}

}  // namespace

#ifndef USE_CUDA
STABLE_TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def(
      "_depthwise_forward(Tensor input, Tensor weight, Tensor? bias, int[] window, "
      "int activation, float negative_slope) -> Tensor");
  define_with_plan(library, "_depthwise_forward_out",
                   "Tensor input, Tensor weight, Tensor? bias, int[] window, "
                   "int activation, float negative_slope, Tensor(a!) out");
  library.def(
      "_depthwise_backward(Tensor grad_output, Tensor input, Tensor weight, Tensor? bias, "
      "int[] window, bool needs_input, bool needs_weight, bool needs_bias=True, "
      "int activation=0, float negative_slope=0.) -> (Tensor?, Tensor?, Tensor?)");
  define_with_plan(library, "_depthwise_backward_out",
                   "Tensor grad_output, Tensor input, Tensor weight, int[] window, "
                   "Tensor(a!)? grad_input, Tensor(b!)? grad_weight, Tensor(c!)? grad_bias");
  library.def(
      "_depthwise_plan(Tensor input, Tensor weight, int[] window, bool backward, int[] limits) "
      "-> str");
}
#endif

TORCH_EXT_KERNELS(library) {
  library.impl("_depthwise_forward", TORCH_BOX(&forward));
  WithPlan<&forward_out>::implement(library, "_depthwise_forward_out");
  library.impl("_depthwise_backward", TORCH_BOX(&backward));
  WithPlan<&backward_out>::implement(library, "_depthwise_backward_out");
  library.impl("_depthwise_plan", TORCH_BOX(&plan));
}

}  // namespace torch_ext::depthwise
