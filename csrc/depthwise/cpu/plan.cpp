#include "depthwise/walk/plan.h"
#include "depthwise/cpu/tiling.h"

namespace torch_ext::depthwise {

// The split does not depend on the number of threads, so neither do the results.
Plan plan_cpu(const Problem& p, const DeviceLimits&, int64_t choice) {
  constexpr int kWholePixel = 256, kTaskChannels = 1024, kTasks = 64;
  const bool in_place = p.h.filter == 3 && p.dtype == DType::float32 && !p.is_normed() &&
                        has_tuned_filter(p) && Layout(p).pixels;
  CpuPlan plan{{.kernel = Kernel::cpu}};
  plan.in_place = in_place;

  // Without a halo to stage, short bands cost nothing, and leave a task whole pixels.
  const int task_pixels = in_place ? 128 : 512;
  const int panel_pixels = (choice <= 0 ? 1024 : choice == 1 ? 4096 : 256) / (in_place ? 8 : 1);
  const int64_t row_pixels = int64_t(p.h.stride) * std::max(p.w.input, p.w.output);
  const int64_t halo_rows = in_place ? 0 : int64_t(p.h.filter - 1) * p.h.dilation / p.h.stride;
  const int64_t most_rows = std::max({panel_pixels / row_pixels, 4 * halo_rows, int64_t{1}});
  plan.rows = even_part(p.h.output, most_rows);

  // Channels-last memory streams best when a panel takes whole pixels. Where those are too long for
  // the cache, a line or two of each does better than anything between.
  const int shallow = plan.rows * row_pixels <= 64 ? 32 : 16;
  plan.depth = p.input.c == 1 && p.channels <= kWholePixel ? kWholePixel : shallow;

  // Each split loads the filters and writes partial sums, so a small batch is split by channels.
  const int64_t bands = int64_t(p.batch) * ceil_div(p.h.output, plan.rows);
  const int64_t worthwhile = ceil_div(int64_t(p.batch) * p.h.output * p.w.output, task_pixels);
  plan.splits = plan.partials =
      std::min<int64_t>({bands, worthwhile, ceil_div(kTasks, ceil_div(p.channels, kTaskChannels)),
                         most_splits(partial_bytes(p))});
  const int groups =
      std::max(ceil_div(p.channels, kTaskChannels), ceil_div(kTasks / 4, std::max(plan.splits, 1)));
  plan.channels = round_up(ceil_div(p.channels, groups), 32);
  plan.channel_groups = ceil_div(p.channels, plan.channels);
  if (in_place) plan.depth = plan.channels;
  return Plan(plan);
}

}  // namespace torch_ext::depthwise
