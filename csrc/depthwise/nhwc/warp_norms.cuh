// The norms beside a tensor-core kernel, in which a warp has one channel.
//
// They must go by the batch's statistics. A value that is not finite then spoils its whole channel
// in stock too, so no NaN has to be mended.
#pragma once

#include "common/norm/prologue.cuh"
#include "depthwise/problem.h"

namespace torch_ext::depthwise {

// All ones for each half of a word that holds an element, and not padding.
DEVICE uint32_t mask_of(bool low, bool high) {
  return (low ? 0xffff : 0) | (high ? 0xffff0000 : 0);
}

// A lane has two words of each row.
using RowWords = uint32_t[2];

template <typename T>
class WarpNorms {
 public:
  DEVICE WarpNorms(const Problem& p, int channel, bool is_normed) : p_(p), channel_(channel) {
    if (is_normed && p.norms.before)
      norm_ = read_norm<T>(p.norms.before, min(channel, p.channels - 1));
  }

  // Normalises and activates a row in place. Padding stays zero.
  template <Activation::Kind kKind>
  DEVICE void apply(RowWords& row, const RowWords& masks) const {
    float z[4];
    widen_row(row, z);
    UNROLL for (float& value : z) value = norm_.normalize(value);
    const Pack<T, 4> pack = activated<T, kKind>({kKind, p_.norms.input_activation.slope32}, z);
    UNROLL for (int i = 0; i < 2; ++i) row[i] = pack.items[i] & masks[i];
  }

  // Counts a row of outputs as it is stored. The pivot is the lane's first.
  DEVICE void add_outputs(const RowWords& row, const RowWords& masks) {
    float y[4];
    widen_row(row, y);
    if (sums_.count == 0) {
      UNROLL for (int i = 0; i < 4; ++i) sums_.pivot = exists(masks, i) ? y[i] : sums_.pivot;
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      if (!exists(masks, i)) continue;
      const float distance = y[i] - sums_.pivot;
      sums_.count += 1, sums_.sum += distance,
          sums_.sum_sq = fmaf(distance, distance, sums_.sum_sq);
    }
  }

  // Turns a row of input gradients into those of the norm's output, which it counts.
  template <Activation::Kind kKind>
  DEVICE void add_gradients(const RowWords& input, const RowWords& masks, float (&g)[4]) {
    float x[4], z[4];
    widen_row(input, x);
    UNROLL for (int i = 0; i < 4; ++i) z[i] = norm_.normalize(x[i]);
    activate_backward<float, kIsCoarse<T>>({kKind, p_.norms.input_activation.slope32}, z, g);
    UNROLL for (int i = 0; i < 4; ++i) {
      if (exists(masks, i))
        sums_.sum += g[i], sums_.sum_sq = fmaf(g[i], x[i] - norm_.mean, sums_.sum_sq);
    }
  }

  DEVICE void write(int partial) const {
    const unsigned counted = __ballot_sync(kAllLanes, sums_.count > 0);
    const float pivot = __shfl_sync(kAllLanes, sums_.pivot, __ffs(counted) - 1);
    const ShiftedSums<float> own = sums_.about(pivot);
    const ShiftedSums<double> total{warp_sum(own.count), pivot, warp_sum(own.sum),
                                    warp_sum(own.sum_sq)};
    if (threadIdx.x % kWarp == 0 && channel_ < p_.channels) {
      p_.norms.partials[int64_t(partial) * p_.channels + channel_] = total;
    }
  }

 private:
  DEVICE static void widen_row(const RowWords& row, float* values) {
    widen_pair<T>(row[0], values), widen_pair<T>(row[1], values + 2);
  }

  DEVICE static bool exists(const RowWords& masks, int i) { return masks[i / 2] & 1 << i % 2 * 16; }

  const Problem& p_;
  const int channel_;
  Affine<float> norm_{};
  ShiftedSums<float> sums_{};
};

}  // namespace torch_ext::depthwise
