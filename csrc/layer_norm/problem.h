// One layer norm or RMS norm, forward or backward, as kernels see it.
//
// Its tensors are dense and aligned, as [outer][width][inner]. A row is the `width` values that are
// normalised together, so `inner` is 1 but for the channels of a channels-first image.
#pragma once

#include "common/device.h"
#include "common/view.h"

namespace torch_ext::layer_norm {

struct Plan {
  enum Kernel { cpu, rows, strided };

  Kernel kernel = cpu;
  int vector = 1;  // elements in an item
  int items = 0;   // that a thread holds: in shared memory
  int team = 1;    // threads that share a row
  int teams = 1;   // in a block
  int blocks = 0;  // or tasks, each with one row of partial sums
  int shared_bytes = 0;
  bool sums_on_chip = true;  // the parameters' gradients, until the block ends

  const char* name() const { return kernel == cpu ? "cpu" : kernel == rows ? "rows" : "strided"; }
};

// Keeps the kernels' arithmetic on columns within 32 bits.
constexpr int64_t kWidthLimit = int64_t{1} << 29;

struct Problem {
  DType input_dtype, output_dtype;
  bool backward;
  bool centres;  // or else it is an RMS norm, whose mean counts as 0
  int64_t outer, inner;
  int width;
  double eps;

  const void* input;
  const void* gradient;  // of the output
  void* result;          // the output, or the input's gradient if that is wanted
  View weight, bias;
  void *means, *invstds;  // of the rows. An RMS norm's backward reads no mean.
  void* partials;         // [block][weight, bias][width]
  Plan plan;

  HOST_DEVICE int64_t row_count() const { return outer * inner; }
};

constexpr int kMostRowThreads = 512, kStridedThreads = 256;

// Shared memory begins with the place where a team's sums meet.
constexpr int kRowMeetingBytes = 256;
HOST_DEVICE constexpr int strided_meeting_bytes(int vector, int scalar_bytes) {
  return 2 * (kStridedThreads + 32) * vector * scalar_bytes;
}

// The items that a thread of `rows` can hold. Between them, any width fills two thirds of a team.
constexpr int fewest_items(int vector) { return vector == 8 ? 2 : vector == 4 ? 3 : 8; }
constexpr int most_items(int vector) { return fewest_items(vector) + (vector > 1); }

Plan make_plan(const Problem& problem, const DeviceLimits& limits);

// Defined by each library for its own device.
void run(const Problem& problem, const Device& device);

}  // namespace torch_ext::layer_norm
