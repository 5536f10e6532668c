#include "common/partial_sums.h"
#include "depthwise/arguments.h"
#include "depthwise3d/plan.h"

namespace torch_ext::depthwise3d {
namespace {

constexpr const char* kOp = "depthwise_conv3d";

// Checks the arguments that forward and backward share. `window` is as for two axes.
class Call {
 public:
  const Argument input, weight, bias;
  Problem p;

  Call(const Tensor& input_tensor, const Tensor& weight_tensor, const OptionalTensor& bias_tensor,
       const Ints& window, bool backward)
      : input(kOp, "input", input_tensor),
        weight(kOp, "weight", weight_tensor),
        bias(kOp, "bias", bias_tensor),
        biases_(bias_tensor) {
    if (window.size() != 12) fail(kOp, "expected a window of 12 numbers, got ", Listed{window});
    const depthwise::Problem planar = depthwise::read_problem(input, weight, window);
    p = {backward,
         input.is_channels_last(),
         planar.dtype,
         planar.batch,
         planar.channels,
         planar.multiplier,
         depthwise::read_axis(input, weight, window, 0),
         planar.h,
         planar.w};
    const double inputs = double(p.d.input) * p.h.input * p.w.input;
    const double outputs = double(p.d.output) * p.h.output * p.w.output;
    if (std::max(inputs, outputs) >= depthwise::kSizeLimit) {
      fail(kOp, "expected volumes of under 2^30 voxels, got input ", Listed{input.sizes},
           " and output ", Listed{output_sizes()});
    }
    p.bias = bias.expect_parameter_of(input).expect_sizes({p.out_channels()}).view();
    p.weight = flat(filters_ = in_format(weight, weight_tensor, false));
    p.sources = {p.channels, p.d.input, p.h.input, p.w.input, p.channels_last};
    p.targets = {p.out_channels(), p.d.output, p.h.output, p.w.output, p.channels_last};
    if (backward) std::swap(p.sources, p.targets);
  }

  Ints output_sizes() const {
    return {p.batch, p.out_channels(), p.d.output, p.h.output, p.w.output};
  }

  const void* dense(const Argument& volumes, const Tensor& tensor) {
    return keep(in_format(volumes, tensor, p.channels_last)).data_ptr();
  }

  Tensor new_contiguous(const Ints& sizes, DType dtype) const {
    return input.allocate(sizes, dense_strides(sizes), dtype);
  }

  // The gradients are contiguous, or absent.
  void run(OptionalTensor grad_weight = {}, OptionalTensor grad_bias = {}) {
    const DeviceScope device(input);
    if (p.batch > 0 && run_as_planes(grad_weight, grad_bias, device)) return;
    const Plan plan = p.batch > 0 ? make_plan(p, device.limits) : Plan{};
    const DType accumulator = accumulator_of(p.dtype);
    last_kernel = plan.name;
    if (p.input)
      p.partials = keep(new_contiguous({plan.slots, p.slot_size()}, accumulator)).data_ptr();
    if (p.batch > 0) depthwise3d::run(p, plan, device);
    if (!grad_weight && !grad_bias) return;
    const View weights{p.partials, accumulator, p.partials ? p.taps() : 0};
    add_partial_sums(
        {p.dtype,
         p.out_channels(),
         {{weights.data, plan.slots, p.slot_size(), flat(grad_weight), p.taps()},
          {weights.row(p.out_channels()).data, plan.slots, p.slot_size(), flat(grad_bias)}}},
        device);
  }

 private:
  const Tensor& keep(Tensor tensor) { return held_.emplace_back(std::move(tensor)); }

  static View flat(const OptionalTensor& tensor) {
    const Argument vector(kOp, "parameter", tensor);
    return vector ? View{vector.data, vector.dtype(), 1} : View{};
  }

  // A filter that leaves the depth alone, or all but the depth, goes to the kernels for images.
  // Channels-first planes become channels of their own, each with a copy of its filter.
  bool run_as_planes(OptionalTensor& grad_weight, OptionalTensor& grad_bias, const Device& device) {
    const auto is_idle = [](const Axis& axis) {
      return axis.filter == 1 && axis.stride == 1 && axis.output == axis.input;
    };
    const bool joins_rows = is_idle(p.h) && is_idle(p.w);
    const int64_t depth = p.d.input, copies = joins_rows || p.channels_last ? 1 : depth;
    const int64_t batch = joins_rows || copies > 1 ? p.batch : p.batch * depth;
    if (!(joins_rows || is_idle(p.d)) || (copies > 1 && p.multiplier > 1) ||
        std::max(batch, copies * weight.numel()) >= depthwise::kSizeLimit) {
      return false;
    }
    const int area = p.h.input * p.w.input;
    depthwise::Problem planar{.backward = p.backward,
                              .dtype = p.dtype,
                              .batch = int(batch),
                              .channels = int(p.channels * copies),
                              .multiplier = p.multiplier,
                              .h = joins_rows ? p.d : p.h,
                              .w = joins_rows ? Axis{area, area, 1, 1, 0, 1} : p.w};
    const auto as_images = [&](const void* data, const Volumes& v) {
      if (!data) return View{};
      return View{const_cast<void*>(data),
                  p.dtype,
                  batch > p.batch ? v.d : v.n,
                  copies > 1 ? v.d : v.c,
                  joins_rows ? v.d : v.h,
                  v.w,
                  static_cast<const char*>(data) + p.batch * v.n * size_of(p.dtype)};
    };
    const auto as_filters = [&](View view) {
      return view.n = view.c = p.taps(), view.h = planar.w.filter, view.w = 1, view;
    };
    // Without the parameters' gradients, the input only gives its shape.
    planar.input = p.backward ? as_images(p.input ? p.input : p.target, p.targets)
                              : as_images(p.source, p.sources);
    planar.grad_output = as_images(p.backward ? p.source : nullptr, p.sources);
    (p.backward ? planar.grad_input : planar.output) = as_images(p.target, p.targets);
    planar.weight = as_filters(copies > 1 ? copied(*filters_, p.taps(), copies) : p.weight);
    if (!p.backward) planar.bias = copies > 1 && bias ? copied(*biases_, 1, copies) : p.bias;

    const auto of_copies = [&](const OptionalTensor& gradient, int64_t taps) {
      if (copies == 1 || !gradient) return gradient;
      return OptionalTensor(new_contiguous({p.channels, copies, taps}, accumulator_of(p.dtype)));
    };
    const OptionalTensor weights = of_copies(grad_weight, p.taps()),
                         biases = of_copies(grad_bias, 1);
    planar.grad_weight = as_filters(flat(weights)), planar.grad_bias = flat(biases);
    const depthwise::Plan plan = depthwise::make_plan(planar, device.limits);
    const Request request;
    planar.workspace = request.scratch(plan.workspace_bytes, {&input});
    last_kernel = plan.name();
    depthwise::run(planar, plan, device);
    if (copies > 1) add_copies(weights, grad_weight), add_copies(biases, grad_bias);
    return true;
  }

  View copied(const Tensor& parameter, int64_t taps, int64_t copies) {
    Tensor all = new_contiguous({p.channels, copies, taps}, flat(parameter).dtype);
    torch::stable::copy_(all, torch::stable::reshape(parameter, {p.channels, 1, taps}));
    return flat(keep(all));
  }

  static void add_copies(const OptionalTensor& copies, OptionalTensor& total) {
    if (!total) return;
    const int64_t dim = 1;
    const Tensor sum = torch::stable::sum(*copies, torch::headeronly::IntHeaderOnlyArrayRef(dim));
    torch::stable::copy_(*total, torch::stable::view(sum, total->sizes()));
  }

  OptionalTensor filters_, biases_;
  std::vector<Tensor> held_;
};

Tensor forward(Tensor input, Tensor weight, OptionalTensor bias, Ints window) {
  Call call(input, weight, bias, window, false);
  const Tensor output = depthwise::allocate_image(call.input, call.output_sizes());
  call.p.source = call.dense(call.input, input), call.p.target = output.data_ptr();
  call.run();
  return output;
}

std::tuple<OptionalTensor, OptionalTensor, OptionalTensor> backward(
    Tensor grad_tensor, Tensor input, Tensor weight, OptionalTensor bias, Ints window,
    bool needs_input, bool needs_weight, bool needs_bias) {
  Call call(input, weight, bias, window, true);
  const Argument grad_output(kOp, "grad_output", grad_tensor);
  grad_output.expect_like(call.input).expect_sizes(call.output_sizes());
  call.p.source = call.dense(grad_output, grad_tensor);
  OptionalTensor grad_input, grad_weight, grad_bias;
  if (needs_input) grad_input = depthwise::allocate_image(call.input, call.input.sizes);
  if (needs_weight) grad_weight = call.new_contiguous(call.weight.sizes, call.weight.dtype());
  if (needs_bias && bias) grad_bias = call.new_contiguous(call.bias.sizes, call.bias.dtype());
  if (grad_input) call.p.target = grad_input->data_ptr();
  if (grad_weight || grad_bias) call.p.input = call.dense(call.input, input);
  if (grad_input || grad_weight || grad_bias) call.run(grad_weight, grad_bias);
  return {grad_input, grad_weight, grad_bias};
}

}  // namespace

#ifndef USE_CUDA
STABLE_TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def(
      "_depthwise3d_forward(Tensor input, Tensor weight, Tensor? bias, int[] window) -> Tensor");
  library.def(
      "_depthwise3d_backward(Tensor grad_output, Tensor input, Tensor weight, Tensor? bias, "
      "int[] window, bool needs_input, bool needs_weight, bool needs_bias) "
      "-> (Tensor?, Tensor?, Tensor?)");
}
#endif

TORCH_EXT_KERNELS(library) {
  library.impl("_depthwise3d_forward", TORCH_BOX(&forward));
  library.impl("_depthwise3d_backward", TORCH_BOX(&backward));
}

}  // namespace torch_ext::depthwise3d
