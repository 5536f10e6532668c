#include "common/norm/arguments.h"
#include "pointwise/thin/tiling.h"

#ifdef USE_CUDA
namespace torch_ext::pointwise::thin {
namespace {

// Keeps the kernels' arithmetic on pixels within 32 bits.
constexpr int64_t kSizeLimit = int64_t{1} << 30;

// Checks one call's arguments as they are added to its problem.
class Call {
 public:
  const Argument input, weight;
  Problem p{};
  Ints output_sizes;

  Call(const Tensor& input_tensor, const Tensor& weight_tensor, bool widens, bool backward,
       const OptionalTensor& statistics, const OptionalTensor& norm_weight,
       const OptionalTensor& norm_bias, int64_t activation, double negative_slope)
      : input(kOp, "input", input_tensor),
        weight(kOp, "weight", weight_tensor),
        output_sizes(input.sizes) {
    p.dtype = input.dtype(), p.widens = widens, p.backward = backward;
    if (input.dim() != 4 || weight.dim() != 4 || size_of(p.dtype) != 2 || input.numel() == 0 ||
        input.numel() / input.sizes[1] >= kSizeLimit) {
      fail(kOp, "expected 1 to 2^30 - 1 pixels of 16-bit images and a weight of 4 dimensions, got ",
           p.dtype, " ", Listed{input.sizes}, " and ", Listed{weight.sizes});
    }
    weight.expect_parameter_of(input).expect_sizes({weight.sizes[0], input.sizes[1], 1, 1});
    const int64_t narrow = weight.sizes[widens], wide = weight.sizes[!widens];
    const int most_narrow = widens && !backward ? kMostWidened : kMostNarrow;
    if (narrow > most_narrow || wide > kMostWide || narrow * wide == 0 ||
        (narrow | wide) % kChunk) {
      fail(kOp, "expected sides of up to ", most_narrow, " and ", kMostWide,
           " channels in multiples of ", kChunk, ", got ", narrow, " and ", wide);
    }
    p.pixels = input.numel() / input.sizes[1], p.narrow = narrow, p.wide = wide;
    output_sizes[1] = weight.sizes[0];
    p.weight = weight.view();
    if (!widens) std::swap(p.weight.n, p.weight.c);
    p.norms.before = measured_norm(input, wide, statistics, norm_weight, norm_bias);
    p.norms.input_activation = Activation::from_code(kOp, activation, negative_slope);
    (widens ? p.narrow_source : p.wide_source) = pixels_of(input, input_tensor);
  }

  const void* pixels_of(const Argument& image, const Tensor& tensor) {
    return kept_.emplace_back(in_format(image, tensor, true)).data_ptr();
  }

  Tensor new_target(const Ints& sizes) {
    const Tensor target = input.allocate(sizes, dense_strides(sizes, true), p.dtype);
    p.target = target.data_ptr();
    return target;
  }

  Tensor new_moments(bool is_wanted) {
    const Tensor moments = allocate_moments(input, p.wide, is_wanted);
    if (is_wanted) p.norms.moments = static_cast<double*>(moments.data_ptr());
    return moments;
  }

  void run() {
    const DeviceScope device(input);
    last_kernel = p.widens ? "widening" : "narrowing";
    if (!p.widens && !p.backward) return thin::run(p, device);
    const int partials = make_tiling(p, summing_pass(p), device.limits).partials();
    const int64_t sums = int64_t(partials) * p.wide;
    p.partial_weights = {nullptr, p.backward ? partials : 0, p.wide, p.depth(), p.widens};
    const Tensor workspace =
        input.allocate_bytes(sums * sizeof(ShiftedSums<double>) + p.partial_weights.bytes());
    p.norms.partials = static_cast<ShiftedSums<double>*>(workspace.data_ptr());
    p.partial_weights.data = reinterpret_cast<float*>(p.norms.partials + sums);
    thin::run(p, device);
  }

 private:
  std::vector<Tensor> kept_;
};

// Returns the output, and if that is the wide side, its moments.
std::tuple<Tensor, Tensor> forward(Tensor input, Tensor weight, bool widens,
                                   OptionalTensor statistics, OptionalTensor norm_weight,
                                   OptionalTensor norm_bias, int64_t activation,
                                   double negative_slope) {
  Call call(input, weight, widens, false, statistics, norm_weight, norm_bias, activation,
            negative_slope);
  if (!widens && !statistics) fail(kOp, "expected a norm before a narrowing, got none");
  const Tensor output = call.new_target(call.output_sizes), moments = call.new_moments(widens);
  call.run();
  return {output, moments};
}

// Returns the gradients of the input and the weight, through the norm if there is one and it
// `finishes`; and if the input is the wide side, that norm's moments. If it is not, they are given.
std::tuple<Tensor, Tensor, Tensor> backward(Tensor input, Tensor weight, bool widens,
                                            OptionalTensor statistics, OptionalTensor norm_weight,
                                            OptionalTensor norm_bias, int64_t activation,
                                            double negative_slope, Tensor grad_tensor,
                                            OptionalTensor given, OptionalTensor addend_tensor,
                                            bool finishes) {
  Call call(input, weight, widens, true, statistics, norm_weight, norm_bias, activation,
            negative_slope);
  Problem& p = call.p;
  p.finishes = finishes;
  const Argument grad_output(kOp, "grad_output", grad_tensor), addend(kOp, "addend", addend_tensor);
  grad_output.expect_like(call.input).expect_sizes(call.output_sizes);
  if (addend.expect_like(call.input).expect_sizes(call.input.sizes)) {
    if (!widens) fail(kOp, "expected no gradient to add behind a norm, got one");
    p.addend = call.pixels_of(addend, *addend_tensor);
  }
  p.norms.moments = given_moments(call.input, p.wide, given);
  (widens ? p.wide_source : p.narrow_source) = call.pixels_of(grad_output, grad_tensor);
  const Tensor grad_input = call.new_target(call.input.sizes), moments = call.new_moments(!widens);
  const Tensor grad_weight = call.weight.allocate_like();
  const int outputs = call.weight.sizes[0], inputs = call.weight.sizes[1];
  p.grad_filter = {Argument(kOp, "grad_weight", grad_weight).view(), outputs, inputs, 1, 1, inputs};
  call.run();
  return {grad_input, grad_weight, moments};
}

}  // namespace

TORCH_EXT_KERNELS(library) {
  library.impl("_pointwise_forward", TORCH_BOX(&forward));
  library.impl("_pointwise_backward", TORCH_BOX(&backward));
}

}  // namespace torch_ext::pointwise::thin
#else
STABLE_TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  const std::string shared =
      "Tensor input, Tensor weight, bool widens, Tensor? statistics, Tensor? norm_weight, "
      "Tensor? norm_bias, int activation, float negative_slope";
  library.def(("_pointwise_forward(" + shared + ") -> (Tensor, Tensor)").c_str());
  library.def(("_pointwise_backward(" + shared +
               ", Tensor grad_output, Tensor? moments, Tensor? addend=None, bool finishes=True) "
               "-> (Tensor, Tensor, Tensor)")
                  .c_str());
}
#endif
