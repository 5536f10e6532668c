// The plan of the kernel that reads square filters' taps straight from global memory.
#include <array>
#include <bit>

#include "depthwise/plan.h"

namespace torch_ext::depthwise {

Plan plan_points(const Problem& p, const DeviceLimits& limits) {
  constexpr int kThreadsAMultiprocessor = 1024;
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

  Plan plan{.kernel = Kernel::points, .stages = 1};
  plan.inputs = {int(inputs), Divisor(p.h.input), Divisor(p.w.input)};
  plan.outputs = {int(outputs), Divisor(p.h.output), Divisor(p.w.output)};
  const int points = p.backward ? inputs : outputs;
  plan.channels = p.input.c == 1 ? std::min(32u, std::bit_ceil(unsigned(p.channels))) : 1;
  plan.channel_groups = ceil_div(p.channels, plan.channels);

  // The wider the filter, the more points a thread needs to repay loading it and adding it up.
  const int64_t lanes = int64_t(ceil_div(points, filter / 2)) * plan.channels;
  plan.threads = std::min<int64_t>(round_up(lanes, 32), kMostPointThreads / (filter > 5 ? 2 : 1));
  const int filling = kThreadsAMultiprocessor * limits.multiprocessors / plan.threads;
  plan.slots = plan.partials =
      std::min<int64_t>({ceil_div(lanes, plan.threads), std::max(filling / plan.channel_groups, 1),
                         most_slots(p, 1)});
  plan.blocks = int64_t(plan.channel_groups) * plan.slots;
  plan.shared_bytes = filter_bytes(plan.channels, filter) * (1 + p.backward * plan.threads / 32);
  return plan.shared_bytes <= limits.shared_per_block ? plan : Plan{};
}

}  // namespace torch_ext::depthwise
