// The parts of a norm that a CPU kernel can host. Each function
// takes one layer of a panel, and the first of the channels in its lanes.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "common/cpu/simd.h"

#include "common/activation.h"
#include "common/norm/affine.h"

namespace torch_ext {

template <typename T>
class Norms {
 public:
  using V = Vec<T>;
  static constexpr int L = kLanes<T>;

  Norms(const HostedNorms& norms, int channels) : norms_(norms), channels_(channels) {}

  void begin_task(int first, int last) {
    if (!norms_.has_parts()) return;
    const bool is_new = std::exchange(first_, first) != first;
    last_ = last;
    sums_.assign(ceil_div(last - first, L), ShiftedSums<V>{});
    if (!is_new || !norms_.before) return;
    before_.clear();
    for (int channel = first; channel < last; channel += L) {
      before_.push_back(read(norms_.before, channel));
    }
  }

  void end_task(int split) const {
    for (int i = 0; norms_.moments && i < last_ - first_; ++i) {
      const ShiftedSums<V>& t = sums_[i / L];
      norms_.partials[int64_t(split) * channels_ + first_ + i] = {t.count[i % L], t.pivot[i % L],
                                                                  t.sum[i % L], t.sum_sq[i % L]};
    }
  }

  // `filter` ends with the bias.
  void fold(int channel, std::span<V> filter) const {
    const Affine<V> norm = read(norms_.after, channel);
    filter.back() -= norm.mean;
    for (V& entry : filter) entry *= norm.scale;
    filter.back() += norm.bias;
  }

  void normalize(int channel, std::span<V> values) const {
    const Affine<V> norm = before_[layer_of(channel)];
    for (V& x : values) x = norm.normalize(x);
    activate<Acc<T>>(norms_.input_activation, values);
  }

  void add_outputs(int channel, std::span<const V> values) {
    ShiftedSums<V> added{splat<V>(Acc<T>(values.size())), rounded<T>(values[0])};
    for (const V& y : values) {
      const V distance = rounded<T>(y) - added.pivot;
      added.sum += distance, added.sum_sq += distance * distance;
    }
    sums_[layer_of(channel)] += added;
  }

  // Takes the gradients back through the activation, and counts them.
  void add_gradients(int channel, std::span<const V> inputs, std::span<V> gradients) {
    constexpr size_t kBlock = 64;
    const Affine<V> norm = before_[layer_of(channel)];
    ShiftedSums<V> added{};
    for (size_t start = 0; start < inputs.size(); start += kBlock) {
      const std::span g = gradients.subspan(start, std::min(kBlock, inputs.size() - start));
      const V* const x = &inputs[start];
      V z[kBlock];
      for (size_t i = 0; i < g.size(); ++i) z[i] = norm.normalize(x[i]);
      activate_backward<Acc<T>>(norms_.input_activation, z, g);
      for (size_t i = 0; i < g.size(); ++i) {
        added.sum += g[i], added.sum_sq += g[i] * (x[i] - norm.mean);
      }
    }
    sums_[layer_of(channel)] += added;
  }

 private:
  int layer_of(int channel) const { return (channel - first_) / L; }

  Affine<V> read(const Norm& norm, int channel) const {
    Affine<V> lanes{};
    for (int i = 0; i < std::min(L, channels_ - channel); ++i) {
      const Affine<Acc<T>> one = read_norm<T>(norm, channel + i);
      lanes.mean[i] = one.mean, lanes.scale[i] = one.scale, lanes.bias[i] = one.bias;
    }
    return lanes;
  }

  const HostedNorms& norms_;
  const int channels_;
  int first_ = -1, last_ = 0;
  std::vector<Affine<V>> before_;
  std::vector<ShiftedSums<V>> sums_;
};

}  // namespace torch_ext
