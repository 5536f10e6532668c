// Plans for channels-first 3x3, 5x5 and 7x7 filters.
#include "depthwise/walk/plan.h"
#include "common/host/memo.h"
#include "common/host/ranking.h"
#include "depthwise/nchw/tiling.h"

namespace torch_ext::depthwise {
namespace {

// The cost model. Set-up costs are in steps of a walk, and piece costs in bytes: memory moves a
// piece of n bytes as if it had that many more.
TORCH_EXT_COST("nchw", kNchwOccupancyPower, 0.5);
TORCH_EXT_COST("nchw", kNchwTileSetup, 4);
TORCH_EXT_COST("nchw", kNchwBlockSetup, 0.75);  // in tiles
TORCH_EXT_COST("nchw", kRunPieceCost, 48);
TORCH_EXT_COST("nchw", kBankConflictCost, 0.15);
constexpr int kNchwMmaThreads = 128;

// How many turns shared memory takes to serve one read by a block's first warp.
int bank_conflicts(const NchwPlan& plan, const Placement& at, int pitch, int element_bytes) {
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
NchwPlan search(const WalkKey& p) {
  const Walk walk(p);
  const int bytes = p.element_bytes;
  const bool mma = nchw_uses_mma(bytes, walk.stride);
  const int columns = mma ? kMmaColumns : kNchwFmaColumns;
  const int strips = ceil_div(walk.width, columns);
  const int threads = !mma                           ? kNchwFmaThreads
                      : strips > kNchwMmaThreads / 2 ? kNchwMmaMostThreads
                                                     : kNchwMmaThreads;
  const int walkers = mma ? threads / 32 * kMmaStrips : threads;
  const int registers = mma ? nchw_mma_registers(walk.filter, p.backward)
                            : nchw_fma_registers(walk.filter, p.backward);

  Ranking<NchwPlan> best(p.choice);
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
      NchwPlan plan{{.kernel = mma ? Kernel::nchw_mma : Kernel::nchw_fma,
                     .threads = threads,
                     .stages = 1,
                     .channels = channels,
                     .channel_groups = ceil_div(p.channels, channels)},
                    walk.source,
                    walk.target,
                    {images, bands, rows, strips, row_tiles, ceil_div(p.batch, images) * row_tiles,
                     pitch(walk.source), pitch(walk.target),
                     int(std::bit_width(unsigned(threads / images))) - 1, p.layout.paired}};
      const NchwTiling& tiling = plan.planes;

      // Tensor-core walkers read on below the last plane, and mask what they find. The others take
      // whole steps, and at stride 2 a forward walk's last one ends a row below its windows.
      const int rows_beyond = mma ? rows + 2 * walk.filter : !p.backward * (walk.stride - 1);
      const int overrun = rows_beyond * p.w.input * bytes + mma * 64;
      const int staged = images * (tiling.source_pitch + (1 + p.backward) * tiling.target_pitch);
      const int parked = p.backward && !mma ? threads * parked_pitch(1, walk.filter) * 4 : 0;
      plan.shared_bytes = filter_bytes(channels, walk.filter) + std::max(staged + overrun, parked);
      if (plan.shared_bytes > p.limits.shared_per_block) continue;

      const Occupancy occupancy(plan, registers, p.limits);
      const int partials_per_split = mma ? threads / 32 / channels : 1;
      const Waves waves =
          split_into_waves(tiling.tiles, plan.channel_groups, occupancy.resident, kNchwBlockSetup,
                           most_splits(p.partial_bytes * partials_per_split));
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

Plan plan_nchw(const Problem& p, const DeviceLimits& limits, int64_t choice) {
  if (!has_tuned_filter(p)) return {};
  const WalkKey key = WalkKey::of(p, limits, choice);
  if (key.layout.pixels || !key.layout.planes) return {};
  const NchwPlan best = memoized<search>(key);
  return best.stages > 0 ? Plan(best) : Plan();
}

}  // namespace torch_ext::depthwise
