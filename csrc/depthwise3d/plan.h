// How a convolution of volumes is cut up.
#pragma once

#include <vector>

#include "common/device.h"
#include "common/divisor.h"
#include "depthwise3d/tile.h"

namespace torch_ext::depthwise3d {

// One launch of the walk. An item is a tile of one channel, over one segment of the depth.
struct Walk {
  Tile tile;
  int width, members;  // a block's channels, and its threads for each
  int groups, slots;   // blocks, likewise
  int segment;         // planes
  Divisor digits[3];   // of an item, fastest first: column, row and segment; the image is left
  int64_t items;
};

constexpr int kCpuBandRows = 16;

struct Plan {
  std::vector<Walk> walks;  // none for the general kernels, and on a CPU
  int slots = 0;            // of partial sums
  const char* name = "";
};

Plan make_plan(const Problem& problem, const DeviceLimits& limits);

// Defined by each library for its own device. It leaves the partial sums to be added up.
void run(const Problem& problem, const Plan& plan, const Device& device);

void launch_walk(const Problem& problem, const Walk& walk, const Device& device);

}  // namespace torch_ext::depthwise3d
