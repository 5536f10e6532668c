#include <numeric>

#include "common/host/ranking.h"
#include "common/host/switches.h"
#include "group_norm/problem.h"

namespace torch_ext::group_norm {
namespace {

// A cost of 1 is an item for every thread that the GPU holds, from memory in both passes.
TORCH_EXT_COST("group_norm", kJoinedSetUp, 7);
TORCH_EXT_COST("group_norm", kSeparateSetUp, 16);
TORCH_EXT_COST("group_norm", kWaveOfGroups, 0.5);   // between separate passes, a block each
TORCH_EXT_COST("group_norm", kJoinedElement, 1.3);  // where an item is not a whole vector
TORCH_EXT_COST("group_norm", kFromL2, 0.7);
TORCH_EXT_COST("group_norm", kL2Bytes, 24e6);

}  // namespace

// Joined passes save two launches and read again from L2, but have few blocks unless there are many
// groups.
void make_plan(Problem& p, const DeviceLimits& limits) {
  constexpr int kMostWidth = 64, kFewestColumns = 16, kMostCachedElements = 1 << 18;
  p.tiling = make_tiling(p, p.dtype, limits);
  const int vector = p.tiling.vector, lanes = p.channels_last ? vector : 1;
  if (!p.result || p.running_mean || is_on(Switch::no_small_kernels)) return;
  if (!limits.is_gpu()) {
    p.is_joined = !p.channels_last && int64_t(p.group_size) * p.plane <= kMostCachedElements;
    return;
  }
  if (p.dtype == DType::float64 || (p.channels_last && vector == 1)) return;

  const int items = p.plane / (vector / lanes), columns = p.channels / lanes;
  const int64_t resident = 2 * limits.multiprocessors,
                all_threads = resident * passes::kMostThreads;
  const auto cost_of = [&](double own_items, int64_t threads) {
    const double bytes = own_items * threads * vector * size_of(p.dtype) * (1 + p.backward);
    return own_items * (bytes <= kL2Bytes ? kFromL2.value : 1);
  };
  struct Candidate {
    bool is_joined;
    decltype(p.tiling) tiling;
  };
  Ranking<Candidate> best;
  best.consider({false, p.tiling}, 0,
                cost_of(double(p.batch) * columns * items / all_threads, all_threads) +
                    kSeparateSetUp + kWaveOfGroups * p.group_count() / resident);
  const double item = vector == 1 ? kJoinedElement.value : 1;
  const int64_t unit = std::lcm<int64_t>(p.group_size, lanes) / lanes;
  for (int64_t width = unit; width <= std::min(columns, kMostWidth); width += unit) {
    // Short stretches of each pixel are slow to fetch.
    if (p.channels_last && width < std::min(columns, kFewestColumns)) continue;
    const int groups = ceil_div(columns, width), rows = passes::kMostThreads / width / 2 * 2;
    const int64_t blocks = int64_t(p.batch) * groups;
    const double own = cost_of(ceil_div(items, rows), std::min(blocks, resident) * width * rows);
    best.consider({true, {vector, int(width), rows, groups}}, width,
                  ceil_div(blocks, resident) * (own * item + kJoinedSetUp));
  }
  const Candidate chosen = best.chosen();
  p.is_joined = chosen.is_joined, p.tiling = chosen.tiling;
}

}  // namespace torch_ext::group_norm
