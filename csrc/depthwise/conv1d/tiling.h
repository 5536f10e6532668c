// Tiles of sequences, on which the planner and the kernels must agree. A line is one channel of
// one sequence.
#pragma once

#include "depthwise/plan.h"

namespace torch_ext::depthwise {

constexpr int kLineThreads = 128, kLineStages = 3, kMostLineTaps = 32;
constexpr int kLongestMmaTile = 504;

// A lane's positions. They span an odd number of words, so that lanes fall in different banks.
HOST_DEVICE constexpr int line_columns(int element_bytes) { return element_bytes == 2 ? 18 : 17; }

HOST_DEVICE constexpr int line_buffer_bytes(int element_bytes) {
  return round_up((32 * line_columns(element_bytes) + kMostLineTaps) * element_bytes, 16) + 16;
}

// The filter, a buffer of results, and the ring.
HOST_DEVICE constexpr int line_warp_bytes(int element_bytes, bool backward) {
  return 4 * kMostLineTaps + (1 + kLineStages * (1 + backward)) * line_buffer_bytes(element_bytes);
}

struct Conv1dTiling {
  Divisor tiles;  // in a line
  int length;
};

struct Conv1dPlan : Schedule {
  Conv1dTiling lines{};
};

}  // namespace torch_ext::depthwise
