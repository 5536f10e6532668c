#include "pointwise/tiled/plan.h"

#include "common/host/memo.h"
#include "common/host/ranking.h"

namespace torch_ext::pointwise::tiled {
namespace {

// The cost model, in instructions for one warp's 32 pixels.
TORCH_EXT_COST("pointwise", kStepCost, 120);      // to load a slab
TORCH_EXT_COST("pointwise", kPrologueCost, 200);  // to normalise or finish one
TORCH_EXT_COST("pointwise", kProductCost, 80);    // to multiply it with another's worth of channels
TORCH_EXT_COST("pointwise", kEpilogueCost, 250);  // for each slab of results
TORCH_EXT_COST("pointwise", kTileCost, 200);      // to find its pixels
TORCH_EXT_COST("pointwise", kGradientLoadCost, 50);  // of a gradient's slab, which warps share
TORCH_EXT_COST("pointwise", kLatency, 1.5);  // in turns of other warps that a warp waits anyway

// Of partial weights, which a multiprocessor writes and reads again in an instruction's time.
TORCH_EXT_COST("pointwise", kPartialBytesPerInstruction, 16);

// All that a search sees.
struct Key {
  int pixels, source_slabs, target_slabs;
  bool is_usual, changes_source, has_twin, finishes;
  DeviceLimits limits;

  auto operator<=>(const Key&) const = default;
};

int resident_blocks(const Key& p, int shared_bytes, int registers) {
  return p.limits.resident_blocks(shared_bytes, 512 / round_up(registers, 8));
}

// A block has a warp on each scheduler.
double time_of(const Key& p, int64_t blocks, int turns, double cost) {
  return (ceil_div(blocks, p.limits.multiprocessors) + kLatency) * turns * cost;
}

int most_slabs(const Key& p) { return p.is_usual ? 4 : kMostRareSlabs; }

ProductPlan search_product(const Key& p) {
  Ranking<ProductPlan> best;
  for (int slabs = 1; slabs <= most_slabs(p); ++slabs) {
    ProductPlan plan{slabs, ceil_div(p.target_slabs, slabs), 0, p.source_slabs};
    plan.stage_bytes = plan.step_bytes(slabs) + (1 + p.has_twin) * kWarps * kWarpBytes;
    const int totals = kWarps * slabs * kSlab * sizeof(ShiftedSums<float>);
    plan.shared_bytes = plan.kStages * plan.stage_bytes + norm_bytes(slabs * kSlab) + totals;

    const int resident = resident_blocks(p, plan.shared_bytes, plan.registers(slabs));
    const int tiles = ceil_div(p.pixels, kWarps * kWarpPixels);
    const int turns = ceil_div(tiles, std::max(resident / plan.column_tiles, 1));
    plan.splits = ceil_div(tiles, turns);
    const double step = kStepCost + p.changes_source * kPrologueCost + slabs * kProductCost;
    const double time = time_of(p, int64_t(plan.splits) * plan.column_tiles, turns,
                                kTileCost + plan.steps * step + slabs * kEpilogueCost);
    best.consider(plan, slabs, time);
  }
  return best.chosen();
}

GradientPlan search_gradient(const Key& p) {
  Ranking<GradientPlan> best;
  const auto consider = [&](GradientPlan plan) {
    plan.slab_tiles = ceil_div(p.source_slabs, plan.slabs);
    plan.depth_tiles = ceil_div(p.target_slabs * kSlab, plan.depth);
    plan.input_bytes = (1 + p.has_twin) * kWarps * kWarpBytes;
    plan.output_bytes = plan.groups * kWarpPixels * pitch_of(plan.depth);
    plan.stage_bytes = plan.input_bytes + (1 + p.finishes) * plan.output_bytes;
    const int block_bytes = plan.slabs * kSlab * plan.depth * sizeof(float);
    plan.shared_bytes = norm_bytes(plan.depth) + plan.kStages * plan.stage_bytes;
    if (plan.shared_bytes > p.limits.shared_per_block) return;

    const int64_t tiles = int64_t(plan.slab_tiles) * plan.depth_tiles;
    const int rounds = ceil_div(p.pixels, plan.groups * kWarpPixels);
    const double output = kGradientLoadCost + p.finishes * kPrologueCost;
    const double round = kStepCost + p.changes_source * kPrologueCost +
                         plan.depth / kSlab * (kProductCost + output / plan.slabs);
    const int most = resident_blocks(p, plan.shared_bytes, plan.registers(plan.depth));
    for (int resident = most; resident > 0; resident -= p.limits.multiprocessors) {
      const int turns = ceil_div(rounds, std::max<int64_t>(resident / tiles, 1));
      plan.splits = ceil_div(rounds, turns);
      const double partial_bytes = double(plan.splits) * tiles * block_bytes;
      const double time = time_of(p, plan.splits * tiles, turns, round) +
                          partial_bytes / p.limits.multiprocessors / kPartialBytesPerInstruction;
      best.consider(plan, plan.depth * kSlab + plan.slabs, time);
    }
  };
  for (int depth = kSlab; depth <= most_slabs(p) * kSlab; depth += kSlab) {
    for (int slabs = 1; slabs <= kWarps; slabs *= 2) consider({slabs, kWarps / slabs, depth});
  }
  return best.chosen();
}

}  // namespace

ProductPlan plan_product(const Problem& p, const DeviceLimits& limits) {
  const bool changes_source = p.twin() || (!p.backward && p.norms.before);
  return memoized<search_product>(Key{p.pixels.count, p.source().slabs(), p.target().slabs(),
                                      p.access == Access::chunks, changes_source, bool(p.twin()),
                                      false, limits});
}

GradientPlan plan_gradient(const Problem& p, const DeviceLimits& limits) {
  return memoized<search_gradient>(Key{p.pixels.count, p.input.slabs(), p.output.slabs(),
                                       p.access == Access::chunks, p.gate || p.norms.before,
                                       bool(p.gate), bool(p.norms.unfinished), limits});
}

}  // namespace torch_ext::pointwise::tiled
