#include "common/host/tensor.h"
#include "common/partial_sums.h"
#include "group_norm/problem.h"

namespace torch_ext::group_norm {
namespace {

// Keeps the kernels' arithmetic on positions within 32 bits.
constexpr int64_t kSizeLimit = int64_t{1} << 30;

// Checks the arguments that forward and backward share. With no `groups` it is an instance norm.
class Call {
 public:
  const Argument input, weight, bias;
  Problem p{};

  Call(const Tensor& input_tensor, std::optional<int64_t> groups, const OptionalTensor& scale,
       const OptionalTensor& shift, const OptionalTensor& mean, const OptionalTensor& variance,
       int64_t activation, double negative_slope)
      : input(groups ? "group_norm" : "instance_norm", "input", input_tensor),
        weight(input.op, "weight", scale),
        bias(input.op, "bias", shift) {
    const Ints& sizes = input.sizes;
    const int64_t plane =
        input.dim() < 2 ? kSizeLimit : Extents{std::span(sizes).subspan(2)}.numel();
    if (plane >= kSizeLimit || std::ranges::max(sizes) >= kSizeLimit) {
      fail(input.op, "expected input of shape [N, C, ...], with N, C and a plane below 2^30, got ",
           Listed{sizes});
    }
    if (groups && (*groups < 1 || *groups >= kSizeLimit || sizes[1] % *groups)) {
      fail(input.op, "expected num_groups to divide the ", sizes[1], " channels of input, got ",
           *groups);
    }
    if (mean.has_value() != variance.has_value() || (groups && mean)) {
      fail(input.op,
           "expected running_mean and running_var together, and with no groups, got others");
    }
    p.dtype = input.dtype(), p.batch = sizes[0], p.channels = sizes[1], p.plane = plane;
    p.groups = groups.value_or(p.channels), p.group_size = groups ? p.channels / *groups : 1;
    p.channels_last = input.is_channels_last() || plane == 1;
    p.activation = Activation::from_code(input.op, activation, negative_slope);
    p.weight = vector(weight), p.bias = vector(bias);
    p.running_mean = vector({input.op, "running_mean", mean});
    p.running_var = vector({input.op, "running_var", variance});
  }

  const void* image(const Argument& argument, const Tensor& tensor) {
    argument.expect_like(input).expect_sizes(input.sizes);
    return held_.emplace_back(in_format(argument, tensor, input.is_channels_last())).data_ptr();
  }

  Tensor new_result() const {
    return input.allocate(input.sizes, dense_strides(input.sizes, input.is_channels_last()),
                          p.dtype);
  }

  Tensor new_sums(const Ints& sizes) const {
    return input.allocate(sizes, dense_strides(sizes), accumulator_of(p.dtype));
  }

  // Sums, and works out each group's numbers. False if nothing is left to do.
  bool sum(Pass pass, bool is_needed, const Device& device) {
    last_kernel = !device.limits.is_gpu() ? "cpu" : p.channels_last ? "pixels" : "planes";
    if (input.numel() == 0) return p.batch = 0, false;
    make_plan(p, device.limits), p.sum_count = kSums;
    if (is_needed) {
      p.sums =
          held_.emplace_back(new_sums({p.batch, p.tiling.parts, kSums, p.channels})).data_ptr();
      run_pass(pass, p, device);
    }
    if (p.is_joined) return last_kernel = "joined", false;
    finish_groups(p, device);
    p.sum_count = 0;
    return true;
  }

 private:
  View vector(const Argument& argument) const {
    return argument.expect_parameter_of(input).expect_sizes({p.channels}).view();
  }

  std::vector<Tensor> held_;
};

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
  p.eps = eps, p.result = output.data_ptr(), p.statistics = statistics.data_ptr();
  const DeviceScope device(call.input);
  if (call.sum(Pass::measure, !mean, device)) run_pass(Pass::apply, p, device);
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
  const Tensor pulls = call.new_sums({kSums, p.batch, p.groups});
  const OptionalTensor grad_input = needs_input ? call.new_result() : OptionalTensor();
  p.backward = true, p.statistics = statistics.data, p.pulls = pulls.data_ptr();

  const DeviceScope device(call.input);
  p.result = grad_input ? grad_input->data_ptr() : nullptr;
  if (call.sum(Pass::sum_gradients, true, device) && grad_input)
    run_pass(Pass::gradient, p, device);
  PartialSumsTask sums{p.dtype, p.channels};
  const auto gradient_of = [&](const Argument& parameter, Sum sum) {
    if (!parameter) return OptionalTensor();
    const Tensor total = parameter.allocate(parameter.sizes, {1}, parameter.dtype());
    const View rows{p.sums, accumulator_of(p.dtype), p.sums ? p.channels : 0};
    sums.vectors[sum] = {rows.row(sum).data,
                         int64_t(p.batch) * p.tiling.parts,
                         int64_t(kSums) * p.channels,
                         {total.data_ptr(), parameter.dtype(), 1}};
    return OptionalTensor(total);
  };
  const std::tuple results{grad_input, gradient_of(call.weight, kSecond),
                           gradient_of(call.bias, kFirst)};
  if (weight || bias) add_partial_sums(sums, device);
  return results;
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
