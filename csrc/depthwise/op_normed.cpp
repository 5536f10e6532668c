// A depthwise convolution together with the batch norms on either side of it.
#include "common/norm/arguments.h"
#include "depthwise/arguments.h"

namespace torch_ext::depthwise {
namespace {

// Checks one call's arguments as they are added to its problem.
class Call {
 public:
  const char* const op;
  const Argument input, weight, bias;
  Problem p;

  Call(const Tensor& input_tensor, const Tensor& weight_tensor, const OptionalTensor& bias_tensor,
       const Ints& window)
      : op(name_of_op(window)),
        input(op, "input", input_tensor),
        weight(op, "weight", weight_tensor),
        bias(op, "bias", bias_tensor),
        p(read_problem(input, weight, window)),
        input_tensor_(input_tensor) {
    if (p.batch == 0 || p.multiplier != 1 || input.dim() != 4) {
      fail(op, "expected images and one filter a channel between norms, got input ",
           Listed{input.sizes}, " and weight ", Listed{weight.sizes});
    }
    read_epilogue(p, input, bias, 0, 0);
  }

  Tensor new_output() {
    const Tensor output = allocate_image(input, output_sizes(p, input));
    p.output = view_of(Argument(op, "output", output));
    return output;
  }

  Tensor new_moments(bool is_wanted) {
    const Tensor moments = allocate_moments(input, p.channels, is_wanted);
    if (is_wanted) p.norms.moments = static_cast<double*>(moments.data_ptr());
    return moments;
  }

  void run(const OptionalTensor& grad_output = std::nullopt) {
    const DeviceScope device(input);
    Plan plan = make_plan(p, device.limits);
    if (!plan.hosts_norms_of(p)) {
      copy_unless_in_order(p.input, input_tensor_);
      if (grad_output) copy_unless_in_order(p.grad_output, *grad_output);
      plan = make_plan(p, device.limits);
    }
    if (!plan.hosts_norms_of(p)) {
      fail(op, "expected a channels-last convolution whose kernel can host these norms, ",
           "got input ", Listed{input.sizes}, " with strides ", Listed{input.strides},
           " and weight ", Listed{weight.sizes});
    }
    const Request request;
    p.norms.partials =
        static_cast<ShiftedSums<double>*>(request.scratch(plan.workspace_bytes, {&input}));
    p.workspace = p.norms.partials + (p.norms.moments ? int64_t(plan.partials) * p.channels : 0);
    last_kernel = plan.name();
    depthwise::run(p, plan, device);
  }

 private:
  void copy_unless_in_order(View& view, const Tensor& tensor) {
    const Argument image(op, "image", tensor);
    if (is_aligned(image.data, 16) && image.strides == dense_strides(image.sizes, true)) return;
    torch::stable::copy_(copies_.emplace_back(allocate_image(input, image.sizes)), tensor);
    view = view_of(Argument(op, "copy", copies_.back()));
  }

  const Tensor& input_tensor_;
  std::vector<Tensor> copies_;
};

// Returns the output, and if it `measures`, the output's moments for the next norm to import.
std::tuple<Tensor, Tensor> normed_forward(Tensor input, Tensor weight, OptionalTensor bias,
                                          Ints window, OptionalTensor statistics,
                                          OptionalTensor norm_weight, OptionalTensor norm_bias,
                                          int64_t activation, double negative_slope,
                                          bool measures) {
  Call call(input, weight, bias, window);
  call.p.norms.before =
      measured_norm(call.input, call.p.channels, statistics, norm_weight, norm_bias);
  call.p.norms.input_activation = Activation::from_code(call.op, activation, negative_slope);
  const Tensor output = call.new_output(), moments = call.new_moments(measures);
  call.run();
  return {output, moments};
}

// Returns the gradient of the first norm's output, its moments for that norm's backward to import,
// and the gradients of the weight and the bias. Given the `output`, it finishes the next norm's
// gradient, and the first norm may be absent.
std::tuple<Tensor, Tensor, OptionalTensor, OptionalTensor> normed_backward(
    Tensor grad_output, Tensor input, Tensor weight, OptionalTensor bias, Ints window,
    OptionalTensor statistics, OptionalTensor norm_weight, OptionalTensor norm_bias,
    int64_t activation, double negative_slope, bool needs_weight, bool needs_bias,
    OptionalTensor output, OptionalTensor next_statistics, OptionalTensor next_weight,
    OptionalTensor next_moments) {
  Call call(input, weight, bias, window);
  Problem& p = call.p;
  if (!statistics && !output) fail(call.op, "expected a norm on either side, got none");
  if (output) {
    const auto dense = [&](const char* name, const Tensor& tensor) {
      const Argument image(call.op, name, tensor);
      image.expect_like(call.input).expect_sizes(output_sizes(p, call.input));
      return in_format(image, tensor, true);
    };
    grad_output = dense("grad_output", grad_output), output = dense("output", *output);
  }
  p = read_backward({call.op, "grad_output", grad_output}, call.input, call.weight, window);
  p.norms.unfinished =
      unfinished_norm(call.input, p.channels, output ? output->data_ptr() : nullptr,
                      next_statistics, next_weight, next_moments);
  p.norms.before = measured_norm(call.input, p.channels, statistics, norm_weight, norm_bias);
  p.norms.input_activation = Activation::from_code(call.op, activation, negative_slope);
  const Gradients gradients(p, call.input, call.weight, call.bias, true, needs_weight, needs_bias);
  const Tensor moments = call.new_moments(bool(statistics));
  call.run(grad_output);
  return {*gradients.input, moments, gradients.weight, gradients.bias};
}

// Both norms go by their running statistics, and either may be absent.
Tensor normed_infer(Tensor input, Tensor weight, OptionalTensor bias, Ints window,
                    OptionalTensor mean, OptionalTensor variance, OptionalTensor norm_weight,
                    OptionalTensor norm_bias, double eps, int64_t activation, double negative_slope,
                    OptionalTensor next_mean, OptionalTensor next_variance,
                    OptionalTensor next_weight, OptionalTensor next_bias, double next_eps,
                    int64_t next_activation, double next_slope) {
  Call call(input, weight, bias, window);
  Problem& p = call.p;
  p.norms.before =
      running_norm(call.input, p.channels, mean, variance, norm_weight, norm_bias, eps);
  p.norms.after = running_norm(call.input, p.channels, next_mean, next_variance, next_weight,
                               next_bias, next_eps);
  p.norms.input_activation = Activation::from_code(call.op, activation, negative_slope);
  p.activation = Activation::from_code(call.op, next_activation, next_slope);
  const Tensor output = call.new_output();
  call.run();
  return output;
}

// Whether a GPU has fast kernels for a dense input of this shape that host norms in training, that
// apply one in evaluation, and that fold one. It takes numbers, so that a compiler can ask too.
[[maybe_unused]] std::tuple<bool, bool, bool> hosts(Ints sizes, bool channels_last,
                                                    int64_t element_bytes, Ints filter,
                                                    Ints window) {
  const auto is_sane = [](int64_t value) { return value >= 0 && value < kSizeLimit; };
  if (sizes.size() != 4 || filter.size() != 2 || window.size() != 8) {
    fail("depthwise_conv2d", "expected 4 sizes, 2 of the filter and a window of 8, got ",
         Listed{sizes}, ", ", Listed{filter}, " and ", Listed{window});
  }
  for (const Ints& numbers : {sizes, filter, window}) {
    if (!std::ranges::all_of(numbers, is_sane)) return {};
  }
  const auto axis = [&](int d) {
    const int64_t spare = sizes[2 + d] + window[2 + 2 * d] + window[3 + 2 * d] - filter[d];
    const int output = spare < 0 || window[d] == 0 ? 0 : spare / window[d] + 1;
    return Axis{int(sizes[2 + d]), output, int(filter[d]), int(window[d]), int(window[2 + 2 * d]),
                int(window[6 + d])};
  };
  Problem p{.dtype = element_bytes == 2   ? DType::float16
                     : element_bytes == 4 ? DType::float32
                                          : DType::float64,
            .batch = int(sizes[0]),
            .channels = int(sizes[1]),
            .multiplier = 1,
            .h = axis(0),
            .w = axis(1)};
  const double image = double(p.channels) * p.h.input * p.w.input;
  if (image == 0 || image >= kSizeLimit || p.h.output <= 0 || p.w.output <= 0) return {};
  p.input = planned_image(p.dtype, sizes, channels_last);
  p.output = planned_image(p.dtype, {p.batch, p.channels, p.h.output, p.w.output}, channels_last);

  constexpr DeviceLimits kSmallestGpu{1, 99 * 1024, 80};
  const bool folds = plan_nhwc(p, kSmallestGpu, 0) || plan_nchw(p, kSmallestGpu, 0);
  p.norms.before.mean = p.input;
  const Plan plan = plan_nhwc(p, kSmallestGpu, 0);
  const bool trains = plan && plan.hosts_norms_of(p);
  p.norms.before.spread_is_variance = true;
  return {trains, plan && plan.hosts_norms_of(p), folds};
}

}  // namespace

#ifndef USE_CUDA
STABLE_TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def(
      "_depthwise_normed_forward(Tensor input, Tensor weight, Tensor? bias, int[] window, "
      "Tensor? statistics, Tensor? norm_weight, Tensor? norm_bias, int activation, "
      "float negative_slope, bool measures) -> (Tensor, Tensor)");
  library.def(
      "_depthwise_normed_backward(Tensor grad_output, Tensor input, Tensor weight, Tensor? bias, "
      "int[] window, Tensor? statistics, Tensor? norm_weight, Tensor? norm_bias, int activation, "
      "float negative_slope, bool needs_weight, bool needs_bias, Tensor? output=None, "
      "Tensor? next_statistics=None, Tensor? next_weight=None, Tensor? next_moments=None) "
      "-> (Tensor, Tensor, Tensor?, Tensor?)");
  library.def(
      "_depthwise_normed_infer(Tensor input, Tensor weight, Tensor? bias, int[] window, "
      "Tensor? mean, Tensor? variance, Tensor? norm_weight, Tensor? norm_bias, float eps, "
      "int activation, float negative_slope, Tensor? next_mean, Tensor? next_variance, "
      "Tensor? next_weight, Tensor? next_bias, float next_eps, int next_activation, "
      "float next_slope) -> Tensor");
  library.def(
      "_depthwise_hosts(int[] sizes, bool channels_last, int element_bytes, int[] filter, "
      "int[] window) -> (bool, bool, bool)");
}

STABLE_TORCH_LIBRARY_IMPL(torch_ext, CompositeExplicitAutograd, library) {
  library.impl("_depthwise_hosts", TORCH_BOX(&hosts));
}
#endif

TORCH_EXT_KERNELS(library) {
  library.impl("_depthwise_normed_forward", TORCH_BOX(&normed_forward));
  library.impl("_depthwise_normed_backward", TORCH_BOX(&normed_backward));
  library.impl("_depthwise_normed_infer", TORCH_BOX(&normed_infer));
}

}  // namespace torch_ext::depthwise
