// The arithmetic, for GPU scalars and CPU vectors. Include after numeric.cuh or simd.h.
#pragma once

#include "common/activation.h"
#include "elementwise/problem.h"

namespace torch_ext::elementwise {

// Leaves the result in `a`. Both are arrays or spans.
template <typename Real, typename Values>
KERNEL_CODE void combine(const Problem& p, Values&& a, Values&& b) {
  if (p.arithmetic == Arithmetic::gradient) return activate_backward<Real>(p.activation, b, a);
  const auto* other = &b[0];
  if (p.arithmetic == Arithmetic::add) {
    UNROLL_ON_GPU for (auto& value : a) value += *other++;
  } else if (p.arithmetic == Arithmetic::multiply) {
    UNROLL_ON_GPU for (auto& value : a) value *= *other++;
  }
  activate<Real>(p.activation, a);
}

}  // namespace torch_ext::elementwise
