// What one thread of the walk holds. The planner and the kernel both go by this.
#pragma once

#include "depthwise3d/problem.h"

namespace torch_ext::depthwise3d {

// One axis of a tile: its targets, and the window of sources that they read. Tiles start where the
// pattern of taps is the same, whatever the padding.
struct Span {
  int filter, stride, targets;
  bool backward;

  HOST_DEVICE constexpr int half() const { return filter / 2; }
  HOST_DEVICE constexpr int lead() const { return half() / stride; }

  HOST_DEVICE constexpr int sources() const {
    return backward ? lead() + (half() + targets - 1) / stride + 1
                    : (targets - 1) * stride + filter;
  }

  // The tap that joins the two, which may lie outside the filter.
  HOST_DEVICE constexpr int tap(int target, int source) const {
    return backward ? half() + target - (source - lead()) * stride : source - target * stride;
  }

  HOST_DEVICE constexpr int first_target(int tile, int pad) const {
    return tile * targets + (backward ? half() - pad - round_up(half() - pad, stride) : 0);
  }

  HOST_DEVICE constexpr int first_source(int tile, int pad) const {
    return backward ? tile * targets / stride - ceil_div(half() - pad, stride) - lead()
                    : tile * targets * stride - pad;
  }

  constexpr int tiles(int size, int pad) const {
    return ceil_div(size - first_target(0, pad), targets);
  }
};

// Backward takes both gradients in one pass where registers hold the filter twice.
enum class Job { output, input_gradient, weight_gradient, both_gradients };

// What lies side by side in memory: channels, columns, or aligned pairs of 16-bit columns.
enum class Order { channels, columns, pairs };

struct Tile {
  int filter, depth_stride, stride;
  Job job;
  Order order;

  auto operator<=>(const Tile&) const = default;

  HOST_DEVICE constexpr bool is_backward() const { return job != Job::output; }
  HOST_DEVICE constexpr bool writes() const { return job != Job::weight_gradient; }
  HOST_DEVICE constexpr bool correlates() const { return job >= Job::weight_gradient; }
  HOST_DEVICE constexpr int taps() const { return filter * filter * filter; }

  HOST_DEVICE constexpr bool is_last() const { return order == Order::channels; }

  // As many targets as registers allow.
  HOST_DEVICE constexpr int targets() const {
    if (job == Job::output && stride > 1) return 4;
    if (job == Job::weight_gradient && stride == 1 && order != Order::pairs) return 6;
    return filter == 3 && stride == 1 && order != Order::columns ? 16 : 8;
  }

  // A square reads the fewest sources, but threads that lie along a row must keep to its memory.
  HOST_DEVICE constexpr Span columns() const {
    const int fewest = order == Order::pairs ? 2 : is_backward() ? stride : 1;
    return {filter, stride, !is_last() ? fewest : targets() == 16 ? 4 : 2, is_backward()};
  }

  HOST_DEVICE constexpr Span rows() const {
    return {filter, stride, targets() / columns().targets, is_backward()};
  }

  // A spill would cost more than a third block gains, since its reload waits behind the prefetches.
  HOST_DEVICE constexpr int resident_blocks() const {
    return filter == 3 && (job == Job::output || stride > 1) ? 3 : 2;
  }
};

constexpr int kWalkThreads = 128;

}  // namespace torch_ext::depthwise3d
