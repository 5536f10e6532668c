// What the CPU and the GPU share, on vectors and on scalars. Include after numeric.cuh or simd.h.
#pragma once

#include "layer_norm/problem.h"

namespace torch_ext::layer_norm {

// The second pass over a row sums its distances from the first pass's mean, and their squares. The
// distances' mean is what that one lacks, and makes a constant row exactly constant.
template <typename V>
struct Spread {
  V correction, variance;

  template <typename Scalar>
  KERNEL_CODE Spread(const Problem& p, V sum, V squares, Scalar inverse_width) {
    correction = p.centres ? sum * inverse_width : V{};
    variance = squares * inverse_width - correction * correction;
    variance = (variance < V{} ? V{} : variance) + Scalar(p.eps);
  }
};

// With z the normalised input and h = g * weight, the input's gradient is
// (h - mean(h) - z * mean(h * z)) * invstd.
template <typename V>
struct RowGradient {
  V scale, slope, offset;

  template <typename Scalar>
  KERNEL_CODE static RowGradient from(const Problem& p, V invstd, V sum_h, V sum_hz,
                                      Scalar inverse_width) {
    const V share = -invstd * inverse_width;
    return {invstd, share * sum_hz, p.centres ? share * sum_h : V{}};
  }

  KERNEL_CODE V operator()(V h, V z) const { return h * scale + (z * slope + offset); }
};

}  // namespace torch_ext::layer_norm
