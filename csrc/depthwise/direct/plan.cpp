// Plans for the kernels that read their taps straight from global memory.
#include <bit>
#include <climits>

#include "common/host/switches.h"
#include "depthwise/direct/tiling.h"
#include "depthwise/stride1.h"
#include "depthwise/walk/plan.h"

namespace torch_ext::depthwise {
namespace {

constexpr int kStride1Waves = 3;
constexpr int kTallestBand = 32;

// Up to these numbers of results, and of their taps, staging costs more to set up than it saves.
constexpr double kSmallForward = 320e3, kSmallBackward = 220e3, kSmallProducts = 5e6;

// Up to these numbers of products in a plane, the generic kernel takes a filter of one row faster
// than tiles do. Its backward also needs enough images to share each sum among threads.
constexpr double kTinyPlaneForward = 1200, kTinyPlaneBackward = 500;
constexpr int kFewestTinyPlanes = 32;

constexpr int kBusyThreads = 512;  // on a multiprocessor: more only add to the sums

// On a multiprocessor, as far as its registers go.
int resident_point_threads(int filter) { return filter == 3 ? 1024 : filter == 5 ? 512 : 256; }

void group_channels(SquarePlan& plan, const Problem& p, unsigned lanes) {
  plan.channels = p.input.c == 1 ? std::min(lanes, std::bit_ceil(unsigned(p.channels))) : 1;
  plan.channel_groups = ceil_div(p.channels, plan.channels);
}

// Once the GPU is full, a thread takes more points the wider the filter is, to repay loading it.
void tile_for_occupancy(SquarePlan& plan, const Problem& p, int points,
                        const DeviceLimits& limits) {
  const int filter = p.h.filter;
  group_channels(plan, p, filter == 3 || !plan.is_small ? 16 : 8);
  const int64_t all = round_up(int64_t(points) * plan.channels, 32);
  const bool fills =
      all * plan.channel_groups > resident_point_threads(filter) * limits.multiprocessors;
  const int64_t wanted = fills ? ceil_div(all, filter / 2) : all;
  plan.threads = std::min<int64_t>({round_up(wanted, 32), most_point_threads(filter), 256});
  const auto resident = [&] {
    return resident_point_threads(filter) / plan.threads * limits.multiprocessors;
  };
  if (plan.channel_groups > resident() && plan.threads > 128) plan.threads = 128;
  plan.splits = std::min<int64_t>({ceil_div(wanted, plan.threads),
                                   std::max(resident() / plan.channel_groups, 1),
                                   most_splits(partial_bytes(p))});
}

// Narrow groups and large blocks leave each group so few blocks that one cluster holds them. That
// saves the launch that adds up partial sums. A group gets more blocks at over two points a thread.
void tile_for_clusters(SquarePlan& plan, const Problem& p, int points, const DeviceLimits& limits) {
  const int busy =
      std::min(kBusyThreads, resident_point_threads(p.h.filter)) * limits.multiprocessors;
  const bool leaves_gpu_idle =
      p.channels < 4.5 * limits.multiprocessors && points <= 256 && p.h.filter <= 5;
  group_channels(plan, p, leaves_gpu_idle ? 4 : 8);
  plan.threads = std::clamp<int>(std::bit_ceil(unsigned(points * plan.channels)), 32,
                                 most_point_threads(p.h.filter));
  while (plan.threads > 32 && plan.channel_groups * plan.threads > busy) plan.threads /= 2;
  const int wanted = ceil_div(points * plan.channels, 2);
  plan.splits = 1;
  while (plan.splits * plan.threads < wanted &&
         2 * plan.splits * plan.channel_groups * plan.threads <= busy &&
         (plan.splits < kLargestCluster || 4 * plan.splits * plan.threads < wanted)) {
    plan.splits *= 2;
  }
}

SquarePlan tile_square(const Problem& p, const DeviceLimits& limits) {
  const int filter = p.h.filter;
  const auto fits = [&](const Axis& axis) {
    return axis.filter == filter && axis.stride <= 2 && axis.dilation == 1;
  };
  const auto points_of = [&](int height, int width) { return double(p.batch) * height * width; };
  const double inputs = points_of(p.h.input, p.w.input),
               outputs = points_of(p.h.output, p.w.output);
  const double reach = double(p.source().h) * std::max(p.h.input, p.h.output) +
                       double(p.source().w) * std::max(p.w.input, p.w.output);
  if (filter < 3 || filter > 9 || filter % 2 == 0 || !fits(p.h) || !fits(p.w) ||
      p.multiplier != 1 || p.dtype == DType::float64 || p.batch == 0 ||
      std::max({inputs, outputs, reach}) >= 1 << 30) {
    return {};
  }

  SquarePlan plan{{.kernel = Kernel::direct_square, .stages = 1}};
  plan.inputs = {int(inputs), Divisor(p.h.input), Divisor(p.w.input)};
  plan.outputs = {int(outputs), Divisor(p.h.output), Divisor(p.w.output)};
  const int points = p.backward ? inputs : outputs;
  const double elements = double(points) * p.channels;
  plan.is_small = elements <= (p.backward ? kSmallBackward : kSmallForward) &&
                  elements * p.taps() <= kSmallProducts;
  const bool clusters = plan.is_small && p.needs_parameter_gradients();
  (clusters ? tile_for_clusters : tile_for_occupancy)(plan, p, points, limits);
  plan.is_clustered = plan.splits <= (clusters ? limits.largest_cluster : 1);
  plan.partials = plan.is_clustered ? 0 : plan.splits;
  plan.blocks = int64_t(plan.channel_groups) * plan.splits;
  plan.shared_bytes = filter_bytes(plan.channels, filter) * (1 + p.backward * plan.threads / 32);
  return plan.shared_bytes <= limits.shared_per_block ? plan : SquarePlan{};
}

}  // namespace

Plan plan_small_problem(const Problem& p, const DeviceLimits& limits, int64_t) {
  const SquarePlan plan = tile_square(p, limits);
  return plan.is_small && !is_on(Switch::no_small_kernels) ? Plan(plan) : Plan();
}

Plan plan_direct_walk(const Problem& p, const DeviceLimits& limits, int64_t) {
  const auto fits = [](const View& view) { return view.w < 1 << 28; };
  if (!has_tuned_filter(p) || size_of(p.dtype) != 2 || !has_adjacent_channels(p) ||
      !all_images(p, fits)) {
    return {};
  }
  const Walk walk(WalkKey::of(p, limits, 0));
  const int strips = ceil_div(walk.width, kWalkInputs / walk.stride);
  if (double(p.batch) * strips * walk.height >= 1 << 30) return {};
  WalkPlan plan{{.kernel = Kernel::direct_walk, .threads = kWalkThreads, .stages = 1},
                walk.source,
                walk.target,
                walk.height};
  plan.channels = even_part(p.channels, kWalkThreads / 2);
  plan.channel_groups = ceil_div(p.channels, plan.channels);
  plan.shared_bytes = p.backward * kWalkThreads * parked_pitch(1, walk.filter) * 4;

  // One wave of blocks, with the height of band that leaves each the fewest steps.
  const int resident = (walk.filter == 3   ? (p.backward ? 4 : 7)
                        : walk.filter == 5 ? 4 - p.backward
                                           : 3 - p.backward) *
                       limits.multiprocessors;
  const int64_t most =
      std::min<int64_t>(std::max(resident / plan.channel_groups, 1), most_splits(partial_bytes(p)));
  int64_t fewest = INT64_MAX;
  for (int rows = 1; rows <= std::min(walk.height, kTallestBand); ++rows) {
    const int bands = ceil_div(walk.height, rows), items = p.batch * bands * strips;
    const int blocks = ceil_div(items, kWalkThreads / plan.channels),
              turns = ceil_div(blocks, most);
    if (const int64_t steps = int64_t(turns) * (rows + walk.lead_in + 1); steps < fewest) {
      fewest = steps, plan.rows = rows, plan.items = items, plan.splits = ceil_div(blocks, turns);
    }
  }
  plan.strips = Divisor(strips), plan.bands = Divisor(ceil_div(walk.height, plan.rows));
  plan.partials = plan.splits, plan.blocks = int64_t(plan.channel_groups) * plan.splits;
  return Plan(plan);
}

// Wider filters at stride 1 have faster kernels, unless a norm must be folded.
Plan plan_direct_square(const Problem& p, const DeviceLimits& limits, int64_t) {
  if (p.h.filter != 3 && p.h.stride * p.w.stride == 1 && !p.norms.after) return {};
  const SquarePlan plan = tile_square(p, limits);
  return plan.stages > 0 ? Plan(plan) : Plan();
}

Plan plan_tiny_planes(const Problem& p, const DeviceLimits& limits, int64_t choice) {
  const double products = double(p.h.output) * p.w.output * p.taps();
  const bool is_tiny = p.backward ? products <= kTinyPlaneBackward && p.batch >= kFewestTinyPlanes
                                  : products <= kTinyPlaneForward;
  const bool suits = is_tiny && p.h.filter == 1 && p.w.filter >= 5 && !has_adjacent_channels(p) &&
                     !is_on(Switch::no_small_kernels);
  return suits ? plan_generic(p, limits, choice) : Plan();
}

Plan plan_stride1(const Problem& given, const DeviceLimits& limits, int64_t) {
  if (!suits_stride1(given)) return {};

  // Threads slide down the columns. Where channels are adjacent, that may be along either axis,
  // and a single row is always made a column.
  const bool along_channels = has_adjacent_channels(given);
  Stride1Plan plan{{.kernel = Kernel::direct_stride1, .threads = kStride1Threads, .stages = 1}};
  plan.is_transposed =
      is_one_row(given) ||
      (along_channels ? given.w.filter > given.h.filter : given.input.h == 1 && given.input.w > 1);
  const Problem p = plan.as_shown(given);
  const int bytes = size_of(p.dtype);
  if (!all_images(p, [&](const View& view) { return view.h < INT_MAX / bytes / p.h.dilation; })) {
    return {};
  }

  Stride1Tiling& tiling = plan.stride1;
  const auto is_paired = [&](const View& view) {
    return view.c == 1 && is_aligned(view.data, 2 * bytes) &&
           (view.n | view.h | view.w | p.channels) % 2 == 0;
  };
  tiling.width = all_images(p, is_paired) ? 2 : 1;
  tiling.taps = p.h.filter <= 4 ? 4 : p.h.filter <= 8 ? 8 : 16;
  tiling.lanes =
      along_channels ? std::min(32u, std::bit_ceil(unsigned(p.channels / tiling.width))) : 1;
  const auto filter_bytes = [&] {
    return int64_t(tiling.lanes) * tiling.width * (p.taps() + 1) * 4;
  };
  while (tiling.lanes > 4 && filter_bytes() > 48 * 1024) tiling.lanes /= 2;
  if (filter_bytes() > limits.shared_per_block) return {};
  plan.shared_bytes = filter_bytes();
  plan.channels = tiling.lanes * tiling.width;
  plan.channel_groups = ceil_div(p.channels, plan.channels);

  const auto extent = [&](const Axis& axis) {
    return p.backward ? std::max(axis.input, axis.output) : axis.output;
  };
  const int phases = std::min(p.h.dilation, extent(p.h));
  const int64_t runs =
      int64_t(phases) * ceil_div(ceil_div(extent(p.h), p.h.dilation), stride1_rows(tiling.width));
  const double items = double(runs) * extent(p.w) * p.batch;
  if (items >= 1 << 30) return {};
  tiling.items = items;
  tiling.columns = Divisor(extent(p.w)), tiling.runs = Divisor(runs),
  tiling.phases = Divisor(phases);
  tiling.dilation = Divisor(p.h.dilation);

  // Each block of the convolution stages its filters, which a few items a thread pay for.
  const int members = kStride1Threads / tiling.lanes;
  const int wanted = ceil_div(kStride1Waves * 6 * limits.multiprocessors, plan.channel_groups);
  plan.splits = ceil_div(tiling.items, members * ceil_div(tiling.items, int64_t(members) * wanted));
  plan.blocks = int64_t(plan.channel_groups) * plan.splits;

  tiling.tasks = ceil_div(p.h.filter, tiling.taps) * p.w.filter;
  const int64_t warps = int64_t(plan.channel_groups) * tiling.tasks;
  plan.partials = std::min({ceil_div(kStride1Waves * 16 * limits.multiprocessors, warps),
                            most_splits(partial_bytes(p)),
                            int64_t(ceil_div(tiling.items, 4 * 32 / tiling.lanes))});
  return Plan(plan);
}

Plan plan_generic(const Problem& p, const DeviceLimits& limits, int64_t) {
  Schedule plan{.kernel = Kernel::direct_generic, .threads = kGenericThreads};
  if (!p.needs_parameter_gradients()) return Plan(plan);

  // Threads lie along whichever of channels and columns is adjacent in memory.
  const bool along_channels = p.input.c < p.input.w;
  plan.channels = along_channels ? std::min(32u, std::bit_ceil(unsigned(p.out_channels()))) : 1;
  plan.channel_groups = ceil_div(p.out_channels(), plan.channels);
  const int64_t blocks = int64_t(plan.channel_groups) * ceil_div(p.taps() + 1, kGenericSums);
  plan.splits = plan.partials =
      std::min({ceil_div(16 * limits.multiprocessors, blocks), most_splits(partial_bytes(p)),
                ceil_div(generic_positions(p), 2 * kGenericThreads / plan.channels)});
  plan.blocks = blocks * plan.splits;
  plan.shared_bytes = kGenericThreads * kGenericSums * size_of(accumulator_of(p.dtype));
  return Plan(plan);
}

}  // namespace torch_ext::depthwise
