// Instance norm in the caller's memory, as the graph API has it: nothing is allocated or copied.
#include "group_norm/call.h"

namespace torch_ext::group_norm {
namespace {

struct InPlace : Call {
  const Argument mean, invstd;

  InPlace(const Tensor& x, const OptionalTensor& scale, const OptionalTensor& shift,
          int64_t activation, double negative_slope, const OptionalTensor& means,
          const OptionalTensor& invstds)
      : Call(x, std::nullopt, scale, shift, {}, {}, activation, negative_slope),
        mean(input.op, "mean", means),
        invstd(input.op, "inv_variance", invstds) {
    for (const Argument* one : {&mean, &invstd}) {
      one->expect_device_of(input).expect_accumulator_of(p.dtype);
      one->expect_sizes({p.batch, p.channels}).expect_contiguous();
    }
    p.statistics[kMean] = mean.data, p.statistics[kInvstd] = invstd.data;
  }

  void* address_of(const Argument& image) const {
    return image.expect_like(input)
        .expect_sizes(input.sizes)
        .expect_packed(input.is_channels_last())
        .data;
  }
};

std::string forward_out(const Request& request, Tensor input, OptionalTensor weight,
                        OptionalTensor mean, OptionalTensor invstd, OptionalTensor bias,
                        OptionalTensor residual_tensor, int64_t activation, double negative_slope,
                        Tensor eps, Tensor out_tensor) {
  InPlace call(input, weight, bias, activation, negative_slope, mean, invstd);
  Problem& p = call.p;
  const char* const op = call.input.op;
  const Argument residual(op, "residual", residual_tensor), out(op, "out", out_tensor);
  p.input = call.address_of(call.input), p.other = call.address_of(residual);
  p.result = call.address_of(out), p.eps = Argument(op, "epsilon", eps).epsilon_on_host();
  const Argument added = residual.unless_updated_as(out);
  expect_separate({&out, &call.mean, &call.invstd},
                  {&call.input, &call.weight, &call.bias, &added});
  return call.serve(request);
}

std::string backward_out(const Request& request, Tensor input, OptionalTensor weight, Tensor mean,
                         Tensor invstd, Tensor grad_tensor, OptionalTensor of_input,
                         OptionalTensor of_weight, OptionalTensor of_bias) {
  InPlace call(input, weight, {}, 0, 0, mean, invstd);
  Problem& p = call.p;
  const char* const op = call.input.op;
  const Argument gradient(op, "grad", grad_tensor), grad_input(op, "grad_input", of_input);
  const Argument grad_weight(op, "grad_scale", of_weight), grad_bias(op, "grad_bias", of_bias);
  p.backward = true, p.input = call.address_of(gradient), p.other = call.address_of(call.input);
  p.result = call.address_of(grad_input);
  expect_separate({&grad_input, &grad_weight, &grad_bias},
                  {&call.input, &call.weight, &call.mean, &call.invstd, &gradient});
  return call.serve(request, call.vector(grad_weight), call.vector(grad_bias));
}

}  // namespace

#ifndef USE_CUDA
STABLE_TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_with_plan(library, "_instance_norm_out",
                   "Tensor input, Tensor? weight, Tensor(a!)? mean, Tensor(b!)? invstd, "
                   "Tensor? bias, Tensor? residual, int activation, float negative_slope, "
                   "Tensor eps, Tensor(c!) out");
  define_with_plan(library, "_instance_norm_backward_out",
                   "Tensor input, Tensor? weight, Tensor mean, Tensor invstd, Tensor grad_output, "
                   "Tensor(a!)? grad_input, Tensor(b!)? grad_weight, Tensor(c!)? grad_bias");
}
#endif

TORCH_EXT_KERNELS(library) {
  WithPlan<&forward_out>::implement(library, "_instance_norm_out");
  WithPlan<&backward_out>::implement(library, "_instance_norm_backward_out");
}

}  // namespace torch_ext::group_norm
