#include "common/norm/arguments.h"
#include "squeeze_excite/problem.h"

namespace torch_ext::squeeze_excite {
namespace {

constexpr const char* kOp = "squeeze_excite";

// Keeps the kernels' arithmetic on positions within 32 bits.
constexpr int64_t kSizeLimit = int64_t{1} << 28;

// Checks one call's arguments as they are added to its problem.
class Call {
 public:
  const Argument input, reduce_weight, reduce_bias, expand_weight, expand_bias;
  Problem p{};

  Call(const Tensor& input_tensor, const Tensor& reduce, const OptionalTensor& reduce_shift,
       const Tensor& expand, const OptionalTensor& expand_shift, int64_t activation,
       double negative_slope, bool has_hard_gate)
      : input(kOp, "input", input_tensor),
        reduce_weight(kOp, "reduce_weight", reduce),
        reduce_bias(kOp, "reduce_bias", reduce_shift),
        expand_weight(kOp, "expand_weight", expand),
        expand_bias(kOp, "expand_bias", expand_shift) {
    const Ints& sizes = input.sizes;
    if (input.dim() != 4 || std::ranges::max(sizes) >= kSizeLimit || sizes[1] == 0 ||
        sizes[2] * sizes[3] == 0 || sizes[2] * sizes[3] >= kSizeLimit) {
      fail(kOp, "expected input of shape [N, C, H, W] or [C, H, W], with C and H x W from 1 to ",
           "2^28 - 1, got ", Listed{sizes});
    }
    p.dtype = input.dtype(), p.channels_last = input.is_channels_last() || sizes[2] * sizes[3] == 1;
    p.batch = sizes[0], p.channels = sizes[1], p.plane = sizes[2] * sizes[3];
    p.hidden = std::clamp<int64_t>(reduce_weight.dim() ? reduce_weight.sizes[0] : 1, 1, kSizeLimit);
    p.reduce_weight = matrix(reduce_weight, p.hidden, p.channels);
    p.expand_weight = matrix(expand_weight, p.channels, p.hidden);
    p.reduce_bias = reduce_bias.expect_parameter_of(input).expect_sizes({p.hidden}).view();
    p.expand_bias = expand_bias.expect_parameter_of(input).expect_sizes({p.channels}).view();
    p.hidden_activation = Activation::from_code(kOp, activation, negative_slope);
    p.has_hard_gate = has_hard_gate;
    p.input = image("input", input_tensor);
  }

  void set_norm(const OptionalTensor& statistics, const OptionalTensor& weight,
                const OptionalTensor& bias, int64_t activation, double negative_slope) {
    p.norms.before = measured_norm(input, p.channels, statistics, weight, bias);
    p.norms.input_activation = Activation::from_code(kOp, activation, negative_slope);
  }

  const void* image(const char* name, const OptionalTensor& tensor) {
    const Argument argument(kOp, name, tensor);
    if (!argument.expect_like(input).expect_sizes(input.sizes)) return nullptr;
    return kept_.emplace_back(in_format(argument, *tensor, p.channels_last)).data_ptr();
  }

  Tensor new_result() {
    const Ints strides = dense_strides(input.sizes, input.is_channels_last());
    const Tensor result = input.allocate(input.sizes, strides, p.dtype);
    p.result = result.data_ptr();
    return result;
  }

  Tensor new_vectors(void*& address) const {
    const Ints sizes{p.batch, p.vector_elements()};
    const Tensor vectors = input.allocate(sizes, dense_strides(sizes), accumulator_of(p.dtype));
    address = vectors.data_ptr();
    return vectors;
  }

  void run() {
    const DeviceScope device(input);
    p.tiling = make_tiling(p, p.dtype, device.limits);
    p.sum_count = p.backward && p.norms.before ? kBackwardSums : 1;
    const Ints sizes{p.batch, p.tiling.parts, p.sum_count, p.channels};
    const Tensor sums = input.allocate(sizes, dense_strides(sizes), accumulator_of(p.dtype));
    p.sums = sums.data_ptr();
    last_kernel = !device.limits.is_gpu() ? "cpu" : p.channels_last ? "pixels" : "planes";
    (p.backward ? run_pass<Pass::sum_gradients> : run_pass<Pass::pool>)(p, device);
    run_products(p, device);
    if (p.result) (p.backward ? run_pass<Pass::gradient> : run_pass<Pass::scale>)(p, device);
  }

 private:
  // That of a linear layer, or of a 1x1 convolution.
  View matrix(const Argument& weight, int rows, int columns) const {
    const Ints sizes = weight.dim() == 4 ? Ints{rows, columns, 1, 1} : Ints{rows, columns};
    return weight.expect_parameter_of(input).expect_sizes(sizes).view();
  }

  std::vector<Tensor> kept_;
};

// Returns the output, and the vectors that backward needs.
std::tuple<Tensor, Tensor> forward(Tensor input, Tensor reduce_weight, OptionalTensor reduce_bias,
                                   Tensor expand_weight, OptionalTensor expand_bias,
                                   int64_t hidden_activation, double hidden_slope,
                                   bool has_hard_gate, OptionalTensor statistics,
                                   OptionalTensor norm_weight, OptionalTensor norm_bias,
                                   int64_t input_activation, double input_slope,
                                   OptionalTensor residual, int64_t activation,
                                   double negative_slope) {
  Call call(input, reduce_weight, reduce_bias, expand_weight, expand_bias, hidden_activation,
            hidden_slope, has_hard_gate);
  call.set_norm(statistics, norm_weight, norm_bias, input_activation, input_slope);
  call.p.other = call.image("residual", residual);
  call.p.activation = Activation::from_code(kOp, activation, negative_slope);
  const Tensor output = call.new_result(), saved = call.new_vectors(call.p.saved);
  call.run();
  return {output, saved};
}

// Returns the gates in place of the output, for a kernel that applies them as it loads.
[[maybe_unused]] std::tuple<Tensor, Tensor> gates(
    Tensor input, Tensor reduce_weight, OptionalTensor reduce_bias, Tensor expand_weight,
    OptionalTensor expand_bias, int64_t hidden_activation, double hidden_slope, bool has_hard_gate,
    OptionalTensor statistics, OptionalTensor norm_weight, OptionalTensor norm_bias,
    int64_t input_activation, double input_slope) {
  Call call(input, reduce_weight, reduce_bias, expand_weight, expand_bias, hidden_activation,
            hidden_slope, has_hard_gate);
  call.set_norm(statistics, norm_weight, norm_bias, input_activation, input_slope);
  const Ints sizes{call.p.batch, call.p.channels};
  const Tensor result = call.input.allocate(sizes, dense_strides(sizes), call.p.dtype);
  const Tensor saved = call.new_vectors(call.p.saved);
  call.p.gates = result.data_ptr();
  call.run();
  return {result, saved};
}

// `grad_output` is that of the product. Returns the gradients of the input, through the norm if
// there is one, and of the four parameters; and the moments from which the norm's own follow.
std::tuple<OptionalTensor, Tensor, OptionalTensor, Tensor, OptionalTensor, Tensor> backward(
    Tensor input, Tensor reduce_weight, OptionalTensor reduce_bias, Tensor expand_weight,
    OptionalTensor expand_bias, int64_t hidden_activation, double hidden_slope, bool has_hard_gate,
    OptionalTensor statistics, OptionalTensor norm_weight, OptionalTensor norm_bias,
    int64_t input_activation, double input_slope, Tensor grad_output, Tensor saved_tensor,
    bool norm_trains, bool needs_input) {
  Call call(input, reduce_weight, reduce_bias, expand_weight, expand_bias, hidden_activation,
            hidden_slope, has_hard_gate);
  Problem& p = call.p;
  call.set_norm(statistics, norm_weight, norm_bias, input_activation, input_slope);
  p.backward = true, p.norm_trains = norm_trains && statistics;
  p.other = call.image("grad_output", grad_output);
  const Argument saved(kOp, "saved", saved_tensor);
  saved.expect_device_of(call.input).expect_sizes({p.batch, p.vector_elements()});
  saved.expect_accumulator_of(p.dtype);
  p.saved = saved.expect_contiguous().data;

  const auto gradient_of = [](const Argument& parameter, View& view) {
    const OptionalTensor gradient = parameter ? parameter.allocate_like() : OptionalTensor();
    view = Argument(kOp, "gradient", gradient).view();
    return gradient;
  };
  const Tensor moments = allocate_moments(call.input, p.channels, bool(statistics));
  if (statistics) p.norms.moments = static_cast<double*>(moments.data_ptr());
  const Tensor gradients = call.new_vectors(p.gradients);
  const std::tuple results{needs_input ? call.new_result() : OptionalTensor(),
                           *gradient_of(call.reduce_weight, p.grad_reduce_weight),
                           gradient_of(call.reduce_bias, p.grad_reduce_bias),
                           *gradient_of(call.expand_weight, p.grad_expand_weight),
                           gradient_of(call.expand_bias, p.grad_expand_bias),
                           moments};
  call.run();
  return results;
}

}  // namespace

#ifndef USE_CUDA
STABLE_TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  const std::string shared =
      "Tensor input, Tensor reduce_weight, Tensor? reduce_bias, Tensor expand_weight, "
      "Tensor? expand_bias, int hidden_activation, float hidden_slope, bool has_hard_gate, "
      "Tensor? statistics, Tensor? norm_weight, Tensor? norm_bias, int input_activation, "
      "float input_slope";
  library.def(("_squeeze_excite_forward(" + shared +
               ", Tensor? residual, int activation, float negative_slope) -> (Tensor, Tensor)")
                  .c_str());
  library.def(("_squeeze_excite_gates(" + shared + ") -> (Tensor, Tensor)").c_str());
  library.def(("_squeeze_excite_backward(" + shared +
               ", Tensor grad_output, Tensor saved, bool norm_trains, bool needs_input) "
               "-> (Tensor?, Tensor, Tensor?, Tensor, Tensor?, Tensor)")
                  .c_str());
}
#endif

TORCH_EXT_KERNELS(library) {
  library.impl("_squeeze_excite_forward", TORCH_BOX(&forward));
  library.impl("_squeeze_excite_backward", TORCH_BOX(&backward));
#ifdef USE_CUDA
  library.impl("_squeeze_excite_gates", TORCH_BOX(&gates));
#endif
}

}  // namespace torch_ext::squeeze_excite
