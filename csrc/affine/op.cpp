#include "affine/problem.h"
#include "common/host/tensor.h"
#include "common/mixed_dtypes.h"
#include "common/partial_sums.h"

namespace torch_ext::affine {
namespace {

constexpr const char *kBias = "bias", *kResponse = "global_response_norm";

// Keeps the kernels' arithmetic on positions within 32 bits.
constexpr int64_t kSizeLimit = int64_t{1} << 30;

// Where the channels are: the last dimension, or dimension 1 of an image in either format.
enum class Format { rows, channels_last, contiguous };

// Checks one call's arguments as they are added to its problem. `input` is the passes' input.
class Call {
 public:
  const Argument &input, shift;
  Problem p{};

  Call(const Argument& input, DType dtype, Format format, const OptionalTensor& shift_tensor,
       int64_t curve)
      : input(input), shift(input.op, "shift", shift_tensor), format_(format) {
    const Ints& sizes = input.sizes;
    const bool is_rows = format == Format::rows;
    const int64_t plane =
        input.dim() < 2 ? kSizeLimit
                        : Extents{std::span(sizes).subspan(2 - is_rows, sizes.size() - 2)}.numel();
    if (plane >= kSizeLimit || std::ranges::max(sizes) >= kSizeLimit) {
      fail(input.op, "expected ", input.name, " of shape [N, C, ...], with N, C and a plane below ",
           "2^30, got ", Listed{sizes});
    }
    if (curve < 0 || curve > int(Curve::gelu_tanh)) {
      fail(input.op, "expected a curve from 0 to 2, got ", curve);
    }
    p.dtype = p.other_dtype = p.output_dtype = dtype, p.curve = Curve(curve);
    p.batch = sizes[0], p.channels = is_rows ? sizes.back() : sizes[1], p.plane = plane;
    p.channels_last = format != Format::contiguous || plane == 1;
    p.shift = of_channels(shift);
  }

  View of_channels(const Argument& argument) const { return vector(argument, p.channels); }

  void set_factors(const Argument& scale, const OptionalTensor& kept) {
    p.scale = of_channels(scale), p.kept = vector({input.op, "kept", kept}, p.batch);

    // With nothing to tell them apart, the images are one, which takes fewer and longer blocks.
    if (!kept && int64_t(p.batch) * p.plane < kSizeLimit) p.plane *= std::exchange(p.batch, 1);
  }

  const void* image(const Argument& argument, const Tensor& tensor) {
    argument.expect_device_of(input).expect_sizes(input.sizes);
    return held_.emplace_back(in_format(argument, tensor, format_ == Format::channels_last))
        .data_ptr();
  }

  Tensor new_result(DType dtype) {
    const Ints strides = dense_strides(input.sizes, format_ == Format::channels_last);
    const Tensor result = input.allocate(input.sizes, strides, dtype);
    p.result = result.data_ptr();
    return result;
  }

  Tensor new_sums(const Ints& sizes) const {
    return input.allocate(sizes, dense_strides(sizes), accumulator_of(p.dtype));
  }

  void prepare(int sum_count, const Device& device) {
    last_kernel = !device.limits.is_gpu() ? "cpu" : p.channels_last ? "pixels" : "planes";
    if (input.numel() == 0) return void(p.batch = 0);
    const DType widest = size_of(p.dtype) < size_of(p.output_dtype) ? p.output_dtype : p.dtype;
    p.tiling = make_tiling(p, widest, device.limits), p.sum_count = sum_count;
    if (sum_count == 0) return;
    p.sums =
        held_.emplace_back(new_sums({p.batch, p.tiling.parts, sum_count, p.channels})).data_ptr();
  }

  PartialSums partials_of(Sum sum) const {
    const View rows{p.sums, accumulator_of(p.dtype), p.sums ? p.channels : 0};
    return {rows.row(sum).data, int64_t(p.batch) * p.tiling.parts,
            int64_t(p.sum_count) * p.channels};
  }

  // Makes a parameter's gradient, which `add_up` fills.
  OptionalTensor gradient_of(const Argument& parameter, PartialSums partials) {
    if (!parameter) return std::nullopt;
    const Tensor total =
        parameter.allocate(parameter.sizes, dense_strides(parameter.sizes), parameter.dtype());
    partials.total = {total.data_ptr(), parameter.dtype(), 1};
    totals_.vectors[total_count_++] = partials;
    return total;
  }

  void add_up(const Device& device) {
    totals_.dtype = p.dtype, totals_.length = p.channels;
    if (total_count_) add_partial_sums(totals_, device);
  }

 private:
  // Its other dimensions, if any, have size 1. Its stride is the view's `c`.
  View vector(const Argument& argument, int64_t length) const {
    if (!argument.expect_device_of(input)) return {};
    if (argument.dtype() != p.dtype && argument.dtype() != accumulator_of(p.dtype)) {
      fail(input.op, "expected ", argument.name, " to be ", p.dtype, " like input, got ",
           argument.dtype());
    }
    const auto axis = std::ranges::find(argument.sizes, length) - argument.sizes.begin();
    if (argument.numel() != length || (axis == argument.dim() && length != 1)) {
      fail(input.op, "expected ", argument.name, " of shape [", length, "], got ",
           Listed{argument.sizes});
    }
    return {argument.data, argument.dtype(), 0, length == 1 ? 1 : argument.strides[axis]};
  }

  const Format format_;
  std::vector<Tensor> held_;
  PartialSumsTask totals_{};
  int total_count_ = 0;
};

Format last_format(bool is_rows) { return is_rows ? Format::rows : Format::channels_last; }

Tensor bias_forward(Tensor input_tensor, bool is_rows, OptionalTensor shift, int64_t curve,
                    OptionalTensor scale, OptionalTensor kept, OptionalTensor residual_tensor,
                    int64_t dtype) {
  const Argument input(kBias, "input", input_tensor), residual(kBias, "residual", residual_tensor);
  Call call(input, input.dtype(), last_format(is_rows), shift, curve);
  Problem& p = call.p;
  call.set_factors({kBias, "scale", scale}, kept);
  p.output_dtype = expect_mix(kBias, p.dtype, dtype_from_code(kBias, dtype));
  p.other_dtype = residual ? residual.dtype() : p.output_dtype;
  if (p.other_dtype != p.output_dtype && (p.other_dtype != p.dtype || size_of(p.dtype) > 2)) {
    fail(kBias, "expected residual to be ", p.output_dtype, " like the result, got ",
         p.other_dtype);
  }
  p.input = call.image(input, input_tensor);
  if (residual) p.other = call.image(residual, *residual_tensor);
  const Tensor output = call.new_result(p.output_dtype);
  const DeviceScope device(input);
  call.prepare(0, device);
  run_pass<Pass::apply>(p, device);
  return output;
}

// Returns the gradients of the input, whose dtype is given, of the shift and of the scale. Only a
// curve and a scale need the input itself.
std::tuple<OptionalTensor, OptionalTensor, OptionalTensor> bias_backward(
    Tensor grad_output, bool is_rows, OptionalTensor shift, int64_t curve,
    OptionalTensor scale_tensor, OptionalTensor kept, OptionalTensor input_tensor, int64_t dtype,
    bool needs_input) {
  const Argument gradient(kBias, "grad_output", grad_output), input(kBias, "input", input_tensor);
  const Argument scale(kBias, "scale", scale_tensor);
  Call call(gradient, dtype_from_code(kBias, dtype), last_format(is_rows), shift, curve);
  Problem& p = call.p;
  call.set_factors(scale, kept);
  p.output_dtype = expect_mix(kBias, p.dtype, gradient.dtype());
  if (size_of(p.output_dtype) < size_of(p.dtype) ||
      (input ? input.dtype() != p.dtype : curve || scale)) {
    fail(kBias, "expected an input in ", p.dtype, " and a gradient as wide, got others");
  }
  p.input = call.image(gradient, grad_output);
  if (input) p.other = call.image(input, *input_tensor);
  const DeviceScope device(gradient);
  call.prepare(scale ? kBackwardSums : bool(call.shift), device);
  const std::tuple results{needs_input ? call.new_result(p.dtype) : OptionalTensor(),
                           call.gradient_of(call.shift, call.partials_of(kOfShift)),
                           call.gradient_of(scale, call.partials_of(kOfScale))};
  run_pass<Pass::gradient>(p, device);
  call.add_up(device);
  return results;
}

class ResponseCall : public Call {
 public:
  const Argument weight, bias;

  ResponseCall(const Argument& input, bool is_rows, const OptionalTensor& shift, int64_t curve,
               const Tensor& weight_tensor, const Tensor& bias_tensor, double eps)
      : Call(input, input.dtype(),
             is_rows || input.is_channels_last() ? last_format(is_rows) : Format::contiguous, shift,
             curve),
        weight(kResponse, "weight", weight_tensor),
        bias(kResponse, "bias", bias_tensor) {
    p.weight = of_channels(weight), p.bias = of_channels(bias), p.eps = eps;
  }

  Ints table_sizes(int count) const { return {count, p.batch, p.channels}; }

  void set_tables(const Tensor& stack, std::initializer_list<View*> tables) const {
    const View all{stack.data_ptr(), accumulator_of(p.dtype), int64_t(p.batch) * p.channels};
    for (int i = 0; View* table : tables) *table = {all.row(i++).data, all.dtype, p.channels, 1};
  }
};

// Returns the output, and the tables that backward needs.
std::tuple<Tensor, Tensor> response_forward(Tensor input_tensor, bool is_rows, OptionalTensor shift,
                                            int64_t curve, Tensor weight, Tensor bias, double eps) {
  const Argument input(kResponse, "input", input_tensor);
  ResponseCall call(input, is_rows, shift, curve, weight, bias, eps);
  Problem& p = call.p;
  p.input = call.image(input, input_tensor);
  const Tensor output = call.new_result(p.dtype), saved = call.new_sums(call.table_sizes(2));
  call.set_tables(saved, {&p.lengths, &p.factors});
  const DeviceScope device(input);
  call.prepare(1, device);
  run_pass<Pass::sum_squares>(p, device);
  run_responses(p, false, device);
  p.sum_count = 0;
  run_pass<Pass::apply>(p, device);
  return {output, saved};
}

// Returns the gradients of the input, the shift, the weight and the bias.
std::tuple<OptionalTensor, OptionalTensor, Tensor, Tensor> response_backward(
    Tensor input_tensor, bool is_rows, OptionalTensor shift, int64_t curve, Tensor weight,
    Tensor bias, double eps, Tensor grad_output, Tensor saved_tensor, bool needs_input) {
  const Argument input(kResponse, "input", input_tensor), saved(kResponse, "saved", saved_tensor);
  const Argument gradient(kResponse, "grad_output", grad_output);
  ResponseCall call(input, is_rows, shift, curve, weight, bias, eps);
  Problem& p = call.p;
  saved.expect_device_of(input).expect_sizes(call.table_sizes(2)).expect_contiguous();
  saved.expect_accumulator_of(p.dtype);
  p.input = call.image(gradient.expect_like(input), grad_output);
  p.other = call.image(input, input_tensor);
  const Tensor tables = call.new_sums(call.table_sizes(3));
  call.set_tables(saved_tensor, {&p.lengths, &p.factors});
  call.set_tables(tables, {&p.pulls, &p.grad_weights, &p.grad_biases});
  const DeviceScope device(input);
  call.prepare(kBackwardSums, device);
  const OptionalTensor grad_input = needs_input ? call.new_result(p.dtype) : OptionalTensor();
  run_pass<Pass::sum_gradients>(p, device);
  run_responses(p, true, device);
  p.sum_count = bool(call.shift);
  if (needs_input || call.shift) run_pass<Pass::gradient>(p, device);
  const std::tuple results{
      grad_input, call.gradient_of(call.shift, call.partials_of(kOfShift)),
      *call.gradient_of(call.weight, {p.grad_weights.data, p.batch, p.channels}),
      *call.gradient_of(call.bias, {p.grad_biases.data, p.batch, p.channels})};
  call.add_up(device);
  return results;
}

}  // namespace

#ifndef USE_CUDA
STABLE_TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  const std::string shifted = "bool is_rows, Tensor? shift, int curve, ";
  const std::string scaled = shifted + "Tensor? scale, Tensor? kept, ";
  const std::string response = "Tensor input, " + shifted + "Tensor weight, Tensor bias, float eps";
  library.def(
      ("_bias_forward(Tensor input, " + scaled + "Tensor? residual, int dtype) -> Tensor").c_str());
  library.def(("_bias_backward(Tensor grad_output, " + scaled +
               "Tensor? input, int dtype, bool needs_input) -> (Tensor?, Tensor?, Tensor?)")
                  .c_str());
  library.def(("_response_norm_forward(" + response + ") -> (Tensor, Tensor)").c_str());
  library.def(("_response_norm_backward(" + response +
               ", Tensor grad_output, Tensor saved, bool needs_input) "
               "-> (Tensor?, Tensor?, Tensor, Tensor)")
                  .c_str());
}
#endif

TORCH_EXT_KERNELS(library) {
  library.impl("_bias_forward", TORCH_BOX(&bias_forward));
  library.impl("_bias_backward", TORCH_BOX(&bias_backward));
  library.impl("_response_norm_forward", TORCH_BOX(&response_forward));
  library.impl("_response_norm_backward", TORCH_BOX(&response_backward));
}

}  // namespace torch_ext::affine
