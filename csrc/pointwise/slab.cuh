// How a warp holds a slab: kSlab adjacent channels of 16 pixels.
//
// Lane 4 * g + t holds pixels g and g + 8, and channels 8 * t to 8 * t + 7: two chunks of 16 bytes.
// The order of a product's columns and of its inner index is free, so the weights are permuted to
// make those chunks the tensor cores' own fragments.
#pragma once

#include "common/cuda/ptx.cuh"
#include "pointwise/filter.h"

namespace torch_ext::pointwise {

template <typename T>
using Chunk = Pack<T, kChunk>;

DEVICE int lane_pixel() { return threadIdx.x % kWarp / 4; }
DEVICE int lane_chunk() { return threadIdx.x % 4; }

// Of a column of the 8 x 8 matrix that one word of every lane's chunk makes.
DEVICE int channel_of(int word, int column) { return column / 2 * 8 + 2 * word + column % 2; }

// What a lane names for a load of 16 x 16 elements from a tile's rows in shared memory.
template <int kDepth>
DEVICE int own_row() {
  return threadIdx.x % kTilePixels * pitch_of(kDepth) + threadIdx.x % kWarp / 16 * 16;
}

// The gradient of the weights between a slab and kDepth channels on the convolution's other side.
template <typename T, int kDepth>
class SlabGradient {
 public:
  static constexpr int kParkedBytes = kSlab * kDepth * sizeof(float);

  // Adds a * rows, where `a` is the transposed slab of 16 pixels. `row` is the lane's own.
  DEVICE void add(const uint32_t (&a)[2][4], const char* row) {
    UNROLL for (int step = 0; step < kDepth / 16; ++step) {
      uint32_t b[4];
      load_matrices<true>(b, row + 32 * step);
      UNROLL for (int i = 0; i < 4; ++i) {
        float (&sums)[4] = sums_[i / 2][2 * step + i % 2];
        mma<T>(sums, a[i / 2], {b[i % 2 * 2], b[i % 2 * 2 + 1]}, sums);
      }
    }
  }

  // For another warp to add.
  DEVICE void park(char* shared) const {
    UNROLL for (int i = 0; i < kDepth / 4; ++i) {
      Pack<float, 4>::from(sums_[i % 2][i / 2]).store(shared + parked_at(i));
    }
  }

  DEVICE void add_parked(const char* shared) {
    UNROLL for (int i = 0; i < kDepth / 4; ++i) {
      const auto other = Pack<float, 4>::load(shared + parked_at(i));
      UNROLL for (int j = 0; j < 4; ++j) sums_[i % 2][i / 2][j] += other.items[j];
    }
  }

  // Writes a lane's share of the row for its channel in one of the slab's four 8 x 8 matrices.
  DEVICE void write(int word, float* row) const {
    UNROLL for (int n = 0; n < kDepth / 8; ++n) {
      Pack<float, 2>::from(sums_[word / 2][n] + word % 2 * 2).store(row + 8 * n + 2 * lane_chunk());
    }
  }

 private:
  DEVICE static int parked_at(int i) { return (i * kWarp + threadIdx.x % kWarp) * 16; }

  float sums_[2][kDepth / 8][4] = {};
};

}  // namespace torch_ext::pointwise
