// What the CPU's pooling kernels share.
#pragma once

#include <algorithm>

#include "avg_pool/plan.h"
#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"

namespace torch_ext::avg_pool {

// For any problem.
void pool_in_panels(const Problem& p);

// A stretch of an axis, with the ranges and weights of its targets worked out.
template <typename Real>
class Stretch {
 public:
  void cover(const Axis& axis, Range of_targets, Real scale) {
    if (of_targets.begin == targets.begin && of_targets.end == targets.end) return;
    targets = of_targets;
    sources = {axis.range(targets.begin).begin, axis.range(targets.end - 1).end};
    ranges.clear(), target_weights.clear(), source_weights.clear();
    for (int t = targets.begin; t < targets.end; ++t) {
      const Range range = axis.range(t);
      ranges.push_back({range.begin - sources.begin, range.end - sources.begin});
      target_weights.push_back(scale * axis.target_weight<Real>(t));
    }
    for (int s = sources.begin; axis.weighs_sources && s < sources.end; ++s) {
      source_weights.push_back(axis.source_weight<Real>(s));
    }
  }

  Range targets{}, sources{};
  std::vector<Range> ranges;  // from the stretch's first source
  std::vector<Real> target_weights, source_weights;
};

// Sums `term(i)` in blocks, so that the rounding error grows slowly with the length.
template <typename V, typename Term>
INLINE V sum_of(Range range, Term term) {
  constexpr int kBlock = 512;
  V total{};
  for (int i = range.begin; i < range.end;) {
    V a{}, b{}, c{}, d{};
    const int end = std::min(i + kBlock, range.end);
    for (; i + 4 <= end; i += 4) a += term(i), b += term(i + 1), c += term(i + 2), d += term(i + 3);
    for (; i < end; ++i) a += term(i);
    total += (a + b) + (c + d);
  }
  return total;
}

// How many targets of an axis a task takes: enough for about `sources` sources, and for several
// windows, so that little is read twice.
inline int targets_a_task(const Axis& axis, int sources) {
  const double step = axis.ranges.step();
  const double wanted = std::max<double>(sources / std::max(step, 1.0), 4 * (axis.overlap() - 1));
  return ceil_div(axis.targets,
                  ceil_div(axis.targets, int(std::clamp<double>(wanted, 1, axis.targets))));
}

inline double work_of(const Problem& p) {
  return double(p.batch) * p.channels *
         (double(p.h.sources) * p.w.sources + double(p.h.targets) * p.w.targets);
}

}  // namespace torch_ext::avg_pool
