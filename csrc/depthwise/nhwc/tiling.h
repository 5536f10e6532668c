// Channels-last tiles and shared-memory layouts, on which the planner and the kernels must agree.
#pragma once

#include "depthwise/walk/tiling.h"

namespace torch_ext::depthwise {

// Where tensor cores win. The others run on CUDA cores.
constexpr bool nhwc_uses_mma(int element_bytes, int filter, int stride) {
  return element_bytes == 2 && stride == 1 && filter > 3;
}

struct NhwcFma {
  static constexpr int kFewestStrips = 2, kStages = 4;

  int width;    // adjacent channels in a thread
  int columns;  // positions in a strip
  int registers;

  HOST_DEVICE constexpr NhwcFma(int element_bytes, int filter, int stride, bool backward)
      : width(element_bytes == 2 && filter <= 5 ? 2 : 1),
        columns(8 / stride),
        registers(backward                     ? (filter == 3 ? 168 : 255)
                  : filter == 7 && stride == 1 ? 168
                                               : 128) {}
};

struct NhwcMma {
  static constexpr int kChannels = 16, kThreads = 32 * kChannels, kRows = 4, kMostStages = 2;
  static constexpr int kSourceColumns = kMmaStrips * kMmaColumns;
  static constexpr int kColumns = kSourceColumns - kMmaColumns;
  static constexpr int kTensorBytes = kChannels * kRows * kSourceColumns * 2;

  HOST_DEVICE static constexpr int set_bytes(bool backward) {
    return (1 + backward) * kTensorBytes;
  }
};

struct SmallMapMma {
  static constexpr int kChannels = 16, kThreads = 256, kLongestSide = 2 * kMmaColumns;
  static constexpr int kRowBytes = kChannels * kMmaStrips * kMmaColumns * 2;

  // Beside the output's gradient.
  HOST_DEVICE static bool stages_input(const Problem& p) {
    return p.backward && (p.needs_parameter_gradients() || p.norms.before);
  }
};

// The batch laid out as one large picture, `across` images wide and `down` high. Neighbours share
// their padding, so small images still fill wide tiles and a pipeline runs on from image to image.
struct MosaicTiling {
  int across, down;
  Divisor period_h, period_w;  // positions from one image to the next
  int strips, column_tiles;
  int rows;  // positions from top to bottom
};

struct NhwcPlan : Schedule {
  int images = 0;                   // in a block of small maps
  bool has_aligned_pixels = false;  // which move 16 bytes at a time, not only 4
  Placement source{}, target{};
  MosaicTiling mosaic{};

  void describe(JsonObject& json) const {
    if (images) json.add("images", images);
    if (mosaic.strips) json.add("across", mosaic.across).add("strips", mosaic.strips);
  }
};

}  // namespace torch_ext::depthwise
