// The arithmetic, for GPU scalars and CPU vectors. Include after numeric.cuh or simd.h.
#pragma once

#include "common/activation.h"
#include "elementwise/problem.h"

namespace torch_ext::elementwise {

template <typename Real, typename V>
KERNEL_CODE V combine_rarely(const Problem& p, V a, V b) {
  const V zero{}, one = zero + 1, low = zero + Real(p.low), high = zero + Real(p.high);
  const Real slope = p.activation.slope<Real>();
  switch (p.arithmetic) {
    case Arithmetic::clip:
      return a < low ? (slope == 0 ? low : low + (a - low) * slope) : a > high ? high : a;
    case Arithmetic::clip_gradient: return b <= low ? a * slope : b >= high ? zero : a;
    case Arithmetic::subtract: return a - b;
    case Arithmetic::divide: return a / b;
    case Arithmetic::least: return a < b ? a : a == a ? b : a;
    case Arithmetic::greatest: return a > b ? a : a == a ? b : a;
    case Arithmetic::equal: return a == b ? one : zero;
    case Arithmetic::unequal: return a != b ? one : zero;
    case Arithmetic::greater: return a > b ? one : zero;
    case Arithmetic::at_least: return a >= b ? one : zero;
    case Arithmetic::less: return a < b ? one : zero;
    case Arithmetic::at_most: return a <= b ? one : zero;
    case Arithmetic::both: return a == zero ? zero : b == zero ? zero : one;
    default: return a != zero ? one : b != zero ? one : zero;
  }
}

// Leaves the result in `a`. Both are arrays or spans.
template <typename Real, typename Values>
KERNEL_CODE void combine(const Problem& p, Values&& a, Values&& b) {
  if (p.arithmetic == Arithmetic::gradient) return activate_backward<Real>(p.activation, b, a);
  const auto* other = &b[0];
  if (p.arithmetic == Arithmetic::add) {
    UNROLL_ON_GPU for (auto& value : a) value += *other++;
  } else if (p.arithmetic == Arithmetic::multiply) {
    UNROLL_ON_GPU for (auto& value : a) value *= *other++;
  } else if (p.arithmetic != Arithmetic::copy) {
    UNROLL_ON_GPU for (auto& value : a) value = combine_rarely<Real>(p, value, *other++);
    return;
  }
  activate<Real>(p.activation, a);
}

}  // namespace torch_ext::elementwise
