// Plans for the kernels that take filters of any size at stride 1.
#include <array>
#include <bit>
#include <climits>
#include <cmath>

#include "common/memo.h"
#include "depthwise/plan.h"

namespace torch_ext::depthwise {
namespace {

constexpr int kShortestLine = 160;
constexpr int kLineTilesAWarp = 8;
constexpr int kLatticeWaves = 4;
constexpr int kFewestBandTaps = 40;

// The cost model of band tiles, in elements staged.
constexpr double kBandTileCost = 4000;
constexpr double kBandPixelPiece = 4;  // a pixel of n channels costs as if it had that many more
constexpr int kBandSharedBytes = 75000;

std::array<View, 4> images_of(const Problem& p) {
  return {p.input, p.output, p.grad_output, p.grad_input};
}

template <typename Test>
bool all_images(const Problem& p, Test test) {
  return std::ranges::all_of(images_of(p), [&](const View& view) { return !view || test(view); });
}

bool is_one_row(const Problem& p) { return p.h.input == 1 && p.h.output == 1 && p.h.filter == 1; }

bool has_adjacent_channels(const Problem& p) { return p.channels > 1 && p.input.c == 1; }

bool suits_lines(const Problem& p) {
  return is_one_row(p) && p.w.dilation == 1 && p.w.filter <= kMostLineTaps &&
         p.w.pad < p.w.filter && p.w.input >= kShortestLine &&
         all_images(p, [](const View& view) { return view.w == 1; });
}

Plan plan_lines(const Problem& p, const DeviceLimits& limits) {
  const int bytes = size_of(p.dtype), halo = p.w.filter - 1;
  // In backward the tiles own the inputs, and also the outputs, for the bias gradient.
  const int positions = p.backward ? std::max(p.w.input, p.w.output + halo - p.w.pad) : p.w.output;
  const int tiles = ceil_div(positions, 32 * line_columns(bytes) - p.backward * halo);
  const int64_t all = int64_t(p.batch) * tiles;
  if (all >= INT_MAX) return {};

  Plan plan{.kernel = Kernel::lines, .threads = kLineThreads, .stages = kLineStages, .channels = 1};
  plan.lines = {Divisor(tiles), ceil_div(positions, tiles)};
  plan.shared_bytes = kLineThreads / 32 * line_warp_bytes(bytes, p.backward);
  const int64_t filling = ceil_div(32 * limits.multiprocessors, p.channels);
  plan.slots = plan.partials =
      std::min({std::max(all / kLineTilesAWarp, filling), all, most_slots(p, 1)});
  plan.blocks = ceil_div(int64_t(p.channels) * plan.slots, kLineThreads / 32);
  return plan;
}

Plan plan_lattice(const Problem& given, const DeviceLimits& limits) {
  // Threads slide down the columns. Where channels are adjacent, that may be along either axis.
  const bool along_channels = has_adjacent_channels(given);
  Plan plan{.kernel = Kernel::lattice, .threads = kLatticeThreads, .stages = 1};
  if (along_channels ? given.w.filter > given.h.filter || is_one_row(given)
                     : given.input.h == 1 && given.input.w > 1) {
    plan.arrangement = Arrangement::transposed;
  } else if (is_one_row(given)) {
    plan.arrangement = Arrangement::images_as_rows;
  }
  const Problem p = arranged(given, plan.arrangement);
  const int bytes = size_of(p.dtype);
  if (!all_images(p, [&](const View& view) { return view.h < INT_MAX / bytes / p.h.dilation; }))
    return {};

  LatticeTiling& tiling = plan.lattice;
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
      int64_t(phases) * ceil_div(ceil_div(extent(p.h), p.h.dilation), lattice_rows(tiling.width));
  const double items = double(runs) * extent(p.w) * p.batch;
  if (items >= 1 << 30) return {};
  tiling.items = items;
  tiling.columns = Divisor(extent(p.w)), tiling.runs = Divisor(runs),
  tiling.phases = Divisor(phases);
  tiling.dilation = Divisor(p.h.dilation);

  // Each block of the convolution stages its filters, which a few items a thread pay for.
  const int members = kLatticeThreads / tiling.lanes;
  const int wanted = ceil_div(kLatticeWaves * 6 * limits.multiprocessors, plan.channel_groups);
  plan.slots = ceil_div(tiling.items, members * ceil_div(tiling.items, int64_t(members) * wanted));
  plan.blocks = int64_t(plan.channel_groups) * plan.slots;

  tiling.tasks = ceil_div(p.h.filter, tiling.taps) * p.w.filter;
  const int64_t warps = int64_t(plan.channel_groups) * tiling.tasks;
  plan.partials =
      std::min({ceil_div(kLatticeWaves * 16 * limits.multiprocessors, warps), most_slots(p, 1),
                int64_t(ceil_div(tiling.items, 4 * 32 / tiling.lanes))});
  return plan;
}

// Tries each depth of channels with each size of tile.
BandTiling plan_band_tiles(const Problem& p, bool correlates, const DeviceLimits& limits) {
  const bool owns_inputs = p.backward && !correlates;
  const int height = owns_inputs ? p.h.input : p.h.output,
            width = owns_inputs ? p.w.input : p.w.output;
  const int source_height = owns_inputs ? p.h.output : p.h.input,
            source_width = owns_inputs ? p.w.output : p.w.input;
  const int blocks = band_blocks(p.w.reach());
  const int row_groups = ceil_div(p.h.filter, band_filter_rows(blocks));

  BandTiling best{};
  double lowest = INFINITY;
  for (int channels = 1; channels <= 16 && channels < 2 * p.channels; channels *= 2) {
    if (correlates && channels * row_groups > kBandMostWarps) break;
    for (int rows = 16; rows <= 64 && rows < height + 16; rows += 16) {
      for (int columns = 16; columns <= 128 && columns < width + 16; columns += 16) {
        // Pitches of an odd number of 16 bytes keep the rows of a matrix in different banks.
        const auto plane = [](int rows, int pitch) { return round_up(rows * pitch, 64) + 8; };
        BandTiling tiling{
            .channels = channels, .rows = rows, .columns = columns, .row_groups = row_groups};
        const int64_t source_rows = rows + p.h.reach() - 1;
        if (source_rows > 1024) return best;
        tiling.source_pitch = columns + blocks / 2 * 16 + 8;
        tiling.source_plane = plane(source_rows, tiling.source_pitch);
        tiling.own_plane = plane(rows, columns + 8);
        tiling.threads = 32 * (correlates ? channels * row_groups : 8);
        const int staged = channels * (tiling.source_plane + tiling.own_plane) * 2;
        tiling.shared_bytes = correlates
                                  ? std::max(staged, tiling.threads * 4 * 4 * ceil_div(blocks, 2))
                                  : staged + channels * p.h.filter * (8 * blocks + 8) * 4;
        if (tiling.shared_bytes > limits.shared_per_block) continue;

        const int across = ceil_div(width, columns), tiles = across * ceil_div(height, rows);
        if (int64_t(tiles) * p.batch >= INT_MAX) continue;
        tiling.across = Divisor(across), tiling.tiles = Divisor(tiles);
        const int groups = ceil_div(p.channels, channels);
        const int resident =
            limits.resident_blocks(tiling.shared_bytes, correlates ? 512 / tiling.threads : 4);
        const int64_t most =
            std::min<int64_t>(tiles * p.batch, correlates ? most_slots(p, 1) : INT_MAX);
        tiling.slots = std::clamp<int64_t>(2 * resident / groups, 1, most);

        const double moved = std::min<int64_t>(source_rows, source_height) *
                                 std::min(columns + p.w.reach() - 1, source_width) +
                             std::min(rows, height) * std::min(columns, width);
        const double pieces = has_adjacent_channels(p) ? kBandPixelPiece : 0;
        const int units = std::max(channels * (rows / 16) * (columns / 16), correlates ? 1 : 8);
        const double multiplied = units * p.h.filter * (blocks + 1) * 8.0;
        const double warps = double(resident) / limits.multiprocessors * tiling.threads / 32;
        const double turns = ceil_div(int64_t(groups) * tiling.slots, resident) *
                             ceil_div(tiles * p.batch, tiling.slots);
        const double cost = turns * resident *
                            (moved * (channels + pieces) + multiplied + kBandTileCost) *
                            std::sqrt(std::max(16 / warps, 1.0)) *
                            (tiling.shared_bytes > kBandSharedBytes ? 1.2 : 1);
        if (cost < lowest) best = tiling, lowest = cost;
      }
    }
  }
  return best;
}

Plan plan_bands(const Problem& given, const DeviceLimits& limits) {
  // The longer side of the filter lies along the band, if it fits.
  const bool transposes = given.h.filter > given.w.filter ? given.h.reach() <= kWidestBand
                                                          : given.w.reach() > kWidestBand;
  Plan plan{.kernel = Kernel::bands, .stages = 1};
  plan.arrangement = transposes ? Arrangement::transposed : Arrangement::as_given;
  const Problem p = arranged(given, plan.arrangement);
  if (p.w.reach() > kWidestBand) return {};
  for (const bool correlates : {false, true}) {
    if (correlates && !p.needs_parameter_gradients()) break;
    const BandTiling tiling =
        memoize(std::to_array<int64_t>(
                    {p.batch, p.channels, p.h.input, p.w.input, p.h.output, p.w.output, p.h.filter,
                     p.w.filter, p.h.dilation, p.w.dilation, p.backward, correlates,
                     has_adjacent_channels(p), limits.multiprocessors, limits.shared_per_block}),
                [&] { return plan_band_tiles(p, correlates, limits); });
    if (tiling.channels == 0) return {};
    plan.bands[correlates] = tiling;
  }
  const BandTiling& first = plan.bands[0];
  plan.threads = first.threads, plan.shared_bytes = first.shared_bytes;
  plan.channels = first.channels, plan.slots = first.slots;
  plan.blocks = int64_t(ceil_div(p.channels, first.channels)) * first.slots;
  plan.partials = plan.bands[1].slots;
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
  if (suits_lines(p)) return plan_lines(p, limits);
  if (size_of(p.dtype) == 2 && p.taps() >= kFewestBandTaps && !is_one_row(p)) {
    if (const Plan plan = plan_bands(p, limits); plan.stages > 0) return plan;
  }
  return plan_lattice(p, limits);
}

}  // namespace torch_ext::depthwise
