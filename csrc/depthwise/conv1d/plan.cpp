// Plans for sequences that are runs of memory.
#include <climits>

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
