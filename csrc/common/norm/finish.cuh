// Finishing a norm's gradient as a GPU kernel loads it.
#pragma once

#include "common/cuda/ptx.cuh"

#include "common/norm/affine.h"

namespace torch_ext {

// The norm after a kernel, for kCount adjacent 16-bit channels. Those hold so few digits that in
// fp32 the mean can be folded into the offset.
template <typename T, int kCount>
class NormFinish {
 public:
  // Fills a block's table: its scales, then its slopes, then its offsets.
  DEVICE static void stage(const UnfinishedNorm& after, int all_channels, int first_channel,
                           int channels, float* table) {
    for (int i = threadIdx.x; after && i < channels; i += blockDim.x) {
      Coefficients<float> own{};
      if (first_channel + i < all_channels) {
        own = read_coefficients<T>(after.norm, after.moments, all_channels, first_channel + i);
      }
      table[i] = own.scale, table[channels + i] = own.slope;
      table[2 * channels + i] = fmaf(-own.mean, own.slope, own.offset);
    }
  }

  DEVICE NormFinish(const float* entry, int channels) {
    constexpr int kPack = kCount < 4 ? kCount : 4;
    UNROLL for (int i = 0; i < kCount; i += kPack) {
      Pack<float, kPack>::load(entry + i).to(scale_ + i);
      Pack<float, kPack>::load(entry + channels + i).to(slope_ + i);
      Pack<float, kPack>::load(entry + 2 * channels + i).to(offset_ + i);
    }
  }

  // From the gradient of the norm's output, and the norm's input, to the gradient of that.
  DEVICE float operator()(float g, float x, int i) const {
    return fmaf(g, scale_[i], fmaf(x, slope_[i], offset_[i]));
  }

  DEVICE Pack<T, kCount> operator()(const Pack<T, kCount>& gradient,
                                    const Pack<T, kCount>& input) const {
    float g[kCount], x[kCount];
    gradient.to(g), input.to(x);
    UNROLL for (int i = 0; i < kCount; ++i) g[i] = (*this)(g[i], x[i], i);
    return Pack<T, kCount>::from(g);
  }

 private:
  float scale_[kCount], slope_[kCount], offset_[kCount];
};

}  // namespace torch_ext
