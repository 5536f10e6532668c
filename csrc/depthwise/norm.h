// Reading a neighbouring batch norm, on either device. Include after numeric.cuh or simd.h.
#pragma once

#include "common/norm/affine.h"
#include "depthwise/problem.h"

namespace torch_ext::depthwise {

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

// Writes a channel's entries of `p.moments`, from the sum of all its shifted_sums.
KERNEL_CODE void write_moments(const Problem& p, int channel, ShiftedSums<double> total) {
  if (p.backward) {
    total.count = double(p.batch) * p.h.input * p.w.input;
  } else {
    const double shift = total.sum * inverse_of_count(total.count),
                 squares = total.sum_sq - total.sum * shift;
    total.sum = total.pivot + shift, total.sum_sq = squares < 0 ? 0 : squares;
  }
  double* entry = p.moments + channel;
  entry[0] = total.count, entry[p.channels] = total.sum;
  entry[2 * int64_t(p.channels)] = total.sum_sq;
}

}  // namespace torch_ext::depthwise
