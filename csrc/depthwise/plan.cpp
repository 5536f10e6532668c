#include "depthwise/plan.h"

#include <bit>
#include <climits>
#include <cmath>

#include "common/json.h"
#include "common/memo.h"

namespace torch_ext::depthwise {
namespace {

// Costs are in steps of a walk.
constexpr double kMosaicFmaSetup = 3;
constexpr double kMosaicMmaSetup = 8;
constexpr double kPlanesTileSetup = 2;
constexpr double kPlanesBlockSetup = 0.75;  // in tiles

constexpr int kMosaicMmaStages = 3;
constexpr int kPlanesStages = 2;
constexpr int kPlanesMmaThreads = 128;
constexpr int kPlanesForwardBytes = 56 * 1024;
constexpr int kPlanesBackwardBytes = 75 * 1024;
constexpr int kShortRunBytes = 48;  // what the ragged ends of a run cost

constexpr int64_t kWorkspaceBudget = 15'000'000;

// What the strides and addresses of all of a problem's image tensors allow.
struct Layout {
  bool pixels = true;  // channels are adjacent, and pixels lie on 4-byte boundaries
  bool planes = true;  // the planes of an image are one run of memory
  bool aligned = true, paired = true;
  int64_t image_span = 1;  // elements from one image to the next, or across one if that is more

  explicit Layout(const Problem& p) {
    const int bytes = size_of(p.dtype);
    const auto include = [&](const View& view, int64_t height, int64_t width) {
      if (!view) return;
      const int64_t n = p.batch > 1 ? view.n : 0, h = height > 1 ? view.h : 0;
      const int64_t w = width > 1 ? view.w : 0;
      const auto pixels_lie_on = [&](int boundary) {
        return is_aligned(view.data, boundary) && (n | h | w | p.channels) * bytes % boundary == 0;
      };
      pixels &= p.channels > 1 && view.c == 1 && pixels_lie_on(4);
      aligned &= pixels_lie_on(16);
      planes &= (w == 1 || width == 1) && (h == width || height == 1) &&
                (view.c == height * width || p.channels == 1) && height * width < (1 << 28);
      paired &= is_aligned(view.data, 4) && (n | width) % 2 == 0;
      image_span = std::max({image_span, n, w * width});
    };
    for (const View& view : {p.input, p.grad_input}) include(view, p.h.input, p.w.input);
    for (const View& view : {p.output, p.grad_output}) include(view, p.h.output, p.w.output);
    pixels &= image_span < INT_MAX / 2;
    image_span = std::bit_ceil(uint64_t(image_span));
  }
};

bool has_tuned_filter(const Problem& p) {
  const int filter = p.h.filter, stride = p.h.stride;
  const auto fits = [&](const Axis& axis) {
    const bool padding_is_even =
        axis.output == (axis.input + 2 * axis.pad - filter) / stride + 1 &&
        axis.input + 2 * axis.pad >= filter;
    return axis.filter == filter && axis.stride == stride && axis.dilation == 1 &&
           axis.pad <= filter / 2 && padding_is_even;
  };
  return (filter == 3 || filter == 5 || filter == 7) && stride <= 2 && fits(p.h) && fits(p.w) &&
         p.multiplier == 1 && p.dtype != DType::float64 && p.batch > 0 &&
         int64_t(p.batch) * (std::max(p.h.input, p.w.input) + filter) < (1 << 29);
}

// The grid that tuned kernels walk.
struct Walk {
  int filter, stride;
  int lead_in;  // steps before the first result
  int height, width;
  Placement source, target;

  explicit Walk(const Problem& p)
      : filter(p.h.filter), stride(p.h.stride), lead_in(ceil_div(filter, stride) - 1) {
    if (!p.backward) {
      height = p.h.output, width = p.w.output;
      source = {p.h.input, p.w.input, stride, p.h.pad, p.w.pad, filter - stride};
      target = {p.h.output, p.w.output, 1, 0, 0, 0};
      return;
    }
    // Each input belongs to one position, and so does each output, for the bias gradient.
    const auto extent = [&](const Axis& axis) {
      return std::max(ceil_div(axis.input + axis.pad % stride, stride),
                      axis.output + filter / 2 / stride - axis.pad / stride);
    };
    height = extent(p.h), width = extent(p.w);
    source = {p.h.output, p.w.output, 1, lead_in - p.h.pad / stride, lead_in - p.w.pad / stride,
              lead_in};
    target = {p.h.input, p.w.input, stride, p.h.pad % stride, p.w.pad % stride, 0};
  }
};

int64_t partial_bytes(const Problem& p) {
  if (!p.needs_parameter_gradients()) return 0;
  return int64_t(p.out_channels()) * (p.taps() + 1) * size_of(accumulator_of(p.dtype));
}

int64_t most_slots(const Problem& p, int partials_per_slot) {
  const int64_t bytes = partial_bytes(p) * partials_per_slot;
  return bytes == 0 ? INT_MAX : std::max<int64_t>(kWorkspaceBudget / bytes, 1);
}

struct Split {
  int slots = 1;
  double cost = INFINITY;
};

// Cuts `work` into slots so that `blocks` blocks a slot fill whole waves of `resident` blocks.
Split split_into_waves(int work, int64_t blocks, int resident, double setup, int64_t most) {
  Split best;
  for (int waves = 1; waves <= 12; ++waves) {
    const int slots = std::clamp<int64_t>(waves * resident / blocks, 1, std::min<int64_t>(work, most));
    const double cost = ceil_div(blocks * slots, resident) * (ceil_div(work, slots) + setup);
    if (cost < best.cost) best = {slots, cost};
  }
  return best;
}

// Fills in what depends on the width of a tile, and returns the blocks a multiprocessor holds.
int size_mosaic_block(Plan& plan, const Problem& p, const Walk& walk, const DeviceLimits& limits) {
  const int strips = plan.mosaic.strips;
  if (plan.kernel == Kernel::mosaic_mma) {
    using Tile = MosaicMma;
    const int fixed = filter_bytes(Tile::kChannels, walk.filter) + Tile::planar_bytes(p.backward);
    plan.channels = Tile::kChannels;
    plan.threads = 32 * Tile::warps(p.backward);
    plan.stage_bytes = Tile::kSourceBytes + (p.backward ? Tile::kInputBytes : 0);
    plan.stages = std::min(kMosaicMmaStages, (limits.shared_per_block - fixed) / plan.stage_bytes);
    plan.shared_bytes = fixed + plan.stages * plan.stage_bytes;
    return Tile::blocks(p.backward);
  }
  const MosaicFma tile(size_of(p.dtype), walk.filter, walk.stride, p.backward);
  const auto pixels = [&](const Placement& at) {
    return at.scale * (at.scale * strips * tile.columns + at.halo);
  };
  plan.channels = tile.channels();
  plan.threads = strips * tile.kStripThreads;
  plan.stages = tile.kStages;
  plan.stage_bytes = (pixels(walk.source) + (p.backward ? pixels(walk.target) : 0)) *
                     tile.channels() * size_of(p.dtype);
  const int parked = p.backward ? plan.threads * parked_pitch(tile.lanes, walk.filter) * 4 : 0;
  plan.shared_bytes =
      filter_bytes(plan.channels, walk.filter) + std::max(plan.stages * plan.stage_bytes, parked);
  return tile.blocks * tile.kMostStrips / strips;
}

// Tries each arrangement of the batch with each tile width.
Plan plan_mosaic(const Problem& p, const Layout& layout, const DeviceLimits& limits) {
  const Walk walk(p);
  const bool mma = mosaic_uses_mma(size_of(p.dtype), walk.filter, walk.stride);
  const int columns =
      mma ? kBandColumns : MosaicFma(size_of(p.dtype), walk.filter, walk.stride, p.backward).columns;
  const int period_h = ceil_div(p.h.input + p.h.pad, walk.stride);
  const int period_w = ceil_div(p.w.input + p.w.pad, walk.stride);
  const double setup = walk.lead_in + (mma ? kMosaicMmaSetup : kMosaicFmaSetup);

  Plan best;
  double lowest = INFINITY;
  const int widest = std::min<int64_t>(p.batch, INT_MAX / layout.image_span);
  for (int across = 1; across <= widest; ++across) {
    if (p.batch % across != 0) continue;
    for (int strips = mma ? kBandStrips : MosaicFma::kMostStrips; strips >= 4; strips -= 2) {
      const int down = p.batch / across, rows = (down - 1) * period_h + walk.height;
      const int tiles = ceil_div((across - 1) * period_w + walk.width, strips * columns);
      Plan plan{.kernel = mma ? Kernel::mosaic_mma : Kernel::mosaic_fma,
                .source = walk.source,
                .target = walk.target,
                .mosaic = {across, down, period_h, period_w, strips, tiles, rows, layout.aligned}};
      const int most_resident = size_mosaic_block(plan, p, walk, limits);
      const int resident = limits.resident_blocks(plan.shared_bytes, most_resident);
      plan.channel_groups = ceil_div(p.channels, plan.channels);
      const int64_t blocks = int64_t(plan.channel_groups) * tiles;
      const Split split = split_into_waves(rows, blocks, resident, setup, most_slots(p, tiles));
      plan.slots = split.slots;
      plan.blocks = blocks * split.slots;
      plan.partials = tiles * split.slots;

      // A step of a wave takes as long as the wave is wide, halos included.
      double cost = split.cost * resident * (strips * columns + walk.lead_in);
      if (partial_bytes(p) * plan.partials > kWorkspaceBudget) cost *= 2;
      if (cost < lowest) best = plan, lowest = cost;
      if (mma) break;
    }
  }
  return best;
}

// Tries each depth of channels with each height of band. If none fits, the plan has no stages.
Plan plan_planes(const Problem& p, const Layout& layout, const DeviceLimits& limits) {
  const Walk walk(p);
  const int bytes = size_of(p.dtype);
  const bool mma = planes_use_mma(bytes, walk.stride);
  const int columns = mma ? kBandColumns : kPlanesFmaColumns;
  const int strips = ceil_div(walk.width, columns);
  const int threads = !mma ? kPlanesFmaThreads
                      : strips > kPlanesMmaThreads / 2 ? kPlanesMmaMostThreads
                                                       : kPlanesMmaThreads;
  const int walkers = mma ? threads / 32 * kBandStrips : threads;
  const int budget = p.backward ? kPlanesBackwardBytes : kPlanesForwardBytes;

  Plan best;
  double lowest = INFINITY;
  for (int channels = 1; channels <= (mma ? threads / 32 : 32); channels *= 2) {
    const int most_bands = walkers / channels / strips;
    if (most_bands == 0) break;
    for (int rows = 1; rows <= std::min(walk.height, 32); ++rows) {
      const int bands = std::min(most_bands, ceil_div(walk.height, rows));
      const int row_tiles = ceil_div(walk.height, bands * rows);
      const int images = std::min(most_bands / bands, p.batch);
      if (channels > 1 && row_tiles > 1) continue;  // part planes of two channels are not one run

      // Runs keep their misalignment in shared memory. Their pitch continues the banks of one
      // image's strips into the next image's.
      const auto run_bytes = [&](const Placement& at) {
        const int64_t height = row_tiles == 1 ? int64_t(channels) * at.height
                                              : at.scale * bands * rows + at.halo;
        return int(std::min<int64_t>(height * at.width * bytes, 1 << 20));
      };
      const auto pitch = [&](const Placement& at) {
        const int skew = round_up(strips * columns * at.scale * bytes, 16) % 128;
        return round_up(run_bytes(at) + 16 + 128 - skew, 128) - 128 + skew;
      };
      const int source_pitch = pitch(walk.source), target_pitch = pitch(walk.target);
      Plan plan{.kernel = mma ? Kernel::planes_mma : Kernel::planes_fma,
                .threads = threads,
                .stages = kPlanesStages,
                .stage_bytes = images * (source_pitch + (p.backward ? target_pitch : 0)),
                .channels = channels,
                .channel_groups = ceil_div(p.channels, channels),
                .source = walk.source,
                .target = walk.target,
                .planes = {images, bands, rows, strips, row_tiles,
                           ceil_div(p.batch, images) * row_tiles, source_pitch, target_pitch,
 int(std::bit_width(unsigned(threads / images))) - 1, layout.paired}};
      const int parked = p.backward && !mma ? threads * parked_pitch(1, walk.filter) * 4 : 0;
      plan.shared_bytes = filter_bytes(channels, walk.filter) +
                          std::max(plan.stages * plan.stage_bytes + images * target_pitch, parked);
      if (plan.shared_bytes > limits.shared_per_block) break;

      const int most_resident = mma ? 65536 / threads / planes_mma_registers(walk.filter, p.backward)
                                    : planes_fma_blocks(walk.filter, p.backward);
      const int resident = limits.resident_blocks(plan.shared_bytes, most_resident);
      const int partials_per_slot = mma ? threads / 32 / channels : 1;
      const Split split = split_into_waves(plan.planes.tiles, plan.channel_groups, resident,
                                           kPlanesBlockSetup, most_slots(p, partials_per_slot));
      plan.slots = split.slots;
      plan.blocks = int64_t(plan.channel_groups) * split.slots;
      plan.partials = partials_per_slot * split.slots;

      double cost = split.cost * resident * (rows + 0.5 * walk.lead_in + kPlanesTileSetup);
      cost *= 1 + double(kShortRunBytes) / std::min(run_bytes(walk.source), run_bytes(walk.target));
      if (plan.shared_bytes > budget) cost *= 2.0 * plan.shared_bytes / budget;
      if (cost < lowest) best = plan, lowest = cost;
    }
  }
  return best;
}

Plan plan_general(const Problem& p, const DeviceLimits& limits) {
  Plan plan{.kernel = Kernel::general, .threads = kGeneralThreads};
  if (!p.needs_parameter_gradients()) return plan;

  // Threads lie along whichever of channels and columns is adjacent in memory.
  const bool along_channels = p.input.c < p.input.w;
  plan.channels = along_channels ? std::min(32u, std::bit_ceil(unsigned(p.out_channels()))) : 1;
  plan.channel_groups = ceil_div(p.out_channels(), plan.channels);
  const int64_t blocks = int64_t(plan.channel_groups) * ceil_div(p.taps() + 1, kGeneralSums);
  const int64_t positions = int64_t(p.batch) * p.h.output * p.w.output;
  plan.slots = plan.partials =
      std::min({ceil_div(16 * limits.multiprocessors, blocks), most_slots(p, 1),
                ceil_div(positions, 4 * kGeneralThreads / plan.channels)});
  plan.blocks = blocks * plan.slots;
  plan.shared_bytes = kGeneralThreads * kGeneralSums * size_of(accumulator_of(p.dtype));
  return plan;
}

// The split does not depend on the number of threads, so neither do the results.
Plan plan_cpu(const Problem& p) {
  constexpr int kPanelPixels = 2048, kTaskChannels = 64, kTasks = 128;
  Plan plan{.kernel = Kernel::cpu, .channels = kTaskChannels};
  plan.channel_groups = ceil_div(p.channels, kTaskChannels);
  const int64_t row_pixels = int64_t(p.h.stride) * std::max(p.w.input, p.w.output);
  const int64_t halo_rows = int64_t(p.h.filter - 1) * p.h.dilation / p.h.stride;
  const int64_t most_rows = std::max({kPanelPixels / row_pixels, 2 * halo_rows, int64_t{1}});
  const int64_t bands = ceil_div(p.h.output, most_rows);
  plan.cpu_rows = ceil_div(p.h.output, bands);
  const int64_t panels = int64_t(p.batch) * ceil_div(p.h.output, plan.cpu_rows);
  plan.slots = plan.partials =
      std::min({panels, int64_t(ceil_div(kTasks, plan.channel_groups)), most_slots(p, 1)});
  return plan;
}

Plan plan_gpu(const Problem& p, const DeviceLimits& limits) {
  if (!has_tuned_filter(p)) return plan_general(p, limits);
  const Layout layout(p);
  if (!layout.pixels && !layout.planes) return plan_general(p, limits);
  const Plan plan = memoize(
      std::to_array<int64_t>({p.batch, p.channels, p.h.input, p.w.input, p.h.filter, p.h.stride,
                              p.h.pad, p.w.pad, size_of(p.dtype), p.backward,
                              p.needs_parameter_gradients(), layout.pixels, layout.aligned,
                              layout.paired, layout.image_span, limits.multiprocessors,
                              limits.shared_per_block}),
      [&] { return (layout.pixels ? plan_mosaic : plan_planes)(p, layout, limits); });
  return plan.stages > 0 ? plan : plan_general(p, limits);
}

}  // namespace

Plan make_plan(const Problem& p, const DeviceLimits& limits) {
  Plan plan = limits.is_gpu() ? plan_gpu(p, limits) : plan_cpu(p);
  plan.workspace_bytes = plan.partials * partial_bytes(p);
  return plan;
}

std::string to_json(const Plan& plan) {
  constexpr const char* kNames[] = {"cpu",        "general",    "mosaic_fma",
                                    "mosaic_mma", "planes_fma", "planes_mma"};
  JsonObject json(kNames[int(plan.kernel)]);
  json.add("channels", plan.channels);
  if (plan.kernel == Kernel::cpu) json.add("rows", plan.cpu_rows);
  if (const MosaicTiling& tiling = plan.mosaic; tiling.strips) {
    json.add("across", tiling.across).add("strips", tiling.strips);
  }
  if (const PlanesTiling& tiling = plan.planes; tiling.strips) {
    json.add("images", tiling.images).add("bands", tiling.bands).add("rows", tiling.rows);
  }
  json.add("slots", plan.slots);
  if (plan.kernel != Kernel::cpu) {
    json.add("blocks", plan.blocks).add("warps", plan.threads / 32).add("stages", plan.stages);
    json.add("shared_bytes", plan.shared_bytes);
  }
  return json.add("workspace_bytes", plan.workspace_bytes).str();
}

}  // namespace torch_ext::depthwise
