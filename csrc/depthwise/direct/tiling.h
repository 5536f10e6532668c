// Tiles of the kernels that read straight from global memory, on which their planners must agree.
#pragma once

#include "depthwise/walk/tiling.h"

namespace torch_ext::depthwise {

constexpr int kGenericThreads = 256;
constexpr int kGenericImages = 8;  // that share one thread's index arithmetic and weights
constexpr int kGenericSums = 10;   // parameter gradients that one thread accumulates
constexpr int kCorrelatedImages = 4;

HOST_DEVICE int64_t generic_positions(const Problem& p) {
  return int64_t(ceil_div(p.batch, kCorrelatedImages)) * p.h.output * p.w.output;
}

constexpr int kStride1Threads = 128;

HOST_DEVICE constexpr int most_point_threads(int filter) { return filter > 5 ? 128 : 512; }

HOST_DEVICE constexpr int stride1_rows(int channels_per_thread) { return 16 / channels_per_thread; }

// An item is one run of rows in one column. Runs start in each phase of the dilation.
struct Stride1Tiling {
  int width, lanes;  // adjacent channels in a thread, and threads across a block's channels
  int taps, tasks;   // filter rows that are taken together, and such pieces in the whole filter
  int items;
  Divisor columns, runs, phases, dilation;
};

struct Stride1Plan : Schedule {
  Stride1Tiling stride1{};
};

// All the positions of a tensor's images.
struct PointGrid {
  int count;
  Divisor height, width;
};

struct SquarePlan : Schedule {
  bool is_small = false;  // so that set-up is most of its time
  PointGrid inputs{}, outputs{};
};

constexpr int kWalkThreads = 128, kWalkInputs = 8;  // columns of the input in a thread's strip

// An item is one band of rows of one strip of an image.
struct WalkPlan : Schedule {
  Placement source{}, target{};
  int height = 0, rows = 0, items = 0;  // positions down an image and down a band
  Divisor strips, bands;
};

}  // namespace torch_ext::depthwise
