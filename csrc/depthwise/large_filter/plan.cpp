// Plans for large 16-bit filters at stride 1.
#include <climits>
#include <cmath>

#include "common/host/memo.h"
#include "common/host/ranking.h"
#include "depthwise/large_filter/tiling.h"
#include "depthwise/stride1.h"

namespace torch_ext::depthwise {
namespace {

constexpr int kFewestToeplitzTaps = 40;

// The cost model, in elements staged.
TORCH_EXT_COST("large_filter", kToeplitzTurnCost, 10000);  // waiting for memory and for the block
TORCH_EXT_COST("large_filter", kToeplitzBlockCost, 8);     // multiplying by one block of the matrix
TORCH_EXT_COST("large_filter", kToeplitzPixelPiece, 4);  // channels that a pixel seems to have more
TORCH_EXT_COST("large_filter", kToeplitzBusyThreads, 1024);

struct ToeplitzKey {
  int batch, channels;
  Axis h, w;
  bool backward, correlates, has_adjacent_channels;
  int64_t most_splits;
  DeviceLimits limits;

  auto operator<=>(const ToeplitzKey&) const = default;
};

// Tries each depth of channels with each size of tile, and whole images several at a time.
class ToeplitzSearch {
 public:
  explicit ToeplitzSearch(const ToeplitzKey& p)
      : p_(p),
        h_(p.h, p.backward && !p.correlates),
        w_(p.w, p.backward && !p.correlates),
        blocks_(toeplitz_blocks(p.w.reach())) {}

  ToeplitzTiling cheapest() {
    const int row_groups = ceil_div(p_.h.filter, toeplitz_filter_rows(blocks_));
    for (int channels = 1; channels <= 16 && channels < 2 * p_.channels; channels *= 2) {
      if (p_.h.reach() > 1024 || (p_.correlates && channels * row_groups > kToeplitzMostWarps))
        break;
      for (int rows = 16; rows <= 64 && rows < h_.targets + 16; rows += 16) {
        for (int columns = 16; columns <= 128 && columns < w_.targets + 16; columns += 16) {
          const bool is_whole = rows >= h_.targets && columns >= w_.targets;
          for (int images = 1; images <= (is_whole ? std::min(p_.batch, 16) : 1); ++images) {
            consider({channels, rows, columns, images, row_groups});
          }
        }
      }
    }
    return best_.chosen();
  }

 private:
  void consider(ToeplitzTiling tiling) {
    // Pitches of an odd number of 16 bytes keep the rows of a matrix in different banks.
    const auto plane = [](int rows, int pitch) { return round_up(rows * pitch, 64) + 8; };
    const int source_rows = tiling.rows + p_.h.reach() - 1;
    tiling.source_pitch = tiling.columns + blocks_ / 2 * 16 + 8;
    tiling.source_plane = plane(source_rows, tiling.source_pitch);
    tiling.own_plane = plane(tiling.rows, tiling.columns + 8);
    tiling.threads = 32 * (p_.correlates ? tiling.channels * tiling.row_groups : 8);
    const int staged = tiling.planes() * (tiling.source_plane + tiling.own_plane) * 2;
    tiling.shared_bytes = p_.correlates
                              ? std::max(staged, tiling.threads * 16 * ceil_div(blocks_, 2))
                              : staged + tiling.channels * p_.h.filter * (8 * blocks_ + 8) * 4;
    const int across = ceil_div(w_.targets, tiling.columns);
    const int64_t tiles = int64_t(across) * ceil_div(h_.targets, tiling.rows);
    if (tiling.shared_bytes > p_.limits.shared_per_block || tiles >= (1 << 30) / p_.batch) return;
    tiling.across = Divisor(across), tiling.tiles = Divisor(tiles);

    const int groups = ceil_div(p_.channels, tiling.channels);
    const int resident =
        p_.limits.resident_blocks(tiling.shared_bytes, p_.correlates ? 512 / tiling.threads : 3);
    const double together = double(resident) / p_.limits.multiprocessors;
    const double moved = std::min(source_rows, h_.sources) *
                             std::min(tiling.columns + p_.w.reach() - 1, w_.sources) +
                         std::min(tiling.rows, h_.targets) * std::min(tiling.columns, w_.targets);
    const double pieces = p_.has_adjacent_channels ? kToeplitzPixelPiece.value : 0;
    const int units = tiling.planes() * (tiling.rows / 16) * (tiling.columns / 16);
    const double work =
        moved * (tiling.channels + pieces) * tiling.images +
        round_up(units, p_.correlates ? 1 : 8) * p_.h.filter * (blocks_ + 1) * kToeplitzBlockCost;
    const double turn =
        together * work *
            std::sqrt(std::max(kToeplitzBusyThreads / together / tiling.threads, 1.0)) +
        kToeplitzTurnCost;
    const double setup =
        kToeplitzTurnCost +
        together * (tiling.channels * p_.h.filter * p_.w.filter * 6 + tiling.shared_bytes / 16);
    const int64_t most =
        std::min<int64_t>(tiles * p_.batch, p_.correlates ? p_.most_splits : INT_MAX);
    for (int waves = 1; waves <= 4; ++waves) {
      tiling.splits = std::clamp<int64_t>(waves * resident / groups, 1, most);
      const int64_t turns = ceil_div(ceil_div(tiles * p_.batch, tiling.splits), tiling.images);
      const double cost =
          ceil_div(int64_t(groups) * tiling.splits, resident) * (turns * turn + setup);
      best_.consider(tiling, (tiling.channels * 128 + tiling.rows) * 256 + tiling.columns, cost);
    }
  }

  const ToeplitzKey& p_;
  const Slide h_, w_;
  const int blocks_;
  Ranking<ToeplitzTiling> best_;
};

ToeplitzTiling search(const ToeplitzKey& key) { return ToeplitzSearch(key).cheapest(); }

}  // namespace

Plan plan_toeplitz(const Problem& given, const DeviceLimits& limits, int64_t) {
  // Across planes, direct/stride1.cu would load each source again for every column of the filter.
  const bool is_wide = !has_adjacent_channels(given) && given.w.filter >= 5;
  if (!suits_stride1(given) || size_of(given.dtype) != 2 || is_one_row(given) ||
      (given.taps() < kFewestToeplitzTaps && !is_wide)) {
    return {};
  }

  // The longer side of the filter lies along the Toeplitz matrix, if it fits.
  ToeplitzPlan plan{{.kernel = Kernel::toeplitz_mma, .stages = 1}};
  plan.is_transposed = given.h.filter > given.w.filter ? given.h.reach() <= kWidestToeplitz
                                                       : given.w.reach() > kWidestToeplitz;
  const Problem p = plan.as_shown(given);
  const auto has_small_strides = [](const View& view) {
    return std::max(view.h, view.w) < 1 << 30;
  };
  if (p.w.reach() > kWidestToeplitz || !all_images(p, has_small_strides)) return {};
  for (const bool correlates : {false, true}) {
    if (correlates && !p.needs_parameter_gradients()) break;
    const ToeplitzTiling tiling = memoized<search>(
        ToeplitzKey{p.batch, p.channels, p.h, p.w, p.backward, correlates, has_adjacent_channels(p),
                    most_splits(partial_bytes(p)), limits});
    if (tiling.channels == 0) return {};
    plan.toeplitz[correlates] = tiling;
  }
  const ToeplitzTiling& first = plan.toeplitz[0];
  plan.threads = first.threads, plan.shared_bytes = first.shared_bytes;
  plan.channels = first.channels, plan.splits = first.splits;
  plan.blocks = int64_t(ceil_div(p.channels, first.channels)) * first.splits;
  plan.partials = plan.toeplitz[1].splits;
  return Plan(plan);
}

}  // namespace torch_ext::depthwise
