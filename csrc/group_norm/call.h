// Checks a group norm's tensors, reads them into a problem and runs it, for the op*.cpp files.
#pragma once

#include "common/host/json.h"
#include "common/host/request.h"
#include "common/partial_sums.h"
#include "group_norm/problem.h"

namespace torch_ext::group_norm {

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

  // Points `tables` at the rows of a matrix, with a number for each group.
  void share_out(std::span<void*> tables, void* matrix) const {
    const View rows{matrix, accumulator_of(p.dtype), matrix ? p.group_count() : 0};
    for (int row = 0; void*& table : tables) table = rows.row(row++).data;
  }

  // The workspace holds the tables that the caller has not given, and then the sums.
  std::string serve(const Request& request, const View& grad_weight = {},
                    const View& grad_bias = {}) {
    const DeviceScope device(input);
    const DeviceLimits limits = request.limits_of(device);
    if (input.numel() == 0) p.batch = 0;
    if (p.batch > 0) make_plan(p, limits);
    const char* const kernel = !limits.is_gpu()  ? "cpu"
                               : p.is_joined     ? "joined"
                               : p.channels_last ? "pixels"
                                                 : "planes";
    const int64_t scalar = size_of(accumulator_of(p.dtype)),
                  rows = int64_t(p.batch) * p.tiling.parts;
    const int64_t table_bytes = kStatistics * p.group_count() * scalar;
    const int64_t bytes = table_bytes + rows * kSums * p.channels * scalar;
    if (request.only_plans()) {
      return JsonObject(kernel).add("parts", p.tiling.parts).add("workspace_bytes", bytes).str();
    }
    last_kernel = kernel;
    if (char* const workspace = static_cast<char*>(request.scratch(bytes, {&input}))) {
      void* spare[kStatistics];
      share_out(spare, workspace), share_out(p.pulls, workspace);
      for (int i = 0; i < kStatistics; ++i) {
        if (!p.statistics[i]) p.statistics[i] = spare[i];
      }
      p.sums = workspace + table_bytes;
      run_passes(device);
    }
    if (!grad_weight && !grad_bias) return "";
    const View sums{p.sums, accumulator_of(p.dtype), p.sums ? p.channels : 0};
    const auto part = [&](Sum sum, const View& total) {
      return PartialSums{sums.row(sum).data, rows, int64_t(kSums) * p.channels, total};
    };
    add_partial_sums({p.dtype, p.channels, {part(kSecond, grad_weight), part(kFirst, grad_bias)}},
                     device);
    return "";
  }

  View vector(const Argument& argument) const {
    return argument.expect_parameter_of(input).expect_sizes({p.channels}).view();
  }

 private:
  void run_passes(const Device& device) {
    p.sum_count = kSums;
    if (p.backward || !p.running_mean) {
      run_pass(p.backward ? Pass::sum_gradients : Pass::measure, p, device);
    }
    if (p.is_joined) return;
    finish_groups(p, device);
    p.sum_count = 0;
    if (p.result) run_pass(p.backward ? Pass::gradient : Pass::apply, p, device);
  }

  std::vector<Tensor> held_;
};

}  // namespace torch_ext::group_norm
