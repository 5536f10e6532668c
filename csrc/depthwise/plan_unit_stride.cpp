// Plans for the kernels that take filters of any size at stride 1.
#include <array>
#include <bit>
#include <climits>
#include <cmath>

#include "common/host/memo.h"
#include "depthwise/plan.h"

namespace torch_ext::depthwise {
namespace {

constexpr int kShortestLine = 160;
constexpr int kTilesPerWarp = 8;
constexpr int kFewestMmaLineTaps = 5;
constexpr int kStride1Waves = 3;
constexpr int kFewestToeplitzTaps = 40;

// The cost model of band tiles, in elements staged.
constexpr double kToeplitzTurnCost = 10000;  // waiting for memory and for the block
constexpr double kToeplitzBlockCost = 8;     // multiplying by one block of a band
constexpr double kToeplitzPixelPiece =
    4;  // a pixel of n channels costs as if it had that many more
constexpr double kToeplitzBusyThreads = 1024;

std::array<View, 4> images_of(const Problem& p) {
  return {p.input, p.output, p.grad_output, p.grad_input};
}

template <typename Test>
bool all_images(const Problem& p, Test test) {
  return std::ranges::all_of(images_of(p), [&](const View& view) { return !view || test(view); });
}

bool is_one_row(const Problem& p) { return p.h.input == 1 && p.h.output == 1 && p.h.filter == 1; }

bool has_adjacent_channels(const Problem& p) { return p.channels > 1 && p.input.c == 1; }

bool suits_conv1d(const Problem& p) {
  return is_one_row(p) && p.w.dilation == 1 && p.w.filter <= kMostLineTaps &&
         p.w.pad < p.w.filter && p.w.input >= kShortestLine &&
         all_images(p, [](const View& view) { return view.w == 1; });
}

Plan plan_conv1d(const Problem& p, const DeviceLimits& limits) {
  const int bytes = size_of(p.dtype), halo = p.w.filter - 1;
  // In backward the tiles own the inputs, and also the outputs, for the bias gradient.
  const int positions = p.backward ? std::max(p.w.input, p.w.output + halo - p.w.pad) : p.w.output;
  const auto keeps_skew = [&](const View& view) { return p.batch == 1 || view.n % 8 == 0; };
  const bool mma = bytes == 2 && p.w.filter >= kFewestMmaLineTaps && all_images(p, keeps_skew) &&
                   !(p.backward && p.activation);
  const int tiles =
      ceil_div(positions, mma ? kLongestMmaTile : 32 * line_columns(bytes) - p.backward * halo);
  const int64_t all = int64_t(p.batch) * tiles;
  if (all >= INT_MAX) return {};

  Plan plan{.kernel = mma ? Kernel::conv1d_mma : Kernel::conv1d_fma,
            .threads = kLineThreads,
            .stages = kLineStages,
            .channels = 1};
  plan.lines = {Divisor(tiles), round_up(ceil_div(positions, tiles), mma ? 8 : 1)};
  plan.shared_bytes = kLineThreads / 32 * line_warp_bytes(bytes, p.backward);
  const int64_t filling = ceil_div(32 * limits.multiprocessors, p.channels);
  plan.splits = plan.partials =
      std::min({std::max(all / kTilesPerWarp, filling), all, most_splits(p, 1)});
  plan.blocks = ceil_div(int64_t(p.channels) * plan.splits, kLineThreads / 32);
  return plan;
}

Plan plan_stride1(const Problem& given, const DeviceLimits& limits) {
  // Threads slide down the columns. Where channels are adjacent, that may be along either axis.
  const bool along_channels = has_adjacent_channels(given);
  Plan plan{.kernel = Kernel::direct_stride1, .threads = kStride1Threads, .stages = 1};
  if (along_channels ? given.w.filter > given.h.filter || is_one_row(given)
                     : given.input.h == 1 && given.input.w > 1) {
    plan.arrangement = Arrangement::transposed;
  } else if (is_one_row(given)) {
    plan.arrangement = Arrangement::images_as_rows;
  }
  const Problem p = arranged(given, plan.arrangement);
  const int bytes = size_of(p.dtype);
  if (!all_images(p, [&](const View& view) { return view.h < INT_MAX / bytes / p.h.dilation; })) {
    return {};
  }

  Stride1Tiling& tiling = plan.stride1;
  const auto is_paired = [&](const View& view) {
    return view.c == 1 && is_aligned(view.data, 2 * bytes) &&
           (view.n | view.h | view.w | p.channels) % 2 == 0;
  };
  tiling.width = all_images(p, is_paired) ? 2 : 1;
  tiling.taps = p.h.filter <= 4 ? 4 : p.h.filter <= 8 ? 8 : 16;
  tiling.lanes =
      along_channels ? std::min(32u, std::bit_ceil(unsigned(p.channels / tiling.width))) : 1;
  const auto filter_bytes = [&] {
    return int64_t(tiling.lanes) * tiling.width * (p.taps() + 1) * 4;
  };
  while (tiling.lanes > 4 && filter_bytes() > 48 * 1024) tiling.lanes /= 2;
  if (filter_bytes() > limits.shared_per_block) return {};
  plan.shared_bytes = filter_bytes();
  plan.channels = tiling.lanes * tiling.width;
  plan.channel_groups = ceil_div(p.channels, plan.channels);

  const auto extent = [&](const Axis& axis) {
    return p.backward ? std::max(axis.input, axis.output) : axis.output;
  };
  const int phases = std::min(p.h.dilation, extent(p.h));
  const int64_t runs =
      int64_t(phases) * ceil_div(ceil_div(extent(p.h), p.h.dilation), stride1_rows(tiling.width));
  const double items = double(runs) * extent(p.w) * p.batch;
  if (items >= 1 << 30) return {};
  tiling.items = items;
  tiling.columns = Divisor(extent(p.w)), tiling.runs = Divisor(runs),
  tiling.phases = Divisor(phases);
  tiling.dilation = Divisor(p.h.dilation);

  // Each block of the convolution stages its filters, which a few items a thread pay for.
  const int members = kStride1Threads / tiling.lanes;
  const int wanted = ceil_div(kStride1Waves * 6 * limits.multiprocessors, plan.channel_groups);
  plan.splits = ceil_div(tiling.items, members * ceil_div(tiling.items, int64_t(members) * wanted));
  plan.blocks = int64_t(plan.channel_groups) * plan.splits;

  tiling.tasks = ceil_div(p.h.filter, tiling.taps) * p.w.filter;
  const int64_t warps = int64_t(plan.channel_groups) * tiling.tasks;
  plan.partials =
      std::min({ceil_div(kStride1Waves * 16 * limits.multiprocessors, warps), most_splits(p, 1),
                int64_t(ceil_div(tiling.items, 4 * 32 / tiling.lanes))});
  return plan;
}

// Tries each depth of channels with each size of tile, and whole images several at a time.
class ToeplitzSearch {
 public:
  ToeplitzSearch(const Problem& p, bool correlates, const DeviceLimits& limits)
      : p_(p),
        limits_(limits),
        correlates_(correlates),
        h_(p.h, p.backward && !correlates),
        w_(p.w, p.backward && !correlates),
        blocks_(toeplitz_blocks(p.w.reach())) {}

  ToeplitzTiling cheapest() {
    const int row_groups = ceil_div(p_.h.filter, toeplitz_filter_rows(blocks_));
    for (int channels = 1; channels <= 16 && channels < 2 * p_.channels; channels *= 2) {
      if (p_.h.reach() > 1024 || (correlates_ && channels * row_groups > kToeplitzMostWarps)) break;
      for (int rows = 16; rows <= 64 && rows < h_.targets + 16; rows += 16) {
        for (int columns = 16; columns <= 128 && columns < w_.targets + 16; columns += 16) {
          const bool is_whole = rows >= h_.targets && columns >= w_.targets;
          for (int images = 1; images <= (is_whole ? std::min(p_.batch, 16) : 1); ++images) {
            consider({channels, rows, columns, images, row_groups});
          }
        }
      }
    }
    return best_;
  }

 private:
  void consider(ToeplitzTiling tiling) {
    // Pitches of an odd number of 16 bytes keep the rows of a matrix in different banks.
    const auto plane = [](int rows, int pitch) { return round_up(rows * pitch, 64) + 8; };
    const int source_rows = tiling.rows + p_.h.reach() - 1;
    tiling.source_pitch = tiling.columns + blocks_ / 2 * 16 + 8;
    tiling.source_plane = plane(source_rows, tiling.source_pitch);
    tiling.own_plane = plane(tiling.rows, tiling.columns + 8);
    tiling.threads = 32 * (correlates_ ? tiling.channels * tiling.row_groups : 8);
    const int staged = tiling.planes() * (tiling.source_plane + tiling.own_plane) * 2;
    tiling.shared_bytes = correlates_
                              ? std::max(staged, tiling.threads * 16 * ceil_div(blocks_, 2))
                              : staged + tiling.channels * p_.h.filter * (8 * blocks_ + 8) * 4;
    const int across = ceil_div(w_.targets, tiling.columns);
    const int64_t tiles = int64_t(across) * ceil_div(h_.targets, tiling.rows);
    if (tiling.shared_bytes > limits_.shared_per_block || tiles >= (1 << 30) / p_.batch) return;
    tiling.across = Divisor(across), tiling.tiles = Divisor(tiles);

    const int groups = ceil_div(p_.channels, tiling.channels);
    const int resident =
        limits_.resident_blocks(tiling.shared_bytes, correlates_ ? 512 / tiling.threads : 3);
    const double together = double(resident) / limits_.multiprocessors;
    const double moved = std::min(source_rows, h_.sources) *
                             std::min(tiling.columns + p_.w.reach() - 1, w_.sources) +
                         std::min(tiling.rows, h_.targets) * std::min(tiling.columns, w_.targets);
    const double pieces = has_adjacent_channels(p_) ? kToeplitzPixelPiece : 0;
    const int units = tiling.planes() * (tiling.rows / 16) * (tiling.columns / 16);
    const double work =
        moved * (tiling.channels + pieces) * tiling.images +
        round_up(units, correlates_ ? 1 : 8) * p_.h.filter * (blocks_ + 1) * kToeplitzBlockCost;
    const double turn =
        together * work *
            std::sqrt(std::max(kToeplitzBusyThreads / together / tiling.threads, 1.0)) +
        kToeplitzTurnCost;
    const double setup =
        kToeplitzTurnCost + together * (tiling.channels * p_.taps() * 6 + tiling.shared_bytes / 16);
    const int64_t most =
        std::min<int64_t>(tiles * p_.batch, correlates_ ? most_splits(p_, 1) : INT_MAX);
    for (int waves = 1; waves <= 4; ++waves) {
      tiling.splits = std::clamp<int64_t>(waves * resident / groups, 1, most);
      const int64_t turns = ceil_div(ceil_div(tiles * p_.batch, tiling.splits), tiling.images);
      const double cost =
          ceil_div(int64_t(groups) * tiling.splits, resident) * (turns * turn + setup);
      if (cost < lowest_) best_ = tiling, lowest_ = cost;
    }
  }

  const Problem& p_;
  const DeviceLimits& limits_;
  const bool correlates_;
  const Slide h_, w_;
  const int blocks_;
  ToeplitzTiling best_{};
  double lowest_ = INFINITY;
};

Plan plan_toeplitz(const Problem& given, const DeviceLimits& limits) {
  // The longer side of the filter lies along the band, if it fits.
  const bool transposes = given.h.filter > given.w.filter ? given.h.reach() <= kWidestToeplitz
                                                          : given.w.reach() > kWidestToeplitz;
  Plan plan{.kernel = Kernel::toeplitz_mma, .stages = 1};
  plan.arrangement = transposes ? Arrangement::transposed : Arrangement::as_given;
  const Problem p = arranged(given, plan.arrangement);
  const auto has_small_strides = [](const View& view) {
    return std::max(view.h, view.w) < 1 << 30;
  };
  if (p.w.reach() > kWidestToeplitz || !all_images(p, has_small_strides)) return {};
  for (const bool correlates : {false, true}) {
    if (correlates && !p.needs_parameter_gradients()) break;
    const ToeplitzTiling tiling =
        memoize(std::to_array<int64_t>(
                    {p.batch, p.channels, p.h.input, p.w.input, p.h.output, p.w.output, p.h.filter,
                     p.w.filter, p.h.dilation, p.w.dilation, p.backward, correlates,
                     has_adjacent_channels(p), limits.multiprocessors, limits.shared_per_block}),
                [&] { return ToeplitzSearch(p, correlates, limits).cheapest(); });
    if (tiling.channels == 0) return {};
    plan.toeplitz[correlates] = tiling;
  }
  const ToeplitzTiling& first = plan.toeplitz[0];
  plan.threads = first.threads, plan.shared_bytes = first.shared_bytes;
  plan.channels = first.channels, plan.splits = first.splits;
  plan.blocks = int64_t(ceil_div(p.channels, first.channels)) * first.splits;
  plan.partials = plan.toeplitz[1].splits;
  return plan;
}

}  // namespace

Problem arranged(Problem p, Arrangement arrangement) {
  if (arrangement == Arrangement::transposed) {
    std::swap(p.h, p.w);
    for (View* view :
         {&p.input, &p.output, &p.grad_output, &p.grad_input, &p.weight, &p.grad_weight}) {
      std::swap(view->h, view->w);
    }
  } else if (arrangement == Arrangement::images_as_rows) {
    p.h = {p.batch, p.batch, 1, 1, 0, 1}, p.batch = 1;
    for (View* view : {&p.input, &p.output, &p.grad_output, &p.grad_input}) view->h = view->n;
  }
  return p;
}

Plan plan_unit_stride(const Problem& p, const DeviceLimits& limits) {
  if (p.h.stride > 1 || p.w.stride > 1 || p.multiplier > 1 || p.dtype == DType::float64 ||
      p.batch == 0) {
    return {};
  }
  if (suits_conv1d(p)) return plan_conv1d(p, limits);

  // Across planes the lattice loads each source again for every column of the filter.
  const bool is_wide = !has_adjacent_channels(p) && p.w.filter >= 5;
  if (size_of(p.dtype) == 2 && (p.taps() >= kFewestToeplitzTaps || is_wide) && !is_one_row(p)) {
    if (const Plan plan = plan_toeplitz(p, limits); plan.stages > 0) return plan;
  }
  return plan_stride1(p, limits);
}

}  // namespace torch_ext::depthwise
