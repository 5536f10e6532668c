#include "group_norm/call.h"

namespace torch_ext::group_norm {
namespace {

// Returns the output, and each group's statistics.
std::tuple<Tensor, Tensor> forward(Tensor input, std::optional<int64_t> groups,
                                   OptionalTensor weight, OptionalTensor bias, OptionalTensor mean,
                                   OptionalTensor variance, int64_t activation,
                                   double negative_slope, double eps, OptionalTensor residual) {
  Call call(input, groups, weight, bias, mean, variance, activation, negative_slope);
  Problem& p = call.p;
  if (residual) p.other = call.image({call.input.op, "residual", residual}, *residual);
  p.input = call.image(call.input, input);
  const Tensor output = call.new_result(),
               statistics = call.new_sums({kStatistics, p.batch, p.groups});
  p.eps = eps, p.result = output.data_ptr();
  call.share_out(p.statistics, statistics.data_ptr());
  call.serve({});
  return {output, statistics};
}

// Returns the gradients of the input, the weight and the bias.
std::tuple<OptionalTensor, OptionalTensor, OptionalTensor> backward(
    Tensor input, std::optional<int64_t> groups, OptionalTensor weight, OptionalTensor bias,
    OptionalTensor mean, OptionalTensor variance, int64_t activation, double negative_slope,
    Tensor grad_output, Tensor statistics_tensor, bool needs_input) {
  Call call(input, groups, weight, bias, mean, variance, activation, negative_slope);
  Problem& p = call.p;
  const Argument statistics(call.input.op, "statistics", statistics_tensor);
  statistics.expect_device_of(call.input)
      .expect_sizes({kStatistics, p.batch, p.groups})
      .expect_contiguous();
  statistics.expect_accumulator_of(p.dtype);
  p.input = call.image({call.input.op, "grad_output", grad_output}, grad_output);
  p.other = call.image(call.input, input);
  const OptionalTensor grad_input = needs_input ? call.new_result() : OptionalTensor();
  p.backward = true, p.result = grad_input ? grad_input->data_ptr() : nullptr;
  call.share_out(p.statistics, statistics.data);
  const auto gradient_of = [](const Argument& parameter) {
    return parameter ? parameter.allocate(parameter.sizes, {1}, parameter.dtype())
                     : OptionalTensor();
  };
  const OptionalTensor grad_weight = gradient_of(call.weight), grad_bias = gradient_of(call.bias);
  call.serve({}, call.vector({call.input.op, "grad_weight", grad_weight}),
             call.vector({call.input.op, "grad_bias", grad_bias}));
  return {grad_input, grad_weight, grad_bias};
}

}  // namespace

#ifndef USE_CUDA
STABLE_TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  const std::string shared =
      "Tensor input, int? groups, Tensor? weight, Tensor? bias, Tensor? running_mean, "
      "Tensor? running_var, int activation, float negative_slope";
  library.def(
      ("_group_norm_forward(" + shared + ", float eps, Tensor? residual) -> (Tensor, Tensor)")
          .c_str());
  library.def(
      ("_group_norm_backward(" + shared +
       ", Tensor grad_output, Tensor statistics, bool needs_input) -> (Tensor?, Tensor?, Tensor?)")
          .c_str());
}
#endif

TORCH_EXT_KERNELS(library) {
  library.impl("_group_norm_forward", TORCH_BOX(&forward));
  library.impl("_group_norm_backward", TORCH_BOX(&backward));
}

}  // namespace torch_ext::group_norm
