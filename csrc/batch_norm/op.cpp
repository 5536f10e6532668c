#include "batch_norm/plan.h"
#include "common/tensor.h"

namespace torch_ext::batch_norm {
namespace {

using torch::headeronly::ScalarType;

constexpr const char* kOp = "batch_norm";

// Keeps the kernels' arithmetic on positions within 32 bits.
constexpr int64_t kSizeLimit = int64_t{1} << 30;

// Checks one call's arguments as they are added to its problem. Nothing runs before `run`.
class Call {
 public:
  Problem p;
  const Argument input;

  explicit Call(const Tensor& input_tensor) : input(kOp, "input", input_tensor) {
    if (input.dim() < 2) {
      fail(kOp, "expected input of shape [N, C, ...], got ", Listed{input.sizes});
    }
    p.dtype = input.dtype();
    p.batch = input.sizes[0], p.plane = 1;
    for (int d = 2; d < input.dim(); ++d) p.plane *= input.sizes[d];
    if (input.sizes[1] == 0 || input.sizes[1] >= kSizeLimit || p.count() >= kSizeLimit) {
      fail(kOp, "expected input with 1 to 2^30 - 1 channels of under 2^30 values, got ",
           Listed{input.sizes});
    }
    p.channels = input.sizes[1];
    strides_ = dense_strides(input.sizes, input.is_channels_last());
    if (input.is_channels_last() || p.count() == 0) p.batch = p.count(), p.plane = 1;
    p.input = readable(input, input_tensor);
  }

  View image(const char* name, const OptionalTensor& tensor) {
    const Argument argument(kOp, name, tensor);
    argument.expect_like(input).expect_sizes(input.sizes);
    return argument ? readable(argument, *tensor) : View{};
  }

  // The view of a tensor, if it is in the input's format with whole pixels or whole planes.
  std::optional<View> view_of(const Argument& image) const {
    if (p.count() == 0) return View{image.data, p.dtype};
    const bool pixels = p.channels_last();
    int64_t step = image.strides[0], span = pixels ? 0 : 1;
    for (int d = image.dim() - 1; d >= 0; --d) {
      if (d == 1 || image.sizes[d] == 1 || (d == 0 && !pixels)) continue;
      if (span == 0) span = step = image.strides[d];
      if (image.strides[d] != span || span == 0) return std::nullopt;
      span *= image.sizes[d];
    }
    if (pixels && p.channels > 1 && image.strides[1] != 1) return std::nullopt;
    return View{image.data, p.dtype, step, pixels ? 1 : image.strides[1]};
  }

  Tensor new_image(View& view) const {
    Tensor tensor = input.allocate(input.sizes, strides_, p.dtype);
    view = *view_of(Argument(kOp, "result", tensor));
    return tensor;
  }

  Argument vector(const char* name, const OptionalTensor& tensor) const {
    Argument argument(kOp, name, tensor);
    argument.expect_parameter_of(input).expect_sizes({p.channels});
    return argument;
  }

  void set_affine(const OptionalTensor& weight, const OptionalTensor& bias, int64_t activation,
                  double negative_slope) {
    p.weight = vector("weight", weight).view(), p.bias = vector("bias", bias).view();
    p.activation = Activation::from_code(kOp, activation, negative_slope);
  }

  void set_running(const Argument& mean, const Argument& var) {
    if (bool(mean) != bool(var) || (!mean && !p.training)) {
      fail(kOp, "expected both running_mean and running_var", p.training ? " or neither" : "",
           ", got ",
           mean  ? "only the mean"
           : var ? "only the variance"
                 : "neither");
    }
    p.running_mean = mean.view(), p.running_var = var.view();
  }

  // The mean and the inverse standard deviation are the two rows of one tensor.
  void set_statistics(const Tensor& tensor) {
    const Argument statistics(kOp, "statistics", tensor);
    statistics.expect_device_of(input).expect_sizes({2, p.channels});
    statistics.expect_dtype(p.dtype == DType::float64 ? ScalarType::Double : ScalarType::Float);
    const View both = statistics.view();
    p.mean = {both.data, both.dtype, both.c};
    p.invstd = {static_cast<char*>(both.data) + both.n * size_of(both.dtype), both.dtype, both.c};
  }

  void import_moments(const OptionalTensor& tensor, bool one_set) {
    const Argument moments(kOp, "moments", tensor);
    if (!moments) return;
    p.ranks = moments.dim() > 0 && !one_set ? std::min(moments.sizes[0], kSizeLimit) : 1;
    const Ints sizes{std::max(p.ranks, 1), 3, p.channels};
    moments.expect_device_of(input).expect_dtype(ScalarType::Double).expect_sizes(sizes);
    p.imported = static_cast<double*>(moments.expect_contiguous().data);
  }

  Tensor export_moments() {
    const Ints sizes{1, 3, p.channels};
    Tensor moments = input.allocate(sizes, dense_strides(sizes), DType::float64);
    p.exported = static_cast<double*>(moments.data_ptr());
    return moments;
  }

  void run(const OptionalTensor& given_workspace = std::nullopt) {
    const DeviceScope device(input);
    const Plan plan = make_plan(p, device.limits);
    OptionalTensor workspace = given_workspace;
    if (workspace) {
      Argument(kOp, "workspace", workspace)
          .expect_device_of(input)
          .expect_workspace(plan.workspace_bytes);
    } else if (plan.workspace_bytes > 0) {
      workspace = input.allocate_bytes(plan.workspace_bytes);
    }
    if (workspace) p.workspace = static_cast<Sums*>(workspace->data_ptr());
    batch_norm::run(p, plan, device);
  }

 private:
  // Any other layout is copied: both passes then read it at full speed.
  View readable(const Argument& image, const Tensor& tensor) {
    if (const auto view = view_of(image)) return *view;
    View view;
    torch::stable::copy_(copies_.emplace_back(new_image(view)), tensor);
    return view;
  }

  Ints strides_;
  std::vector<Tensor> copies_;
};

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
  p.eps = eps;
  p.residual = call.image("residual", residual);
  const Tensor output = call.new_image(p.output);
  const Tensor statistics =
      call.input.allocate({2, p.channels}, {p.channels, 1}, accumulator_of(p.dtype));
  call.set_statistics(statistics);
  const Tensor mask = call.input.allocate_bytes(wants_mask ? p.mask_bytes() : 0);
  if (wants_mask) p.mask = static_cast<uint8_t*>(mask.data_ptr());
  call.run();
  return {output, statistics, mask};
}

Results train(Tensor input, OptionalTensor residual, OptionalTensor weight, OptionalTensor bias,
              OptionalTensor running_mean, OptionalTensor running_var,
              OptionalTensor counter_tensor, OptionalTensor moments, bool cumulative,
              double momentum, double eps, int64_t activation, double negative_slope,
              bool wants_mask) {
  Call call(input);
  Problem& p = call.p;
  p.training = true;
  call.set_affine(weight, bias, activation, negative_slope);
  call.import_moments(moments, false);
  const Argument mean = call.vector("running_mean", running_mean);
  const Argument var = call.vector("running_var", running_var);
  const Argument counter(kOp, "num_batches_tracked", counter_tensor);
  counter.expect_device_of(call.input).expect_dtype(ScalarType::Long).expect_sizes({});
  if (cumulative && !counter)
    fail(kOp, "expected num_batches_tracked with momentum=None, got None");
  expect_separate({&mean, &var}, {&call.input});
  call.set_running(mean, var);
  p.next_mean = p.running_mean, p.next_var = p.running_var;
  p.counter = static_cast<int64_t*>(counter.data);
  p.cumulative = cumulative, p.momentum = momentum;
  return run_forward(call, residual, eps, wants_mask);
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

// Training into the caller's memory. The next statistics may be the running ones.
void train_out(Tensor input, OptionalTensor residual, OptionalTensor weight, OptionalTensor bias,
               OptionalTensor running_mean, OptionalTensor running_var, double momentum, double eps,
               int64_t activation, double negative_slope, Tensor out_tensor, Tensor saved_mean,
               Tensor saved_invstd, OptionalTensor next_mean_tensor, OptionalTensor next_var_tensor,
               Tensor workspace) {
  Call call(input);
  Problem& p = call.p;
  p.training = true, p.momentum = momentum, p.eps = eps;
  call.set_affine(weight, bias, activation, negative_slope);
  p.residual = call.image("residual", residual);
  const Argument old_mean = call.vector("running_mean", running_mean);
  const Argument old_var = call.vector("running_var", running_var);
  const Argument next_mean = call.vector("next_mean", next_mean_tensor);
  const Argument next_var = call.vector("next_var", next_var_tensor);
  const Argument mean = call.vector("mean", saved_mean),
                 invstd = call.vector("invstd", saved_invstd);
  const Argument out(kOp, "out", out_tensor), scratch(kOp, "workspace", workspace);
  const Argument addend(kOp, "residual", residual), scale(kOp, "weight", weight),
      shift(kOp, "bias", bias);
  call.set_running(old_mean, old_var);
  const auto output = call.view_of(out.expect_like(call.input).expect_sizes(call.input.sizes));
  if (!output) {
    fail(kOp, "expected out in the memory format of input, got strides ", Listed{out.strides});
  }
  const auto unless_updated = [](const Argument& old, const Argument& next) {
    return old && next && old.data == next.data && old.has_strides_of(next) &&
                   old.dtype() == next.dtype()
               ? Argument(kOp, old.name, std::nullopt)
               : old;
  };
  const Argument read_mean = unless_updated(old_mean, next_mean);
  const Argument read_var = unless_updated(old_var, next_var);
  expect_separate({&out, &mean, &invstd, &next_mean, &next_var, &scratch},
                  {&call.input, &addend, &scale, &shift, &read_mean, &read_var});
  p.output = *output, p.mean = mean.view(), p.invstd = invstd.view();
  p.next_mean = next_mean.view(), p.next_var = next_var.view();
  call.run(workspace);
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
  if ((needs & 4 && !weight) || (needs & 8 && !bias) || (needs & 12 && moments)) {
    fail(kOp,
         "expected a parameter, and no moments, for each parameter gradient, got needs=", needs);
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
  return to_json(make_plan(p, limits_for_plan(call.input, limits)));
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
      "_batch_norm_train_out(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, "
      "Tensor? running_mean, Tensor? running_var, float momentum, float eps, int activation, "
      "float negative_slope, Tensor(a!) out, Tensor(b!) mean, Tensor(c!) invstd, "
      "Tensor(d!)? next_mean, Tensor(e!)? next_var, Tensor(f!) workspace) -> ()");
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
  library.impl("_batch_norm_train_out", TORCH_BOX(&train_out));
  library.impl("_batch_norm_moments", TORCH_BOX(&local_moments));
  library.impl("_batch_norm_backward", TORCH_BOX(&backward));
  library.impl("_batch_norm_plan", TORCH_BOX(&plan));
}

}  // namespace torch_ext::batch_norm
