// On tensor cores a line's weight gradient is a matrix of eight columns, whose diagonals are the
// taps.
#pragma once

#include "common/cuda/element.cuh"
#include "common/cuda/ptx.cuh"

namespace torch_ext::depthwise {

// Writes a warp's partial sums of the taps and the bias. The last tap's diagonal starts in row
// `first`. The matrix is parked in shared memory, where a lane adds up a diagonal.
template <int kRoom, int kHalves>
DEVICE void write_diagonals(const float (&products)[kHalves][4], int first, int taps, float bias,
                            float* parked, float* partial) {
  const int lane = threadIdx.x % kWarp;
  __syncwarp();
  UNROLL for (int i = 0; i < 2 * kHalves; ++i) {
    Pack<float, 2>::from(products[i / 2] + i % 2 * 2).store(parked + i * 64 + 2 * lane);
  }
  __syncwarp();
  UNROLL for (int turn = 0; turn < kRoom; turn += kWarp) {
    const int diagonal = turn + lane;
    float sum = 0;
    UNROLL for (int column = 0; column < 8; ++column) {
      sum += parked[(first + diagonal + column) * 8 + column];
    }
    if (diagonal < taps) partial[taps - 1 - diagonal] = sum;
  }
  bias = warp_sum(bias);
  if (lane == 0) partial[taps] = bias;
}

}  // namespace torch_ext::depthwise
