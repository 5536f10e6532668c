#include "depthwise3d/plan.h"

#include <cmath>

#include "common/host/memo.h"

namespace torch_ext::depthwise3d {
namespace {

constexpr int kMostBlockChannels = 64;
constexpr int64_t kMostPartialSums = 4 << 20;

struct Key {
  Tile tile;
  int batch, channels, depth, rows, columns;  // the last two in tiles
  int multiprocessors;

  auto operator<=>(const Key&) const = default;
};

// Every block takes as long as any other, so what counts is how well their waves fill the GPU.
Walk search(const Key& key) {
  constexpr int kMostSegments = 16, kMostWaves = 8, kSetUpPlanes = 2, kBlockPlanes = 4;
  const Tile& tile = key.tile;
  const int64_t resident = key.multiprocessors * tile.resident_blocks();
  const int unit = tile.is_backward() ? tile.depth_stride : 1;  // planes that a step finishes
  const int steps = ceil_div(key.depth, unit), halo = (tile.filter - 1) / tile.depth_stride;
  Walk best{};
  double least = INFINITY;
  for (int wanted = 1; wanted <= std::min(steps, kMostSegments); ++wanted) {
    const int own_steps = ceil_div(steps, wanted), segments = ceil_div(steps, own_steps);
    Walk walk{.tile = tile,
              .segment = own_steps * unit,
              .digits = {Divisor(key.columns), Divisor(key.rows), Divisor(segments)},
              .items = int64_t(key.batch) * segments * key.rows * key.columns};
    const int64_t room = tile.is_last() ? kWalkThreads : kWalkThreads / walk.items;
    walk.groups = ceil_div(key.channels, std::clamp<int64_t>(room, 1, kMostBlockChannels));
    if (tile.is_last() && key.channels % 32 == 0 && walk.items >= kWalkThreads / 32) {
      walk.groups = key.channels / 32;  // more neighbouring tiles then share their sources in L1
    }
    walk.width = ceil_div(key.channels, walk.groups);
    walk.members = kWalkThreads / walk.width;
    const int64_t batches = ceil_div(walk.items, walk.members);
    for (int waves = 1; waves <= kMostWaves; ++waves) {
      const int64_t rounds =
          ceil_div(batches, std::max<int64_t>(waves * resident / walk.groups, 1));
      walk.slots = ceil_div(batches, rounds);
      const int item_steps = own_steps + (segments > 1 ? halo : 0) + kSetUpPlanes;
      const double cost = ceil_div(int64_t(walk.slots) * walk.groups, resident) *
                          double(rounds * item_steps + kBlockPlanes);
      if (cost < least) least = cost, best = walk;
    }
  }
  return best;
}

bool suits_walk(const Problem& p) {
  const int filter = p.w.filter;
  const auto is_plain = [&](const Axis& axis) {
    const int64_t after = int64_t(axis.output - 1) * axis.stride + filter - axis.pad - axis.input;
    return axis.filter == filter && axis.dilation == 1 && axis.pad <= filter / 2 &&
           after <= filter / 2;
  };
  const bool has_short_rows = std::max(p.sources.h, p.targets.h) < 1 << 26;
  return (filter == 3 || filter == 5) && is_plain(p.d) && is_plain(p.h) && is_plain(p.w) &&
         p.h.stride == p.w.stride && p.w.stride <= 2 && p.d.stride <= p.w.stride &&
         p.multiplier == 1 && p.dtype != DType::float64 && has_short_rows;
}

Plan plan_walks(const Problem& p, const DeviceLimits& limits) {
  Plan plan{.name = "volume_walk"};
  const bool has_pairs =
      size_of(p.dtype) == 2 && p.w.stride == 1 && p.w.input % 2 == 0 && p.w.output == p.w.input;
  const Order order = p.channels_last ? Order::channels : has_pairs ? Order::pairs : Order::columns;
  const auto add = [&](Job job) {
    const Tile tile{p.w.filter, p.d.stride, p.w.stride, job, order};
    const Walk& walk = plan.walks.emplace_back(memoized<search>(Key{
        tile, p.batch, p.channels, p.targets.depth, tile.rows().tiles(p.targets.height, p.h.pad),
        tile.columns().tiles(p.targets.width, p.w.pad), limits.multiprocessors}));
    if (tile.correlates() && p.input) plan.slots = walk.slots;
  };
  if (!p.backward) {
    add(Job::output);
  } else if (p.w.filter == 3) {
    add(Job::both_gradients);
  } else {
    if (p.target) add(Job::input_gradient);
    if (p.input) add(Job::weight_gradient);
  }
  return plan;
}

}  // namespace

Plan make_plan(const Problem& p, const DeviceLimits& limits) {
  if (limits.is_gpu() && suits_walk(p)) return plan_walks(p, limits);

  // A slot takes some rows of the output's gradient. On a CPU their number does not depend on the
  // threads, and so neither do the sums.
  constexpr int kThreadsToFill = 4096, kCpuTasks = 64, kCpuChannels = 16;
  const int64_t wanted =
      limits.is_gpu() ? ceil_div(int64_t(kThreadsToFill) * limits.multiprocessors, p.slot_size())
                      : ceil_div(kCpuTasks, ceil_div(p.out_channels(), kCpuChannels));
  const int64_t shares =
      limits.is_gpu() ? int64_t(p.d.output) * p.h.output : ceil_div(p.h.output, kCpuBandRows);
  const int64_t most = std::max<int64_t>(kMostPartialSums / p.slot_size(), 1);
  return {.slots = p.input ? int(std::min({wanted, p.batch * shares, most})) : 0,
          .name = limits.is_gpu() ? "volume_generic" : "cpu"};
}

}  // namespace torch_ext::depthwise3d
