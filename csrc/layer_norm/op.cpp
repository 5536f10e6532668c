#include "common/host/tensor.h"
#include "common/mixed_dtypes.h"
#include "common/partial_sums.h"
#include "layer_norm/problem.h"

namespace torch_ext::layer_norm {
namespace {

// Checks one call's arguments as they are added to its problem. It normalises over `count`
// dimensions from `first` on.
class Call {
 public:
  const Argument input, weight, bias;
  Problem p{};

  Call(const Tensor& input_tensor, int64_t first, int64_t count, const OptionalTensor& scale,
       const OptionalTensor& shift, bool centres)
      : input(centres ? "layer_norm" : "rms_norm", "input", input_tensor),
        weight(input.op, "weight", scale),
        bias(input.op, "bias", shift) {
    const Ints& sizes = input.sizes;
    if (first < 0 || count < 1 || count > input.dim() - first) {
      fail(input.op, "expected dimensions of input ", Listed{sizes}, " to normalise over, got ",
           count, " from ", first, " on");
    }
    const auto product = [&](int64_t begin, int64_t end) {
      return Extents{std::span(sizes).subspan(begin, end - begin)}.numel();
    };
    normalized_.assign(sizes.begin() + first, sizes.begin() + first + count);
    if (product(first, first + count) >= kWidthLimit) {
      fail(input.op, "expected normalized_shape of under 2^29 elements, got ", Listed{normalized_});
    }
    p.input_dtype = input.dtype(), p.centres = centres, p.width = product(first, first + count);
    p.outer = product(0, first), p.inner = product(first + count, input.dim());

    // Like stock, a norm over the last dimensions gives a contiguous result.
    const bool is_last = input.is_channels_last() && first + count < input.dim();
    channels_last_ = is_last && first == 1 && count == 1;
    if (channels_last_) p.outer *= std::exchange(p.inner, 1);
    p.weight = parameter(weight, scale), p.bias = parameter(bias, shift);
    p.input = dense(input, input_tensor);
  }

  const void* dense(const Argument& argument, const Tensor& tensor) {
    return kept_.emplace_back(in_format(argument, tensor, channels_last_)).data_ptr();
  }

  Tensor new_result(DType dtype) {
    const Tensor result =
        input.allocate(input.sizes, dense_strides(input.sizes, channels_last_), dtype);
    p.result = result.data_ptr();
    return result;
  }

  Tensor new_sums(const Ints& sizes) const {
    return input.allocate(sizes, dense_strides(sizes), accumulator_of(p.input_dtype));
  }

  void set_statistics(void* table) {
    const View rows{table, accumulator_of(p.input_dtype), table ? p.row_count() : 0};
    p.means = table, p.invstds = rows.row(1).data;
  }

  void launch(const Device& device) const {
    last_kernel = p.plan.name();
    if (p.plan.blocks) run(p, device);
  }

 private:
  View parameter(const Argument& argument, const OptionalTensor& tensor) {
    if (!argument.expect_parameter_of(input).expect_sizes(normalized_)) return {};
    void* const data = kept_.emplace_back(in_format(argument, *tensor, false)).data_ptr();
    return {data, argument.dtype(), 1};
  }

  Ints normalized_;
  bool channels_last_;
  std::vector<Tensor> kept_;
};

// Returns the output, and each row's mean and inverse deviation.
std::tuple<Tensor, Tensor> forward(Tensor input, int64_t first, int64_t count,
                                   OptionalTensor weight, OptionalTensor bias, bool centres,
                                   double eps, int64_t dtype) {
  Call call(input, first, count, weight, bias, centres);
  Problem& p = call.p;
  p.output_dtype = expect_mix(call.input.op, p.input_dtype, dtype_from_code(call.input.op, dtype));
  const Tensor output = call.new_result(p.output_dtype),
               statistics = call.new_sums({2, p.row_count()});
  const DeviceScope device(call.input);
  call.set_statistics(statistics.data_ptr());
  p.eps = eps, p.plan = make_plan(p, device.limits);
  call.launch(device);
  return {output, statistics};
}

// Returns the gradients of the input, the weight and the bias.
std::tuple<OptionalTensor, OptionalTensor, OptionalTensor> backward(
    Tensor input, int64_t first, int64_t count, OptionalTensor weight, OptionalTensor bias,
    bool centres, Tensor grad_output, Tensor statistics_tensor, bool needs_input, bool needs_weight,
    bool needs_bias) {
  Call call(input, first, count, weight, bias, centres);
  Problem& p = call.p;
  const Argument gradient(call.input.op, "grad_output", grad_output);
  const Argument statistics(call.input.op, "statistics", statistics_tensor);
  gradient.expect_device_of(call.input).expect_sizes(call.input.sizes);
  p.output_dtype = expect_mix(call.input.op, p.input_dtype, gradient.dtype());
  statistics.expect_device_of(call.input).expect_sizes({2, p.row_count()}).expect_contiguous();
  statistics.expect_accumulator_of(p.input_dtype);
  call.set_statistics(statistics.data);
  p.backward = true, p.gradient = call.dense(gradient, grad_output);

  const DeviceScope device(call.input);
  p.plan = make_plan(p, device.limits);
  const Tensor partials = call.new_sums({p.plan.blocks, 2, p.width});
  p.partials = partials.data_ptr();
  PartialSumsTask sums{p.input_dtype, p.width};
  const auto gradient_of = [&](const Argument& parameter, bool is_needed, int row) {
    if (!parameter || !is_needed) return OptionalTensor();
    const Tensor total =
        parameter.allocate(parameter.sizes, dense_strides(parameter.sizes), parameter.dtype());
    const View rows{p.partials, accumulator_of(p.input_dtype), p.plan.blocks ? p.width : 0};
    sums.vectors[row] = {
        rows.row(row).data, p.plan.blocks, 2 * p.width, {total.data_ptr(), parameter.dtype(), 1}};
    return OptionalTensor(total);
  };
  const std::tuple results{needs_input ? call.new_result(p.input_dtype) : OptionalTensor(),
                           gradient_of(call.weight, needs_weight, 0),
                           gradient_of(call.bias, needs_bias, 1)};
  call.launch(device);
  if (needs_weight || needs_bias) add_partial_sums(sums, device);
  return results;
}

}  // namespace

#ifndef USE_CUDA
STABLE_TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  const std::string shared =
      "Tensor input, int first, int count, Tensor? weight, Tensor? bias, bool centres";
  library.def(
      ("_layer_norm_forward(" + shared + ", float eps, int dtype) -> (Tensor, Tensor)").c_str());
  library.def(("_layer_norm_backward(" + shared +
               ", Tensor grad_output, Tensor statistics, bool needs_input, bool needs_weight, "
               "bool needs_bias) -> (Tensor?, Tensor?, Tensor?)")
                  .c_str());
}
#endif

TORCH_EXT_KERNELS(library) {
  library.impl("_layer_norm_forward", TORCH_BOX(&forward));
  library.impl("_layer_norm_backward", TORCH_BOX(&backward));
}

}  // namespace torch_ext::layer_norm
