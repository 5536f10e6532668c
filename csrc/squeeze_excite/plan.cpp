#include <bit>

#include "squeeze_excite/problem.h"

namespace torch_ext::squeeze_excite {
namespace {

// It does not depend on the number of threads, and so neither do the sums.
Tiling cpu_tiling(const Problem& p) {
  constexpr int kTaskElements = 1 << 16, kFewestPixels = 64, kMostPixels = 4096;
  const int pixels = std::clamp(kTaskElements / p.channels, kFewestPixels, kMostPixels);
  return {.parts = ceil_div(p.plane, pixels)};
}

}  // namespace

Tiling make_tiling(const Problem& p, const DeviceLimits& limits) {
  if (!limits.is_gpu()) return cpu_tiling(p);
  Tiling t;
  const int wide = p.dtype == DType::float64 ? 1 : 16 / size_of(p.dtype);
  t.vector = (p.channels_last ? p.channels : p.plane) % wide == 0 ? wide : 1;
  const int columns = p.channels_last ? p.channels / t.vector : p.channels;
  const int items = p.channels_last ? p.plane : p.plane / t.vector;

  // A thread needs enough items to pay for its set-up, and the GPU enough threads for a few waves.
  constexpr int kThreadsToFill = 2048, kFewestItems = 8, kMostItems = 32, kMostParts = 256;
  const int64_t share =
      int64_t(p.batch) * columns * items / (limits.multiprocessors * kThreadsToFill);
  const int rows = ceil_div(items, std::clamp<int64_t>(share, kFewestItems, kMostItems));

  // Threads that lie side by side must cover whole sectors.
  const int most_width =
      p.channels_last ? kMostBlockChannels / wide
                      : kMostPassThreads / std::clamp<int>(std::bit_ceil(unsigned(rows)), 8, 64);
  t.groups = ceil_div(columns, most_width);
  t.width = ceil_div(columns, t.groups);
  const int most_rows = std::min(kMostPassThreads / t.width, 64);
  t.parts = std::min(ceil_div(rows, most_rows), kMostParts);
  t.rows = std::clamp(ceil_div(rows, t.parts), p.channels_last ? 1 : 8, most_rows);
  return t;
}

}  // namespace torch_ext::squeeze_excite
