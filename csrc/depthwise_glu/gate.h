// The gate and its derivative, for GPU scalars and CPU vectors. Include after numeric.cuh or
// simd.h.
#pragma once

#include "common/activation.h"

namespace torch_ext::depthwise_glu {

// Leaves the result in `values`.
template <typename Scalar, bool kRough = false, typename V, int kCount>
KERNEL_CODE void apply_gate(const Activation& gate, V (&values)[kCount], V (&gates)[kCount]) {
  activate<Scalar, kRough>(gate, gates);
  UNROLL for (int i = 0; i < kCount; ++i) values[i] *= gates[i];
}

// Replaces the values and the gates by their gradients.
template <typename Scalar, bool kRough = false, typename V, int kCount>
KERNEL_CODE void differentiate_gate(const Activation& gate, V (&values)[kCount], V (&gates)[kCount],
                                    const V (&gradients)[kCount]) {
  V of_gates[kCount];
  UNROLL for (int i = 0; i < kCount; ++i) of_gates[i] = gradients[i] * values[i];
  activate_backward<Scalar, kRough>(gate, gates, of_gates);
  activate<Scalar, kRough>(gate, gates);
  UNROLL for (int i = 0; i < kCount; ++i) {
    values[i] = gradients[i] * gates[i], gates[i] = of_gates[i];
  }
}

}  // namespace torch_ext::depthwise_glu
