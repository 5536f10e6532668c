// Plans for sequences that are runs of memory.
#include <climits>

#include "depthwise/conv1d/causal.h"
#include "depthwise/conv1d/tiling.h"
#include "depthwise/stride1.h"

namespace torch_ext::depthwise {
namespace {

constexpr int kShortestLine = 160;
constexpr int kTilesPerWarp = 8;
constexpr int kFewestMmaLineTaps = 5;

bool suits_conv1d(const Problem& p) {
  return is_one_row(p) && p.w.dilation == 1 && p.w.filter <= kMostLineTaps &&
         p.w.pad < p.w.filter && p.w.input >= kShortestLine &&
         all_images(p, [](const View& view) { return view.w == 1; });
}

}  // namespace

Plan plan_causal(const Problem& p, const DeviceLimits& limits, int64_t) {
  const bool is_causal = p.w.dilation == 1 && p.w.pad == p.w.filter - 1 && p.w.output >= p.w.input;
  const bool knows_activation = !p.activation || p.activation.kind == Activation::silu;
  if (!suits_stride1(p) || !is_one_row(p) || p.h.pad || !is_causal || !knows_activation) return {};
  const causal::Problem own = as_causal(p);
  CausalPlan plan{
      {.kernel = Kernel::conv1d_causal, .threads = causal::kThreads, .stages = 1, .channels = 1},
      causal::make_plan(own, limits)};

  // The other families do better with what is not aligned.
  const int64_t partials = int64_t(p.batch) * plan.own.segments;
  if (plan.own.vector == 1 || partials > most_splits(partial_bytes(p))) return {};
  plan.splits = plan.partials = partials, plan.blocks = ceil_div(plan.own.threads, plan.threads);
  return Plan(plan);
}

Plan plan_conv1d(const Problem& p, const DeviceLimits& limits, int64_t) {
  if (!suits_stride1(p) || !suits_conv1d(p)) return {};
  const int bytes = size_of(p.dtype), halo = p.w.filter - 1;
  // In backward the tiles own the inputs, and also the outputs, for the bias gradient.
  const int positions = p.backward ? std::max(p.w.input, p.w.output + halo - p.w.pad) : p.w.output;
  const auto keeps_skew = [&](const View& view) { return p.batch == 1 || view.n % 8 == 0; };
  const bool mma = bytes == 2 && p.w.filter >= kFewestMmaLineTaps && all_images(p, keeps_skew) &&
                   !(p.backward && p.activation);
  const int tiles =
      ceil_div(positions, mma ? kLongestMmaTile : 32 * line_columns(bytes) - p.backward * halo);
  const int64_t all = int64_t(p.batch) * tiles;
  if (all >= INT_MAX) return {};

  Conv1dPlan plan{{.kernel = mma ? Kernel::conv1d_mma : Kernel::conv1d_fma,
                   .threads = kLineThreads,
                   .stages = kLineStages,
                   .channels = 1}};
  plan.lines = {Divisor(tiles), round_up(ceil_div(positions, tiles), mma ? 8 : 1)};
  plan.shared_bytes = kLineThreads / 32 * line_warp_bytes(bytes, p.backward);
  const int64_t filling = ceil_div(32 * limits.multiprocessors, p.channels);
  plan.splits = plan.partials =
      std::min({std::max(all / kTilesPerWarp, filling), all, most_splits(partial_bytes(p))});
  plan.blocks = ceil_div(int64_t(p.channels) * plan.splits, kLineThreads / 32);
  return Plan(plan);
}

}  // namespace torch_ext::depthwise
