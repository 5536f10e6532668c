// Reading a neighbouring batch norm, on either device. Include after numeric.cuh or simd.h.
#pragma once

#include "depthwise/problem.h"

namespace torch_ext::depthwise {

// (x - mean) * scale + bias
template <typename Value>
struct Affine {
  Value mean, scale, bias;
};

template <typename T>
KERNEL_CODE Affine<Acc<T>> read_norm(const Norm& norm, int channel) {
  RawParameter<T> mean, spread, weight, bias;
  mean.load(norm.mean, channel * norm.mean.n), spread.load(norm.spread, channel * norm.spread.n);
  if (norm.weight) weight.load(norm.weight, channel * norm.weight.n);
  if (norm.bias) bias.load(norm.bias, channel * norm.bias.n);
  Acc<T> scale = spread.value(norm.spread);
  if (norm.spread_is_variance) scale = 1 / sqrt(scale + Acc<T>(norm.eps));
  if (norm.weight) scale *= weight.value(norm.weight);
  return {mean.value(norm.mean), scale, bias.value(norm.bias)};
}

// Writes a channel's entries of `p.moments`, from the sum of all its tallies.
KERNEL_CODE void write_moments(const Problem& p, int channel, Tally<double> total) {
  if (p.backward) {
    total.count = double(p.batch) * p.h.input * p.w.input;
  } else {
    const double shift = total.first / total.count, squares = total.second - total.first * shift;
    total.first = total.pivot + shift, total.second = squares < 0 ? 0 : squares;
  }
  double* entry = p.moments + channel;
  entry[0] = total.count, entry[p.channels] = total.first;
  entry[2 * int64_t(p.channels)] = total.second;
}

}  // namespace torch_ext::depthwise
