// The arithmetic of AdamW, written once for GPU scalars and CPU vectors. Include after numeric.cuh
// or simd.h.
#pragma once

#include <cmath>

#include "adamw/problem.h"
#include "common/number.h"

namespace torch_ext::adamw {

// With these, every formula is
//   param -= decay * param + step_size * exp_avg / (sqrt(exp_avg_sq) * root_scale + eps).
template <typename Real>
struct alignas(16) Coefficients {
  Real grad_factor, beta1, rest1, beta2, rest2, decay, step_size, root_scale, eps;
  uint32_t key[2];
  bool dithers, skips;
};

KERNEL_CODE double read_norm(const Scaling& scaling) {
  return read({0, scaling.norm, scaling.norm_dtype});
}

KERNEL_CODE void write_norm(const Scaling& scaling, double squares) {
  const double norm = sqrt(squares) / fabs(read(scaling.grad_scale));
  if (scaling.norm_dtype == DType::float64) {
    *static_cast<double*>(scaling.norm) = norm;
  } else {
    *static_cast<float*>(scaling.norm) = norm;
  }
}

// The finalisers of MurmurHash3: each bit of the input flips each bit of the result half the time.
template <typename Word>
KERNEL_CODE Word scramble(Word x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

KERNEL_CODE uint64_t scramble(uint64_t x) {
  x = (x ^ x >> 33) * 0xff51afd7ed558ccdu;
  x = (x ^ x >> 33) * 0xc4ceb9fe1a85ec53u;
  return x ^ x >> 33;
}

// Counts the step, unless the gradients overflowed, and works out what it does to each element.
template <typename Real>
KERNEL_CODE Coefficients<Real> begin_step(const Hyperparameters& h, const Scaling& scaling,
                                          float* counter, uint64_t seed) {
  if (read(scaling.found_inf) != 0) return {.skips = true};
  const double step = ++*counter;
  const double lr = read(h.lr), beta1 = read(h.beta1), beta2 = read(h.beta2);

  // As in clip_grad_norm_, a norm that is NaN makes every gradient NaN.
  double grad_factor = (h.maximize ? -1 : 1) / read(scaling.grad_scale);
  if (scaling.norm && scaling.max_norm != INFINITY) {
    const double clip = scaling.max_norm / (read_norm(scaling) + 1e-6);
    grad_factor *= clip > 1 ? 1 : clip;
  }

  // Transformers adds eps before the bias correction, and decays the parameter after it has moved.
  const double decay = lr * h.weight_decay;
  const double correction1 = 1 - pow(beta1, step), correction2 = sqrt(1 - pow(beta2, step));
  double step_size = lr / correction1, root_scale = 1 / correction2;
  if (h.formula != Formula::torch) {
    step_size = (h.formula == Formula::transformers ? step_size * correction2 : lr) * (1 - decay);
    root_scale = 1;
  }

  const uint64_t key = scramble(scramble(seed) + uint64_t(step));
  return {Real(grad_factor), Real(beta1),
          Real(1 - beta1),   Real(beta2),
          Real(1 - beta2),   Real(decay),
          Real(step_size),   Real(root_scale),
          Real(h.eps),       {uint32_t(key), uint32_t(key >> 32)},
          h.dithers,         false};
}

// A parameter's coefficients, in the precision that it is computed in.
class AnyCoefficients {
 public:
  KERNEL_CODE AnyCoefficients(DType dtype, const Hyperparameters& h, const Scaling& scaling,
                              float* counter, uint64_t seed) {
    if (dtype == DType::float64) {
      wide_ = begin_step<double>(h, scaling, counter, seed);
    } else {
      narrow_ = begin_step<float>(h, scaling, counter, seed);
    }
  }

  template <typename T>
  KERNEL_CODE const Coefficients<Acc<T>>& as() const {
    if constexpr (sizeof(T) == 8) {
      return wide_;
    } else {
      return narrow_;
    }
  }

 private:
  union {
    Coefficients<float> narrow_;
    Coefficients<double> wide_;
  };
};

// One of the two values of T around `x`, each with the chance that makes the mean `x`. The low 16
// bits of `noise` decide.
template <typename T, typename V, typename Word>
KERNEL_CODE V dither(V x, Word noise) {
  if constexpr (sizeof(T) > 2) {
    return x;
  } else {
    constexpr bool kHalf = std::is_same_v<T, Half>;
    constexpr uint32_t kDropped = kHalf ? 0x1fff : 0xffff, kSign = 0x80000000;
    const Word bits = __builtin_bit_cast(Word, x);
    const V size = __builtin_bit_cast(V, bits & ~kSign);
    // Adding fp16's least normal number puts its subnormals on a grid of their own spacing.
    const V zero{}, lift = kHalf ? size < 0x1p-14f ? zero + 0x1p-14f : zero : zero;
    const Word cut = (__builtin_bit_cast(Word, size + lift) + (noise & kDropped)) & ~kDropped;
    const Word result =
        __builtin_bit_cast(Word, __builtin_bit_cast(V, cut) - lift) | (bits & kSign);
    return x == x ? __builtin_bit_cast(V, result) : x;
  }
}

// Updates the values of one element, or of a vector of them. T and S are the types in which the
// parameter and its moments are stored. The noise is a function of the seed, the step and `index`,
// so it is the same on every device and rank, however the work is shared out.
template <typename T, typename S, bool kDithers, typename V, typename Word>
KERNEL_CODE void update(const Coefficients<Acc<T>>& c, const Arrays& arrays, V (&x)[kRoles],
                        Word index) {
  const V grad = x[kGrad] * c.grad_factor;
  x[kExpAvg] = x[kExpAvg] * c.beta1 + grad * c.rest1;
  x[kExpAvgSq] = x[kExpAvgSq] * c.beta2 + grad * c.rest2 * grad;
  const auto greater = [](V old, V now) { return old != old ? old : old > now ? old : now; };
  const V square = arrays.of[kMaxExpAvgSq] ? greater(x[kMaxExpAvgSq], x[kExpAvgSq]) : x[kExpAvgSq];
  const V direction = x[kExpAvg] * reciprocal(square_root(square) * c.root_scale + c.eps);
  // An infinite parameter, such as a mask, must not meet its own negative.
  const auto if_finite = [](V value, V result) { return value - value == V{} ? result : V{}; };
  const V before = x[kParam];
  const V change = if_finite(before, before) * -c.decay - direction * c.step_size;
  x[kParam] = before + change;

  if constexpr (kDithers && (sizeof(T) == 2 || sizeof(S) == 2)) {
    const Word noise = scramble(scramble(index + c.key[0]) ^ c.key[1]), more = scramble(noise);
    x[kExpAvg] = dither<S>(x[kExpAvg], noise);
    x[kExpAvgSq] = dither<S>(x[kExpAvgSq], noise >> 16);
    if (sizeof(T) == 2 && arrays.of[kResidual]) {
      // Kahan's sum: what the parameter cannot hold is owed to it at the next step.
      const V owed = change + x[kResidual];
      x[kParam] = rounded<T>(before + owed);
      x[kResidual] = dither<T>(if_finite(x[kParam], owed - (x[kParam] - before)), more);
    } else {
      x[kParam] = dither<T>(x[kParam], more);
    }
  }
  x[kMaxExpAvgSq] = greater(x[kMaxExpAvgSq], x[kExpAvgSq]);
}

// Calls `body(role, value of its element type)` for each role in use.
template <typename T, typename S, typename Body>
KERNEL_CODE void for_each_role(const Arrays& arrays, Body body) {
  body(kParam, T{}), body(kGrad, T{}), body(kExpAvg, S{}), body(kExpAvgSq, S{});
  if (arrays.of[kMaxExpAvgSq]) body(kMaxExpAvgSq, S{});
  if (sizeof(T) == 2 && arrays.of[kResidual]) body(kResidual, T{});
}

}  // namespace torch_ext::adamw
