#include <bit>
#include <optional>

#include "common/mixed_dtypes.h"
#include "layer_norm/problem.h"

namespace torch_ext::layer_norm {
namespace {

// It does not depend on the number of threads, and so neither do the sums.
Plan cpu_plan(const Problem& p) {
  constexpr int64_t kTaskElements = 1 << 15, kMostTasks = 256, kFewestRows = 8;
  const int64_t rows = std::max(kTaskElements / p.width, kFewestRows);
  return {.blocks = int(std::min(ceil_div(p.row_count(), rows), kMostTasks))};
}

// The team that leaves the fewest threads idle. It is a power of two, or else whole warps.
std::optional<Plan> rows_plan(const Problem& p, int wide, const DeviceLimits& limits) {
  constexpr int kUsualThreads = 256, kForwardThreads = 1024, kBackwardThreads = 512;
  Plan plan{.kernel = Plan::rows, .vector = p.width % wide == 0 ? wide : 1};
  for (int items = fewest_items(plan.vector); items <= most_items(plan.vector); ++items) {
    const unsigned needed = ceil_div(p.width / plan.vector, items);
    const int team = needed <= 32 ? std::bit_ceil(needed) : round_up(needed, 32);
    if (team > kMostRowThreads || (plan.items && team * items > plan.team * plan.items)) continue;
    plan.items = items, plan.team = team;
  }
  if (!plan.items) return std::nullopt;

  const int elements = plan.items * plan.vector, table = plan.team * elements * sizeof(float);
  const int element = size_of(p.input_dtype) + p.backward * size_of(p.output_dtype);
  const int slots = 2 * plan.team * (elements * element + p.backward * 2 * sizeof(float));
  const auto bytes_for = [&](int teams) {
    return kRowMeetingBytes + (p.backward ? std::max(table + teams * slots, 2 * teams * table)
                                          : 2 * table + teams * slots);
  };

  // A block's tables and partial sums are as long as a row, so long rows take fewer blocks.
  plan.teams = std::max((plan.team > 32 ? kMostRowThreads : kUsualThreads) / plan.team, 1);
  while (plan.teams && bytes_for(plan.teams) > limits.shared_per_block) --plan.teams;
  if (!plan.teams) return std::nullopt;
  plan.shared_bytes = bytes_for(plan.teams);
  const int threads = plan.team * plan.teams;
  const int most = (p.backward ? kBackwardThreads : kForwardThreads) / threads;
  plan.blocks = even_part(ceil_div(p.row_count(), plan.teams),
                          limits.resident_blocks(plan.shared_bytes, most));
  return plan;
}

Plan strided_plan(const Problem& p, int wide, const DeviceLimits& limits) {
  constexpr int kKeptBytes = 48 * 1024, kSumBytes = 16 * 1024, kFewestItems = 4;
  const int scalar = size_of(accumulator_of(p.input_dtype));
  Plan plan{.kernel = Plan::strided, .vector = p.inner % wide == 0 ? wide : 1};
  const int item_bytes =
      plan.vector * (size_of(p.input_dtype) + p.backward * size_of(p.output_dtype));

  // Teams lie side by side along memory. There are fewer if that lets a tile stay on chip.
  const int fewest_teams = p.inner == 1 ? 1 : plan.vector > 1 ? 8 : 16;
  for (plan.teams = 32; plan.teams > fewest_teams; plan.teams /= 2) {
    const bool fits = int64_t(p.width) * plan.teams * item_bytes <= kKeptBytes;
    if (p.inner == 1 ? p.width <= kFewestItems * kStridedThreads / plan.teams : fits) break;
  }
  plan.team = kStridedThreads / plan.teams;
  plan.items = std::min(ceil_div(p.width, plan.team), kKeptBytes / kStridedThreads / item_bytes);
  plan.sums_on_chip = p.backward && 2 * int64_t(p.width) * scalar <= kSumBytes;
  plan.shared_bytes = strided_meeting_bytes(plan.vector, scalar) +
                      plan.items * kStridedThreads * item_bytes +
                      (plan.sums_on_chip ? 2 * p.width * scalar : 0);

  // The partial sums of very wide rows must not dwarf the tensors.
  const int64_t tiles = ceil_div(p.row_count(), plan.teams * plan.vector);
  const int resident = limits.resident_blocks(plan.shared_bytes, 4 - p.backward);
  const int64_t most = p.backward && !plan.sums_on_chip ? ceil_div(p.row_count(), 4) : resident;
  plan.blocks = even_part(tiles, std::min<int64_t>(resident, most));
  return plan;
}

}  // namespace

Plan make_plan(const Problem& p, const DeviceLimits& limits) {
  if (p.row_count() == 0 || p.width == 0) return {};
  if (!limits.is_gpu()) return cpu_plan(p);
  const int widest = std::max(size_of(p.input_dtype), size_of(p.output_dtype));
  const auto plan =
      p.inner == 1 && widest < 8 ? rows_plan(p, vector_of(widest), limits) : std::nullopt;
  return plan ? *plan : strided_plan(p, vector_of(widest), limits);
}

}  // namespace torch_ext::layer_norm
