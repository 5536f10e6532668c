// A batch norm with its statistics known. Include after numeric.cuh or simd.h.
#pragma once

#include "common/norm/hosted.h"

namespace torch_ext {

// The mean is not folded into the bias, which would lose the spread of a channel whose mean dwarfs
// it.
template <typename Value>
struct Affine {
  Value mean, scale, bias;

  KERNEL_CODE Value normalize(Value x) const { return (x - mean) * scale + bias; }
};

// Backward, the norm's input gradient is g * scale + (x - mean) * slope + offset.
template <typename V>
struct Coefficients : Affine<V> {
  V slope, offset;
};

// One channel of a norm. On a GPU, nothing waits for the loads until `affine` is called.
template <typename T>
class RawNorm {
 public:
  KERNEL_CODE void load(const Norm& norm, int channel) {
    mean_.load(norm.mean, channel * norm.mean.n),
        spread_.load(norm.spread, channel * norm.spread.n);
    weight_.load(norm.weight, channel * norm.weight.n),
        bias_.load(norm.bias, channel * norm.bias.n);
  }

  KERNEL_CODE Affine<Acc<T>> affine(const Norm& norm) const {
    Acc<T> scale = spread_.value(norm.spread);
    if (norm.spread_is_variance) scale = inverse_root(scale + Acc<T>(norm.eps));
    if (norm.weight) scale *= weight_.value(norm.weight);
    return {mean_.value(norm.mean), scale, bias_.value(norm.bias)};
  }

 private:
  RawParameter<T> mean_, spread_, weight_, bias_;
};

template <typename T>
KERNEL_CODE Affine<Acc<T>> read_norm(const Norm& norm, int channel) {
  RawNorm<T> raw;
  raw.load(norm, channel);
  return raw.affine(norm);
}

}  // namespace torch_ext
