#include "common/norm/arguments.h"
#include "pointwise/tiled/plan.h"
#include "pointwise/tiled/stem.h"

#ifdef USE_CUDA
namespace torch_ext::pointwise::tiled {
namespace {

// Keep the kernels' arithmetic within 32 bits.
constexpr int64_t kMostElements = (int64_t{1} << 31) - 1, kMostPixels = 1 << 30;
constexpr int64_t kMostSide = 1 << 15;  // of the weight as a matrix

void expect_within_reach(const char* name, const Ints& sizes) {
  const double pixels = double(sizes[0]) * sizes[2] * sizes[3], elements = pixels * sizes[1];
  if (elements < 1 || pixels > kMostPixels || elements > kMostElements) {
    fail(kOp, "expected ", name, " of 1 to 2^31 - 1 elements in up to 2^30 pixels, got shape ",
         Listed{sizes});
  }
}

// Checks one call's arguments as they are added to its problem.
class Call {
 public:
  const Argument input, weight;
  Problem p{};
  Ints output_sizes;

  Call(const Tensor& input_tensor, const Tensor& weight_tensor, int64_t stride,
       const OptionalTensor& gate_tensor, const OptionalTensor& statistics,
       const OptionalTensor& norm_weight, const OptionalTensor& norm_bias, int64_t activation,
       double negative_slope)
      : input(kOp, "input", input_tensor), weight(kOp, "weight", weight_tensor) {
    p.dtype = input.dtype();
    read_shapes(stride);
    p.filter = filter_of(weight.expect_parameter_of(input));
    p.input.data = image("input", input_tensor, input.sizes);
    const Argument gate(kOp, "gate", gate_tensor);
    p.gate = gate.expect_like(input).expect_sizes({input.sizes[0], input.sizes[1]}).data;
    if (gate && (is_stem() || !is_aligned(gate.expect_contiguous().data, 16))) {
      fail(kOp, "expected a gate to be aligned and to go with a 1x1 filter, got another");
    }
    if (statistics && (is_stem() || stride > 1)) {
      fail(kOp, "expected a 1x1 filter at stride 1 after a norm, got ", Listed{weight.sizes},
           " at stride ", stride);
    }
    p.norms.before = measured_norm(input, input.sizes[1], statistics, norm_weight, norm_bias);
    p.norms.input_activation = Activation::from_code(kOp, activation, negative_slope);
  }

  bool is_stem() const {
    return weight.sizes[2] * weight.sizes[3] > 1 || weight.sizes[1] < input.sizes[1];
  }

  Filter filter_of(const Argument& tensor) const {
    const Ints& sizes = weight.sizes;
    return Filter(tensor.view(), sizes[0], sizes[1], sizes[2], sizes[3], input.sizes[1]);
  }

  void* image(const char* name, const OptionalTensor& tensor, const Ints& sizes) {
    const Argument argument(kOp, name, tensor);
    if (!argument.expect_like(input).expect_sizes(sizes)) return nullptr;
    return kept_.emplace_back(in_format(argument, *tensor, true)).data_ptr();
  }

  Tensor new_image(const Ints& sizes, void*& address) const {
    const Tensor result = input.allocate(sizes, dense_strides(sizes, true), p.dtype);
    address = result.data_ptr();
    return result;
  }

  Tensor new_moments(bool is_wanted) {
    const Tensor moments =
        allocate_moments(input, (p.backward ? input.sizes : output_sizes)[1], is_wanted);
    if (is_wanted) p.norms.moments = static_cast<double*>(moments.data_ptr());
    return moments;
  }

  // The product goes last, so that the next kernel finds its result in L2.
  void run(bool multiplies) {
    const DeviceScope device(input);
    const GradientPlan gradient =
        p.grad_filter.view ? plan_gradient(p, device.limits) : GradientPlan{};
    const ProductPlan product = multiplies ? plan_product(p, device.limits) : ProductPlan{};
    const int64_t sums = p.norms.moments ? int64_t(product.splits) * p.target().run : 0;
    const Tensor workspace =
        input.allocate_bytes(gradient.partials(nullptr).bytes() + product.packed_bytes() +
                             sums * sizeof(ShiftedSums<double>));
    float* const partials = static_cast<float*>(workspace.data_ptr());
    char* const packed = reinterpret_cast<char*>(partials) + gradient.partials(nullptr).bytes();
    p.norms.partials = reinterpret_cast<ShiftedSums<double>*>(packed + product.packed_bytes());
    last_kernel = is_stem() ? "stem" : "tiled";
    if (p.grad_filter.view) run_gradient(p, gradient, partials, device);
    if (multiplies) run_product(p, product, packed, device);
  }

 private:
  void read_shapes(int64_t stride) {
    const Ints &in = input.sizes, &filter = weight.sizes;
    const bool fits = size_of(p.dtype) == 2 && in.size() == 4 && filter.size() == 4 &&
                      weight.numel() > 0 && stride > 0 && stride <= kChunk &&
                      filter[0] <= kMostSide && filter[1] <= in[1] && filter[2] <= in[2] &&
                      filter[3] <= in[3] && double(in[1]) * filter[2] * filter[3] <= kMostSide;
    if (!fits) {
      fail(kOp, "expected 16-bit images, a weight that fits them and a stride of 1 to 8, got ",
           p.dtype, " ", Listed{in}, ", ", Listed{filter}, " and ", stride);
    }
    expect_within_reach("input", in);
    output_sizes = {in[0], filter[0], (in[2] - filter[2]) / stride + 1,
                    (in[3] - filter[3]) / stride + 1};
    expect_within_reach("output", output_sizes);
    const int plane = output_sizes[2] * output_sizes[3];
    p.pixels = {int(in[0] * plane), Divisor(plane), Divisor(output_sizes[3])};
    p.input = matrix_of(in, stride, filter[2], filter[3]);
    p.output = matrix_of(output_sizes, 1, 1, 1);
    const bool is_aligned = (p.input.column | p.input.run_pitch | p.output.run) % kChunk == 0;
    p.access = is_stem() ? Access::runs : Access::chunks;
    if (!is_aligned || (!is_stem() && p.input.run % kChunk)) p.access = Access::ragged;
  }

  // A stride that leaves one row could overflow, and is never used.
  static Matrix matrix_of(const Ints& sizes, int stride, int rows, int columns) {
    const int pixel = sizes[1], row = pixel * sizes[3], run = columns * pixel;
    return {nullptr,
            int(row * sizes[2]),
            stride < sizes[2] ? stride * row : 0,
            stride * pixel,
            rows,
            run,
            row,
            Divisor(ceil_div(run, kChunk)),
            stride * rows * columns == 1};
  }

  std::vector<Tensor> kept_;
};

// Returns the output, and if it `measures`, the output's moments.
std::tuple<Tensor, Tensor> forward(Tensor input, Tensor weight, int64_t stride, OptionalTensor gate,
                                   OptionalTensor statistics, OptionalTensor norm_weight,
                                   OptionalTensor norm_bias, int64_t activation,
                                   double negative_slope, bool measures) {
  Call call(input, weight, stride, gate, statistics, norm_weight, norm_bias, activation,
            negative_slope);
  const Tensor output = call.new_image(call.output_sizes, call.p.output.data);
  const Tensor moments = call.new_moments(measures);
  call.run(true);
  return {output, moments};
}

// The next norm goes by its running statistics.
Tensor infer(Tensor input, Tensor weight, int64_t stride, OptionalTensor gate,
             OptionalTensor statistics, OptionalTensor norm_weight, OptionalTensor norm_bias,
             int64_t activation, double negative_slope, Tensor next_mean, Tensor next_variance,
             OptionalTensor next_weight, OptionalTensor next_bias, double next_eps,
             int64_t next_activation, double next_slope, OptionalTensor residual) {
  Call call(input, weight, stride, gate, statistics, norm_weight, norm_bias, activation,
            negative_slope);
  Problem& p = call.p;
  p.norms.after = running_norm(call.input, p.output.run, next_mean, next_variance, next_weight,
                               next_bias, next_eps);
  p.activation = Activation::from_code(kOp, next_activation, next_slope);
  p.addend = call.image("residual", residual, call.output_sizes);
  const Tensor output = call.new_image(call.output_sizes, p.output.data);
  call.run(true);
  return output;
}

// Returns the gradients of the input and the weight, and the moments of the norm before. Behind a
// norm, the former is that of the norm's output, and behind a gate that of the gated tensor.
std::tuple<OptionalTensor, OptionalTensor, Tensor> backward(
    Tensor input, Tensor weight, int64_t stride, OptionalTensor gate, OptionalTensor statistics,
    OptionalTensor norm_weight, OptionalTensor norm_bias, int64_t activation, double negative_slope,
    Tensor grad_output, OptionalTensor output, OptionalTensor next_statistics,
    OptionalTensor next_weight, OptionalTensor next_moments, OptionalTensor addend,
    bool needs_input, bool needs_weight) {
  Call call(input, weight, stride, gate, statistics, norm_weight, norm_bias, activation,
            negative_slope);
  Problem& p = call.p;
  p.backward = true;
  const bool sums = needs_input && statistics && !gate;
  if ((needs_input && call.is_stem()) || (addend && (sums || stride > 1))) {
    fail(kOp,
         "expected no gradient for a stem's input, and none to add behind a norm or a stride, ",
         "got one");
  }
  p.output.data = call.image("grad_output", grad_output, call.output_sizes);
  p.norms.unfinished =
      unfinished_norm(call.input, p.output.run, call.image("output", output, call.output_sizes),
                      next_statistics, next_weight, next_moments);
  p.addend = call.image("addend", addend, call.input.sizes);
  OptionalTensor grad_input, grad_weight;
  if (needs_input) grad_input = call.new_image(call.input.sizes, p.grad_input);
  if (needs_input && stride > 1) torch::stable::zero_(*grad_input);
  if (needs_weight) grad_weight = call.weight.allocate_like();
  p.grad_filter = call.filter_of(Argument(kOp, "grad_weight", grad_weight));
  const Tensor moments = call.new_moments(sums);
  call.run(needs_input);
  return {grad_input, grad_weight, moments};
}

// All of the padded image that a filter reads. At an even stride, four channels keep it aligned.
// _ops/pointwise_kernels.py has the same sizes.
Tensor padded_image(Tensor image_tensor, Ints filter, int64_t stride, int64_t padding,
                    bool is_bfloat) {
  const Argument image(kOp, "image", image_tensor);
  const DType dtype = is_bfloat ? DType::bfloat16 : DType::float16;
  if (image.dtype() != dtype) image.expect_dtype(torch::headeronly::ScalarType::Float);
  const auto fits = [&](int d) {
    return filter[d] > 0 && filter[d] <= image.sizes[2 + d] + 2 * padding;
  };
  if (image.dim() != 4 || image.sizes[1] > 4 || filter.size() != 2 || stride < 1 ||
      stride > kChunk || uint64_t(padding) > kMostSide || !fits(0) || !fits(1)) {
    fail(kOp,
         "expected images of up to 4 channels, a filter that fits them and a stride of 1 to 8, ",
         "got ", Listed{image.sizes}, " with padding ", padding, ", ", Listed{filter}, " and ",
         stride);
  }
  expect_within_reach("image", image.sizes);
  const int pixels_in_chunk = stride % 2 ? 1 : 2;
  const auto last_start = [&](int d) {
    return (image.sizes[2 + d] + 2 * padding - filter[d]) / stride * stride;
  };
  const Ints sizes{image.sizes[0], kChunk / pixels_in_chunk, last_start(0) + filter[0],
                   last_start(1) + round_up(filter[1], pixels_in_chunk)};
  expect_within_reach("padded image", sizes);
  const Tensor result = image.allocate(sizes, dense_strides(sizes, true), dtype);
  const int row_chunks = sizes[1] * sizes[3] / kChunk;
  pad_image({image.view(), int(image.sizes[1]), int(image.sizes[2]), int(image.sizes[3]),
             int(padding), dtype, result.data_ptr(), int(sizes[1]),
             int(sizes[0] * sizes[2] * row_chunks), Divisor(sizes[2]), Divisor(row_chunks)},
            DeviceScope(image));
  return result;
}

}  // namespace

TORCH_EXT_KERNELS(library) {
  library.impl("_pointwise_tiled_forward", TORCH_BOX(&forward));
  library.impl("_pointwise_tiled_infer", TORCH_BOX(&infer));
  library.impl("_pointwise_tiled_backward", TORCH_BOX(&backward));
  library.impl("_stem_input", TORCH_BOX(&padded_image));
}

}  // namespace torch_ext::pointwise::tiled
#else
STABLE_TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  const auto define = [&](const std::string& name, const char* rest) {
    library.def(("_pointwise_tiled_" + name +
                 "(Tensor input, Tensor weight, int stride, Tensor? gate, Tensor? statistics, "
                 "Tensor? norm_weight, Tensor? norm_bias, int activation, float negative_slope, " +
                 rest)
                    .c_str());
  };
  define("forward", "bool measures) -> (Tensor, Tensor)");
  define("infer",
         "Tensor next_mean, Tensor next_variance, Tensor? next_weight, Tensor? next_bias, "
         "float next_eps, int next_activation, float next_slope, Tensor? residual) -> Tensor");
  define("backward",
         "Tensor grad_output, Tensor? output, Tensor? next_statistics, Tensor? next_weight, "
         "Tensor? next_moments, Tensor? addend, bool needs_input, bool needs_weight) "
         "-> (Tensor?, Tensor?, Tensor)");
  library.def(
      "_stem_input(Tensor image, int[] filter, int stride, int padding, bool is_bfloat) -> Tensor");
}
#endif
