// Tiles for large filters, on which the planner and the kernels must agree.
#pragma once

#include "depthwise/plan.h"

namespace torch_ext::depthwise {

constexpr int kWidestToeplitz = 57, kToeplitzMostWarps = 16;

// The 8x8 blocks in the Toeplitz matrix of a filter row that spans `reach` columns.
HOST_DEVICE constexpr int toeplitz_blocks(int reach) {
  return reach <= 9 ? 2 : reach <= 33 ? ceil_div(reach + 7, 8) : 8;
}

// The rows of a filter whose gradients one warp's registers hold.
HOST_DEVICE constexpr int toeplitz_filter_rows(int blocks) {
  return blocks == 2 ? 9 : 18 / ceil_div(blocks, 2);
}

// Pitches and planes are in elements.
struct ToeplitzTiling {
  int channels, rows, columns;
  int images;      // that are staged together, where a tile holds a whole one
  int row_groups;  // warps that share the gradient of one filter
  int source_pitch, source_plane, own_plane;
  int threads, shared_bytes, splits;
  Divisor across, tiles;  // in an image

  HOST_DEVICE int planes() const { return channels * images; }
};

struct ToeplitzPlan : Schedule {
  ToeplitzTiling toeplitz[2]{};  // of the convolution, and of the parameter gradients

  void describe(JsonObject& json) const {
    json.add("rows", toeplitz[0].rows).add("columns", toeplitz[0].columns);
  }
};

}  // namespace torch_ext::depthwise
