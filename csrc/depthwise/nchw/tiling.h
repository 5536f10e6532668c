// Channels-first tiles, on which the planner and the kernels must agree.
#pragma once

#include "depthwise/walk/tiling.h"

namespace torch_ext::depthwise {

// Where tensor cores win. The others run on CUDA cores.
constexpr bool nchw_uses_mma(int element_bytes, int stride) {
  return element_bytes == 2 && stride == 1;
}

constexpr int kNchwFmaThreads = 128, kNchwMmaMostThreads = 256;
constexpr int kNchwFmaColumns = 7;  // odd, so that neighbouring threads fall in different banks

HOST_DEVICE constexpr int nchw_mma_registers(int filter, bool backward) {
  return backward ? (filter == 3 ? 128 : 168) : filter == 3 ? 96 : 128;
}

HOST_DEVICE constexpr int nchw_fma_registers(int filter, bool backward) {
  return filter == 3 ? 96 : filter == 5 ? (backward ? 168 : 128) : backward ? 255 : 168;
}

// A tile is `images` runs of flat memory, each `bands * rows` positions high and a block's
// channels deep. A walker takes one strip of one band of one plane.
struct NchwTiling {
  int images, bands, rows, strips;
  int row_tiles, tiles;
  int source_pitch, target_pitch;  // shared bytes from one run to the next
  int crew_bits;                   // log2 of the threads that move one run
  bool paired;                     // every even column lies on a 4-byte boundary
};

struct NchwPlan : Schedule {
  Placement source{}, target{};
  NchwTiling planes{};

  void describe(JsonObject& json) const {
    json.add("images", planes.images).add("bands", planes.bands).add("rows", planes.rows);
  }
};

}  // namespace torch_ext::depthwise
