// Compile-time tile sizes and shared-memory layouts, on which plans and kernels must agree.
#pragma once

#include "common/base.h"

namespace torch_ext::depthwise {

constexpr int kGenericThreads = 256;
constexpr int kGenericImages = 4;  // that share one thread's index arithmetic and weights
constexpr int kGenericSums = 10;   // parameter gradients that one thread accumulates

// The filters and biases of a block's channels, as fp32, at the start of shared memory.
HOST_DEVICE constexpr int filter_bytes(int channels, int filter) {
  return round_up(channels * (filter * filter + 1) * 4, 128);
}

// Of the filters whose kernels can apply the norm before them.
constexpr int kWidestNormed = 5;

// The table of the norm before the convolution, which follows them.
HOST_DEVICE constexpr int norm_bytes(int channels) { return round_up(channels * 3 * 4, 128); }

// What the threads of a CUDA-core kernel park to add up their parameter gradients.
HOST_DEVICE constexpr int parked_pitch(int lanes, int filter) {
  return lanes * (filter * filter + 1) | 1;
}

// A tensor-core warp walks 16 strips of 8 columns.
constexpr int kMmaStrips = 16, kMmaColumns = 8;

// Where tensor cores win. The others run on CUDA cores.
constexpr bool nchw_uses_mma(int element_bytes, int stride) {
  return element_bytes == 2 && stride == 1;
}
constexpr bool nhwc_uses_mma(int element_bytes, int filter, int stride) {
  return element_bytes == 2 && stride == 1 && filter > 3;
}

struct NhwcFma {
  static constexpr int kFewestStrips = 2, kStages = 4;

  int lanes;    // adjacent channels in a thread
  int columns;  // positions in a strip
  int registers;

  HOST_DEVICE constexpr NhwcFma(int element_bytes, int filter, int stride, bool backward)
      : lanes(element_bytes == 2 && filter <= 5 ? 2 : 1),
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
};

constexpr int kNchwFmaThreads = 128, kNchwMmaMostThreads = 256;
constexpr int kNchwFmaColumns = 7;  // odd, so that neighbouring threads fall in different banks

HOST_DEVICE constexpr int nchw_mma_registers(int filter, bool backward) {
  return backward ? (filter == 3 ? 128 : 168) : filter == 3 ? 96 : 128;
}

HOST_DEVICE constexpr int nchw_fma_registers(int filter, bool backward) {
  return filter == 3 ? 96 : filter == 5 ? (backward ? 168 : 128) : backward ? 255 : 168;
}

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

constexpr int kStride1Threads = 128;

HOST_DEVICE constexpr int most_point_threads(int filter) { return filter > 5 ? 128 : 512; }

HOST_DEVICE constexpr int stride1_rows(int channels_per_thread) { return 16 / channels_per_thread; }

constexpr int kWidestToeplitz = 57, kToeplitzMostWarps = 16;

// The 8x8 blocks in the band of a filter row that spans `reach` columns.
HOST_DEVICE constexpr int toeplitz_blocks(int reach) {
  return reach <= 9 ? 2 : reach <= 33 ? ceil_div(reach + 7, 8) : 8;
}

// The rows of a filter whose gradients one warp's registers hold.
HOST_DEVICE constexpr int toeplitz_filter_rows(int blocks) {
  return blocks == 2 ? 9 : 18 / ceil_div(blocks, 2);
}

}  // namespace torch_ext::depthwise
