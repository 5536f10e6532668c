// What the planners of nhwc/ and nchw/ share, for 3x3, 5x5 and 7x7 filters whose rows are staged.
#pragma once

#include <bit>
#include <climits>
#include <cmath>

#include "depthwise/walk/tiling.h"

namespace torch_ext::depthwise {

// What the strides and addresses of all of a problem's image tensors allow.
struct Layout {
  bool pixels = true;  // channels are adjacent, and pixels lie on 4-byte boundaries
  bool planes = true;  // the planes of an image are one run of memory
  bool aligned = true, paired = true;
  int64_t image_span = 1;  // the most elements between images, between rows or across a row

  auto operator<=>(const Layout&) const = default;

  explicit Layout(const Problem& p) {
    const int bytes = size_of(p.dtype);
    const auto include = [&](const View& view, int64_t height, int64_t width) {
      if (!view) return;
      const int64_t n = p.batch > 1 ? view.n : 0, h = height > 1 ? view.h : 0;
      const int64_t w = width > 1 ? view.w : 0;
      const auto pixels_lie_on = [&](int boundary) {
        return is_aligned(view.data, boundary) && (n | h | w | p.channels) * bytes % boundary == 0;
      };
      pixels &= p.channels > 1 && view.c == 1 && pixels_lie_on(4);
      aligned &= pixels_lie_on(16);
      planes &= (w == 1 || width == 1) && (h == width || height == 1) &&
                (view.c == height * width || p.channels == 1) && height * width < (1 << 28) &&
                n < INT_MAX;
      paired &= is_aligned(view.data, 4) && (n | width) % 2 == 0;
      image_span = std::max({image_span, n, h, w * width});
    };
    for (const View& view : {p.input, p.grad_input}) include(view, p.h.input, p.w.input);
    for (const View& view : {p.output, p.grad_output}) include(view, p.h.output, p.w.output);
    pixels &= image_span < INT_MAX / 2;
    image_span = std::bit_ceil(uint64_t(image_span));
  }
};

inline bool has_tuned_filter(const Problem& p) {
  const int filter = p.h.filter, stride = p.h.stride;
  const auto fits = [&](const Axis& axis) {
    const bool padding_is_even = axis.output == (axis.input + 2 * axis.pad - filter) / stride + 1 &&
                                 axis.input + 2 * axis.pad >= filter;
    return axis.filter == filter && axis.stride == stride && axis.dilation == 1 &&
           axis.pad <= filter / 2 && padding_is_even;
  };
  return (filter == 3 || filter == 5 || filter == 7) && stride <= 2 && fits(p.h) && fits(p.w) &&
         p.multiplier == 1 && p.dtype != DType::float64 && p.batch > 0 &&
         int64_t(p.batch) * (std::max(p.h.input, p.w.input) + filter) < (1 << 29);
}

// All that a search over tilings sees, and so all that its result can depend on.
struct WalkKey {
  int batch, channels;
  Axis h, w;
  int element_bytes;
  bool backward, is_normed, finishes;
  int64_t partial_bytes;
  Layout layout;
  DeviceLimits limits;
  int64_t choice;

  auto operator<=>(const WalkKey&) const = default;

  static WalkKey of(const Problem& p, const DeviceLimits& limits, int64_t choice) {
    return {p.batch,
            p.channels,
            p.h,
            p.w,
            size_of(p.dtype),
            p.backward,
            p.is_normed(),
            bool(p.norms.unfinished),
            depthwise::partial_bytes(p),
            Layout(p),
            limits,
            choice};
  }
};

// The grid that tuned kernels walk.
struct Walk {
  int filter, stride;
  int lead_in;  // steps before the first result
  int height, width;
  Placement source, target;

  explicit Walk(const WalkKey& p)
      : filter(p.h.filter), stride(p.h.stride), lead_in(ceil_div(filter, stride) - 1) {
    if (!p.backward) {
      height = p.h.output, width = p.w.output;
      source = {p.h.input, p.w.input, stride, p.h.pad, p.w.pad, filter - stride};
      target = {p.h.output, p.w.output, 1, 0, 0, 0};
      return;
    }
    // Each input belongs to one position, and so does each output, for the bias gradient.
    const auto extent = [&](const Axis& axis) {
      return std::max(ceil_div(axis.input + axis.pad % stride, stride),
                      axis.output + filter / 2 / stride - axis.pad / stride);
    };
    height = extent(p.h), width = extent(p.w);
    source = {p.h.output, p.w.output, 1, lead_in - p.h.pad / stride, lead_in - p.w.pad / stride,
              lead_in};
    target = {p.h.input, p.w.input, stride, p.h.pad % stride, p.w.pad % stride, 0};
  }
};

struct Waves {
  int splits = 1;
  double cost = INFINITY;
};

// Cuts `work` into splits so that `blocks` blocks a split fill whole waves of `resident` blocks.
inline Waves split_into_waves(int work, int64_t blocks, int resident, double setup, int64_t most) {
  Waves best;
  for (int waves = 1; waves <= 12; ++waves) {
    const int splits =
        std::clamp<int64_t>(waves * resident / blocks, 1, std::min<int64_t>(work, most));
    const double cost = ceil_div(blocks * splits, resident) * (ceil_div(work, splits) + setup);
    if (cost < best.cost) best = {splits, cost};
  }
  return best;
}

struct Occupancy {
  int resident;           // blocks on the whole GPU
  int warps, most_warps;  // on a multiprocessor, and as many as its registers could hold

  Occupancy(const Schedule& plan, int registers, const DeviceLimits& limits) {
    const int own = ceil_div(plan.threads, 32);
    most_warps = 512 / round_up(registers, 8) * 4;
    resident = limits.resident_blocks(plan.shared_bytes, std::max(most_warps / own, 1));
    warps = resident / limits.multiprocessors * own;
  }

  // Of one step of a full wave: its warps, and more if they are too few to hide latency.
  double cost(double power) const { return warps * std::pow(double(most_warps) / warps, power); }
};

}  // namespace torch_ext::depthwise
