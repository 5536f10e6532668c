#include "batch_norm/call.h"

namespace torch_ext::batch_norm {
namespace {

bool mask_can_serve(const Activation& activation) {
  return activation.kind == Activation::relu || activation.kind == Activation::relu6 ||
         activation.kind == Activation::leaky_relu;
}

// The output, the statistics and the mask. That is empty rather than None when it is not wanted,
// because the compiler takes no optional result from an op that mutates.
using Results = std::tuple<Tensor, Tensor, Tensor>;

Results run_forward(Call& call, const OptionalTensor& residual, double eps, bool wants_mask) {
  Problem& p = call.p;
  if (wants_mask && !(residual && mask_can_serve(p.activation))) {
    fail(kOp, "expected a residual and a piecewise-linear activation for a mask, got others");
  }
  p.eps = {eps};
  p.residual = call.image("residual", residual);
  const Tensor output = call.new_image(p.output);
  const Tensor statistics = call.new_statistics();
  const Tensor mask = call.input.allocate_bytes(wants_mask ? p.mask_bytes() : 0);
  if (wants_mask) p.mask = static_cast<uint8_t*>(mask.data_ptr());
  call.run();
  return {output, statistics, mask};
}

void prepare_training(Call& call, const OptionalTensor& running_mean,
                      const OptionalTensor& running_var, const OptionalTensor& counter_tensor,
                      bool cumulative, double momentum) {
  Problem& p = call.p;
  p.training = true;
  const Argument mean = call.vector("running_mean", running_mean);
  const Argument var = call.vector("running_var", running_var);
  const Argument counter(kOp, "num_batches_tracked", counter_tensor);
  counter.expect_device_of(call.input).expect_dtype(ScalarType::Long).expect_sizes({});
  if (cumulative && !counter) {
    fail(kOp, "expected num_batches_tracked with momentum=None, got None");
  }
  expect_separate({&mean, &var}, {&call.input});
  call.set_running(mean, var);
  p.next_mean = p.running_mean, p.next_var = p.running_var;
  p.counter = static_cast<int64_t*>(counter.data);
  p.cumulative = cumulative, p.momentum = {momentum};
}

Results train(Tensor input, OptionalTensor residual, OptionalTensor weight, OptionalTensor bias,
              OptionalTensor running_mean, OptionalTensor running_var, OptionalTensor counter,
              OptionalTensor moments, bool cumulative, double momentum, double eps,
              int64_t activation, double negative_slope, bool wants_mask) {
  Call call(input);
  call.set_affine(weight, bias, activation, negative_slope);
  call.import_moments(moments, false);
  prepare_training(call, running_mean, running_var, counter, cumulative, momentum);
  return run_forward(call, residual, eps, wants_mask);
}

// The statistics alone, for a kernel that normalises as it loads. Given the `moments`, it reads no
// input. The weight and the bias are only checked, so that nothing is updated if they are wrong.
Tensor measure(Tensor input, OptionalTensor weight, OptionalTensor bias,
               OptionalTensor running_mean, OptionalTensor running_var, OptionalTensor counter,
               bool training, bool cumulative, double momentum, double eps,
               OptionalTensor moments) {
  Call call(input);
  call.set_affine(weight, bias, 0, 0);
  if (training) {
    call.import_moments(moments, false);
    prepare_training(call, running_mean, running_var, counter, cumulative, momentum);
  } else {
    call.set_running(call.vector("running_mean", running_mean),
                     call.vector("running_var", running_var));
  }
  call.p.eps = {eps};
  const Tensor statistics = call.new_statistics();
  call.run();
  return statistics;
}

Results infer(Tensor input, OptionalTensor residual, OptionalTensor weight, OptionalTensor bias,
              OptionalTensor running_mean, OptionalTensor running_var, double eps,
              int64_t activation, double negative_slope, bool wants_mask) {
  Call call(input);
  call.set_affine(weight, bias, activation, negative_slope);
  call.set_running(call.vector("running_mean", running_mean),
                   call.vector("running_var", running_var));
  return run_forward(call, residual, eps, wants_mask);
}

Tensor local_moments(Tensor input) {
  Call call(input);
  call.p.training = true;
  const Tensor moments = call.export_moments();
  call.run();
  return moments;
}

// `needs` has a bit for each result, from the lowest: the gradients of the input, the residual, the
// weight and the bias, and this rank's moments.
std::tuple<OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor> backward(
    Tensor grad_output, Tensor input, OptionalTensor residual, OptionalTensor weight,
    OptionalTensor bias, Tensor statistics, OptionalTensor mask_tensor, OptionalTensor moments,
    bool training, int64_t activation, double negative_slope, int64_t needs) {
  Call call(input);
  Problem& p = call.p;
  p.backward = true, p.training = training;
  call.set_affine(weight, bias, activation, negative_slope);
  call.set_statistics(statistics);
  call.import_moments(moments, true);
  if (const Argument mask(kOp, "mask", mask_tensor); mask) {
    if (residual || !mask_can_serve(p.activation)) {
      fail(kOp, "expected a piecewise-linear activation and no residual with a mask, got others");
    }
    mask.expect_device_of(call.input).expect_sizes({p.mask_bytes()}).expect_workspace(0);
    p.mask = static_cast<uint8_t*>(mask.data);
  }
  if ((needs & 4 && !weight) || (needs & 8 && !bias)) {
    fail(kOp, "expected a parameter for each parameter gradient, got needs=", needs);
  }
  p.grad_output = call.image("grad_output", grad_output);
  p.residual = call.image("residual", residual);

  OptionalTensor grad_input, grad_residual, grad_weight, grad_bias, exported;
  if (needs & 1) grad_input = call.new_image(p.grad_input);
  if (needs & 2) grad_residual = call.new_image(p.grad_residual);
  if (needs & 4) grad_weight = call.input.allocate({p.channels}, {1}, p.weight.dtype);
  if (needs & 8) grad_bias = call.input.allocate({p.channels}, {1}, p.bias.dtype);
  if (needs & 16) exported = call.export_moments();
  p.grad_weight = Argument(kOp, "grad_weight", grad_weight).view();
  p.grad_bias = Argument(kOp, "grad_bias", grad_bias).view();
  call.run();
  return {grad_input, grad_residual, grad_weight, grad_bias, exported};
}

std::string plan(Tensor input, bool residual, bool backward, Ints limits) {
  Call call(input);
  Problem& p = call.p;
  p.training = true, p.backward = backward;
  (backward ? p.grad_input : p.output) = p.input;
  if (residual) p.residual = p.input;
  return to_json(make_plan(p, Request{.limits = limits}.limits_of(DeviceScope(call.input))));
}

}  // namespace

#ifndef USE_CUDA
STABLE_TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def(
      "_batch_norm_train(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, "
      "Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? num_batches_tracked, "
      "Tensor? moments, bool cumulative, float momentum, float eps, int activation, "
      "float negative_slope, bool wants_mask) -> (Tensor, Tensor, Tensor)");
  library.def(
      "_batch_norm_infer(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, "
      "Tensor? running_mean, Tensor? running_var, float eps, int activation, "
      "float negative_slope, bool wants_mask) -> (Tensor, Tensor, Tensor)");
  library.def(
      "_batch_norm_measure(Tensor input, Tensor? weight, Tensor? bias, Tensor(a!)? running_mean, "
      "Tensor(b!)? running_var, Tensor(c!)? num_batches_tracked, bool training, bool cumulative, "
      "float momentum, float eps, Tensor? moments=None) -> Tensor");
  library.def("_batch_norm_moments(Tensor input) -> Tensor");
  library.def(
      "_batch_norm_backward(Tensor grad_output, Tensor input, Tensor? residual, Tensor? weight, "
      "Tensor? bias, Tensor statistics, Tensor? mask, Tensor? moments, bool training, "
      "int activation, float negative_slope, int needs) "
      "-> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)");
  library.def("_batch_norm_plan(Tensor input, bool residual, bool backward, int[] limits) -> str");
}
#endif

TORCH_EXT_KERNELS(library) {
  library.impl("_batch_norm_train", TORCH_BOX(&train));
  library.impl("_batch_norm_infer", TORCH_BOX(&infer));
  library.impl("_batch_norm_measure", TORCH_BOX(&measure));
  library.impl("_batch_norm_moments", TORCH_BOX(&local_moments));
  library.impl("_batch_norm_backward", TORCH_BOX(&backward));
  library.impl("_batch_norm_plan", TORCH_BOX(&plan));
}

}  // namespace torch_ext::batch_norm
