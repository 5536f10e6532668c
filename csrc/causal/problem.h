// Causal convolutions of sequences, as kernels see them. Tap k of the output at token t reads token
// t + k - (width - 1).
#pragma once

#include <climits>

#include "common/device.h"
#include "common/view.h"

namespace torch_ext::causal {

// A vector or a matrix of int32 or int64.
struct Indices {
  const void* data = nullptr;
  bool is_wide = false;
  int64_t n = 0, c = 0;

  HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  HOST_DEVICE int64_t operator()(int64_t row, int64_t column = 0) const {
    const int64_t offset = row * n + column * c;
    return is_wide ? static_cast<const int64_t*>(data)[offset]
                   : static_cast<const int32_t*>(data)[offset];
  }
};

struct Plan {
  // The last two take short filters, with their threads along the axis that they are named for.
  enum Kernel { general, along_channels, along_tokens };

  Kernel kernel = general;
  int vector = 1;    // elements that move as one, or 1 for any strides and alignment
  int lanes = 1;     // that share a segment, along tokens
  int span = 1;      // tokens in a segment
  int segments = 1;  // in a sequence, each with partial sums of its own
  int64_t threads = 0;
};

// A sequence's view has its tokens as `h`.
struct Problem {
  DType dtype{};
  bool backward = false, has_silu = false;
  bool rounds_parameters = false;  // fp32 ones, to the input's type, as autocast would
  int batch = 0, channels = 0, width = 0;
  int length = 0, outputs = 0;  // there may be more outputs, which read zeros

  View input, weight, bias;
  View states;        // the tokens before the first, or else zeros
  Indices sequences;  // a tap counts only within one, and a negative one is padding
  View gradient;      // of the output
  View result;        // the output, or the input's gradient if that is wanted
  View grad_states;

  // In the accumulator's type: [segment][channel][tap], and [segment][channel].
  View weight_sums, bias_sums;

  // The general kernel's gradient of the activation's input, or the others' masks.
  void* workspace = nullptr;
  Plan plan;

  HOST_DEVICE int64_t partial_count() const { return int64_t(batch) * plan.segments; }

  // A token's mask is a byte. Bit k is set if tap k of kShortTaps counts.
  HOST_DEVICE int mask_pitch() const { return round_up(outputs, 16); }
  HOST_DEVICE uint8_t* masks_of(int sequence) const {
    return static_cast<uint8_t*>(workspace) + int64_t(sequence) * mask_pitch();
  }
};

// A few new tokens for each sequence of a batch, whose earlier ones are kept in `states`.
struct Update {
  bool has_silu;
  int batch, channels, width, length, state_rows, state_length;
  View input, weight, bias, states, result;
  Indices positions;  // of the next token, if the state is a ring
  Indices rows;       // of the states
};

// The last tokens of each of several sequences that lie end to end.
struct Endings {
  int batch, channels, state_length;
  int64_t tokens;
  View input, result;
  Indices bounds;
};

constexpr int kShortTaps = 4, kThreads = 128;
constexpr int kGroup = 4;  // tokens that a thread takes at once along channels, and its channels
constexpr int kFewestLanes = 4;

// The tokens of a thread that lies along them.
HOST_DEVICE constexpr int tokens_of(int element_bytes) { return 16 / element_bytes; }

// `most_segments` bounds the partial sums of the kernels for short filters.
Plan make_plan(const Problem& problem, const DeviceLimits& limits, int most_segments = INT_MAX);
int64_t workspace_bytes(const Problem& problem);

// Defined by each library for its own device.
void run(const Problem& problem, const Device& device);
void run(const Update& update, const Device& device);
void run(const Endings& endings, const Device& device);

}  // namespace torch_ext::causal
