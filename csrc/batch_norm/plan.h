// How a batch norm is shared out. A plan follows from the shape, the dtype and the device.
#pragma once

#include <string>

#include "batch_norm/problem.h"
#include "common/device.h"
#include "common/divisor.h"

namespace torch_ext::batch_norm {

// A GPU thread moves chunks of 16 bytes, and keeps this many of them in flight.
constexpr int kChunkBytes = 16, kInFlight = 6, kMostThreads = 512;

// Threads that a multiprocessor's registers must hold. A walk along planes needs few, so a third
// block of half the most can join two others when an all-reduce displaces it.
constexpr int resident_threads(bool channels_last, int element_bytes) {
  return channels_last || element_bytes == 8 ? kMostThreads : kMostThreads * 3 / 2;
}

// By the small kernel: in a thread, and in a block.
constexpr int kMostHeldValues = 16, kMostHeldChannels = 16;

// The most adjacent elements that a CPU task works on at once.
constexpr int kStripElements = 512;

// Pixels or planes that are off the 16-byte grid are taken several at a time, as rows that are on
// it: a few pixels, or all the planes of an image. Each channel then has `copies` columns of a row.
struct Rows {
  int64_t count = 0, length = 0;
  int copies = 1;
  bool are_planes = false;  // so that a channel's columns are adjacent

  auto operator<=>(const Rows&) const = default;
};

// Whether its planes are taken as rows, if they follow one another. The mask's order depends on it.
bool folds_planes(const Problem& problem);

// Channels are cut into groups, and each group's values into parts: one for each block or task.
struct Plan {
  bool on_gpu = false, channels_last = false, is_small = false;
  int channels = 0, groups = 0, parts = 0;
  int64_t workspace_bytes = 0;
  int pixels = 1;  // that a CPU takes as one, where they are narrow and adjacent

  int threads = 0, members = 0;  // of a block, and on each channel in it or in its cluster
  Divisor groups_per_round;      // that the grid works on at once
  Divisor cluster;               // blocks: all of a group's parts, or 1 if they meet as a grid
  Divisor step;                  // threads on each channel in the whole grid
  int slots = 0;                 // chunks of each tensor that a thread keeps in shared memory
  int slot_bytes = 0, scratch_bytes = 0, shared_bytes = 0;
  Divisor chunks_per_plane, plane;

  // Where a block walks down rows, which `channels_last` then says.
  Rows rows;
  int columns = 0;  // of a group
  Divisor copies;
};

// On a GPU, a `choice` above 0 asks for a runner-up of the cost model.
Plan make_plan(const Problem& problem, const DeviceLimits& limits, int64_t choice = 0);
const char* name_of(const Plan& plan);
std::string to_json(const Plan& plan);

// Defined by each library for its own device.
void run(const Problem& problem, const Plan& plan, const Device& device);

// In the CUDA library.
void run_small(const Problem& problem, const Plan& plan, const Device& device);

}  // namespace torch_ext::batch_norm
