// What finishes a convolution's sums for a norm. Include after numeric.cuh or simd.h.
#pragma once

#include "common/norm/moments.h"
#include "depthwise/plan.h"

namespace torch_ext::depthwise {

inline MomentsTask moments_task(const Problem& p, const Schedule& plan) {
  const double inputs = double(p.batch) * p.h.input * p.w.input;
  return {p.norms.partials, p.norms.moments, plan.partials, p.channels, p.backward ? inputs : 0};
}

}  // namespace torch_ext::depthwise
