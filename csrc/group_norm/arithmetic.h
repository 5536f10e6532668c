// The work on elements and on groups, for both devices. Include after numeric.cuh or simd.h.
#pragma once

#include "common/activation.h"
#include "group_norm/problem.h"

namespace torch_ext::group_norm {

template <typename T>
KERNEL_CODE Acc<T> parameter_at(const View& view, int channel, Acc<T> absent) {
  RawParameter<T> raw;
  raw.load(view, channel * view.n);
  return view ? raw.value(view) : absent;
}

// A value near the plane's mean, about which sums do not cancel. The median of three is no outlier.
template <typename T>
KERNEL_CODE Acc<T> pivot_of(const Problem& p, int image, int channel) {
  const int64_t step = p.channels_last ? p.channels : 1;
  const T* const plane = static_cast<const T*>(p.input) + int64_t(image) * p.channels * p.plane +
                         int64_t(channel) * (p.channels_last ? 1 : p.plane);
  const Acc<T> a = load_one(plane + p.plane / 7 * step), b = load_one(plane + p.plane / 2 * step),
               c = load_one(plane + (p.plane - 1 - p.plane / 5) * step);
  const Acc<T> low = a < b ? a : b, high = a < b ? b : a;
  return c < low ? low : c > high ? high : c;
}

// One channel of one image.
template <typename V>
struct Channel {
  V centre, invstd, weight, bias;
  V offset, slope;  // of the part of the input's gradient that comes through the statistics
};

template <Pass kPass, typename T, bool kRough>
struct Work {
  static constexpr bool kReadsOther = kPass != Pass::measure;
  static constexpr bool kWrites = kPass == Pass::apply || kPass == Pass::gradient;
  static constexpr int kSums = kWrites ? 0 : group_norm::kSums;
  using Input = T;
  using Other = T;
  using Result = T;
  using Scalar = Acc<T>;
  template <typename V>
  using Channel = group_norm::Channel<V>;

  KERNEL_CODE static Channel<Scalar> one_channel(const Problem& p, int image, int index) {
    if (kPass == Pass::measure) return {pivot_of<T>(p, image, index)};
    const int64_t group = int64_t(image) * p.groups + index / p.group_size;
    Channel<Scalar> channel{p.of_group<Scalar>(p.statistics, kMean, group),
                            p.of_group<Scalar>(p.statistics, kInvstd, group),
                            parameter_at<T>(p.weight, index, 1), parameter_at<T>(p.bias, index, 0)};
    if (kPass == Pass::gradient) {
      channel.offset = -channel.invstd * p.of_group<Scalar>(p.pulls, kFirst, group);
      channel.slope = -channel.invstd * p.of_group<Scalar>(p.pulls, kSecond, group);
    }
    return channel;
  }

  // Element i is of channel i % kChannels.
  template <typename V, int kCount, int kChannels>
  KERNEL_CODE static void process(const Problem& p, const Channel<V> (&channels)[kChannels],
                                  const V (&input)[kCount], const V (&other)[kCount],
                                  V (&results)[kWrites + kSums][kCount]) {
    constexpr bool kIsBackward = kPass == Pass::sum_gradients || kPass == Pass::gradient;
    V normalized[kCount], values[kCount];
    UNROLL for (int i = 0; i < kCount; ++i) {
      const Channel<V>& channel = channels[i % kChannels];
      const V distance = (kIsBackward ? other[i] : input[i]) - channel.centre;
      normalized[i] = distance * channel.invstd;
      values[i] = normalized[i] * channel.weight + channel.bias;
      results[0][i] = kPass == Pass::measure ? distance
                      : kIsBackward          ? input[i]
                                             : values[i] + other[i];
    }
    if constexpr (kPass == Pass::apply) activate<Scalar, kRough>(p.activation, results[0]);
    if constexpr (kIsBackward) activate_backward<Scalar, kRough>(p.activation, values, results[0]);
    UNROLL for (int i = 0; i < kCount; ++i) {
      const auto& [centre, invstd, weight, bias, offset, slope] = channels[i % kChannels];
      V& first = results[0][i];
      if constexpr (kSums) results[kSecond][i] = first * (kIsBackward ? normalized[i] : first);
      if constexpr (kPass == Pass::gradient) {
        first = first * weight * invstd + (p.running_mean ? V{} : normalized[i] * slope + offset);
      }
    }
  }
};

template <typename Scalar>
KERNEL_CODE void write_statistics(const Problem& p, int64_t group, double mean, double variance) {
  p.of_group<Scalar>(p.statistics, kMean, group) = mean;
  p.of_group<Scalar>(p.statistics, kInvstd, group) = inverse_root(variance + p.eps);
  p.of_group<Scalar>(p.statistics, kVariance, group) = variance;
}

// From a pass's sums to one group's numbers. The members of a `team` share out those sums.
template <typename T, typename Team>
KERNEL_CODE void finish_group(const Problem& p, int64_t group, const Team& team) {
  using Scalar = Acc<T>;
  const int image = group / p.groups, first = group % p.groups * p.group_size;
  const int64_t entries = p.running_mean ? 0 : int64_t(p.group_size) * p.tiling.parts;
  const bool measures = !p.backward && entries;

  // Forward's sums are moved from each plane's pivot to the first plane's, in double.
  const double origin = measures ? pivot_of<T>(p, image, first) : 0;
  double sums[kSums] = {};
  for (int64_t entry = team.member; entry < entries; entry += team.size) {
    const int part = entry / p.group_size, channel = first + entry % p.group_size;
    const double a = p.sums_at<Scalar>(image, part, kFirst)[channel];
    const double b = p.sums_at<Scalar>(image, part, kSecond)[channel];
    if (measures) {
      const double shift = pivot_of<T>(p, image, channel) - origin, count = part ? 0 : p.plane;
      sums[kFirst] += a + count * shift, sums[kSecond] += b + shift * (2 * a + count * shift);
    } else {
      const double weight = parameter_at<T>(p.weight, channel, 1);
      sums[kFirst] += weight * a, sums[kSecond] += weight * b;
    }
  }
  for (double& sum : sums) sum = team.sum(sum) / (double(p.plane) * p.group_size);
  if (team.member > 0) return;
  if (p.backward) {
    for (int s = 0; s < kSums; ++s) p.of_group<Scalar>(p.pulls, s, group) = sums[s];
    return;
  }
  const double spread = sums[kSecond] - sums[kFirst] * sums[kFirst];
  const double variance = parameter_at<T>(p.running_var, first, spread < 0 ? 0 : spread);
  const double mean = parameter_at<T>(p.running_mean, first, origin + sums[kFirst]);
  write_statistics<Scalar>(p, group, mean, variance);
}

// Calls `body` with the pass as a constant, and with a value of the element type.
template <typename Body>
void dispatch_pass(Pass pass, DType dtype, Body body) {
  dispatch_value<0, 1, 2, 3>(int(pass), [&]<typename Index>(Index) {
    dispatch_dtype(dtype, [&](auto element) {
      body(std::integral_constant<Pass, Pass(Index::value)>{}, element);
    });
  });
}

}  // namespace torch_ext::group_norm
