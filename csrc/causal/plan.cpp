#include <algorithm>
#include <array>
#include <bit>

#include "causal/problem.h"

namespace torch_ext::causal {
namespace {

// Whether every sequence can move in vectors along the axis with this stride.
bool has_vectors(const Problem& p, int64_t View::* along, int64_t View::* across, int vector) {
  return std::ranges::all_of(std::array{p.input, p.gradient, p.result}, [&](const View& view) {
    const bool is_even = view.*across % vector == 0 && (p.batch == 1 || view.n % vector == 0);
    return !view || (view.*along == 1 && view.h <= INT_MAX && is_even &&
                     is_aligned(view.data, vector * size_of(p.dtype)));
  });
}

// Cuts sequences so that the last wave of threads is nearly full. A segment is whole steps, and
// costs `overhead` more. Forward has no sums to write, and gains from segments that stay short.
void cut(Plan& plan, const Problem& p, int64_t threads, int64_t resident, int step, int overhead,
         int most_segments) {
  constexpr int kMostWaves = 4, kForwardShare = 4;
  const int steps = ceil_div(p.outputs, step);
  const int most = std::clamp(steps / (2 * overhead), 1, most_segments);
  int64_t best = INT64_MAX;
  for (int waves = 1; waves <= kMostWaves; ++waves) {
    int own = ceil_div(steps, std::clamp<int64_t>(waves * resident / threads, 1, most));
    if (!p.backward) own = std::min(own, kForwardShare * overhead);
    const int segments = ceil_div(steps, own);
    const int64_t cost = ceil_div(threads * segments, resident) * (own + overhead);
    if (cost < best) best = cost, plan.span = own * step, plan.segments = segments;
  }
  plan.threads = threads * plan.segments;
}

Plan short_plan(const Problem& p, const DeviceLimits& limits, int most_segments) {
  const int64_t lines = int64_t(p.batch) * p.channels, all = limits.multiprocessors * kThreads;
  Plan plan;
  if (p.channels > 1 && (p.input.c < p.input.h || p.length == 1)) {
    plan.kernel = Plan::along_channels;
    if (p.channels % kGroup == 0 && has_vectors(p, &View::c, &View::h, kGroup))
      plan.vector = kGroup;
    cut(plan, p, lines / plan.vector, all * (p.backward ? 4 : 5), kGroup, 4, most_segments);
    return plan;
  }
  const int tokens = tokens_of(size_of(p.dtype));
  const bool is_whole = p.length % tokens == 0 && p.outputs % tokens == 0;
  plan.kernel = Plan::along_tokens;
  if (is_whole && has_vectors(p, &View::h, &View::c, tokens)) plan.vector = tokens;
  plan.lanes = std::clamp<int>(std::bit_ceil<unsigned>(ceil_div(p.outputs, 2 * tokens)),
                               kFewestLanes, p.backward ? 16 : 32);
  cut(plan, p, lines * plan.lanes, all * (p.backward ? 6 : 8), plan.lanes * tokens, 2,
      most_segments);
  return plan;
}

}  // namespace

Plan make_plan(const Problem& p, const DeviceLimits& limits, int most_segments) {
  constexpr int kGeneralSpan = 256;
  const bool is_short = p.width <= kShortTaps && p.dtype != DType::float64;
  if (limits.is_gpu() && is_short && p.batch && p.channels && p.outputs) {
    const Plan plan = short_plan(p, limits, most_segments);
    if (plan.threads < INT_MAX) return plan;
  }
  return {.span = kGeneralSpan, .segments = ceil_div(p.outputs, kGeneralSpan)};
}

int64_t workspace_bytes(const Problem& p) {
  if (p.plan.kernel != Plan::general) return p.sequences ? int64_t(p.batch) * p.mask_pitch() : 0;
  return p.backward * int64_t(p.batch) * p.channels * p.outputs * size_of(accumulator_of(p.dtype));
}

}  // namespace torch_ext::causal
