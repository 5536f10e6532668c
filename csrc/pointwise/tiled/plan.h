// How the two kinds of product are spread over a GPU, and what a block keeps in shared memory.
#pragma once

#include "pointwise/tiled/problem.h"

namespace torch_ext::pointwise::tiled {

constexpr int kWarpPixels = 32, kRows = kWarpPixels / 8;  // the latter of a thread
constexpr int kWarpBytes = kWarpPixels * kSlab * 2, kWarps = 4, kThreads = 32 * kWarps;

// Only the usual access has blocks of more slabs of the result than this.
constexpr int kMostRareSlabs = 2;

// The product with the weights, which gives the output or the input's gradient.
struct ProductPlan {
  static constexpr int kStages = 3, kSlabBytes = kSlab * kSlab * 2;

  int slabs;  // of the result's channels in a block
  int column_tiles, splits, steps;
  int stage_bytes, shared_bytes;

  HOST_DEVICE static constexpr int registers(int slabs) {
    return slabs == 1 ? 128 : slabs <= 3 ? 168 : 255;
  }

  // A step's weights, and then the table of the norm that its source goes through.
  HOST_DEVICE static constexpr int step_bytes(int slabs) {
    return slabs * kSlabBytes + norm_bytes(kSlab);
  }

  int64_t packed_bytes() const { return int64_t(column_tiles) * steps * step_bytes(slabs); }
};

// The weight's gradient.
struct GradientPlan {
  static constexpr int kStages = 3;

  int slabs, groups;  // of a block's warps: across the input's channels, and along the pixels
  int depth;          // a block's channels of the output
  int slab_tiles, depth_tiles, splits;
  int input_bytes, output_bytes, stage_bytes, shared_bytes;

  HOST_DEVICE static constexpr int registers(int depth) {
    return depth == 32 ? 128 : depth <= 96 ? 168 : 255;
  }

  PartialWeights partials(float* data) const {
    return {data, splits, slab_tiles * slabs * kSlab, depth_tiles * depth, false};
  }
};

// Calls `body` with the access and a block's slabs of the result as constants.
template <typename Body>
void dispatch_sizes(Access access, int slabs, Body body) {
  dispatch_value<0, 1, 2>(int(access), [&]<typename Code>(Code) {
    dispatch_value<1, 2, 3, 4>(slabs, [&]<typename Slabs>(Slabs) {
      constexpr auto kAccess = Access(Code::value);
      if constexpr (kAccess == Access::chunks || Slabs::value <= kMostRareSlabs) {
        body.template operator()<kAccess, Slabs::value>();
      }
    });
  });
}

ProductPlan plan_product(const Problem& problem, const DeviceLimits& limits);
GradientPlan plan_gradient(const Problem& problem, const DeviceLimits& limits);

// Defined in the CUDA library only.
void run_product(const Problem& problem, const ProductPlan& plan, char* packed,
                 const Device& device);
void run_gradient(const Problem& problem, const GradientPlan& plan, float* partials,
                  const Device& device);

}  // namespace torch_ext::pointwise::tiled
