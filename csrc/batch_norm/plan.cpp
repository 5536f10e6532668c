#include "batch_norm/plan.h"

#include <array>
#include <bit>
#include <cmath>
#include <numeric>

#include "common/host/json.h"
#include "common/host/memo.h"
#include "common/host/ranking.h"
#include "common/host/switches.h"

namespace torch_ext::batch_norm {
namespace {

// The cost model's unit is the time in which a multiprocessor moves one byte while all are busy.
TORCH_EXT_COST("batch_norm", kRoundCost, 35e3);    // filling the pipeline
TORCH_EXT_COST("batch_norm", kThreadCost, 40);     // reducing within a block
TORCH_EXT_COST("batch_norm", kBarrierCost, 30e3);  // and then across blocks
TORCH_EXT_COST("batch_norm", kClusterCost, 65e3);  // or within a cluster, whose blocks start as one
TORCH_EXT_COST("batch_norm", kRestartCost, 80e3);  // draining the pipeline before a further round
// Of a multiprocessor's usual bandwidth, when others idle.
TORCH_EXT_COST("batch_norm", kFastestShare, 1.6);
// Of threads with little to do, unless the tensor is large.
TORCH_EXT_COST("batch_norm", kLightPace, 1.3);
// Bytes that a multiprocessor finds there in the second pass.
TORCH_EXT_COST("batch_norm", kL2Share, 150e3);
TORCH_EXT_COST("batch_norm", kL2Cost, 0.15);
// What is left of kL2Share where blocks share a multiprocessor, as their passes are out of step.
TORCH_EXT_COST("batch_norm", kSharedL2, 0.55);
// A cluster stays within one group of multiprocessors. Each further block of it leaves about this
// many of the GPU's places for a block empty.
TORCH_EXT_COST("batch_norm", kClusterWaste, 6.5);

// Memory moves a piece of n bytes as if it had this many more. Pieces that are whole cache lines,
// or whose neighbours other blocks read at the same time, cost a fraction of that.
TORCH_EXT_COST("batch_norm", kPieceCost, 32);
TORCH_EXT_COST("batch_norm", kWholeLineShare, 0.25);
TORCH_EXT_COST("batch_norm", kSameRoundShare, 0.7);

// An all-reduce may hold this many multiprocessors. A grid with a barrier starts only when all its
// blocks can, so it leaves them free. Other plans are costed without them for a share of the time.
constexpr int kSpared = 16;
constexpr double kTimeBeside = 0.35;

constexpr int kLargestFoldedPlane = 400, kFewestFoldedImages = 16;
constexpr int kFewestFoldedPlanes = 8;  // in a group, which then starts on a byte of the mask
constexpr int kMostBytesAThread = 3 * kInFlight * kChunkBytes + 96;  // its slots and its scratch

// Empty for planes that a block walks along.
Rows rows_of(const Problem& p, const DeviceLimits& limits) {
  const int width = kChunkBytes / size_of(p.dtype), pixels = width / std::gcd(width, p.channels);
  const auto is_dense = [&](const View& view) {
    return !view || (p.channels_last() ? view.n == p.channels : view.c == p.plane);
  };
  const auto folds_with = [&](int64_t threads) {
    return threads <= kMostThreads && width > 2 && std::ranges::all_of(p.images(), is_dense) &&
           int64_t(std::bit_ceil(uint64_t(threads))) * kMostBytesAThread <= limits.shared_per_block;
  };
  if (!p.channels_last()) {
    if (!folds_planes(p) || !folds_with(kFewestFoldedPlanes * p.plane / width)) return {};
    return {p.batch, p.channels * p.plane, int(p.plane), true};
  }
  // Backward's gradient may not be dense where forward's tensors were, which a mask would show.
  if (p.mask || p.batch % pixels != 0 || !folds_with(p.channels)) return {p.batch, p.channels};
  return {p.batch / pixels, pixels * p.channels, pixels};
}

// Bytes that each pass moves for one chunk of the input.
struct Traffic {
  int staged;  // in a thread's slot
  int reread, once;
  bool is_light;  // in instructions, so that half the threads can keep up with memory

  explicit Traffic(const Problem& p) {
    const int tensors = 1 + p.backward + bool(p.residual);
    staged = tensors * kChunkBytes + (p.backward && p.mask ? 4 : 0);
    reread = p.reduces() && p.applies() ? (p.backward ? tensors : 1) * kChunkBytes : 0;
    once = (tensors + p.applies() + bool(p.grad_residual)) * kChunkBytes;
    is_light = p.backward && reread && tensors == 2 && !p.mask && p.channels_last() &&
               p.channels * size_of(p.dtype) % kChunkBytes == 0 &&
               (!p.activation || Activation::clamps(p.activation.kind));
  }

  auto operator<=>(const Traffic&) const = default;
};

struct SearchKey {
  int64_t batch, plane;
  int channels;
  Rows rows;
  DType dtype;
  bool reduces;
  Traffic traffic;
  DeviceLimits limits;
  int64_t choice;

  auto operator<=>(const SearchKey&) const = default;
  bool channels_last() const { return rows.length > 0; }
};

struct Split {
  int channels, threads, parts, groups_per_round;
  bool is_cluster = false;  // of a group's parts
  int sharers = 1;          // of a multiprocessor's shared memory
};

class Search {
 public:
  explicit Search(const SearchKey& key)
      : p_(key),
        width_(kChunkBytes / size_of(key.dtype)),
        resident_threads_(resident_threads(key.channels_last(), size_of(key.dtype))),
        spared_(key.reduces ? std::min(kSpared, key.limits.multiprocessors / 6) : 0),
        best_(key.choice) {}

  Plan chosen() {
    if (!p_.channels_last()) {
      try_groups_of(1);
    } else if (p_.rows.are_planes) {
      for (int channels = kFewestFoldedPlanes; channels <= 128; channels *= 2) {
        try_groups_of(channels);
      }
    } else if (p_.rows.copies > 1) {
      try_groups_of(p_.channels);
    } else {
      // A group starts on a byte of the mask, and is best a whole number of sectors.
      const int step = std::max(8, 2 * width_), all = round_up(p_.channels, 8);
      for (int channels = step; channels < std::min(all, 257); channels += step) {
        try_groups_of(channels);
      }
      if (all <= 256) try_groups_of(all);
    }
    return best_.chosen();
  }

 private:
  void try_groups_of(int channels) {
    const int groups = ceil_div(p_.channels, channels), processors = p_.limits.multiprocessors;
    const int most_in_grid = processors - spared_;
    const int fewest = std::max({channels, channels * p_.rows.copies / width_, 64});
    for (int threads = kMostThreads; threads >= fewest; threads /= 2) {
      consider({channels, threads, 1, groups});
      for (int rounds = 1; rounds <= std::min(groups, 64); ++rounds) {
        const int at_once = ceil_div(groups, rounds);
        if (2 * at_once <= most_in_grid)
          consider({channels, threads, most_in_grid / at_once, at_once});
      }
      if (!p_.reduces) consider({channels, threads, ceil_div(32 * processors, groups), groups});
    }

    // Pixels would have to be cut into narrow groups to make enough clusters, which costs more.
    if (!p_.reduces || (p_.channels_last() && !p_.rows.are_planes)) return;
    for (const int parts : {1, 2, 3, 4, 6, 8}) {
      if (parts > p_.limits.largest_cluster) break;
      for (int sharers = 1; sharers * kMostThreads / 2 <= resident_threads_; ++sharers) {
        const int threads = sharers == 1 ? kMostThreads : kMostThreads / 2;
        if (threads >= fewest) consider({channels, threads, parts, groups, parts > 1, sharers});
      }
    }
  }

  void consider(const Split& split) {
    const auto [channels, threads, parts, groups_per_round, is_cluster, sharers] = split;
    Plan plan{.on_gpu = true,
              .channels_last = p_.channels_last(),
              .channels = channels,
              .groups = ceil_div(p_.channels, channels),
              .parts = parts,
              .threads = threads,
              .groups_per_round = Divisor(groups_per_round),
              .cluster = Divisor(is_cluster ? parts : 1),
              .slot_bytes = threads * p_.traffic.staged,
              .rows = p_.rows,
              .columns = channels * p_.rows.copies,
              .copies = Divisor(p_.rows.copies)};
    if (groups_per_round < plan.groups && !p_.reduces) return;

    // A plane off the 16-byte grid can touch one chunk more.
    const int64_t ragged = p_.plane % width_ ? width_ - 1 : 0;
    plan.chunks_per_plane = Divisor(std::max<int64_t>(ceil_div(p_.plane + ragged, width_), 1));

    // Four pixels of whole sectors are whole cache lines, which keeps each warp's accesses aligned.
    const int members = plan.channels_last ? threads / (plan.columns / width_) : threads;
    plan.members = members < 8 || p_.rows.copies > 1 ? members : members / 4 * 4;
    plan.step = Divisor(parts * plan.members);
    const int64_t steps =
        plan.channels_last ? p_.rows.count : p_.batch * plan.chunks_per_plane.value;
    const int64_t items = std::max<int64_t>(ceil_div(steps, plan.step.value), 1);

    // Scratch holds two numbers for each of a thread's channels, or later a thread's Sums; and
    // after them the counts, pivots and coefficients.
    const int scalar = size_of(accumulator_of(p_.dtype));
    const int parked =
        threads * std::max<int>(plan.channels_last * 2 * width_ * scalar, sizeof(Sums));
    plan.scratch_bytes = round_up(parked + (threads + 6 * channels) * scalar, 128);
    const int room = (p_.limits.shared_for_each(sharers) - plan.scratch_bytes) / plan.slot_bytes;
    plan.slots = std::min<int64_t>({items, room, p_.traffic.reread ? room : kInFlight});
    if (plan.slots < std::min<int64_t>(items, kInFlight)) return;
    plan.shared_bytes = plan.scratch_bytes + plan.slots * plan.slot_bytes;

    const auto cost_without = [&](int held) { return cost_of(plan, items, split.sharers, held); };
    best_.consider(plan, ((int64_t(parts) * 1024 + threads) * 1024 + channels) * 2 + is_cluster,
                   std::lerp(cost_without(0), cost_without(spared_), kTimeBeside));
  }

  // While another kernel has `held` multiprocessors.
  double cost_of(const Plan& plan, int64_t items, int sharers, int held) const {
    const int processors = p_.limits.multiprocessors;
    const int64_t blocks = int64_t(plan.groups_per_round.value) * plan.parts;
    const int resident =
        p_.limits.resident_blocks(plan.shared_bytes, resident_threads_ / plan.threads) / processors;
    const double wasted = kClusterWaste * (plan.cluster.value - 1) / resident;
    const int64_t in_turn = std::ceil(blocks / std::max(processors - held - wasted, 1.0));
    const int together = std::min<int64_t>(in_turn, resident);

    // What does not stay in shared memory is read again, the most recent from L2.
    const double spilled = double(items - plan.slots) * plan.threads * p_.traffic.reread;
    const double from_l2 =
        std::min(spilled, kL2Share * (sharers > 1 ? kSharedL2.value : 1) / together);
    double bytes =
        double(items) * plan.threads * p_.traffic.once + spilled - from_l2 * (1 - kL2Cost);
    if (plan.channels_last && plan.groups > 1) {
      const int piece = plan.columns * size_of(p_.dtype);
      const bool has_whole_lines = (piece | p_.rows.length * size_of(p_.dtype)) % 128 == 0;
      const bool shares_round = plan.parts > plan.cluster.value &&
                                plan.groups_per_round.value == plan.groups &&
                                p_.rows.length % width_ == 0;
      bytes *= 1 + kPieceCost / piece * (has_whole_lines ? kWholeLineShare.value : 1) *
                       (shares_round ? kSameRoundShare.value : 1);
    }
    const int rounds = ceil_div(plan.groups, plan.groups_per_round.value);
    const double pace =
        p_.traffic.is_light && rounds * items <= 5 * plan.slots ? kLightPace.value : 1;
    const double occupancy = std::min(double(together) * plan.threads / kMostThreads, 1.0);
    const double share =
        std::min(double(processors) * in_turn / blocks, pace * kFastestShare * occupancy);
    const double partials = p_.reduces ? double(plan.parts) * plan.channels * sizeof(Sums) : 0;
    const double barrier = plan.cluster.value > 1 ? kClusterCost : kBarrierCost;
    const double fixed = kRoundCost + kThreadCost * plan.threads +
                         (plan.parts > 1 && p_.reduces ? barrier + partials : 0);
    return (rounds - 1) * kRestartCost +
           rounds * (in_turn * bytes / share +
                     ceil_div(in_turn, together) * fixed / std::sqrt(together));
  }

  const SearchKey& p_;
  const int width_;  // elements in a chunk
  const int resident_threads_, spared_;
  Ranking<Plan> best_;
};

Plan search(const SearchKey& key) { return Search(key).chosen(); }

// No groups if the problem is not small. A mask's order is the other kernel's own.
Plan plan_small(const Problem& p, const DeviceLimits& limits) {
  constexpr int kMostElements = 1 << 19, kUsualValues = 4;
  if (!p.reduces() || p.count() == 0 || p.count() * p.channels > kMostElements || p.mask ||
      p.dtype == DType::float64 || is_on(Switch::no_small_kernels) ||
      std::ranges::any_of(p.images(),
                          [&](const View& view) { return view.n >= (1 << 30) / p.batch; })) {
    return {};
  }

  // Each place of a block's channels costs a sector, so a block takes more channels while the GPU
  // stays busy. Long channels are then shared by a cluster.
  const int count = p.count(), most_parts = count > kMostThreads / 2 ? limits.largest_cluster : 1;
  const auto fits = [&](int lanes) {
    return lanes * count <= most_parts * kMostThreads * kMostHeldValues;
  };
  int lanes = p.channels_last() ? 2 : 1, parts = 1;
  while (p.channels_last() && lanes < kMostHeldChannels && fits(2 * lanes) &&
         (lanes < 4 || 3 * p.channels * most_parts >= 2 * lanes * limits.multiprocessors)) {
    lanes *= 2;
  }
  if (!fits(lanes)) return {};
  const int groups = ceil_div(p.channels, lanes);
  const auto values = [&] { return ceil_div(count, parts) * lanes; };  // in a block
  while (parts < most_parts &&
         (values() > kMostThreads * kMostHeldValues ||
          (values() > kMostThreads && groups * parts < limits.multiprocessors * 3 / 4))) {
    parts *= 2;
  }
  const int most_threads = values() > kMostThreads * kUsualValues ? kMostThreads : kMostThreads / 2;
  const int threads = std::min(round_up(ceil_div(values(), kUsualValues), 32), most_threads);
  return {.on_gpu = true,
          .channels_last = p.channels_last(),
          .is_small = true,
          .channels = lanes,
          .groups = groups,
          .parts = parts,
          .threads = threads,
          .members = parts * threads / lanes,
          .groups_per_round = Divisor(groups),
          .plane = Divisor(p.plane)};
}

// The split does not depend on the number of threads, so neither do the results.
Plan plan_cpu(const Problem& p) {
  constexpr int kTasks = 64, kSmallestPart = 64;
  Plan plan{.channels_last = p.channels_last(), .channels = 1};
  if (plan.channels_last) {
    plan.channels = round_up(even_part(p.channels, kStripElements), 16);
  }
  plan.groups = ceil_div(p.channels, plan.channels);

  const auto is_dense = [&](const View& view) { return !view || view.n == p.channels; };
  if (plan.channels_last && std::ranges::all_of(p.images(), is_dense) &&
      (!p.mask || p.channels % 8 == 0)) {
    plan.pixels = std::max(kStripElements / p.channels, 1);
  }

  // Whole channels stay in cache between the passes. A power of two shares out well among threads.
  const bool has_enough = plan.groups >= kTasks / 4 && p.count() * plan.channels < (1 << 18);
  const int most = has_enough ? 1 : ceil_div(kTasks, plan.groups);
  plan.parts = std::bit_floor(
      uint64_t(std::clamp<int64_t>(p.count() / (kSmallestPart * plan.pixels), 1, most)));
  return plan;
}

}  // namespace

bool folds_planes(const Problem& p) {
  const int bytes = size_of(p.dtype);
  return p.plane > 1 && p.plane * bytes % kChunkBytes != 0 && bytes < 8 &&
         p.plane * bytes <= 2 * kLargestFoldedPlane && p.channels * p.plane % 8 == 0 &&
         p.channels * p.plane < 1 << 28 && p.batch >= kFewestFoldedImages;
}

Plan make_plan(const Problem& p, const DeviceLimits& limits, int64_t choice) {
  if (const Plan plan = limits.is_gpu() ? plan_small(p, limits) : Plan{}; plan.groups > 0) {
    if (choice-- <= 0) return plan;
  }
  const SearchKey key{p.batch,    p.plane, p.channels, rows_of(p, limits), p.dtype, p.reduces(),
                      Traffic(p), limits,  choice};
  Plan plan = limits.is_gpu() ? memoized<search>(key) : plan_cpu(p);
  if (plan.groups == 0) {
    fail("batch_norm", "expected 48 KB of shared memory or more, got ", limits.shared_per_block);
  }
  if (plan.parts > 1 && p.reduces()) {
    plan.workspace_bytes = int64_t(plan.parts) * p.channels * sizeof(Sums);
  }
  return plan;
}

const char* name_of(const Plan& plan) {
  return !plan.on_gpu           ? "cpu"
         : plan.is_small        ? "small"
         : plan.rows.copies > 1 ? "folded"
         : plan.channels_last   ? "pixels"
                                : "planes";
}

std::string to_json(const Plan& plan) {
  JsonObject json(name_of(plan));
  json.add("channels", plan.channels).add("parts", plan.parts);
  if (plan.on_gpu) {
    json.add("rounds", ceil_div(plan.groups, plan.groups_per_round.value));
    json.add("blocks", int64_t(plan.groups_per_round.value) * plan.parts)
        .add("warps", plan.threads / 32);
    if (plan.cluster.value > 1) json.add("cluster", plan.cluster.value);
    json.add("stages", plan.slots).add("shared_bytes", plan.shared_bytes);
  }
  return json.add("workspace_bytes", plan.workspace_bytes).str();
}

}  // namespace torch_ext::batch_norm
