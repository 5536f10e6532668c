// Plans for 3x3, 5x5 and 7x7 filters whose rows are staged: the mosaic, thumbnails and planes.
#include <bit>
#include <climits>
#include <cmath>

#include "common/host/memo.h"
#include "common/host/ranking.h"
#include "depthwise/plan.h"

namespace torch_ext::depthwise {
namespace {

// The cost model. Set-up costs are in steps of a walk, and piece costs in bytes: memory moves a
// piece of n bytes as if it had that many more.
constexpr double kNhwcMmaSetup = 16;
constexpr double kNhwcFmaSetup = 1;
constexpr double kFilterSetup = 12;     // which a block's strips share
constexpr double kPixelPieceCost = 32;  // where a kernel moves a byte for each product
constexpr double kNormProducts = 32;    // what the norms cost for each input
constexpr double kMosaicOccupancyPower = 0.2;
constexpr double kIdleSchedulerCost = 0.25;  // in warps
constexpr int kNhwcFmaMostThreads = 256;

constexpr double kNchwOccupancyPower = 0.5;
constexpr double kNchwTileSetup = 4;
constexpr double kNchwBlockSetup = 0.75;  // in tiles
constexpr double kRunPieceCost = 48;
constexpr double kBankConflictCost = 0.15;
constexpr int kNchwMmaThreads = 128;

// What the strides and addresses of all of a problem's image tensors allow.
struct Layout {
  bool pixels = true;  // channels are adjacent, and pixels lie on 4-byte boundaries
  bool planes = true;  // the planes of an image are one run of memory
  bool aligned = true, paired = true;
  int64_t image_span = 1;  // the most elements between images, between rows or across a row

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
                (view.c == height * width || p.channels == 1) && height * width < (1 << 28) &&
                n < INT_MAX;
      paired &= is_aligned(view.data, 4) && (n | width) % 2 == 0;
      image_span = std::max({image_span, n, h, w * width});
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
    const bool padding_is_even = axis.output == (axis.input + 2 * axis.pad - filter) / stride + 1 &&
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

struct Waves {
  int splits = 1;
  double cost = INFINITY;
};

// Cuts `work` into splits so that `blocks` blocks a split fill whole waves of `resident` blocks.
Waves split_into_waves(int work, int64_t blocks, int resident, double setup, int64_t most) {
  Waves best;
  for (int waves = 1; waves <= 12; ++waves) {
    const int splits =
        std::clamp<int64_t>(waves * resident / blocks, 1, std::min<int64_t>(work, most));
    const double cost = ceil_div(blocks * splits, resident) * (ceil_div(work, splits) + setup);
    if (cost < best.cost) best = {splits, cost};
  }
  return best;
}

struct Occupancy {
  int resident;           // blocks on the whole GPU
  int warps, most_warps;  // on a multiprocessor, and as many as its registers could hold

  Occupancy(const Plan& plan, int registers, const DeviceLimits& limits) {
    const int own = ceil_div(plan.threads, 32);
    most_warps = 512 / round_up(registers, 8) * 4;
    resident = limits.resident_blocks(plan.shared_bytes, std::max(most_warps / own, 1));
    warps = resident / limits.multiprocessors * own;
  }

  // Of one step of a full wave: its warps, and more if they are too few to hide latency.
  double cost(double power) const { return warps * std::pow(double(most_warps) / warps, power); }
};

// Short pieces of a pixel slow a kernel down as far as it is bound by memory. They cost half as
// much if they do not share their 64-byte units of memory with other blocks.
double cost_of_pieces(const Problem& p, int channels) {
  const int bytes = size_of(p.dtype), inputs = p.h.stride * p.w.stride;
  const double moved = bytes * (1 + inputs * (1 + p.backward));
  const double products = p.taps() * (1 + p.backward) + p.is_normed() * kNormProducts * inputs;
  const bool is_tidy = channels >= p.channels || (channels | p.channels) * bytes % 64 == 0;
  return 1 + kPixelPieceCost * moved / products / (channels * bytes) / (is_tidy ? 2 : 1);
}

// Tries a block's shape with each arrangement of the batch.
void consider_mosaics(Ranking<Plan>& best, Plan plan, const Problem& p, const Layout& layout,
                      int tile_columns, int registers, const DeviceLimits& limits) {
  const Walk walk(p);
  const Occupancy occupancy(plan, registers, limits);
  const bool mma = plan.kernel == Kernel::nhwc_mma;
  const double setup =
      walk.lead_in + (mma ? kNhwcMmaSetup : kNhwcFmaSetup + kFilterSetup / plan.mosaic.strips);
  const double unevenness = double(round_up(occupancy.warps, 4)) / occupancy.warps - 1;
  const double step_cost = occupancy.cost(kMosaicOccupancyPower) *
                           (1 + kIdleSchedulerCost * unevenness) * cost_of_pieces(p, plan.channels);
  plan.source = walk.source, plan.target = walk.target;
  plan.has_aligned_pixels = layout.aligned;
  plan.channel_groups = ceil_div(p.channels, plan.channels);
  MosaicTiling& tiling = plan.mosaic;
  tiling.period_h = Divisor(ceil_div(p.h.input + p.h.pad, walk.stride));
  tiling.period_w = Divisor(ceil_div(p.w.input + p.w.pad, walk.stride));

  const int widest = std::min<int64_t>({p.batch, INT_MAX / layout.image_span, 4096});
  for (tiling.across = 1; tiling.across <= widest; ++tiling.across) {
    // Only the tensor-core kernel can leave the last row of images short.
    if (p.batch % tiling.across != 0 && !mma) continue;
    tiling.down = ceil_div(p.batch, tiling.across);
    tiling.rows = (tiling.down - 1) * tiling.period_h.value + walk.height;
    tiling.column_tiles =
        ceil_div((tiling.across - 1) * tiling.period_w.value + walk.width, tile_columns);
    const int64_t blocks = int64_t(plan.channel_groups) * tiling.column_tiles;
    const Waves waves = split_into_waves(tiling.rows, blocks, occupancy.resident, setup,
                                         most_splits(p, tiling.column_tiles));
    plan.splits = waves.splits;
    plan.blocks = blocks * waves.splits;
    plan.partials = tiling.column_tiles * waves.splits;
    const bool is_frugal = partial_bytes(p) * plan.partials <= kWorkspaceBudget;
    const int shape = mma ? tiling.across : plan.channels * 32 + tiling.strips;
    best.consider(plan, shape, waves.cost * step_cost * (is_frugal ? 1 : 2));
  }
}

Plan plan_nhwc_mma(const Problem& p, const Layout& layout, const DeviceLimits& limits,
                   int64_t choice) {
  using Tile = NhwcMma;
  const int set_bytes = Tile::set_bytes(p.backward);
  const int stages =
      (2 + Tile::kMostStages) * set_bytes <= limits.shared_per_block ? Tile::kMostStages : 1;
  const Plan block{.kernel = Kernel::nhwc_mma,
                   .threads = Tile::kThreads,
                   .stages = stages,
                   .shared_bytes = (2 + stages) * set_bytes,
                   .channels = Tile::kChannels,
                   .mosaic = {.strips = kMmaStrips}};
  Ranking<Plan> best(choice);
  if (block.shared_bytes <= limits.shared_per_block) {
    consider_mosaics(best, block, p, layout, Tile::kColumns, 65536 / Tile::kThreads, limits);
  }
  return best.chosen();
}

// Tries each depth of channels with each number of strips.
Plan plan_nhwc_fma(const Problem& p, const Layout& layout, const DeviceLimits& limits,
                   int64_t choice) {
  const Walk walk(p);
  const int bytes = size_of(p.dtype), sector = 32 / bytes;
  const NhwcFma tile(bytes, walk.filter, walk.stride, p.backward);
  Ranking<Plan> best(choice);
  for (int channels = sector; channels < p.channels + sector; channels += sector) {
    if (channels / tile.lanes * tile.kFewestStrips > kNhwcFmaMostThreads) break;
    for (int strips = tile.kFewestStrips; strips <= 16; ++strips) {
      const auto pixels = [&](const Placement& at) {
        return at.scale * (at.scale * strips * tile.columns + at.halo);
      };
      Plan block{.kernel = Kernel::nhwc_fma,
                 .threads = strips * channels / tile.lanes,
                 .stages = tile.kStages,
                 .stage_bytes =
                     (pixels(walk.source) + p.backward * pixels(walk.target)) * channels * bytes,
                 .channels = channels,
                 .mosaic = {.strips = strips}};
      const int parked = p.backward * block.threads * parked_pitch(tile.lanes, walk.filter) * 4;
      block.shared_bytes = filter_bytes(channels, walk.filter) +
                           p.is_normed() * norm_bytes(channels) +
                           std::max(block.stages * block.stage_bytes, parked);
      if (block.threads > kNhwcFmaMostThreads || block.shared_bytes > limits.shared_per_block) {
        break;
      }
      consider_mosaics(best, block, p, layout, strips * tile.columns, tile.registers, limits);
    }
  }
  return best.chosen();
}

Plan plan_small_map(const Problem& p, const Layout& layout, const DeviceLimits& limits) {
  using Tile = SmallMapMma;
  const auto fits = [](const Axis& axis) {
    return axis.pad == axis.filter / 2 && axis.input > axis.pad && axis.input <= Tile::kLongestSide;
  };
  // Unaligned pixels are faster as a mosaic. The channel count decides that and not the addresses,
  // so that a graph's workspace also serves buffers that are less aligned than it assumed.
  if (!layout.pixels || p.channels % 8 != 0 || !fits(p.h) || !fits(p.w) || p.is_normed() ||
      !nhwc_uses_mma(size_of(p.dtype), p.h.filter, p.h.stride)) {
    return {};
  }
  const int images = kMmaStrips / ceil_div(p.w.input, kMmaColumns);
  const int splits = ceil_div(p.batch, images), groups = ceil_div(p.channels, Tile::kChannels);
  const int shared_bytes = (1 + p.needs_parameter_gradients()) * p.h.input * Tile::kRowBytes;

  // The mosaic overlaps moving and computing. That wins over a block with no neighbour to take
  // turns with, and in a 5x5 backward unless padding adds half to the mosaic.
  const bool is_alone = limits.resident_blocks(shared_bytes, 2) == limits.multiprocessors;
  const int padded = (p.h.input + p.h.pad) * (p.w.input + p.w.pad);
  const bool is_compact = p.h.filter == 5 && p.backward && 2 * padded < 3 * p.h.input * p.w.input;
  if (is_alone || is_compact || splits > most_splits(p, 1)) return {};
  return {.kernel = Kernel::nhwc_small_map_mma,
          .threads = Tile::kThreads,
          .stages = 1,
          .shared_bytes = shared_bytes,
          .channels = Tile::kChannels,
          .channel_groups = groups,
          .images = images,
          .splits = splits,
          .blocks = int64_t(groups) * splits,
          .partials = splits,
          .has_aligned_pixels = layout.aligned};
}

// How many turns shared memory takes to serve one read by a block's first warp.
int bank_conflicts(const Plan& plan, const Placement& at, int pitch, int element_bytes) {
  const NchwTiling& tiling = plan.planes;
  const bool mma = plan.kernel == Kernel::nchw_mma;
  const int columns = mma ? kMmaColumns : kNchwFmaColumns, members = plan.threads / plan.channels;
  int turns[32] = {};
  for (int lane = 0; lane < 32; ++lane) {
    const int walker = mma ? lane / 4 : lane % members, channel = mma ? 0 : lane / members;
    const int strip = walker % tiling.strips, image = walker / tiling.strips % tiling.images;
    const int band = walker / tiling.strips / tiling.images;
    if (band >= tiling.bands) continue;
    const int64_t row = int64_t(channel) * at.height + at.scale * band * tiling.rows;
    const int64_t element = row * at.width + at.scale * strip * columns + mma * 2 * (lane % 4);
    ++turns[(image * pitch + element * element_bytes) / 4 % 32];
  }
  return *std::max_element(turns, turns + 32);
}

// Tries each depth of channels with each height of band.
Plan plan_nchw(const Problem& p, const Layout& layout, const DeviceLimits& limits, int64_t choice) {
  const Walk walk(p);
  const int bytes = size_of(p.dtype);
  const bool mma = nchw_uses_mma(bytes, walk.stride);
  const int columns = mma ? kMmaColumns : kNchwFmaColumns;
  const int strips = ceil_div(walk.width, columns);
  const int threads = !mma                           ? kNchwFmaThreads
                      : strips > kNchwMmaThreads / 2 ? kNchwMmaMostThreads
                                                     : kNchwMmaThreads;
  const int walkers = mma ? threads / 32 * kMmaStrips : threads;
  const int registers = mma ? nchw_mma_registers(walk.filter, p.backward)
                            : nchw_fma_registers(walk.filter, p.backward);

  Ranking<Plan> best(choice);
  for (int channels = 1; channels <= (mma ? threads / 32 : 32); channels *= 2) {
    const int most_bands = walkers / channels / strips;
    for (int rows = 1; most_bands > 0 && rows <= std::min(walk.height, 32); ++rows) {
      const int bands = std::min(most_bands, ceil_div(walk.height, rows));
      const int row_tiles = ceil_div(walk.height, bands * rows);
      const int images = std::min(most_bands / bands, p.batch);
      if (channels > 1 && row_tiles > 1) continue;  // part planes of two channels are not one run

      // The pitch continues the banks of one image's strips into the next image's.
      const auto run_bytes = [&](const Placement& at) {
        const int height =
            row_tiles == 1 ? channels * at.height + at.lead_h : at.scale * bands * rows + at.halo;
        return height * at.width * bytes;
      };
      const auto pitch = [&](const Placement& at) {
        const int skew = round_up(strips * columns * at.scale * bytes, 16) % 128;
        return round_up(run_bytes(at) + 16 + 128 - skew, 128) - 128 + skew;
      };
      Plan plan{
          .kernel = mma ? Kernel::nchw_mma : Kernel::nchw_fma,
          .threads = threads,
          .stages = 1,
          .channels = channels,
          .channel_groups = ceil_div(p.channels, channels),
          .source = walk.source,
          .target = walk.target,
          .planes = {images, bands, rows, strips, row_tiles, ceil_div(p.batch, images) * row_tiles,
                     pitch(walk.source), pitch(walk.target),
                     int(std::bit_width(unsigned(threads / images))) - 1, layout.paired}};
      const NchwTiling& tiling = plan.planes;

      // Tensor-core walkers read on below the last plane, and mask what they find. The others take
      // whole steps, and at stride 2 a forward walk's last one ends a row below its windows.
      const int rows_beyond = mma ? rows + 2 * walk.filter : !p.backward * (walk.stride - 1);
      const int overrun = rows_beyond * p.w.input * bytes + mma * 64;
      const int staged = images * (tiling.source_pitch + (1 + p.backward) * tiling.target_pitch);
      const int parked = p.backward && !mma ? threads * parked_pitch(1, walk.filter) * 4 : 0;
      plan.shared_bytes = filter_bytes(channels, walk.filter) + std::max(staged + overrun, parked);
      if (plan.shared_bytes > limits.shared_per_block) continue;

      const Occupancy occupancy(plan, registers, limits);
      const int partials_per_split = mma ? threads / 32 / channels : 1;
      const Waves waves = split_into_waves(tiling.tiles, plan.channel_groups, occupancy.resident,
                                           kNchwBlockSetup, most_splits(p, partials_per_split));
      plan.splits = waves.splits;
      plan.blocks = int64_t(plan.channel_groups) * waves.splits;
      plan.partials = partials_per_split * waves.splits;

      const double conflicts = bank_conflicts(plan, walk.source, tiling.source_pitch, bytes) +
                               bank_conflicts(plan, walk.target, tiling.target_pitch, bytes) - 2;
      const double steps = (rows + 0.5 * walk.lead_in) * (1 + kBankConflictCost * conflicts / 2);
      const int piece_bytes = std::min(run_bytes(walk.source), run_bytes(walk.target));
      best.consider(plan, channels * 64 + rows,
                    waves.cost * occupancy.cost(kNchwOccupancyPower) * (steps + kNchwTileSetup) *
                        (1 + kRunPieceCost / piece_bytes));
    }
  }
  return best.chosen();
}

}  // namespace

bool suits_nhwc(const Problem& p) { return has_tuned_filter(p) && Layout(p).pixels; }

Plan plan_square(const Problem& p, const DeviceLimits& limits, int64_t choice) {
  if (!has_tuned_filter(p)) return {};
  const Layout layout(p);
  if (!layout.pixels && !layout.planes) return {};
  if (const Plan plan = plan_small_map(p, layout, limits); plan.stages > 0) {
    if (choice-- <= 0) return plan;
  }
  return memoize(std::to_array<int64_t>({p.batch, p.channels, p.h.input, p.w.input, p.h.filter,
                                         p.h.stride, p.h.pad, p.w.pad, size_of(p.dtype), p.backward,
                                         partial_bytes(p), p.is_normed(), layout.pixels,
                                         layout.aligned, layout.paired, layout.image_span,
                                         limits.multiprocessors, limits.shared_per_block, choice}),
                 [&] {
                   if (!layout.pixels) return plan_nchw(p, layout, limits, choice);
                   const bool mma = nhwc_uses_mma(size_of(p.dtype), p.h.filter, p.h.stride);
                   return (mma ? plan_nhwc_mma : plan_nhwc_fma)(p, layout, limits, choice);
                 });
}

}  // namespace torch_ext::depthwise
