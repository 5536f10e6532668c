// Compile-time tile sizes and shared-memory layouts, on which plans and kernels must agree.
#pragma once

#include "common/base.h"

namespace torch_ext::depthwise {

constexpr int kGeneralThreads = 256;
constexpr int kGeneralImages = 4;  // that share one thread's index arithmetic and weights
constexpr int kGeneralSums = 10;   // parameter gradients that one thread accumulates

// The filters and biases of a block's channels, as fp32, at the start of shared memory.
HOST_DEVICE constexpr int filter_bytes(int channels, int filter) {
  return round_up(channels * (filter * filter + 1) * 4, 128);
}

// What the threads of a CUDA-core kernel park to add up their parameter gradients.
HOST_DEVICE constexpr int parked_pitch(int lanes, int filter) {
  return lanes * (filter * filter + 1) | 1;
}

// A tensor-core warp walks 16 strips of 8 columns.
constexpr int kBandStrips = 16, kBandColumns = 8;

// Where tensor cores win. The others run on CUDA cores.
constexpr bool planes_use_mma(int element_bytes, int stride) {
  return element_bytes == 2 && stride == 1;
}
constexpr bool mosaic_uses_mma(int element_bytes, int filter, int stride) {
  return element_bytes == 2 && stride == 1 && filter > 3;
}

struct MosaicFma {
  static constexpr int kStripThreads = 16, kMostStrips = 8, kStages = 4;

  int lanes;    // adjacent channels in a thread
  int columns;  // of the coarse grid in a thread
  int blocks;   // on a multiprocessor

  HOST_DEVICE constexpr MosaicFma(int element_bytes, int filter, int stride, bool backward)
      : lanes(element_bytes == 2 && filter <= 5 ? 2 : 1),
        columns(8 / stride),
        blocks(!backward ? 4 : filter == 3 ? 3 : 2) {}

  HOST_DEVICE constexpr int channels() const { return kStripThreads * lanes; }
};

struct MosaicMma {
  static constexpr int kChannels = 16, kRows = 4;  // of a stage
  static constexpr int kColumns = kBandStrips * kBandColumns, kSourceColumns = kColumns + 8;
  static constexpr int kPixelBytes = 2 * kChannels;
  static constexpr int kSourceBytes = kRows * kSourceColumns * kPixelBytes;
  static constexpr int kInputBytes = kRows * kColumns * kPixelBytes;

  // Bytes between channels in the planar buffers, padded to keep clear of bank conflicts.
  static constexpr int kSourcePitch = 2 * kRows * kSourceColumns + 16;
  static constexpr int kInputPitch = 2 * kRows * kColumns + 16;
  static constexpr int kResultPitch = 2 * kRows * kColumns + 32, kResultSkew = 64;

  HOST_DEVICE static constexpr int warps(bool backward) { return backward ? 16 : 8; }
  HOST_DEVICE static constexpr int blocks(bool backward) { return backward ? 1 : 2; }
  HOST_DEVICE static constexpr int planar_bytes(bool backward) {
    return kChannels * (kSourcePitch + kResultPitch + (backward ? kInputPitch : 0)) + 128;
  }
};

constexpr int kPlanesFmaThreads = 128, kPlanesMmaMostThreads = 256;
constexpr int kPlanesFmaColumns = 7;  // odd, so that neighbouring threads fall in different banks

HOST_DEVICE constexpr int planes_mma_registers(int filter, bool backward) {
  return backward && filter > 3 ? 168 : 128;
}

HOST_DEVICE constexpr int planes_fma_blocks(int filter, bool backward) {
  return !backward ? (filter == 7 ? 3 : 4) : filter == 3 ? 4 : filter == 5 ? 3 : 2;
}

}  // namespace torch_ext::depthwise
