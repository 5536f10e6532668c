// Checks a norm's tensors and reads them into a problem, for the op*.cpp files.
#pragma once

#include "batch_norm/plan.h"
#include "common/host/request.h"

namespace torch_ext::batch_norm {

using torch::headeronly::ScalarType;

constexpr const char* kOp = "batch_norm";

// Keeps the kernels' arithmetic on positions within 32 bits.
constexpr int64_t kSizeLimit = int64_t{1} << 30;

// Checks one call's arguments as they are added to its problem. Nothing runs before `run`.
class Call {
 public:
  Problem p;
  const Argument input;

  explicit Call(const Tensor& input_tensor, bool may_copy = true)
      : input(kOp, "input", input_tensor), may_copy_(may_copy) {
    if (input.dim() < 2) {
      fail(kOp, "expected input of shape [N, C, ...], got ", Listed{input.sizes});
    }
    p.dtype = input.dtype();
    p.batch = input.sizes[0], p.plane = 1;
    for (int d = 2; d < input.dim(); ++d) p.plane *= input.sizes[d];
    if (input.sizes[1] == 0 || input.sizes[1] >= kSizeLimit || p.count() >= kSizeLimit) {
      fail(kOp, "expected input with 1 to 2^30 - 1 channels of under 2^30 values, got ",
           Listed{input.sizes});
    }
    p.channels = input.sizes[1];
    strides_ = dense_strides(input.sizes, input.is_channels_last());
    if (input.is_channels_last() || p.count() == 0) p.batch = p.count(), p.plane = 1;
    p.input = readable(input, input_tensor);
  }

  View image(const char* name, const OptionalTensor& tensor) {
    const Argument argument(kOp, name, tensor);
    argument.expect_like(input).expect_sizes(input.sizes);
    return argument ? readable(argument, *tensor) : View{};
  }

  // The view of a tensor, if it is in the input's format with whole pixels or whole planes.
  std::optional<View> view_of(const Argument& image) const {
    if (p.count() == 0) return View{image.data, p.dtype};
    const bool pixels = p.channels_last();
    int64_t step = image.strides[0], span = pixels ? 0 : 1;
    for (int d = image.dim() - 1; d >= 0; --d) {
      if (d == 1 || image.sizes[d] == 1 || (d == 0 && !pixels)) continue;
      if (span == 0) span = step = image.strides[d];
      if (image.strides[d] != span || span == 0) return std::nullopt;
      span *= image.sizes[d];
    }
    if (pixels && p.channels > 1 && image.strides[1] != 1) return std::nullopt;
    return View{image.data, p.dtype, step, pixels ? 1 : image.strides[1], 0, 0, image.end()};
  }

  View in_place(const Argument& image) const {
    if (!image) return {};
    const auto view = view_of(image.expect_like(input).expect_sizes(input.sizes));
    if (!view) {
      fail(kOp, "expected ", image.name, " to have evenly spaced pixels or planes in the memory ",
           "format of input, got strides ", Listed{image.strides});
    }
    return *view;
  }

  Tensor new_image(View& view) const {
    Tensor tensor = input.allocate(input.sizes, strides_, p.dtype);
    view = *view_of(Argument(kOp, "result", tensor));
    return tensor;
  }

  Argument vector(const char* name, const OptionalTensor& tensor) const {
    Argument argument(kOp, name, tensor);
    argument.expect_parameter_of(input).expect_sizes({p.channels});
    return argument;
  }

  void set_affine(const OptionalTensor& weight, const OptionalTensor& bias, int64_t activation,
                  double negative_slope) {
    p.weight = vector("weight", weight).view(), p.bias = vector("bias", bias).view();
    p.activation = Activation::from_code(kOp, activation, negative_slope);
  }

  void set_running(const Argument& mean, const Argument& var) {
    if (bool(mean) != bool(var) || (!mean && !p.training)) {
      fail(kOp, "expected both running_mean and running_var", p.training ? " or neither" : "",
           ", got ",
           mean  ? "only the mean"
           : var ? "only the variance"
                 : "neither");
    }
    p.running_mean = mean.view(), p.running_var = var.view();
  }

  // The mean and the inverse standard deviation are the two rows of one tensor.
  void set_statistics(const Tensor& tensor) {
    const Argument statistics(kOp, "statistics", tensor);
    statistics.expect_device_of(input).expect_sizes({2, p.channels});
    statistics.expect_accumulator_of(p.dtype);
    p.mean = statistics.view().row(0), p.invstd = statistics.view().row(1);
  }

  Tensor new_statistics() {
    const Tensor tensor = input.allocate({2, p.channels}, {p.channels, 1}, accumulator_of(p.dtype));
    set_statistics(tensor);
    return tensor;
  }

  void import_moments(const OptionalTensor& tensor, bool one_set) {
    const Argument moments(kOp, "moments", tensor);
    if (!moments) return;
    p.ranks = moments.dim() > 0 && !one_set ? std::min(moments.sizes[0], kSizeLimit) : 1;
    const Ints sizes{std::max(p.ranks, 1), 3, p.channels};
    moments.expect_device_of(input).expect_dtype(ScalarType::Double).expect_sizes(sizes);
    p.imported = static_cast<double*>(moments.expect_contiguous().data);
  }

  Tensor export_moments() {
    const Ints sizes{1, 3, p.channels};
    Tensor moments = input.allocate(sizes, dense_strides(sizes), DType::float64);
    p.exported = static_cast<double*>(moments.data_ptr());
    return moments;
  }

  void run() { serve({}, {&input}); }

  // `operands` are what the request's workspace must not overlap.
  std::string serve(const Request& request, std::initializer_list<const Argument*> operands) {
    const DeviceScope device(input);
    const Plan plan = make_plan(p, request.limits_of(device), request.choice);
    if (request.only_plans()) return to_json(plan);
    p.workspace = static_cast<Sums*>(request.scratch(plan.workspace_bytes, operands));
    last_kernel = name_of(plan);
    batch_norm::run(p, plan, device);
    return "";
  }

 private:
  // Any other layout is copied: both passes then read it at full speed.
  View readable(const Argument& image, const Tensor& tensor) {
    if (!may_copy_) return in_place(image);
    const bool must_be_dense = !image.is_on_host() && folds_planes(p);
    if (const auto view = view_of(image); view && (!must_be_dense || view->c == p.plane))
      return *view;
    View view;
    torch::stable::copy_(copies_.emplace_back(new_image(view)), tensor);
    return view;
  }

  const bool may_copy_;
  Ints strides_;
  std::vector<Tensor> copies_;
};

}  // namespace torch_ext::batch_norm
