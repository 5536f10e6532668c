// What both families of 1x1 kernels share: their units, and the weight as a matrix.
//
// thin/ keeps a whole weight in registers, and tiled/ takes any size.
#pragma once

#include "common/device.h"
#include "common/divisor.h"
#include "common/view.h"

namespace torch_ext::pointwise {

constexpr const char* kOp = "pointwise_conv2d";

// Adjacent channels: of a thread, and of a warp.
constexpr int kChunk = 8, kSlab = 32;
constexpr int kTilePixels = 16;  // of one product on tensor cores

// Of a row of `depth` channels in shared memory. The padding spreads eight rows over all banks.
HOST_DEVICE constexpr int pitch_of(int depth) { return 2 * depth + 16; }

// A weight or its gradient as [output][tap]. A filter row's taps are in the order of the input's
// memory, and padded to whole chunks.
struct Filter {
  View view;
  int outputs, channels, rows, columns;
  Divisor pixel_taps, row_taps;

  Filter() = default;
  Filter(const View& view, int outputs, int channels, int rows, int columns, int stored_channels)
      : view(view),
        outputs(outputs),
        channels(channels),
        rows(rows),
        columns(columns),
        pixel_taps(stored_channels),
        row_taps(round_up(columns * stored_channels, kChunk)) {}

  // Negative for padding.
  HOST_DEVICE int64_t offset(int output, int tap) const {
    const int row = row_taps.quotient(tap), within = tap - row * row_taps.value;
    const int column = pixel_taps.quotient(within), channel = within - column * pixel_taps.value;
    const bool exists =
        (output < outputs) & (row < rows) & (column < columns) & (channel < channels);
    return exists ? view.offset(output, channel, row, column) : -1;
  }
};

// Shares of a weight's gradient, as [count][rows][columns]. They are added in order, so results
// repeat bit for bit.
struct PartialWeights {
  float* data;
  int count, rows, columns;
  bool rows_are_outputs;

  HOST_DEVICE int64_t elements() const { return int64_t(rows) * columns; }
  int64_t bytes() const { return count * elements() * sizeof(float); }
};

// Defined in the CUDA library only.
void add_partial_weights(const PartialWeights& partials, const Filter& gradient,
                         const Device& device);

}  // namespace torch_ext::pointwise
