// Layer norm in the caller's memory, as the graph API has it: nothing is allocated or copied.
//
// Images are contiguous, as [set][row][width]. Each set has a weight and a bias of its own, as
// [set][width], and takes a launch.
#include "common/host/json.h"
#include "common/host/request.h"
#include "common/mixed_dtypes.h"
#include "common/partial_sums.h"
#include "layer_norm/problem.h"

namespace torch_ext::layer_norm {
namespace {

class Sets {
 public:
  const Argument input, weight, mean, invstd;
  Problem p{};

  Sets(const Tensor& x, const Tensor& scale, bool centres, const OptionalTensor& means,
       const OptionalTensor& invstds)
      : input(centres ? "layer_norm" : "rms_norm", "input", x),
        weight(input.op, "scale", scale),
        mean(input.op, "mean", means),
        invstd(input.op, "inv_variance", invstds) {
    if (input.dim() != 3 || input.numel() == 0 || input.sizes[2] >= kWidthLimit) {
      fail(input.op, "expected input as sets of rows of 1 to 2^29 - 1 values, got ",
           Listed{input.sizes});
    }
    p.input_dtype = input.dtype(), p.centres = centres;
    p.outer = input.sizes[1], p.inner = 1, p.width = input.sizes[2];
    expect_image(input), expect_parameter(weight);
    for (const Argument* one : {&mean, &invstd}) {
      one->expect_device_of(input).expect_accumulator_of(p.input_dtype);
      one->expect_sizes({count(), p.outer}).expect_contiguous();
    }
  }

  int64_t count() const { return input.sizes[0]; }
  int scalar_bytes() const { return size_of(accumulator_of(p.input_dtype)); }

  void expect_image(const Argument& image) const {
    image.expect_device_of(input).expect_sizes(input.sizes).expect_packed();
  }

  void expect_parameter(const Argument& vector) const {
    vector.expect_parameter_of(input).expect_sizes({count(), p.width}).expect_packed();
  }

  // The part of a tensor that belongs to one set.
  View of(const Argument& tensor, int64_t set) const {
    if (!tensor) return {};
    const int64_t bytes = tensor.numel() / count() * size_of(tensor.dtype());
    return {static_cast<char*>(tensor.data) + set * bytes, tensor.dtype(), 1};
  }

  void select(int64_t set) {
    p.input = of(input, set).data, p.weight = of(weight, set);
    p.means = of(mean, set).data, p.invstds = of(invstd, set).data;
  }

  std::string describe(int64_t workspace_bytes) const {
    JsonObject json(p.plan.name());
    json.add("launches", count()).add("blocks", p.plan.blocks);
    if (p.plan.kernel != Plan::cpu) json.add("warps", ceil_div(p.plan.team * p.plan.teams, 32));
    return json.add("workspace_bytes", workspace_bytes).str();
  }
};

std::string forward_out(const Request& request, Tensor input, Tensor weight, bool centres,
                        OptionalTensor mean, OptionalTensor invstd, OptionalTensor bias_tensor,
                        Tensor eps, Tensor out_tensor) {
  Sets sets(input, weight, centres, mean, invstd);
  Problem& p = sets.p;
  const char* const op = sets.input.op;
  const Argument bias(op, "bias", bias_tensor), out(op, "out", out_tensor);
  sets.expect_parameter(bias), sets.expect_image(out);
  p.output_dtype = expect_mix(op, p.input_dtype, out.dtype());
  p.eps = Argument(op, "epsilon", eps).epsilon_on_host();
  expect_separate({&out, &sets.mean, &sets.invstd}, {&sets.input, &sets.weight, &bias});

  const DeviceScope device(sets.input);
  p.plan = make_plan(p, request.limits_of(device));
  const int64_t unwanted = mean && invstd ? 0 : p.outer * sets.scalar_bytes();
  if (request.only_plans()) return sets.describe(unwanted);
  void* const nowhere = request.scratch(unwanted, {&sets.input, &out});
  for (int64_t set = 0; set < sets.count(); ++set) {
    sets.select(set);
    p.bias = sets.of(bias, set), p.result = sets.of(out, set).data;
    p.means = mean ? p.means : nowhere, p.invstds = invstd ? p.invstds : nowhere;
    run(p, device);
  }
  return "";
}

std::string backward_out(const Request& request, Tensor input, Tensor weight, bool centres,
                         OptionalTensor mean, Tensor invstd, Tensor grad_tensor,
                         OptionalTensor of_input, OptionalTensor of_weight,
                         OptionalTensor of_bias) {
  Sets sets(input, weight, centres, mean, invstd);
  Problem& p = sets.p;
  const char* const op = sets.input.op;
  const Argument gradient(op, "grad", grad_tensor), grad_input(op, "grad_input", of_input);
  const Argument grad_weight(op, "grad_scale", of_weight), grad_bias(op, "grad_bias", of_bias);
  if (centres && !mean) fail(op, "expected a mean, got none");
  sets.expect_image(gradient), sets.expect_image(grad_input.expect_like(sets.input));
  sets.expect_parameter(grad_weight), sets.expect_parameter(grad_bias);
  p.backward = true, p.output_dtype = expect_mix(op, p.input_dtype, gradient.dtype());
  expect_separate({&grad_input, &grad_weight, &grad_bias},
                  {&sets.input, &sets.weight, &sets.mean, &sets.invstd, &gradient});

  const DeviceScope device(sets.input);
  p.plan = make_plan(p, request.limits_of(device));
  const int64_t row_bytes = int64_t(p.width) * sets.scalar_bytes();
  if (request.only_plans()) return sets.describe(2 * p.plan.blocks * row_bytes);
  p.partials =
      request.scratch(2 * p.plan.blocks * row_bytes, {&sets.input, &gradient, &grad_input});
  for (int64_t set = 0; set < sets.count(); ++set) {
    sets.select(set);
    p.gradient = sets.of(gradient, set).data, p.result = sets.of(grad_input, set).data;
    p.means = centres ? p.means : p.invstds;  // an address, of which nothing is read
    run(p, device);
    const auto sums = [&](const Argument& total, int row) {
      return PartialSums{static_cast<char*>(p.partials) + row * row_bytes, p.plan.blocks,
                         2 * p.width, sets.of(total, set)};
    };
    add_partial_sums({p.input_dtype, p.width, {sums(grad_weight, 0), sums(grad_bias, 1)}}, device);
  }
  return "";
}

}  // namespace

#ifndef USE_CUDA
STABLE_TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_with_plan(library, "_layer_norm_out",
                   "Tensor input, Tensor weight, bool centres, Tensor(a!)? mean, "
                   "Tensor(b!)? invstd, Tensor? bias, Tensor eps, Tensor(c!) out");
  define_with_plan(library, "_layer_norm_backward_out",
                   "Tensor input, Tensor weight, bool centres, Tensor? mean, Tensor invstd, "
                   "Tensor grad_output, Tensor(a!)? grad_input, Tensor(b!)? grad_weight, "
                   "Tensor(c!)? grad_bias");
}
#endif

TORCH_EXT_KERNELS(library) {
  WithPlan<&forward_out>::implement(library, "_layer_norm_out");
  WithPlan<&backward_out>::implement(library, "_layer_norm_backward_out");
}

}  // namespace torch_ext::layer_norm
