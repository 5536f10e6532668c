// The arithmetic of the tensor-core kernels, for stride 1.
//
// A warp walks down 16 strips of one channel, each 8 columns wide. A step reads 16 source columns
// of every strip as a 16x16 matrix. Times a filter row written as a Toeplitz matrix, that gives the
// row's share of 16x8 results. The input gradient is the same with the filter reversed.
// Lane 4 * g + t holds columns 2t and 2t + 1 of strips g and g + 8.
#pragma once

#include "common/cuda/ptx.cuh"
#include "depthwise/definition.cuh"

namespace torch_ext::depthwise {

template <typename T, int K>
class ToeplitzConvolution {
 public:
  ToeplitzConvolution() = default;

  // Starts as if it had come down through rows of zeros.
  DEVICE ToeplitzConvolution(const uint32_t (&bands)[K][2], float bias) : bias_(bias) {
    memcpy(bands_, bands, sizeof bands_);
    UNROLL for (int i = 0; i < 4 * (K - 1); ++i) sums_[i / 4][i % 4] = bias;
  }

  // `shift` is the number of source columns that are read before the first one needed.
  DEVICE void load_filter(const float* filter, bool reversed, int shift) {
    const int lane = threadIdx.x % kWarp;
    UNROLL for (int r = 0; r < K; ++r) {
      const auto entry = [&](int source_column) {
        const unsigned s = source_column - lane / 4 - shift;
        return s < K ? filter[reversed ? K * K - 1 - (r * K + s) : r * K + s] : 0.f;
      };
      UNROLL for (int half = 0; half < 2; ++half) {
        const int column = 8 * half + 2 * (lane % 4);
        bands_[r][half] = narrow_pair<T>(entry(column), entry(column + 1));
      }
    }
    bias_ = filter[K * K];
  }

  // Takes a source row, and gives the result row that was begun K - 1 steps ago.
  DEVICE void step(const uint32_t (&source)[4], float (&result)[4]) {
    mma<T>(result, source, bands_[K - 1], sums_[K - 2]);
    UNROLL for (int r = K - 2; r > 0; --r) mma<T>(sums_[r], source, bands_[r], sums_[r - 1]);
    mma<T>(sums_[0], source, bands_[0], {bias_, bias_, bias_, bias_});
  }

  // The same for a row of zeros, up to K / 2 times at the end of a walk.
  DEVICE void step_over_zeros(float (&result)[4]) {
    memcpy(result, sums_[K - 2], sizeof result);
    UNROLL for (int r = K - 2; r > K / 2; --r) memcpy(sums_[r], sums_[r - 1], sizeof result);
  }

 private:
  uint32_t bands_[K][2];
  float sums_[K - 1][4] = {};
  float bias_;
};

// Notices results that are not finite. A bad source element spoils a whole row of its strip, so
// one column of each strip is enough.
class FiniteWatch {
 public:
  DEVICE void see(const float (&result)[4]) { probe_ = fmaf(result[0] + result[2], 0.f, probe_); }
  DEVICE bool tripped_in_block() const { return __syncthreads_or(isnan(probe_)); }

 private:
  float probe_ = 0;
};

// The weight and bias gradients. For each filter row it accumulates, over all strips and steps, the
// 16x8 products of output-gradient columns with input columns. A tap's gradient is one diagonal.
template <typename T, int K>
class ToeplitzCorrelation {
 public:
  // Only the first `strips` strips count for the bias gradient.
  DEVICE explicit ToeplitzCorrelation(int strips) {
    const int strip = 8 + 2 * (threadIdx.x % 4);
    ones_[0] = pinned(narrow_pair<T>(strip - 8 < strips, strip - 7 < strips));
    ones_[1] = pinned(narrow_pair<T>(strip < strips, strip + 1 < strips));
  }

  // For a row of the input that comes before any of the output gradient.
  DEVICE void take_input(uint32_t low, uint32_t high) {
    UNROLL for (int age = K - 1; age > 0; --age) {
      inputs_[age][0] = inputs_[age - 1][0], inputs_[age][1] = inputs_[age - 1][1];
    }
    inputs_[0][0] = low, inputs_[0][1] = high;
  }

  // Both operands are transposed: lane 4 * g + t holds column g of strips 2t and 2t + 1.
  // `counts_for_bias` is true for the rows of the output gradient that belong to this walk.
  DEVICE void step(const uint32_t (&grad_output)[4], uint32_t input_low, uint32_t input_high,
                   bool counts_for_bias) {
    take_input(input_low, input_high);
    UNROLL for (int age = 0; age < K; ++age) {
      mma<T>(products_[age], grad_output, inputs_[age], products_[age]);
    }
    if (counts_for_bias) {
      mma<T>(column_sums_, grad_output, ones_, column_sums_);
    }
  }

  // With a negative `shift`, the columns before a strip are the last of its window.
  DEVICE void write_partial(float* sums, int shift) const {
    const int lane = threadIdx.x % kWarp, g = lane / 4, t = lane % 4;
    UNROLL for (int age = 0; age < K; ++age) {
      // Of rows g and g + 8, one meets column n on a diagonal from 0 to 7, counted from `shift`.
      // Group g collects diagonal g.
      float sum = 0;
      UNROLL for (int odd = 0; odd < 2; ++odd) {
        const int n = 2 * t + odd;
        const float mine = g - n - shift & 8 ? products_[age][2 + odd] : products_[age][odd];
        sum += __shfl_sync(kAllLanes, mine, (g + n + shift & 7) * 4 + t);
      }
      sum = warp_sum(sum, 1, 4);
      if (t == 0 && g < K) sums[K * K - 1 - (age * K + g)] = sum;
    }
    const float own_column = g >= K / 2 + shift ? column_sums_[0] : column_sums_[2];
    const float bias = warp_sum(own_column, 4);
    if (lane == 0) sums[K * K] = bias;
  }

 private:
  uint32_t inputs_[K][2] = {}, ones_[2];
  float products_[K][4] = {}, column_sums_[4] = {};
};

}  // namespace torch_ext::depthwise
