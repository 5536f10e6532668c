// The CPU kernels' inner loops. They see panels only, and take any filter as a list of taps.
#pragma once

#include <span>

#include "common/cpu/simd.h"

namespace torch_ext::depthwise {

// Enough independent sums to hide the latency of an FMA, and few enough for 16 registers.
constexpr int kMostSums = 10;

struct Tap {
  int64_t offset;  // in the source panel
  int weight;      // index in the filter
};

// Vectors at regular steps in a panel.
template <typename V>
struct Lattice {
  V* origin;
  int64_t row_step, column_step;
};

// Covers [0, count) by calls of `body<kSize>(first)`, with sizes as equal as they can be.
template <typename Body>
INLINE void in_blocks(int count, Body body) {
  const int blocks = ceil_div(count, kMostSums);
  for (int block = 0; block < blocks; ++block) {
    const Share<int> share(count, blocks, block);
    dispatch_value<1, 2, 3, 4, 5, 6, 7, 8, 9, kMostSums>(
        share.size(), [&](auto kSize) { body.template operator()<kSize>(share.begin); });
  }
}

// Each target becomes `*start`, or itself if that is null, plus its taps' products. kStep is the
// source's column step where that is 1 or 2, and 0 otherwise.
template <int kStep, typename V>
void convolve(std::span<const Tap> taps, const V* filter, const V* start, Lattice<V> source,
              Lattice<V> target, int rows, int columns) {
  const int64_t step = kStep ? kStep : source.column_step;
  in_blocks(columns, [&]<int kSize>(int first) {
    const V* window = source.origin + first * step;
    V* results = target.origin + first * target.column_step;
    for (int row = 0; row < rows; ++row, window += source.row_step, results += target.row_step) {
      V sums[kSize];
      UNROLL for (int i = 0; i < kSize; ++i) {
        sums[i] = start ? *start : results[i * target.column_step];
      }
      for (const Tap& tap : taps) {
        const V weight = filter[tap.weight], *pixels = window + tap.offset;
        UNROLL for (int i = 0; i < kSize; ++i) sums[i] += weight * pixels[i * step];
      }
      UNROLL for (int i = 0; i < kSize; ++i) results[i * target.column_step] = sums[i];
    }
  });
}

// Adds to each tap's sum the products of the gradients with the sources that the tap reads.
template <typename V>
void correlate(std::span<const Tap> taps, Lattice<V> source, Lattice<V> gradient, int rows,
               int columns, V* sums) {
  in_blocks(taps.size(), [&]<int kSize>(int first) {
    V products[kSize] = {};
    int64_t offsets[kSize];
    UNROLL for (int i = 0; i < kSize; ++i) offsets[i] = taps[first + i].offset;
    for (int row = 0; row < rows; ++row) {
      const V *window = source.origin + row * source.row_step,
              *dy = gradient.origin + row * gradient.row_step;
      for (const V* end = dy + columns; dy < end; ++dy, window += source.column_step) {
        UNROLL for (int i = 0; i < kSize; ++i) products[i] += *dy * window[offsets[i]];
      }
    }
    UNROLL for (int i = 0; i < kSize; ++i) sums[taps[first + i].weight] += products[i];
  });
}

}  // namespace torch_ext::depthwise
