// The activations and their derivatives, written once for GPU scalars and CPU vectors.
//
// Include after numeric.cuh or simd.h, which supply `sigmoid`, `exponential` and `normal_cdf`.
// Comparisons are arranged so that NaN passes through, as it does in PyTorch.
#pragma once

#include "common/activation_kind.h"

namespace torch_ext {

template <typename V>
KERNEL_CODE V at_least(V x, V bound) {
  return x < bound ? bound : x;
}

template <typename V>
KERNEL_CODE V at_most(V x, V bound) {
  return x > bound ? bound : x;
}

template <typename V>
KERNEL_CODE V clamp_0_6(V x) {
  return at_most(at_least(x, V{}), V{} + 6);
}

// With kRough, a GPU's SiLU takes one special function and not two. That errs by up to |x| / 4096.
template <bool kRough, typename V>
KERNEL_CODE V silu(V x) {
  if constexpr (kRough) {
    return fmaf(0.5f * x, rough_tanh(0.5f * x), 0.5f * x);
  } else {
    return x * sigmoid(x);
  }
}

template <bool kRough, typename V>
KERNEL_CODE V silu_slope(V x) {
  if constexpr (kRough) {
    const V half = 0.5f * x, t = rough_tanh(half), s = fmaf(0.5f, t, 0.5f);
    return fmaf(s, fmaf(-half, t, half), s);
  } else {
    const V s = sigmoid(x);
    return s * (1 + x * (1 - s));
  }
}

// Likewise for GELU, whose distribution is the tanh of a fitted polynomial. That adds an error of
// 4e-5, and spares the registers that erf would take from the whole kernel.
template <bool kRough, typename V>
KERNEL_CODE V gelu_share(V x) {
  if constexpr (kRough) {
    const V square = at_most(x * x, 49.f);
    const V slope = fmaf(fmaf(-3.424935e-4f, square, 3.693252e-2f), square, 0.7976224f);
    return fmaf(0.5f, rough_tanh(x * slope), 0.5f);
  } else {
    return normal_cdf(x);
  }
}

// Replaces each of `values`, an array or a span, by its activation. The switch stays outside the
// element loop.
template <typename Scalar, bool kRough = false, typename Values>
HOST_DEVICE void activate(const Activation& activation, Values&& values) {
  using V = std::remove_reference_t<decltype(values[0])>;
  const auto each = [&](auto function) {
    UNROLL_ON_GPU for (V& value : values) value = function(value);
  };
  const V zero{};
  switch (activation.kind) {
    case Activation::none: break;
    case Activation::relu: each([&](V x) { return at_least(x, zero); }); break;
    case Activation::relu6: each([](V x) { return clamp_0_6(x); }); break;
    case Activation::leaky_relu:
      each([&, slope = activation.slope<Scalar>()](V x) { return x > zero ? x : x * slope; });
      break;
    case Activation::silu: each([](V x) { return silu<kRough>(x); }); break;
    case Activation::hardswish:
      each([](V x) { return x * clamp_0_6(x + 3) * Scalar(1.0 / 6); });
      break;
    case Activation::gelu: each([](V x) { return x * gelu_share<kRough>(x); }); break;
  }
}

// Multiplies each of `gradients` by the activation's derivative at the matching one of `inputs`.
template <typename Scalar, bool kRough = false, typename Inputs, typename Gradients>
HOST_DEVICE void activate_backward(const Activation& activation, const Inputs& inputs,
                                   Gradients&& gradients) {
  using V = std::remove_reference_t<decltype(gradients[0])>;
  const auto each = [&](auto function) {
    const V* input = &inputs[0];
    UNROLL_ON_GPU for (V& gradient : gradients) gradient = function(*input++, gradient);
  };
  const V zero{};
  switch (activation.kind) {
    case Activation::none: break;
    case Activation::relu: each([&](V x, V g) { return x <= zero ? zero : g; }); break;
    case Activation::relu6:
      each([&](V x, V g) { return (x <= zero) | (x >= zero + 6) ? zero : g; });
      break;
    case Activation::leaky_relu:
      each([&, slope = activation.slope<Scalar>()](V x, V g) { return x > zero ? g : g * slope; });
      break;
    case Activation::silu: each([](V x, V g) { return g * silu_slope<kRough>(x); }); break;
    case Activation::hardswish:
      each([&](V x, V g) {
        return x <= zero - 3 ? zero : x >= zero + 3 ? g : g * (x * Scalar(1.0 / 3) + Scalar(0.5));
      });
      break;
    case Activation::gelu:
      each([](V x, V g) {
        constexpr Scalar kInverseSqrtTwoPi = 0.3989422804014327;
        return g *
               (gelu_share<kRough>(x) + x * kInverseSqrtTwoPi * exponential(x * x * Scalar(-0.5)));
      });
      break;
  }
}

}  // namespace torch_ext
