#include <bit>

#include "common/mixed_dtypes.h"
#include "common/passes/images.h"

namespace torch_ext::passes {
namespace {

// It does not depend on the number of threads, and so neither do the sums.
Tiling cpu_tiling(const Images& p) {
  constexpr int kTaskElements = 1 << 16, kFewestPixels = 64, kMostPixels = 4096;
  constexpr int kMostLanes = 16;
  const int pixels = p.channels_last
                         ? std::clamp(kTaskElements / p.channels, kFewestPixels, kMostPixels)
                         : std::clamp(p.plane, 1, kMostPixels);
  Tiling t{.parts = ceil_div(p.plane, pixels)};
  t.width = p.channels_last ? p.channels : round_up(kTaskElements / pixels, kMostLanes);
  t.groups = ceil_div(p.channels, t.width);
  return t;
}

constexpr int kMostRows = 64, kMostParts = 256, kMostBlockChannels = 256;

// A block's set-up is long, so the fewest waves of blocks that keep the GPU full are best.
void split_pixels(const Images& p, const DeviceLimits& limits, Tiling& t) {
  constexpr int kSetUpItems = 12, kMostWaves = 3, kMostItems = 512;
  const int resident_warps = t.vector > 1 ? 16 : 32;  // as registers allow
  const int64_t slices = int64_t(std::max(p.batch, 1)) * t.groups;
  int64_t least = INT64_MAX;
  for (int rows = std::min(kMostThreads / t.width, kMostRows); rows > 0; rows = rows * 7 / 8) {
    const int resident = limits.multiprocessors * (resident_warps / ceil_div(rows * t.width, 32));
    const int64_t fewest = std::min(ceil_div(p.plane, rows * kMostItems), kMostParts);
    const int64_t most = std::min(ceil_div(p.plane, rows), kMostParts);
    for (int waves = 1; waves <= kMostWaves; ++waves) {
      const int parts = std::clamp(waves * resident / slices, fewest, most);
      const int items = ceil_div(p.plane, rows * parts);
      // Each part is also read back by what adds them up.
      const int64_t cost = ceil_div(slices * parts, resident) * (items + kSetUpItems) + parts / 4;
      if (cost < least) least = cost, t.rows = rows, t.parts = parts;
    }
  }
}

// A thread needs enough items to pay for its set-up, and the GPU enough threads for a few waves.
void split_planes(const Images& p, const DeviceLimits& limits, Tiling& t) {
  constexpr int kThreadsToFill = 2048, kFewestItems = 8, kMostItems = 32, kFewestRows = 8;
  const int items = p.plane / t.vector;
  const int64_t share =
      int64_t(p.batch) * p.channels * items / (limits.multiprocessors * kThreadsToFill);
  const int rows = ceil_div(items, std::clamp<int64_t>(share, kFewestItems, kMostItems));

  // Threads that lie side by side must cover whole sectors.
  const int padded_rows = std::clamp<int>(std::bit_ceil(unsigned(rows)), kFewestRows, kMostRows);
  t.groups = ceil_div(p.channels, kMostThreads / padded_rows);
  t.width = ceil_div(p.channels, t.groups);
  const int most_rows = std::min(kMostThreads / t.width, kMostRows);
  t.parts = std::min(ceil_div(rows, most_rows), kMostParts);
  t.rows = std::clamp(ceil_div(rows, t.parts), kFewestRows, most_rows);
}

}  // namespace

Tiling make_tiling(const Images& p, DType widest, const DeviceLimits& limits) {
  if (!limits.is_gpu()) return cpu_tiling(p);
  const int wide = vector_of(size_of(widest));
  Tiling t{.vector = (p.channels_last ? p.channels : p.plane) % wide == 0 ? wide : 1};
  if (!p.channels_last) return split_planes(p, limits, t), t;
  const int columns = p.channels / t.vector;
  t.groups = ceil_div(columns, kMostBlockChannels / wide);
  t.width = ceil_div(columns, t.groups);
  return split_pixels(p, limits, t), t;
}

}  // namespace torch_ext::passes
