#include <array>
#include <numeric>

#include "avg_pool/plan.h"
#include "common/host/request.h"

namespace torch_ext::avg_pool {
namespace {

// Keeps the kernels' arithmetic on coordinates within 32 bits.
constexpr int64_t kSizeLimit = int64_t{1} << 30;

// The op's `window` has, for one axis or for two, each kernel, then each stride, then each padding;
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

// Sizes and strides as n, c, h, w, with dimensions of one element for those that are missing.
struct Image {
  std::array<int64_t, 4> sizes{1, 1, 1, 1};
  View view;

  Image(const Argument& tensor, int axes)
      : view{.data = tensor.data, .dtype = tensor.dtype(), .end = tensor.end()} {
    const int leading = tensor.dim() - axes;
    if (leading < 1 || leading > 2 || std::ranges::max(tensor.sizes) >= kSizeLimit) {
      fail(tensor.op, "expected ", tensor.name, " of ", axes + 1, " or ", axes + 2,
           " dimensions, each under 2^30, got ", Listed{tensor.sizes});
    }
    int64_t* const strides[] = {&view.n, &view.c, &view.h, &view.w};
    for (int d = 0; d < tensor.dim(); ++d) {
      const int place = d < leading ? d + 2 - leading : d + 4 - tensor.dim();
      sizes[place] = tensor.sizes[d];
      *strides[place] = tensor.sizes[d] > 1 ? tensor.strides[d] : 0;
    }
  }
};

const char* name_of_op(const Ints& window) {
  if (window.size() == 5) return window[0] ? "avg_pool1d" : "adaptive_avg_pool1d";
  if (window.size() == 8) return window[0] ? "avg_pool2d" : "adaptive_avg_pool2d";
  fail("avg_pool", "expected a window of 5 or 8 numbers, got ", Listed{window});
}

// The batch is 0 if there is nothing to sum.
Problem read_problem(const Argument& from, const Argument& to, const Ints& window, bool backward) {
  const int axes = window.size() / 3;
  const Image source(from, axes), target(to, axes);
  Ints expected(from.sizes.begin(), from.sizes.end() - axes);
  expected.insert(expected.end(), to.sizes.end() - axes, to.sizes.end());
  to.expect_like(from).expect_sizes(expected);
  Problem p{.backward = backward, .source = source.view, .target = target.view};
  if (from.numel() == 0 || to.numel() == 0) return p;

  const Image &image = backward ? target : source, &pooled = backward ? source : target;
  const int64_t divisor = window.back();
  p.batch = source.sizes[0], p.channels = source.sizes[1];
  p.scale = divisor ? 1.0 / divisor : 1;
  for (int a = 0, d = 4 - axes; a < axes; ++a, ++d) {
    const Window own{window[a], window[axes + a], window[2 * axes + a], window[3 * axes] != 0,
                     divisor == 0};
    (d == 2 ? p.h : p.w) =
        make_axis(from.op, image.sizes[d], pooled.sizes[d], own, backward, p.scale);
  }
  return p;
}

std::string pool(const Request& request, Tensor source_tensor, Tensor target_tensor, Ints window,
                 bool backward) {
  const char* const op = name_of_op(window);
  const Argument source(op, backward ? "grad_output" : "input", source_tensor);
  const Argument target(op, backward ? "grad_input" : "out", target_tensor);
  const Problem p = read_problem(source, target, window, backward);
  expect_separate({&target}, {&source});
  const DeviceScope device(source);
  Plan plan = p.batch == 0 ? Plan{} : make_plan(p, request.limits_of(device), nullptr);
  if (request.only_plans()) return to_json(plan);
  if (p.batch == 0) {
    if (target.numel() > 0) torch::stable::zero_(target_tensor);
    return "";
  }
  target.prefer_huge_pages();
  if (void* workspace = request.scratch(plan.workspace_bytes, {&source, &target})) {
    plan = make_plan(p, device.limits, workspace);
  }
  last_kernel = plan.passes.empty() ? "cpu" : name_of(plan.passes.back().kernel);
  run(p, plan, device);
  return "";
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
