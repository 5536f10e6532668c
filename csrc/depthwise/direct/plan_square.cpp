// The plan of the kernel that reads square filters' taps straight from global memory.
#include <array>
#include <bit>

#include "depthwise/plan.h"

namespace torch_ext::depthwise {
namespace {

// Up to these numbers of results, and of their taps, staging costs more to set up than it saves.
constexpr double kSmallForward = 320e3, kSmallBackward = 220e3, kSmallProducts = 5e6;

constexpr int kBusyThreads = 512;  // on a multiprocessor: more only add to the sums

// On a multiprocessor, as far as its registers go.
int resident_point_threads(int filter) { return filter == 3 ? 1024 : filter == 5 ? 512 : 256; }

void group_channels(Plan& plan, const Problem& p, unsigned lanes) {
  plan.channels = p.input.c == 1 ? std::min(lanes, std::bit_ceil(unsigned(p.channels))) : 1;
  plan.channel_groups = ceil_div(p.channels, plan.channels);
}

// Once the GPU is full, a thread takes more points the wider the filter is, to repay loading it.
void tile_for_occupancy(Plan& plan, const Problem& p, int points, const DeviceLimits& limits) {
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
  plan.splits =
      std::min<int64_t>({ceil_div(wanted, plan.threads),
                         std::max(resident() / plan.channel_groups, 1), most_splits(p, 1)});
}

// Narrow groups and large blocks leave each group so few blocks that one cluster holds them. That
// saves the launch that adds up partial sums. A group gets more blocks at over two points a thread.
void tile_for_clusters(Plan& plan, const Problem& p, int points, const DeviceLimits& limits) {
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

}  // namespace

Plan plan_direct_square(const Problem& p, const DeviceLimits& limits) {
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

  Plan plan{.kernel = Kernel::direct_square, .stages = 1};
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
  return plan.shared_bytes <= limits.shared_per_block ? plan : Plan{};
}

}  // namespace torch_ext::depthwise
