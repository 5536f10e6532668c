// What the CPU and the GPU share, on vectors and on scalars. Include after numeric.cuh or simd.h.
#pragma once

#include "affine/problem.h"
#include "common/activation.h"
#include "common/mixed_dtypes.h"

namespace torch_ext::affine {

// Replaces each value by its curve. That and its slope share most of their work.
template <typename Scalar, bool kRough, typename V, int kCount>
KERNEL_CODE void bend(Curve curve, V (&values)[kCount], V (&slopes)[kCount]) {
  constexpr Scalar kInverseSqrtTwoPi = 0.3989422804014327;
  constexpr Scalar kLinear = 4 * kInverseSqrtTwoPi, kCubic = 0.044715 * kLinear;
  if (curve == Curve::none) {
    UNROLL for (V& slope : slopes) slope = V{} + 1;
  } else if (curve == Curve::gelu) {
    UNROLL for (int i = 0; i < kCount; ++i) {
      const V x = values[i], share = gelu_share<kRough>(x);
      values[i] = x * share;
      slopes[i] = share + x * kInverseSqrtTwoPi * exponential(x * x * Scalar(-0.5));
    }
  } else {
    // The tanh form is x * sigmoid(kLinear * x + kCubic * x^3).
    UNROLL for (int i = 0; i < kCount; ++i) {
      const V x = values[i], bent = kCubic * x * x, share = sigmoid(x * (kLinear + bent));
      values[i] = x * share;
      slopes[i] = share + values[i] * (1 - share) * (kLinear + 3 * bent);
    }
  }
}

// One channel of one image.
template <typename V>
struct Channel {
  V shift, factor;
  V term;  // forward the bias, and backward the pull
  V kept;
};

// `T` is the type of x, and `Wide` that of the output.
template <Pass kPass, typename T, typename Wide, typename Residual, bool kRough>
struct Work {
  static constexpr bool kIsBackward = kPass == Pass::sum_gradients || kPass == Pass::gradient;
  static constexpr bool kReadsOther = kPass != Pass::sum_squares;
  static constexpr bool kWrites = kPass == Pass::apply || kPass == Pass::gradient;
  static constexpr int kSums = kIsBackward ? kBackwardSums : !kWrites;
  using Input = std::conditional_t<kIsBackward, Wide, T>;
  using Other = std::conditional_t<kIsBackward, T, Residual>;
  using Result = std::conditional_t<kIsBackward, T, Wide>;
  template <typename V>
  using Channel = affine::Channel<V>;

  // `of_channel(view, offset)` reads a parameter or a table, and gives 0 if that is absent.
  template <typename V, typename Read>
  KERNEL_CODE static Channel<V> channel_of(const Problem& p, int image, int index, Acc<T> kept,
                                           Read of_channel) {
    const View &scale = p.factors ? p.factors : p.scale, &term = kIsBackward ? p.pulls : p.bias;
    const auto read = [&](const View& view) {
      return of_channel(view, image * view.n + index * view.c);
    };
    if (!kWrites) return {read(p.shift), V{}, V{}, V{}};
    const V shift = read(p.shift), factor = read(scale), own_term = read(term);
    const V own_kept = V{} + (p.kept ? kept : 1);
    return {shift, scale ? factor * own_kept : own_kept, own_term, own_kept};
  }

  // Element i is of channel i % kChannels.
  template <typename V, int kCount, int kChannels>
  KERNEL_CODE static void process(const Problem& p, const Channel<V> (&channels)[kChannels],
                                  const V (&input)[kCount], const V (&other)[kCount],
                                  V (&results)[kWrites + kSums][kCount]) {
    V a[kCount], slopes[kCount];
    UNROLL for (int i = 0; i < kCount; ++i) {
      a[i] = (kIsBackward ? other[i] : input[i]) + channels[i % kChannels].shift;
    }
    bend<Acc<T>, kRough>(p.curve, a, slopes);
    UNROLL for (int i = 0; i < kCount; ++i) {
      const auto& [shift, factor, term, kept] = channels[i % kChannels];
      if constexpr (kPass == Pass::sum_squares) {
        results[0][i] = a[i] * a[i];
      } else if constexpr (kPass == Pass::apply) {
        results[0][i] = a[i] * factor + term + other[i];
      } else if constexpr (kPass == Pass::sum_gradients) {
        results[kOfShift][i] = input[i], results[kOfScale][i] = input[i] * a[i];
      } else {
        results[0][i] = results[1 + kOfShift][i] = (input[i] * factor + a[i] * term) * slopes[i];
        results[1 + kOfScale][i] = input[i] * kept * a[i];
      }
    }
  }
};

// Calls `body` with a value of each of Work's types. Only the passes that write mix them.
template <Pass kPass, typename Body>
void dispatch_types(const Problem& p, Body body) {
  if constexpr (kPass == Pass::sum_squares || kPass == Pass::sum_gradients) {
    dispatch_dtype(p.dtype, [&](auto x) { body(x, x, x); });
  } else {
    dispatch_mix(p.dtype, p.output_dtype, [&]<typename T, typename Wide>(T x, Wide output) {
      if constexpr (kPass == Pass::apply) {
        if constexpr (sizeof(T) < sizeof(Wide)) {
          if (p.other_dtype == p.dtype) return body(x, output, x);
        }
        body(x, output, output);
      } else if constexpr (sizeof(T) <= sizeof(Wide)) {
        body(x, output, x);
      }
    });
  }
}

// One image of a response norm. The members of a `team` share out its channels.
template <typename T, typename Team>
KERNEL_CODE void respond(const Problem& p, bool backward, int image, Team& team) {
  using Scalar = Acc<T>;
  const auto entry = [&](const View& table, int c) -> Scalar& {
    return *table.at<Scalar>(image, c);
  };
  const auto sum_of = [&](int sum, int c) {
    Scalar total = 0;
    for (int part = 0; part < p.tiling.parts; ++part)
      total += p.sums_at<Scalar>(image, part, sum)[c];
    return total;
  };
  const auto weight_of = [&](int c) {
    RawParameter<T> weight;
    weight.load(p.weight, c * p.weight.c);
    return weight.value(p.weight);
  };

  Scalar lengths = 0, grad_mean = 0;
  for (int c = team.member; c < p.channels; c += team.size) {
    if (backward) {
      entry(p.grad_biases, c) = sum_of(kOfShift, c);
      const Scalar grad_factor = entry(p.grad_weights, c) = sum_of(kOfScale, c);
      grad_mean += grad_factor * weight_of(c) * entry(p.lengths, c);
    } else {
      entry(p.lengths, c) = sqrt(sum_of(0, c));
    }
    lengths += entry(p.lengths, c);
  }
  const Scalar inverse = 1 / (team.sum(lengths) / p.channels + Scalar(p.eps));
  if (backward) grad_mean = team.sum(grad_mean) * inverse / p.channels;

  for (int c = team.member; c < p.channels; c += team.size) {
    const Scalar length = entry(p.lengths, c);
    if (backward) {
      const Scalar grad_length = (entry(p.grad_weights, c) * weight_of(c) - grad_mean) * inverse;
      entry(p.pulls, c) = length == 0 ? 0 : grad_length / length;
      entry(p.grad_weights, c) *= length * inverse;
    } else {
      entry(p.factors, c) = 1 + weight_of(c) * length * inverse;
    }
  }
}

}  // namespace torch_ext::affine
