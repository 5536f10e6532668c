#include <array>
#include <numeric>

#include "avg_pool/plan.h"
#include "common/host/request.h"

namespace torch_ext::avg_pool {
namespace {

// Keeps the kernels' arithmetic on coordinates within 32 bits.
constexpr int64_t kSizeLimit = int64_t{1} << 30;

// The op's `window` has, for one to three axes, each kernel, then each stride, then each padding;
// and then whether padding counts, and the divisor or 0. A kernel of 0 adapts to the sizes.
struct Window {
  int64_t kernel, stride, pad;
  bool counts_padding, divides;
};

// Multiplies `scale` by the part of the division that all outputs share.
Axis make_axis(const char* op, int64_t inputs, int64_t outputs, Window window, bool backward,
               double& scale) {
  auto& [kernel, stride, pad, counts_padding, divides] = window;
  if (kernel == 0 && inputs % outputs == 0) kernel = stride = inputs / outputs, pad = 0;
  Axis axis{.sources = int(backward ? outputs : inputs),
            .targets = int(backward ? inputs : outputs)};
  if (kernel == 0) {
    const auto adaptive = [](int64_t from, int64_t to) {
      const int64_t common = std::gcd(from, to), slope = from / common, divisor = to / common;
      return Ranges(slope, 0, slope + divisor - 1, divisor);
    };
    axis.windows = adaptive(inputs, outputs);
    axis.ranges = adaptive(axis.sources, axis.targets);
    stride = pad = 0;
  } else {
    const auto is_small = [](int64_t value) { return value >= 0 && value < kSizeLimit; };
    if (!is_small(kernel) || !is_small(stride - 1) || !is_small(pad) || pad > kernel / 2 ||
        !is_small(inputs + 2 * pad) || (outputs - 1) * stride >= inputs + pad) {
      fail(op, "expected windows that start within the input and span under 2^30, got ", outputs,
           " of kernel ", kernel, ", stride ", stride, " and padding ", pad, " over ", inputs);
    }
    if (outputs == 1) stride = kernel;
    axis.windows = Ranges(stride, -pad, kernel - pad, 1);
    axis.ranges = backward ? Ranges(1, pad - kernel + stride, pad + stride, stride) : axis.windows;
  }
  axis.kernel = kernel, axis.stride = stride, axis.pad = pad;
  const int counted_pad = counts_padding ? pad : 0;
  axis.counted = {-counted_pad, int(inputs + counted_pad)};
  if (!divides) return axis;
  if (kernel > 0 && axis.count(0) == kernel && axis.count(outputs - 1) == kernel) {
    scale /= kernel;
  } else {
    (backward ? axis.weighs_sources : axis.weighs_targets) = true;
  }
  return axis;
}

// The strides as n, c, h, w. Those of missing dimensions, and of one element, are 0.
View view_of(const Argument& tensor, int axes) {
  View view{.data = tensor.data, .dtype = tensor.dtype(), .end = tensor.end()};
  int64_t* const strides[] = {&view.n, &view.c, &view.h, &view.w};
  for (int d = 0, leading = tensor.dim() - axes; d < tensor.dim(); ++d) {
    const int place = d < leading ? d + 2 - leading : d + 4 - tensor.dim();
    *strides[place] = tensor.sizes[d] > 1 ? tensor.strides[d] : 0;
  }
  return view;
}

const char* name_of_op(const Ints& window) {
  if (window.size() == 5) return window[0] ? "avg_pool1d" : "adaptive_avg_pool1d";
  if (window.size() == 8) return window[0] ? "avg_pool2d" : "adaptive_avg_pool2d";
  if (window.size() == 11) return window[0] ? "avg_pool3d" : "adaptive_avg_pool3d";
  fail("avg_pool", "expected a window of 5, 8 or 11 numbers, got ", Listed{window});
}

// Only the last `axes` sizes may differ.
void expect_alike(const Argument& from, const Argument& to, int axes) {
  for (const Argument* tensor : {&from, &to}) {
    const int leading = tensor->dim() - axes;
    if (leading < 1 || leading > 2 || std::ranges::max(tensor->sizes) >= kSizeLimit) {
      fail(tensor->op, "expected ", tensor->name, " of ", axes + 1, " or ", axes + 2,
           " dimensions, each under 2^30, got ", Listed{tensor->sizes});
    }
  }
  Ints expected(from.sizes.begin(), from.sizes.end() - axes);
  expected.insert(expected.end(), to.sizes.end() - axes, to.sizes.end());
  to.expect_like(from).expect_sizes(expected);
}

// Of a pooling with some elements. The last of `axes` is the width.
void read_axes(Problem& p, const Argument& from, const Argument& to, const Ints& window,
               std::span<Axis* const> axes) {
  const Argument &image = p.backward ? to : from, &pooled = p.backward ? from : to;
  const int count = axes.size(), leading = from.dim() - count;
  const int64_t divisor = window.back();
  p.batch = leading == 2 ? from.sizes[0] : 1, p.channels = from.sizes[leading - 1];
  p.scale = divisor ? 1.0 / divisor : 1;
  for (int a = 0; a < count; ++a) {
    const Window own{window[a], window[count + a], window[2 * count + a], window[3 * count] != 0,
                     divisor == 0};
    *axes[a] = make_axis(from.op, image.sizes[leading + a], pooled.sizes[leading + a], own,
                         p.backward, p.scale);
  }
}

std::string pool_images(const Request& request, const Problem& p, const Argument& source,
                        const Argument& target, const Device& device) {
  Plan plan = make_plan(p, request.limits_of(device), nullptr);
  if (request.only_plans()) return to_json(plan);
  if (void* workspace = request.scratch(plan.workspace_bytes, {&source, &target})) {
    plan = make_plan(p, device.limits, workspace);
  }
  last_kernel = plan.passes.empty() ? "cpu" : name_of(plan.passes.back().kernel);
  run(p, plan, device);
  return "";
}

// Both tensors are dense, in one format. Of two passes, the plan is the last one's.
std::string pool_dense(const Request& request, Volumes volumes, const Argument& source,
                       const Argument& target, const Device& device) {
  volumes.planes.source = {.data = source.data, .dtype = source.dtype(), .end = source.end()};
  volumes.planes.target = {.data = target.data, .dtype = target.dtype(), .end = target.end()};
  if (const auto p = volumes.flattened()) return pool_images(request, *p, source, target, device);
  if (const Plan plan = make_plan(volumes, request.limits_of(device)); !plan.passes.empty()) {
    if (request.only_plans()) return to_json(plan);
    last_kernel = name_of(plan.passes[0].kernel);
    return run(volumes.planes, plan, device), "";
  }
  const Tensor sums =
      source.allocate({volumes.elements_between()}, {1}, accumulator_of(source.dtype()));
  const auto [first, second] = volumes.in_two_passes(Argument(source.op, "sums", sums).view());
  pool_images(request, first, source, target, device);
  return pool_images(request, second, source, target, device);
}

std::string pool_volumes(const Request& request, const Tensor& source_tensor, Tensor& target_tensor,
                         const Argument& source, const Argument& target, const Ints& window,
                         bool backward, const Device& device) {
  const Argument& image = backward ? target : source;
  Volumes volumes{{.backward = backward}, {}, image.dim() == 5 && image.is_channels_last()};
  Problem& p = volumes.planes;
  read_axes(p, source, target, window, std::array{&volumes.d, &p.h, &p.w});
  for (const auto size : {&Axis::sources, &Axis::targets}) {
    const double area = double(p.h.*size) * (p.w.*size);
    if (std::max<double>({area, double(p.batch), double(p.channels)}) * (volumes.d.*size) >=
        kSizeLimit) {
      fail(source.op,
           "expected under 2^30 voxels in a volume, and planes in a batch or an image, got ",
           Listed{source.sizes}, " and ", Listed{target.sizes});
    }
  }
  // The CPU's kernels keep to one dtype, and two passes must not round between them.
  const bool widens = !device.limits.is_gpu() && !request.only_plans() && !volumes.flattened();
  const DType dtype = widens ? accumulator_of(source.dtype()) : source.dtype();
  const auto staged = [&](const Argument& given) {
    if (given.dtype() == dtype && given.is_packed(volumes.channels_last)) return OptionalTensor();
    const Ints strides = dense_strides(given.sizes, volumes.channels_last);
    return OptionalTensor(given.allocate(given.sizes, strides, dtype));
  };
  OptionalTensor from = staged(source), to = staged(target);
  if (from && !request.only_plans()) torch::stable::copy_(*from, source_tensor);
  const std::string plan =
      pool_dense(request, volumes, from ? Argument(source.op, source.name, from) : source,
                 to ? Argument(target.op, target.name, to) : target, device);
  if (to && !request.only_plans()) torch::stable::copy_(target_tensor, *to);
  return plan;
}

std::string pool(const Request& request, Tensor source_tensor, Tensor target_tensor, Ints window,
                 bool backward) {
  const char* const op = name_of_op(window);
  const Argument source(op, backward ? "grad_output" : "input", source_tensor);
  const Argument target(op, backward ? "grad_input" : "out", target_tensor);
  const int axes = window.size() / 3;
  source.dtype();
  expect_alike(source, target, axes);
  expect_separate({&target}, {&source});
  const DeviceScope device(source);
  if (source.numel() == 0 || target.numel() == 0) {
    if (request.only_plans()) return to_json({});
    if (target.numel() > 0) torch::stable::zero_(target_tensor);
    return "";
  }
  if (!request.only_plans()) target.prefer_huge_pages();
  if (axes == 3) {
    return pool_volumes(request, source_tensor, target_tensor, source, target, window, backward,
                        device);
  }
  Problem p{.backward = backward, .source = view_of(source, axes), .target = view_of(target, axes)};
  const std::array both{&p.h, &p.w};
  read_axes(p, source, target, window, std::span(both).last(axes));
  return pool_images(request, p, source, target, device);
}

}  // namespace

#ifndef USE_CUDA
STABLE_TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_with_plan(library, "_pool",
                   "Tensor source, Tensor(a!) target, int[] window, bool backward");
}
#endif

TORCH_EXT_KERNELS(library) { WithPlan<&pool>::implement(library, "_pool"); }

}  // namespace torch_ext::avg_pool
