// Plans for sequences.
#include <bit>
#include <climits>

#include "depthwise/conv1d/causal.h"
#include "depthwise/conv1d/tiling.h"
#include "depthwise/stride1.h"
#include "depthwise/walk/plan.h"

namespace torch_ext::depthwise {
namespace {

constexpr int kShortestLine = 160, kShortestUnderLongFilter = 64;  // which stretch.cu cannot take
constexpr int kTilesPerWarp = 8;
constexpr int kFewestMmaLineTaps = 5, kFewestMosaicTaps = 9;
constexpr int kResidentStretchThreads = 512;  // on a multiprocessor, by their registers
constexpr double kStretchSetup = 1.5;         // in images
constexpr double kMosaicSetup = 1;            // in tiles

// For the kernels of window.cuh. Their positions reach a window past either end.
bool suits_window(const Problem& p) {
  return suits_stride1(p) && is_one_row(p) && !p.h.pad && p.w.filter <= kMostLineTaps &&
         p.w.pad < p.w.reach() && p.w.dilation < 1 << 16 && p.w.input + p.w.output < 1 << 29;
}

bool has_dense_lines(const Problem& p) {
  return all_images(p, [](const View& view) { return view.w == 1; });
}

bool suits_conv1d(const Problem& p) {
  const int shortest = p.w.filter > kMostLineTaps ? kShortestUnderLongFilter : kShortestLine;
  return is_one_row(p) && p.w.dilation == 1 && p.w.filter <= kMostLongTaps &&
         p.w.pad < p.w.filter && p.w.input >= shortest && has_dense_lines(p);
}

// The most lanes in one bank of shared memory, if groups of `count` lie so many bytes apart.
int bank_conflicts(int count, int lane_bytes, int group_bytes) {
  int in_bank[32] = {};
  for (int lane = 0; lane < 32; ++lane) {
    ++in_bank[(lane % count * lane_bytes + lane / count * group_bytes) / 4 % 32];
  }
  return std::ranges::max(in_bank);
}

}  // namespace

Plan plan_causal(const Problem& p, const DeviceLimits& limits, int64_t) {
  const bool is_causal = p.w.dilation == 1 && p.w.pad == p.w.filter - 1 && p.w.output >= p.w.input;
  const bool knows_activation = !p.activation || p.activation.kind == Activation::silu;
  if (!suits_stride1(p) || !is_one_row(p) || p.h.pad || !is_causal || !knows_activation) return {};
  const int64_t most_segments = most_splits(partial_bytes(p)) / p.batch;
  if (most_segments == 0) return {};
  CausalPlan plan{
      {.kernel = Kernel::conv1d_causal, .threads = causal::kThreads, .stages = 1, .channels = 1},
      causal::make_plan(as_causal(p), limits, most_segments)};

  // The other families do better with what is not aligned.
  if (plan.own.vector == 1) return {};
  plan.splits = plan.partials = p.batch * plan.own.segments;
  plan.blocks = ceil_div(plan.own.threads, plan.threads);
  return Plan(plan);
}

Plan plan_conv1d(const Problem& p, const DeviceLimits& limits, int64_t) {
  if (!suits_stride1(p) || !suits_conv1d(p)) return {};
  const int bytes = size_of(p.dtype), halo = p.w.filter - 1;
  // In backward the tiles own the inputs, and also the outputs, for the bias gradient.
  const int positions = p.backward ? std::max(p.w.input, p.w.output + halo - p.w.pad) : p.w.output;
  const auto keeps_skew = [&](const View& view) { return p.batch == 1 || view.n % 8 == 0; };

  // Only CUDA cores recompute an activation, but they take long filters only in fp32.
  const bool needs_mma = bytes == 2 && p.w.filter > kMostLineTaps;
  const bool suits_mma =
      bytes == 2 && p.w.filter >= kFewestMmaLineTaps && all_images(p, keeps_skew);
  if (needs_mma && !suits_mma) return {};
  const bool mma = needs_mma || (suits_mma && !(p.backward && p.activation));
  const int tiles =
      ceil_div(positions, mma ? kLongestMmaTile : 32 * stretch_columns(bytes) - p.backward * halo);
  const int64_t all = int64_t(p.batch) * tiles;
  if (all >= INT_MAX) return {};

  Conv1dPlan plan{{.kernel = mma ? Kernel::conv1d_mma : Kernel::conv1d_fma,
                   .threads = kLineThreads,
                   .stages = kLineStages,
                   .channels = 1}};
  plan.lines = {Divisor(tiles), round_up(ceil_div(positions, tiles), mma ? 8 : 1)};
  plan.shared_bytes = kLineThreads / 32 * line_warp_bytes(bytes, line_room(p.w.filter), p.backward);
  const int64_t filling = ceil_div(32 * limits.multiprocessors, p.channels);
  plan.splits = plan.partials =
      std::min({std::max(all / kTilesPerWarp, filling), all, most_splits(partial_bytes(p))});
  plan.blocks = ceil_div(int64_t(p.channels) * plan.splits, kLineThreads / 32);
  return Plan(plan);
}

Plan plan_conv1d_stretch(const Problem& p, const DeviceLimits& limits, int64_t) {
  if (!suits_window(p) || !has_dense_lines(p)) return {};
  const int bytes = size_of(p.dtype), dilation = p.w.dilation;
  const int extent = p.backward ? std::max(p.w.input, p.w.output) : p.w.output;
  const int threads =
      dilation > kMostStretchThreads / 2 ? kMostStretchThreads : kMostStretchThreads / 2;
  if (dilation > threads || (dilation > 1 && p.w.filter > kMostDilatedTaps)) return {};

  // A run from each phase of the dilation makes a span.
  Conv1dStretchPlan plan{{.kernel = Kernel::conv1d_stretch, .stages = kStretchStages}};
  const int span = stretch_columns(bytes) * dilation, all_spans = ceil_div(extent, span);
  const int spans = even_part(all_spans, threads / dilation), runs = spans * dilation;
  plan.length = spans * span, plan.runs = runs, plan.dilation = Divisor(dilation);
  plan.tiles = ceil_div(all_spans, spans);

  const auto has_lines_of = [](const View& view, int length) { return !view || view.c == length; };
  const bool joins = plan.tiles == 1 && has_lines_of(p.input, p.w.input) &&
                     has_lines_of(p.grad_input, p.w.input) && has_lines_of(p.output, p.w.output) &&
                     has_lines_of(p.grad_output, p.w.output);
  plan.channels = even_part(p.channels, joins ? threads / runs : 1);
  const Slide w(p.w, p.backward);
  plan.fastest = Divisor(runs);
  if (const int lines = std::bit_floor(unsigned(plan.channels)); lines > 1 && dilation == 1) {
    const int line = w.sources * bytes, run = stretch_columns(bytes) * bytes;
    if (bank_conflicts(lines, line, run) < bank_conflicts(runs, run, line)) {
      plan.channels = lines, plan.fastest = Divisor(lines), plan.is_across_lines = true;
    }
  }
  plan.channel_groups = ceil_div(p.channels, plan.channels);
  plan.threads = round_up(plan.channels * runs, 32);

  const auto room = [&](int length, int used) {
    return stretch_bytes(int64_t(plan.channels - 1) * length + std::min(used, length), bytes);
  };
  const int64_t source_bytes = room(w.sources, plan.length + p.w.reach() - 1);
  if (source_bytes > limits.shared_per_block) return {};
  plan.source_bytes = source_bytes, plan.target_bytes = room(w.targets, plan.length);
  plan.stage_bytes = plan.source_bytes + p.backward * plan.target_bytes;
  plan.shared_bytes = std::max(2 * plan.target_bytes + plan.stages * plan.stage_bytes,
                               p.backward * (p.w.filter + 1) * (plan.threads + 1) * 4);
  const int64_t most = most_splits(partial_bytes(p)) / plan.tiles;
  if (plan.shared_bytes > limits.shared_per_block || most == 0) return {};

  const int resident =
      limits.resident_blocks(plan.shared_bytes, kResidentStretchThreads / plan.threads);
  const int64_t blocks = int64_t(plan.channel_groups) * plan.tiles;
  plan.splits = split_into_waves(p.batch, blocks, resident, kStretchSetup, most).splits;
  plan.blocks = blocks * plan.splits, plan.partials = plan.tiles * plan.splits;
  return Plan(plan);
}

Plan plan_conv1d_mosaic(const Problem& p, const DeviceLimits& limits, int64_t) {
  const auto has_whole_chunks = [&](const View& view) {
    return view.c == 1 && is_aligned(view.data, 16) && (view.n | view.w | p.channels) % 8 == 0;
  };
  if (!suits_window(p) || p.w.dilation > 1 || p.w.filter < kFewestMosaicTaps ||
      size_of(p.dtype) != 2 || !all_images(p, has_whole_chunks)) {
    return {};
  }
  const Slide w(p.w, p.backward);
  const int period = std::max(w.sources + w.lead, w.targets + p.w.filter - 1 - w.lead);
  if (double(p.batch + 1) * period >= 1 << 30) return {};

  Conv1dMosaicPlan plan{{.kernel = Kernel::conv1d_mosaic_mma,
                         .threads = kMosaicThreads,
                         .stages = mosaic_stages(p.backward),
                         .channels = kMosaicChannels},
                        Divisor(period),
                        ceil_div(p.batch * period, kMosaicTile)};
  plan.stage_bytes = mosaic_offset((1 + p.backward) * kMosaicTile + kMostLineTaps);
  plan.shared_bytes = kMosaicFilterBytes + plan.stages * plan.stage_bytes;
  if (plan.shared_bytes > limits.shared_per_block) return {};
  plan.channel_groups = ceil_div(p.channels, plan.channels);
  const int resident = limits.resident_blocks(plan.shared_bytes, kMosaicBlocks);
  const int64_t most = most_splits(partial_bytes(p));
  plan.splits = plan.partials =
      split_into_waves(plan.tiles, plan.channel_groups, resident, kMosaicSetup, most).splits;
  plan.blocks = int64_t(plan.channel_groups) * plan.splits;
  return Plan(plan);
}

Plan plan_conv1d_stream(const Problem& p, const DeviceLimits& limits, int64_t) {
  const auto fits = [&](const View& view) { return view.w < (1 << 28) / p.w.dilation; };
  if (!suits_window(p) || !has_adjacent_channels(p) || !all_images(p, fits)) return {};
  const int extent = p.backward ? std::max(p.w.input + p.w.pad, p.w.output) : p.w.output;
  const int steps = ceil_div(extent, stream_positions(line_filter_taps(p.w.filter)) * p.w.dilation);
  const double all = double(p.batch) * p.w.dilation * steps;
  if (all >= 1 << 30) return {};

  Conv1dStreamPlan plan{
      {.kernel = Kernel::conv1d_stream, .threads = kStreamThreads, .stages = 1, .channels = 1}};
  plan.steps = Divisor(steps), plan.dilation = Divisor(p.w.dilation);
  const int resident = stream_blocks(line_filter_taps(p.w.filter), p.backward) * kStreamThreads *
                       limits.multiprocessors;
  plan.splits = plan.partials = std::min<int64_t>(
      {std::max(resident / p.channels, 1), int(all), most_splits(partial_bytes(p))});
  plan.blocks = ceil_div(int64_t(p.channels) * plan.splits, kStreamThreads);
  return Plan(plan);
}

}  // namespace torch_ext::depthwise
