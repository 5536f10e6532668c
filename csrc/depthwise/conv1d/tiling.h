// Tiles of sequences, on which the planner and the kernels must agree. A line is one channel of
// one sequence.
#pragma once

#include "common/stretch.h"
#include "depthwise/plan.h"

namespace torch_ext::depthwise {

constexpr int kMostLineTaps = 32;
constexpr int kMostLongTaps = 128;  // which only fma.cu and mma.cu take

constexpr int kLineThreads = 128, kLineStages = 3, kLongestMmaTile = 504;

// The taps that those two kernels leave room for.
HOST_DEVICE constexpr int line_room(int filter) {
  return filter <= kMostLineTaps ? kMostLineTaps : filter <= 64 ? 64 : kMostLongTaps;
}

HOST_DEVICE constexpr int line_buffer_bytes(int element_bytes, int room) {
  return stretch_bytes(32 * stretch_columns(element_bytes) + room, element_bytes);
}

// The filter, a buffer of results, and the ring.
HOST_DEVICE constexpr int line_warp_bytes(int element_bytes, int room, bool backward) {
  return 4 * room + (1 + kLineStages * (1 + backward)) * line_buffer_bytes(element_bytes, room);
}

struct Conv1dTiling {
  Divisor tiles;  // in a line
  int length;
};

struct Conv1dPlan : Schedule {
  Conv1dTiling lines{};
};

// The taps of the kernel that a filter takes, in stretch.cu and stream.cu.
constexpr int line_filter_taps(int filter) { return filter <= 4 ? 4 : round_up(filter, 8); }

constexpr int kMostStretchThreads = 256, kStretchStages = 2, kMostDilatedTaps = 8;

// A block has a tile of each of its channels' lines, and a thread one run of positions, a dilation
// apart. With several channels the tile is the whole line.
struct Conv1dStretchPlan : Schedule {
  int length = 0, tiles = 0, runs = 0;  // runs in a tile
  bool is_across_lines = false;         // the threads' order, which keeps them in different banks
  Divisor fastest, dilation;            // the lines if so, and else the runs
  int source_bytes = 0, target_bytes = 0;
};

constexpr int kStreamThreads = 128;

HOST_DEVICE constexpr int stream_positions(int taps) { return taps > 8 ? 12 : 16; }

// The blocks on a multiprocessor that the registers allow.
HOST_DEVICE constexpr int stream_blocks(int taps, bool backward) {
  return (taps > 16 ? 4 : 5) - backward;
}

// A step is a thread's positions, a dilation apart, of one phase of one image.
struct Conv1dStreamPlan : Schedule {
  Divisor steps, dilation;  // steps in a phase
};

constexpr int kMosaicThreads = 256, kMosaicBlocks = 2, kMosaicChannels = 32;
constexpr int kMosaicSegment = 32, kMosaicTile = 8 * kMosaicSegment;  // positions
constexpr int kMosaicFilterBytes = kMosaicChannels * (kMostLineTaps + 17) * 4;

HOST_DEVICE constexpr int mosaic_stages(bool backward) { return backward ? 2 : 3; }

// Of a position in a staged tile. Gaps after each, and after each segment, spread a warp over the
// banks.
HOST_DEVICE constexpr int mosaic_offset(int position) {
  return position * (2 * kMosaicChannels + 16) + position / kMosaicSegment * 16;
}

struct Conv1dMosaicPlan : Schedule {
  Divisor period;  // from the start of one sequence to that of the next
  int tiles = 0;
};

}  // namespace torch_ext::depthwise
