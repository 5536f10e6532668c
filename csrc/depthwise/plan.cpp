#include "depthwise/plan.h"

#include <bit>
#include <climits>

#include "common/host/json.h"
#include "common/host/switches.h"

namespace torch_ext::depthwise {
namespace {

Plan plan_generic(const Problem& p, const DeviceLimits& limits) {
  Plan plan{.kernel = Kernel::direct_generic, .threads = kGenericThreads};
  if (!p.needs_parameter_gradients()) return plan;

  // Threads lie along whichever of channels and columns is adjacent in memory.
  const bool along_channels = p.input.c < p.input.w;
  plan.channels = along_channels ? std::min(32u, std::bit_ceil(unsigned(p.out_channels()))) : 1;
  plan.channel_groups = ceil_div(p.out_channels(), plan.channels);
  const int64_t blocks = int64_t(plan.channel_groups) * ceil_div(p.taps() + 1, kGenericSums);
  const int64_t positions = int64_t(p.batch) * p.h.output * p.w.output;
  plan.splits = plan.partials =
      std::min({ceil_div(16 * limits.multiprocessors, blocks), most_splits(p, 1),
                ceil_div(positions, 4 * kGenericThreads / plan.channels)});
  plan.blocks = blocks * plan.splits;
  plan.shared_bytes = kGenericThreads * kGenericSums * size_of(accumulator_of(p.dtype));
  return plan;
}

// The split does not depend on the number of threads, so neither do the results.
Plan plan_cpu(const Problem& p, int64_t choice) {
  constexpr int kWholePixel = 256, kTaskChannels = 1024, kTasks = 64;
  const bool in_place =
      p.h.filter == 3 && p.dtype == DType::float32 && !p.is_normed() && suits_nhwc(p);
  Plan plan{.kernel = Kernel::cpu, .cpu_in_place = in_place};

  // Without a halo to stage, short bands cost nothing, and leave a task whole pixels.
  const int task_pixels = in_place ? 128 : 512;
  const int panel_pixels = (choice <= 0 ? 1024 : choice == 1 ? 4096 : 256) / (in_place ? 8 : 1);
  const int64_t row_pixels = int64_t(p.h.stride) * std::max(p.w.input, p.w.output);
  const int64_t halo_rows = in_place ? 0 : int64_t(p.h.filter - 1) * p.h.dilation / p.h.stride;
  const int64_t most_rows = std::max({panel_pixels / row_pixels, 4 * halo_rows, int64_t{1}});
  plan.cpu_rows = ceil_div(p.h.output, ceil_div(p.h.output, most_rows));

  // Channels-last memory streams best when a panel takes whole pixels. Where those are too long for
  // the cache, a line or two of each does better than anything between.
  const int shallow = plan.cpu_rows * row_pixels <= 64 ? 32 : 16;
  plan.cpu_depth = p.input.c == 1 && p.channels <= kWholePixel ? kWholePixel : shallow;

  // Each split loads the filters and writes partial sums, so a small batch is split by channels.
  const int64_t bands = int64_t(p.batch) * ceil_div(p.h.output, plan.cpu_rows);
  const int64_t worthwhile = ceil_div(int64_t(p.batch) * p.h.output * p.w.output, task_pixels);
  plan.splits = plan.partials =
      std::min<int64_t>({bands, worthwhile, ceil_div(kTasks, ceil_div(p.channels, kTaskChannels)),
                         most_splits(p, 1)});
  const int groups =
      std::max(ceil_div(p.channels, kTaskChannels), ceil_div(kTasks / 4, std::max(plan.splits, 1)));
  plan.channels = round_up(ceil_div(p.channels, groups), 32);
  plan.channel_groups = ceil_div(p.channels, plan.channels);
  if (in_place) plan.cpu_depth = plan.channels;
  return plan;
}

// The families in order of preference. Only some of them serve norms.
Plan plan_gpu(const Problem& p, const DeviceLimits& limits, int64_t choice) {
  Plan points = plan_direct_square(p, limits);
  if (!points.serves_norms_of(p)) points = {};
  if (points.is_small && !is_on(Switch::no_small_kernels)) {
    if (choice-- <= 0) return points;
  }
  if (const Plan plan = plan_square(p, limits, choice); plan.stages > 0) return plan;
  if (points.stages > 0 && (p.h.filter == 3 || p.h.stride * p.w.stride > 1 || p.after)) {
    return points;
  }
  if (const Plan plan = p.after ? Plan{} : plan_unit_stride(p, limits); plan.stages > 0) {
    return plan;
  }
  return plan_generic(p, limits);
}

}  // namespace

int64_t partial_bytes(const Problem& p) {
  const int64_t shifted_sums = p.moments ? p.channels * sizeof(ShiftedSums<double>) : 0;
  if (!p.needs_parameter_gradients()) return shifted_sums;
  return shifted_sums +
         int64_t(p.out_channels()) * (p.taps() + 1) * size_of(accumulator_of(p.dtype));
}

int64_t most_splits(const Problem& p, int partials_per_split) {
  const int64_t bytes = partial_bytes(p) * partials_per_split;
  return bytes == 0 ? INT_MAX : std::max<int64_t>(kWorkspaceBudget / bytes, 1);
}

Plan make_plan(const Problem& p, const DeviceLimits& limits, int64_t choice) {
  Plan plan = limits.is_gpu() ? plan_gpu(p, limits, choice) : plan_cpu(p, choice);
  plan.workspace_bytes = plan.partials * partial_bytes(p);
  return plan;
}

std::string to_json(const Plan& plan) {
  constexpr const char* kNames[] = {"cpu",          "direct_generic", "nhwc_fma",
                                    "nhwc_mma",     "nchw_fma",       "nchw_mma",
                                    "conv1d_fma",   "conv1d_mma",     "direct_stride1",
                                    "toeplitz_mma", "direct_square",  "nhwc_small_map_mma"};
  JsonObject json(kNames[int(plan.kernel)]);
  json.add("channels", plan.channels);
  if (plan.kernel == Kernel::cpu) json.add("rows", plan.cpu_rows);
  if (plan.kernel == Kernel::nhwc_small_map_mma) json.add("images", plan.images);
  if (const MosaicTiling& tiling = plan.mosaic; tiling.strips) {
    json.add("across", tiling.across).add("strips", tiling.strips);
  }
  if (const NchwTiling& tiling = plan.planes; tiling.strips) {
    json.add("images", tiling.images).add("toeplitz_mma", tiling.bands).add("rows", tiling.rows);
  }
  if (const ToeplitzTiling& tiling = plan.toeplitz[0]; tiling.rows) {
    json.add("rows", tiling.rows).add("columns", tiling.columns);
  }
  json.add("splits", plan.splits);
  if (plan.kernel != Kernel::cpu) {
    json.add("blocks", plan.blocks)
        .add("warps", ceil_div(plan.threads, 32))
        .add("stages", plan.stages);
    json.add("shared_bytes", plan.shared_bytes);
  }
  return json.add("workspace_bytes", plan.workspace_bytes).str();
}

}  // namespace torch_ext::depthwise
