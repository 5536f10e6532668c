// How a pass is spread over a GPU, and what a block keeps in shared memory.
#pragma once

#include "pointwise/thin/problem.h"

namespace torch_ext::pointwise::thin {

constexpr int kMostWarps = kMostWide / kSlab;

HOST_DEVICE constexpr int stages_of(int depth) { return depth > 48 ? 3 : 4; }

// A thread holds its slab's weights and its share of their gradient.
HOST_DEVICE constexpr int registers_of(Pass pass, int depth) {
  if (pass == Pass::narrow_gradient) return depth > 32 ? 168 : 128;
  return pass == Pass::sum_gradients && depth > 32 ? 200 : 128;
}

struct Tiling {
  int slabs, groups;  // of a block's warps: across the channels, and along the pixels
  int blocks;
  int wide_bytes, narrow_bytes, stage_bytes, shared_bytes;

  HOST_DEVICE int warps() const { return slabs * groups; }
  HOST_DEVICE int partials() const { return blocks * groups; }
};

inline Tiling make_tiling(const Problem& p, Pass pass, const DeviceLimits& limits) {
  constexpr int kMostGroups = 4, kRegisters = 65536, kFewestTiles = 4;
  const Traits traits = traits_of(pass);
  const int depth = p.depth();
  Tiling t{.slabs = p.slabs(), .groups = std::min(kMostWarps / p.slabs(), kMostGroups)};
  for (;; --t.groups) {
    t.wide_bytes = traits.reads_wide * t.warps() * kTilePixels * kSlab * 2;
    t.narrow_bytes = t.groups * kTilePixels * pitch_of(depth);
    t.stage_bytes = t.wide_bytes + (p.addend ? 2 : 1) * t.narrow_bytes;
    // The weights pass through the place where two tiles' partial products will lie.
    const int weights = t.slabs * kSlab * pitch_of(depth);
    const int products = traits.writes_narrow * 2 * t.warps() * kTilePixels * depth * 4;
    t.shared_bytes = stages_of(depth) * t.stage_bytes + std::max(weights, products);
    if (t.shared_bytes <= limits.shared_per_block || t.groups == 1) break;
  }
  const int by_registers = kRegisters / (round_up(registers_of(pass, depth), 8) * 32 * t.warps());
  const int64_t tiles = ceil_div(p.pixels, t.groups * kTilePixels);
  t.blocks = std::min<int64_t>(limits.resident_blocks(t.shared_bytes, by_registers),
                               ceil_div(tiles, kFewestTiles));
  return t;
}

// The pass of a call that leaves partial sums.
inline Pass summing_pass(const Problem& p) {
  return !p.backward ? Pass::widen : p.widens ? Pass::narrow_gradient : Pass::sum_gradients;
}

}  // namespace torch_ext::pointwise::thin
