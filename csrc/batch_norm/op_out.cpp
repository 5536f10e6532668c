// Batch norm in the caller's memory, as the graph API has it: nothing is allocated or copied, and
// the mean and the inverse standard deviation are tensors of their own.
#include "batch_norm/call.h"

namespace torch_ext::batch_norm {
namespace {

// The arguments that all three ops begin with.
struct Common : Call {
  const Argument residual, weight, bias;

  Common(const Tensor& input, const OptionalTensor& residual_tensor,
         const OptionalTensor& weight_tensor, const OptionalTensor& bias_tensor, int64_t activation,
         double negative_slope)
      : Call(input, false),
        residual(kOp, "residual", residual_tensor),
        weight(kOp, "weight", weight_tensor),
        bias(kOp, "bias", bias_tensor) {
    set_affine(weight_tensor, bias_tensor, activation, negative_slope);
    p.residual = in_place(residual);
  }
};

constexpr const char* kCommon =
    "Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, int activation, "
    "float negative_slope, ";

// The next statistics may be the running ones.
std::string train_out(const Request& request, Tensor input, OptionalTensor residual,
                      OptionalTensor weight, OptionalTensor bias, int64_t activation,
                      double negative_slope, OptionalTensor running_mean,
                      OptionalTensor running_var, OptionalTensor momentum, Tensor eps,
                      Tensor out_tensor, OptionalTensor saved_mean, OptionalTensor saved_invstd,
                      OptionalTensor next_mean_tensor, OptionalTensor next_var_tensor) {
  Common call(input, residual, weight, bias, activation, negative_slope);
  Problem& p = call.p;
  const Argument old_mean = call.vector("running_mean", running_mean);
  const Argument old_var = call.vector("running_var", running_var);
  const Argument next_mean = call.vector("next_mean", next_mean_tensor);
  const Argument next_var = call.vector("next_var", next_var_tensor);
  const Argument mean = call.vector("mean", saved_mean), out(kOp, "out", out_tensor);
  const Argument invstd = call.vector("invstd", saved_invstd);
  const Argument read_mean = old_mean.unless_updated_as(next_mean);
  const Argument read_var = old_var.unless_updated_as(next_var);
  p.training = true;
  call.set_running(old_mean, old_var);
  p.eps = Argument(kOp, "eps", eps).number_beside(call.input);
  if (momentum) p.momentum = Argument(kOp, "momentum", momentum).number_beside(call.input);
  if (!(p.eps.value >= 0)) fail(kOp, "expected eps of 0 or more, got ", p.eps.value);
  p.output = call.in_place(out), p.mean = mean.view(), p.invstd = invstd.view();
  p.next_mean = next_mean.view(), p.next_var = next_var.view();
  expect_separate({&out, &mean, &invstd, &next_mean, &next_var},
                  {&call.input, &call.residual, &call.weight, &call.bias, &read_mean, &read_var});
  return call.serve(request, {&call.input, &call.residual, &out});
}

std::string infer_out(const Request& request, Tensor input, OptionalTensor residual,
                      OptionalTensor weight, OptionalTensor bias, int64_t activation,
                      double negative_slope, Tensor mean_tensor, Tensor invstd_tensor,
                      Tensor out_tensor) {
  Common call(input, residual, weight, bias, activation, negative_slope);
  const Argument mean = call.vector("mean", mean_tensor), out(kOp, "out", out_tensor);
  const Argument invstd = call.vector("invstd", invstd_tensor);
  call.set_running(mean, invstd);
  call.p.variance_is_invstd = true;
  call.p.output = call.in_place(out);
  expect_separate({&out}, {&call.input, &call.residual, &call.weight, &call.bias, &mean, &invstd});
  return call.serve(request, {&call.input});
}

// With `gated`, the residual is the activation's whole input, which then is not recomputed.
std::string backward_out(const Request& request, Tensor input, OptionalTensor residual,
                         OptionalTensor weight, OptionalTensor bias, int64_t activation,
                         double negative_slope, bool gated, Tensor grad_tensor, Tensor mean_tensor,
                         Tensor invstd_tensor, OptionalTensor grad_input_tensor,
                         OptionalTensor grad_residual_tensor, OptionalTensor grad_weight_tensor,
                         OptionalTensor grad_bias_tensor) {
  Common call(input, residual, weight, bias, activation, negative_slope);
  Problem& p = call.p;
  const Argument grad_output(kOp, "grad_output", grad_tensor);
  const Argument mean = call.vector("mean", mean_tensor);
  const Argument invstd = call.vector("invstd", invstd_tensor);
  const Argument grad_input(kOp, "grad_input", grad_input_tensor);
  const Argument grad_residual(kOp, "grad_residual", grad_residual_tensor);
  const Argument grad_weight = call.vector("grad_weight", grad_weight_tensor);
  const Argument grad_bias = call.vector("grad_bias", grad_bias_tensor);
  p.backward = p.training = true, p.gated = gated && residual;
  p.grad_output = call.in_place(grad_output), p.mean = mean.view(), p.invstd = invstd.view();
  p.grad_input = call.in_place(grad_input), p.grad_residual = call.in_place(grad_residual);
  p.grad_weight = grad_weight.view(), p.grad_bias = grad_bias.view();
  expect_separate(
      {&grad_input, &grad_residual, &grad_weight, &grad_bias},
      {&call.input, &call.residual, &call.weight, &call.bias, &grad_output, &mean, &invstd});
  return call.serve(request,
                    {&call.input, &call.residual, &grad_output, &grad_input, &grad_residual});
}

}  // namespace

#ifndef USE_CUDA
STABLE_TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  const auto define = [&](const char* name, const char* arguments) {
    define_with_plan(library, name, kCommon + std::string(arguments));
  };
  define("_batch_norm_train_out",
         "Tensor? running_mean, Tensor? running_var, Tensor? momentum, Tensor eps, Tensor(a!) out, "
         "Tensor(b!)? mean, Tensor(c!)? invstd, Tensor(d!)? next_mean, Tensor(e!)? next_var");
  define("_batch_norm_infer_out", "Tensor mean, Tensor invstd, Tensor(a!) out");
  define("_batch_norm_backward_out",
         "bool gated, Tensor grad_output, Tensor mean, Tensor invstd, Tensor(a!)? grad_input, "
         "Tensor(b!)? grad_residual, Tensor(c!)? grad_weight, Tensor(d!)? grad_bias");
}
#endif

TORCH_EXT_KERNELS(library) {
  WithPlan<&train_out>::implement(library, "_batch_norm_train_out");
  WithPlan<&infer_out>::implement(library, "_batch_norm_infer_out");
  WithPlan<&backward_out>::implement(library, "_batch_norm_backward_out");
}

}  // namespace torch_ext::batch_norm
