// What the CPU and the GPU share, on vectors and on scalars. Include after numeric.cuh or simd.h.
#pragma once

#include "common/activation.h"
#include "common/norm/affine.h"
#include "squeeze_excite/problem.h"

namespace torch_ext::squeeze_excite {

template <typename Scalar, typename V>
KERNEL_CODE V gate_of(const Problem& p, V logit) {
  return p.has_hard_gate ? clamp_0_6(logit + 3) * Scalar(1.0 / 6) : sigmoid(logit);
}

template <typename Scalar, typename V>
KERNEL_CODE V gate_slope(const Problem& p, V logit) {
  const V zero{}, gate = sigmoid(logit);
  if (!p.has_hard_gate) return gate * (1 - gate);
  return (logit > zero - 3) & (logit < zero + 3) ? zero + Scalar(1.0 / 6) : zero;
}

// One channel of one image.
template <typename V>
struct Channel : Coefficients<V> {
  V gate, grad_mean;  // the latter for each pixel

  // Of the gradient of the norm's output, or of that times xc.
  KERNEL_CODE V norm_sum(V g_times_s, V s) const { return gate * g_times_s + grad_mean * s; }
};

// What a pass sums or stores. Without kIsNormed, the norm's arithmetic and its sums are compiled
// away.
template <typename T, Pass kPass, bool kRough, bool kIsNormed>
struct Work {
  using Input = T;
  using Other = T;
  using Result = T;
  using Scalar = Acc<T>;
  template <typename V>
  using Channel = squeeze_excite::Channel<V>;
  static constexpr bool kReadsOther = kPass != Pass::pool, kWrites = !is_summing(kPass);
  static constexpr int kSums = kPass == Pass::sum_gradients && kIsNormed ? kBackwardSums : !kWrites;

  // Element i is of channel i % kChannels.
  template <typename V, int kCount, int kChannels>
  KERNEL_CODE static void process(const Problem& p, const Channel<V> (&channels)[kChannels],
                                  const V (&x)[kCount], const V (&other)[kCount],
                                  V (&results)[kWrites + kSums][kCount]) {
    V a[kCount], slopes[kCount];
    UNROLL for (int i = 0; i < kCount; ++i) {
      a[i] = kIsNormed ? channels[i % kChannels].normalize(x[i]) : x[i], slopes[i] = V{} + 1;
    }
    if (kIsNormed && (kPass == Pass::sum_gradients || kPass == Pass::gradient)) {
      activate_backward<Scalar, kRough>(p.norms.input_activation, a, slopes);
    }
    if (kIsNormed && kPass != Pass::gradient) activate<Scalar, kRough>(p.norms.input_activation, a);

    UNROLL for (int i = 0; i < kCount; ++i) {
      const Channel<V>& channel = channels[i % kChannels];
      if constexpr (kPass == Pass::pool) {
        results[0][i] = a[i];
      } else if constexpr (kPass == Pass::scale) {
        results[0][i] = a[i] * channel.gate + other[i];
      } else if constexpr (kPass == Pass::sum_gradients) {
        results[kGTimesA][i] = other[i] * a[i];
        if constexpr (kIsNormed) {
          const V s_xc = slopes[i] * (x[i] - channel.mean);
          results[kGTimesS][i] = other[i] * slopes[i], results[kGTimesSXc][i] = other[i] * s_xc;
          results[kS][i] = slopes[i], results[kSXc][i] = s_xc;
        }
      } else {
        const V g = (other[i] * channel.gate + channel.grad_mean) * slopes[i];
        results[0][i] = !kIsNormed      ? g
                        : p.norm_trains ? channel.input_gradient(g, x[i])
                                        : g * channel.scale;
      }
    }
    if (kPass == Pass::scale) activate<Scalar, kRough>(p.activation, results[0]);
  }
};

}  // namespace torch_ext::squeeze_excite
