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

  KERNEL_CODE V input_gradient(V g, V x) const {
    return g * this->scale + ((x - this->mean) * slope + offset);
  }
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

// One channel of a norm that a kernel applies or finishes; the identity if it is absent. `moments`
// are backward's, and are null unless the norm took its statistics from the batch.
template <typename T>
KERNEL_CODE Coefficients<Acc<T>> read_coefficients(const Norm& norm, const double* moments,
                                                   int channels, int channel) {
  Coefficients<Acc<T>> result{{0, 1, 0}, 0, 0};
  if (!norm) return result;
  static_cast<Affine<Acc<T>>&>(result) = read_norm<T>(norm, channel);
  if (!moments) return result;
  const double* const entry = moments + channel;
  const double invstd = static_cast<const Acc<T>*>(norm.spread.data)[channel * norm.spread.n];
  const double share = -result.scale * inverse_of_count(entry[0]);
  result.offset = share * entry[channels];
  result.slope = share * entry[2 * int64_t(channels)] * invstd * invstd;
  return result;
}

}  // namespace torch_ext
