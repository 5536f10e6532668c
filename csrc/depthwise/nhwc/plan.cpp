// Plans for channels-last 3x3, 5x5 and 7x7 filters: a mosaic, or whole small maps.
#include "depthwise/walk/plan.h"
#include "common/host/memo.h"
#include "common/host/ranking.h"
#include "depthwise/nhwc/tiling.h"

namespace torch_ext::depthwise {
namespace {

// The cost model. Set-up costs are in steps of a walk, and piece costs in bytes: memory moves a
// piece of n bytes as if it had that many more.
TORCH_EXT_COST("nhwc", kNhwcMmaSetup, 16);
TORCH_EXT_COST("nhwc", kNhwcFmaSetup, 1);
TORCH_EXT_COST("nhwc", kFilterSetup, 12);     // which a block's strips share
TORCH_EXT_COST("nhwc", kPixelPieceCost, 32);  // where a kernel moves a byte for each product
TORCH_EXT_COST("nhwc", kNormProducts, 32);    // what the norms cost for each input
TORCH_EXT_COST("nhwc", kMosaicOccupancyPower, 0.2);
TORCH_EXT_COST("nhwc", kIdleSchedulerCost, 0.25);  // in warps
constexpr int kNhwcFmaMostThreads = 256;

// Short pieces of a pixel slow a kernel down as far as it is bound by memory. They cost half as
// much if they do not share their 64-byte units of memory with other blocks.
double cost_of_pieces(const WalkKey& p, int channels) {
  const int bytes = p.element_bytes, inputs = p.h.stride * p.w.stride;
  const double moved = bytes * (1 + p.finishes + inputs * (1 + p.backward));
  const double products =
      p.h.filter * p.w.filter * (1 + p.backward) + p.is_normed * kNormProducts * inputs;
  const bool is_tidy = channels >= p.channels || (channels | p.channels) * bytes % 64 == 0;
  return 1 + kPixelPieceCost * moved / products / (channels * bytes) / (is_tidy ? 2 : 1);
}

// Tries a block's shape with each arrangement of the batch.
void consider_mosaics(Ranking<NhwcPlan>& best, NhwcPlan plan, const WalkKey& p, int tile_columns,
                      int registers) {
  const Walk walk(p);
  const Occupancy occupancy(plan, registers, p.limits);
  const bool mma = plan.kernel == Kernel::nhwc_mma;
  const double setup = walk.lead_in + (mma ? kNhwcMmaSetup.value
                                           : kNhwcFmaSetup + kFilterSetup / plan.mosaic.strips);
  const double unevenness = double(round_up(occupancy.warps, 4)) / occupancy.warps - 1;
  const double step_cost = occupancy.cost(kMosaicOccupancyPower) *
                           (1 + kIdleSchedulerCost * unevenness) * cost_of_pieces(p, plan.channels);
  plan.source = walk.source, plan.target = walk.target;
  plan.has_aligned_pixels = p.layout.aligned;
  plan.channel_groups = ceil_div(p.channels, plan.channels);
  MosaicTiling& tiling = plan.mosaic;
  tiling.period_h = Divisor(ceil_div(p.h.input + p.h.pad, walk.stride));
  tiling.period_w = Divisor(ceil_div(p.w.input + p.w.pad, walk.stride));

  const int widest = std::min<int64_t>({p.batch, INT_MAX / p.layout.image_span, 4096});
  for (tiling.across = 1; tiling.across <= widest; ++tiling.across) {
    // Only the tensor-core kernel can leave the last row of images short.
    if (p.batch % tiling.across != 0 && !mma) continue;
    tiling.down = ceil_div(p.batch, tiling.across);
    tiling.rows = (tiling.down - 1) * tiling.period_h.value + walk.height;
    tiling.column_tiles =
        ceil_div((tiling.across - 1) * tiling.period_w.value + walk.width, tile_columns);
    const int64_t blocks = int64_t(plan.channel_groups) * tiling.column_tiles;
    const Waves waves = split_into_waves(tiling.rows, blocks, occupancy.resident, setup,
                                         most_splits(p.partial_bytes * tiling.column_tiles));
    plan.splits = waves.splits;
    plan.blocks = blocks * waves.splits;
    plan.partials = tiling.column_tiles * waves.splits;
    const bool is_frugal = p.partial_bytes * plan.partials <= kWorkspaceBudget;
    const int shape = mma ? tiling.across : plan.channels * 32 + tiling.strips;
    best.consider(plan, shape, waves.cost * step_cost * (is_frugal ? 1 : 2));
  }
}

NhwcPlan search_mma(const WalkKey& p) {
  using Tile = NhwcMma;
  const int set_bytes = Tile::set_bytes(p.backward);
  const int table_bytes = p.finishes * norm_bytes(Tile::kChannels);
  const int stages = (2 + Tile::kMostStages) * set_bytes + table_bytes <= p.limits.shared_per_block
                         ? Tile::kMostStages
                         : 1;
  NhwcPlan block{{.kernel = Kernel::nhwc_mma,
                  .threads = Tile::kThreads,
                  .stages = stages,
                  .shared_bytes = (2 + stages) * set_bytes + table_bytes,
                  .channels = Tile::kChannels}};
  block.mosaic.strips = kMmaStrips;
  Ranking<NhwcPlan> best(p.choice);
  if (block.shared_bytes <= p.limits.shared_per_block) {
    consider_mosaics(best, block, p, Tile::kColumns, 65536 / Tile::kThreads);
  }
  return best.chosen();
}

// Tries each depth of channels with each number of strips.
NhwcPlan search_fma(const WalkKey& p) {
  const Walk walk(p);
  const int bytes = p.element_bytes, sector = 32 / bytes;
  const NhwcFma tile(bytes, walk.filter, walk.stride, p.backward);
  Ranking<NhwcPlan> best(p.choice);
  for (int channels = sector; channels < p.channels + sector; channels += sector) {
    if (channels / tile.width * tile.kFewestStrips > kNhwcFmaMostThreads) break;
    for (int strips = tile.kFewestStrips; strips <= 16; ++strips) {
      const auto pixels = [&](const Placement& at) {
        return at.scale * (at.scale * strips * tile.columns + at.halo);
      };
      NhwcPlan block{{.kernel = Kernel::nhwc_fma,
                      .threads = strips * channels / tile.width,
                      .stages = tile.kStages,
                      .stage_bytes = ((1 + p.finishes) * pixels(walk.source) +
                                      p.backward * pixels(walk.target)) *
                                     channels * bytes,
                      .channels = channels}};
      block.mosaic.strips = strips;
      const int parked = p.backward * block.threads * parked_pitch(tile.width, walk.filter) * 4;
      block.shared_bytes = filter_bytes(channels, walk.filter) +
                           p.is_normed * 2 * norm_bytes(channels) +
                           std::max(block.stages * block.stage_bytes, parked);
      if (block.threads > kNhwcFmaMostThreads || block.shared_bytes > p.limits.shared_per_block) {
        break;
      }
      consider_mosaics(best, block, p, strips * tile.columns, tile.registers);
    }
  }
  return best.chosen();
}

}  // namespace

Plan plan_small_map(const Problem& p, const DeviceLimits& limits, int64_t) {
  if (!has_tuned_filter(p)) return {};
  const Layout layout(p);
  using Tile = SmallMapMma;
  const auto fits = [](const Axis& axis) {
    return axis.pad == axis.filter / 2 && axis.input > axis.pad && axis.input <= Tile::kLongestSide;
  };
  // Unaligned pixels are faster as a mosaic. The channel count decides that and not the addresses,
  // so that a graph's workspace also serves buffers that are less aligned than it assumed.
  if (!layout.pixels || p.channels % 8 != 0 || !fits(p.h) || !fits(p.w) ||
      !nhwc_uses_mma(size_of(p.dtype), p.h.filter, p.h.stride)) {
    return {};
  }
  const int images = kMmaStrips / ceil_div(p.w.input, kMmaColumns);
  const int splits = ceil_div(p.batch, images), groups = ceil_div(p.channels, Tile::kChannels);
  const int shared_bytes = (1 + Tile::stages_input(p)) * p.h.input * Tile::kRowBytes +
                           bool(p.norms.unfinished) * norm_bytes(Tile::kChannels);

  // The mosaic overlaps moving and computing. That wins over a block with no neighbour to take
  // turns with, and in a 5x5 backward unless padding adds half to the mosaic.
  const bool is_alone = limits.resident_blocks(shared_bytes, 2) == limits.multiprocessors;
  const int padded = (p.h.input + p.h.pad) * (p.w.input + p.w.pad);
  const bool is_compact = p.h.filter == 5 && p.backward && 2 * padded < 3 * p.h.input * p.w.input;
  if (is_alone || is_compact || splits > most_splits(partial_bytes(p))) return {};
  return Plan(NhwcPlan{{.kernel = Kernel::nhwc_small_map_mma,
                        .threads = Tile::kThreads,
                        .stages = 1,
                        .shared_bytes = shared_bytes,
                        .channels = Tile::kChannels,
                        .channel_groups = groups,
                        .splits = splits,
                        .blocks = int64_t(groups) * splits,
                        .partials = splits},
                       images,
                       layout.aligned});
}

Plan plan_nhwc(const Problem& p, const DeviceLimits& limits, int64_t choice) {
  if (!has_tuned_filter(p)) return {};
  const WalkKey key = WalkKey::of(p, limits, choice);
  if (!key.layout.pixels) return {};
  const bool mma = nhwc_uses_mma(key.element_bytes, p.h.filter, p.h.stride);
  const NhwcPlan best = mma ? memoized<search_mma>(key) : memoized<search_fma>(key);
  return best.stages > 0 ? Plan(best) : Plan();
}

}  // namespace torch_ext::depthwise
