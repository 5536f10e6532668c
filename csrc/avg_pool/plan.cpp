#include "avg_pool/plan.h"

#include <array>
#include <bit>
#include <cmath>

#include "common/host/json.h"
#include "common/host/switches.h"

namespace torch_ext::avg_pool {
namespace {

constexpr int kWalkThreads = 128;
constexpr int kReduceThreads = 128;
constexpr int kRowsApart = 4;         // source rows a thread, where ranges do not overlap
constexpr int kRowsOverlapping = 14;  // and where they do, so that each thread rereads a few
constexpr int kRowsSpread = 12;       // target rows a thread, where sources are few
constexpr int kBusyThreads = 256;     // on each multiprocessor: fewer cannot keep memory busy
constexpr int kChunksALane = 24;
constexpr int kFewChunks = 24;
constexpr int kMostGathered = 63;  // elements in a plane that one thread sums
constexpr int kPixelsAThread = 8;
constexpr int kLongestSegment = 31;  // of a scan

// Makes the channels part of the batch, if one stride serves for both.
bool join_images(Problem& p) {
  const auto is_even = [&](const View& view) {
    return p.batch == 1 || p.channels == 1 || view.n == p.channels * view.c;
  };
  if (!is_even(p.source) || !is_even(p.target) || int64_t(p.batch) * p.channels >= 1 << 30) {
    return false;
  }
  p.change_views([&](View& view) { view.n = p.channels > 1 ? view.c : view.n, view.c = 0; });
  p.batch *= p.channels, p.channels = 1;
  return true;
}

// Whether `stride` is the least of the image's.
bool is_fastest(const Problem& p, int64_t stride) {
  const View& image = p.image();
  return stride > 0 &&
         std::ranges::all_of(std::array{image.c, image.h, image.w},
                             [&](int64_t other) { return other == 0 || other >= stride; });
}

bool is_packed(const View& view, int width, std::initializer_list<int64_t> strides) {
  return is_aligned(view.data, width * size_of(view.dtype)) &&
         std::ranges::all_of(strides, [&](int64_t stride) { return stride % width == 0; });
}

class Planner {
 public:
  Planner(const DeviceLimits& limits, void* workspace) : limits_(limits), workspace_(workspace) {}

  void add(Problem p) {
    p.join_rows();
    if (p.w.is_identity() && (!p.h.is_identity() || p.w.sources == 1)) p.transpose();
    if (p.h.is_identity()) return is_fastest(p, p.image().w) ? add_lines(p) : add_columns(p);
    if (is_fastest(p, p.image().h)) p.transpose();

    // Sums across a row are shared only by the targets of one run down a column.
    const bool rereads_much = p.w.overlap() * (1 + p.h.overlap() / kLongestRun) > 16;
    const bool has_few_windows = p.h.longest() >= 16 && p.w.longest() >= 16 && is_idle(p, 8);
    if (rereads_much || has_few_windows || p.h.longest() > 256) return add_each_axis(p);
    if (suits_reduce(p)) return add_reduce(p);
    if (!add_stretches(p)) add_walk(p);
  }

  // One walk does for windows that are short along every axis, and no longer in depth than across.
  void add(const Volumes& volumes) {
    const Problem p = volumes.laid_out(volumes.planes, volumes.d);
    const Depth depth = volumes.depth();
    const int deep = depth.axis.longest();
    if (p.source.dtype == DType::float64 || deep > kFewTaps) return;
    add_walk(p, {}, 1, depth.axis.targets);
    Pass& pass = plan.passes.back();
    pass.depth = depth, pass.planes = Divisor(depth.axis.targets);
    if (pass.kernel == Kernel::packs) {
      const auto [kernel, stride, pad] = kPackWindows[pass.width];
      if (kernel <= kFewTaps && deep <= (p.backward ? ceil_div(kernel, stride) : kernel)) return;
    } else if (pass.slides && (pass.width > 1 || pass.kernel == Kernel::planes)) {
      return;
    }
    plan = {};
  }

  Plan plan;

 private:
  // Whether the targets are too few to fill the GPU, at so many to a thread.
  bool is_idle(const Problem& p, double per_thread) const {
    return double(p.batch) * p.channels * p.h.targets * p.w.targets / per_thread <
           kBusyThreads * limits_.multiprocessors;
  }

  // Room for the targets of `p`, at full precision and in the order of its image.
  View reserve(const Problem& p) {
    constexpr uintptr_t kAlignment = 256;
    const uintptr_t start = workspace_ ? reinterpret_cast<uintptr_t>(workspace_) : kAlignment;
    View view{reinterpret_cast<void*>(start + plan.workspace_bytes),
              accumulator_of(p.source.dtype)};
    int64_t count = 1;
    const auto place = [&](int64_t& stride, int size) {
      stride = size > 1 ? count : 0, count *= size;
    };
    const bool channels_last = is_fastest(p, p.image().c);
    if (channels_last) place(view.c, p.channels);
    place(view.w, p.w.targets), place(view.h, p.h.targets);
    if (!channels_last) place(view.c, p.channels);
    place(view.n, p.batch);
    plan.workspace_bytes += round_up(count * size_of(view.dtype), kAlignment);
    return view;
  }

  void add_each_axis(const Problem& p) {
    Problem across = p, down = p;
    across.h = Axis::identity(p.h.sources), across.scale = 1;
    down.w = Axis::identity(p.w.targets);
    across.target = down.source = reserve(across);
    add(across), add(down);
  }

  // For global pooling of too few lines: first sums pieces of them.
  void add_in_pieces(const Problem& p, int length) {
    Problem pieces = p, rest = p;
    pieces.w = Axis::blocks(p.w.sources, length, false), pieces.scale = 1;
    rest.w = Axis::blocks(pieces.w.targets, pieces.w.targets, false);
    pieces.target = rest.source = reserve(pieces);
    add(pieces), add(rest);
  }

  // Pooling along w alone, which is the direction of memory.
  void add_lines(Problem p) {
    const bool pools_all = p.is_global(p.w);
    if (pools_all && !p.backward && p.w.sources >= 8192 && is_idle(p, 1. / 32)) {
      return add_in_pieces(p, 2048);
    }
    const bool gathers = p.w.sources <= kMostGathered && !(suits_reduce(p) && is_idle(p, 1. / 4));
    if (pools_all && !p.backward && gathers && add_gather(p)) return;
    if (suits_reduce(p)) return add_reduce(p);
    if (!pools_all && add_stretches(p)) return;
    if (p.w.longest() > 8) return add_scan(p) ? void() : add_columns(p);
    if (p.h.sources == 1 && join_images(p)) {
      if (p.backward && ((pools_all && add_spread(p)) || add_repeat(p))) return;
      // Lines become rows, so that a thread has several under way.
      const int planes = p.batch % kPlanesTogether == 0 || p.batch < 64 ? kPlanesTogether : 1;
      if (p.batch % planes == 0) {
        p.h = Axis::identity(p.batch / planes), p.channels = planes, p.batch = 1;
        p.change_views([&](View& view) { view.c = view.n, view.h = planes * view.n, view.n = 0; });
      } else {
        std::swap(p.batch, p.channels);
        p.change_views([](View& view) { std::swap(view.n, view.c); });
      }
    }
    add_walk(p);
  }

  // Pooling along w alone, across the direction of memory. It becomes pooling down columns.
  void add_columns(Problem p) {
    if (is_fastest(p, p.image().h) && join_images(p)) {
      p.channels = p.h.sources, p.h = Axis::identity(1);
      p.change_views([](View& view) { view.c = view.h, view.h = 0; });
    }
    const int length = p.w.longest(), root = std::bit_floor(unsigned(std::sqrt(length)));
    const bool idles = length >= 256 && is_idle(p, 16 / size_of(p.source.dtype));
    if (p.is_global(p.w) && !p.backward && add_gather_pixels(p)) return;
    if (idles && p.is_global(p.w)) return add_in_pieces(p, 2 * root);

    View totals;
    if (idles || (length >= 96 && p.w.overlap() > kLongestRun)) {
      Problem first = p;
      first.w = Axis::blocks(p.w.sources, root, false), first.scale = 1;
      first.w.weighs_sources = p.w.weighs_sources;
      first.w.windows = p.w.windows, first.w.counted = p.w.counted;
      first.backward = false;
      totals = first.target = reserve(first);
      std::swap(totals.h, totals.w);
      first.transpose(), add_walk(first);
    }
    p.transpose(), add_walk(p, totals, root);
  }

  static bool suits_reduce(const Problem& p) {
    return p.source.w == 1 && p.w.longest() >= 16 && p.w.overlap() * p.h.overlap() <= 4 &&
           !p.w.weighs_sources && !p.h.weighs_sources;
  }

  void add_pass(Pass pass, int64_t first, int64_t second, int64_t third, int threads_an_item = 1,
                int planes = 1) {
    pass.digits[0] = Divisor(first), pass.digits[1] = Divisor(second),
    pass.digits[2] = Divisor(third);
    pass.items = first * second * third * planes * pass.problem.batch;
    pass.blocks = ceil_div(pass.items * threads_an_item, pass.threads);
    plan.passes.push_back(pass);
  }

  void add_reduce(const Problem& p) {
    const int chunks = p.w.longest() * int64_t(size_of(p.source.dtype)) / 16;
    const int lanes = chunks <= kFewChunks && !is_idle(p, 1. / 4) ? 2
                      : chunks <= 4 * kChunksALane                ? 4
                                                                  : 32;
    add_pass({.problem = p, .kernel = Kernel::reduce, .threads = kReduceThreads, .lanes = lanes},
             p.w.targets, p.h.targets, p.channels, lanes);
  }

  bool add_gather(Problem p) {
    const int bytes = p.w.sources * size_of(p.source.dtype);
    if (kReduceThreads * bytes > limits_.shared_per_block || p.h.sources > 1 || !join_images(p) ||
        p.source.w != 1 || p.source.n != p.w.sources || !is_aligned(p.source.data, 16)) {
      return false;
    }
    add_pass({.problem = p,
              .kernel = Kernel::gather,
              .threads = kReduceThreads,
              .shared_bytes = kReduceThreads * bytes},
             1, 1, 1);
    return true;
  }

  bool add_gather_pixels(const Problem& p) {
    const View& source = p.source;
    const int width = 16 / size_of(source.dtype), packs = p.channels / width;
    if (p.h.sources > 1 || source.c != 1 ||
        !is_packed(source, width, {source.n, source.w, p.channels})) {
      return false;
    }
    const int groups = ceil_div(packs, 32), lanes = ceil_div(packs, groups);
    const bool has_few_blocks = int64_t(p.batch) * groups < limits_.multiprocessors;
    const int members =
        std::min(ceil_div(p.w.sources, kPixelsAThread / (has_few_blocks ? 2 : 1)), 512 / lanes);
    if (has_few_blocks && p.w.sources > 4 * kPixelsAThread * members) return false;
    const int threads = lanes * members;
    add_pass({.problem = p,
              .kernel = Kernel::gather_pixels,
              .threads = threads,
              .shared_bytes = threads * width * size_of(accumulator_of(source.dtype)),
              .lanes = lanes},
             groups, 1, 1, threads);
    return true;
  }

  bool add_repeat(Problem p) {
    const int width = 16 / size_of(p.target.dtype);
    const Axis& w = p.w;
    if (w.stride == 0 || p.target.w != 1 || p.source.dtype != p.target.dtype ||
        !is_packed(p.target, width, {p.target.n, w.kernel, w.stride, w.pad, w.targets})) {
      return false;
    }
    const int64_t items = int64_t(w.targets / width) * ceil_div(p.batch, kPlanesTogether);
    plan.passes.push_back({.problem = p,
                           .kernel = Kernel::repeat,
                           .threads = kReduceThreads,
                           .blocks = ceil_div(items, kReduceThreads),
                           .items = items,
                           .digits = {Divisor(w.targets / width)}});
    return true;
  }

  bool add_spread(const Problem& p) {
    const int width = 16 / size_of(p.target.dtype);
    if (p.w.targets < width || p.target.w != 1 || (p.batch > 1 && p.target.n != p.w.targets) ||
        p.source.dtype != p.target.dtype || !is_aligned(p.target.data, 16)) {
      return false;
    }
    const int64_t packs = ceil_div(int64_t(p.batch) * p.w.targets, width);
    const int rows = is_idle(p, width * kRowsApart) ? 1 : kRowsApart;
    plan.passes.push_back({.problem = p,
                           .kernel = Kernel::spread,
                           .threads = kReduceThreads,
                           .blocks = ceil_div(packs, kReduceThreads * rows),
                           .items = packs,
                           .digits = {Divisor(p.w.targets)},
                           .rows = rows});
    return true;
  }

  // For rows that Kernel::packs does not take. A small problem would not repay the staging.
  bool add_stretches(Problem p) {
    const bool is_small =
        is_idle(p, kPlanesTogether * kRowsApart) && !is_on(Switch::no_small_kernels);
    if (is_small || find_pack_window(p) >= 0 || !join_images(p)) return false;
    const std::optional<Pass> pass = plan_stretches(p, limits_);
    if (pass) plan.passes.push_back(*pass);
    return pass.has_value();
  }

  // A thread scans one segment, whose odd length keeps the threads in different banks.
  bool add_scan(const Problem& p) {
    const Ranges& ranges = p.w.ranges;
    const int scalar = size_of(accumulator_of(p.source.dtype));
    const int most = (std::min(ranges.shortest, kLongestSegment) - 1) | 1;
    const int64_t line = int64_t(ranges[p.w.targets - 1].end) - ranges[0].begin + 1;
    const int64_t wanted = std::min<int64_t>(line, std::max<int64_t>(8ll * ranges.longest, 768));
    const int room = (limits_.shared_per_block / scalar / (2 * most + 1)) / 32 * 32;
    const int threads = std::min<int64_t>({round_up(ceil_div(wanted, most), 32), room, 256});
    if (p.source.w != 1) return false;
    if (threads * most < std::min<int64_t>(line, ranges.longest * int64_t{5} / 4 + 2)) return false;

    const int64_t fitting = (threads * most - ranges.longest - 2) / ranges.step() + 1;
    const int tiles = line <= threads * most ? 1 : ceil_div(p.w.targets, fitting);
    const int tile = ceil_div(p.w.targets, tiles);
    const int64_t span =
        tiles == 1 ? line : std::ceil((tile - 1) * ranges.step()) + ranges.longest + 1;
    const int segment = std::min<int>(ceil_div(span, threads) | 1, most);
    add_pass({.problem = p,
              .kernel = Kernel::scan,
              .threads = threads,
              .shared_bytes = threads * (2 * segment + 1) * scalar,
              .tile = tile,
              .segment = Divisor(segment)},
             ceil_div(p.w.targets, tile), p.h.targets, p.channels, threads);
    return true;
  }

  // The position in kPackWindows of the windows along aligned rows, or -1.
  static int find_pack_window(const Problem& p) {
    const int width = 16 / size_of(p.source.dtype), size = p.image_size(p.w);
    const View &image = p.image(), &pooled = p.backward ? p.source : p.target;
    const int outputs = p.backward ? p.w.sources : p.w.targets;
    for (int i = 0; const auto [kernel, stride, pad] : kPackWindows) {
      if (p.w.kernel == kernel && p.w.stride == stride && p.w.pad == pad && width > 2 &&
          size % width == 0 && size == outputs * stride && p.h.ranges.longest <= kernel &&
          image.w == 1 && pooled.w <= 1 && (pooled.w == 1 || outputs == 1) &&
          is_packed(image, width, {image.n, image.c, image.h}) &&
          is_packed(pooled, width / stride, {pooled.n, pooled.c, pooled.h})) {
        return i;
      }
      ++i;
    }
    return -1;
  }

  static int widest_channels(const Problem& p) {
    for (const int width : {16 / size_of(p.source.dtype), 2}) {
      const auto fits = [&](const View& view) {
        return view.c == 1 && is_packed(view, width, {view.n, view.h, view.w, p.channels});
      };
      if (p.source.dtype != DType::float64 && fits(p.source) && fits(p.target)) return width;
    }
    return 1;
  }

  void add_walk(const Problem& p, const View& totals = {}, int segment = 1, int planes = 1) {
    Pass pass{.problem = p, .threads = kWalkThreads, .segment = Divisor(segment), .totals = totals};
    const bool can_slide = p.source.dtype == p.target.dtype && !totals && p.h.ranges.step() <= 4;
    const int window = can_slide ? find_pack_window(p) : -1;
    pass.slides =
        window >= 0 || (can_slide && p.h.ranges.longest <= kFewTaps && p.w.longest() <= kFewTaps);

    int64_t columns = p.w.targets, groups = p.channels;
    if (window >= 0) {
      pass.kernel = Kernel::packs, pass.width = window;
      columns = p.image_size(p.w) * int64_t(size_of(p.source.dtype)) / 16;
    } else if (!totals && is_fastest(p, p.image().w)) {
      pass.kernel = Kernel::planes, pass.width = kPlanesTogether;
      groups = ceil_div(p.channels, kPlanesTogether);
    } else {
      pass.kernel = Kernel::channels, pass.width = widest_channels(p);
      groups = p.channels / pass.width;
    }

    const double step = p.h.ranges.step();
    int64_t rows = p.h.overlap() < 2 ? 1 : std::min<int64_t>(p.h.ranges.meeting(), kLongestRun);
    if (pass.slides) {
      const int sources = p.h.ranges.longest > std::ceil(step) ? kRowsOverlapping : kRowsApart;
      rows = std::clamp<double>(sources / step, 1, std::max(sources, kRowsSpread));
      const double targets = double(columns) * groups * p.batch * planes * p.h.targets;
      while (rows > 1 && targets / rows < 2 * kBusyThreads * limits_.multiprocessors) rows /= 2;
    }
    const int64_t strips = ceil_div(p.h.targets, rows);
    pass.rows = ceil_div(p.h.targets, strips);
    if (pass.kernel == Kernel::channels) return add_pass(pass, groups, columns, strips, 1, planes);
    add_pass(pass, columns, strips, groups, 1, planes);
  }

  const DeviceLimits& limits_;
  void* const workspace_;
};

}  // namespace

Plan make_plan(const Problem& problem, const DeviceLimits& limits, void* workspace) {
  Planner planner(limits, workspace);
  if (limits.is_gpu()) planner.add(problem);
  return planner.plan;
}

Plan make_plan(const Volumes& volumes, const DeviceLimits& limits) {
  Planner planner(limits, nullptr);
  if (limits.is_gpu()) planner.add(volumes);
  return planner.plan;
}

const char* name_of(Kernel kernel) {
  constexpr const char* kNames[] = {"channels", "planes",    "packs",   "reduce",
                                    "scan",     "repeat",    "gather",  "gather_pixels",
                                    "spread",   "stretches", "segments"};
  return kNames[int(kernel)];
}

std::string to_json(const Plan& plan) {
  if (plan.passes.empty()) return JsonObject("cpu").add("workspace_bytes", 0).str();
  std::string names;
  for (const Pass& pass : plan.passes) {
    const bool walks_runs = pass.kernel <= Kernel::planes && !pass.slides;
    names += (names.empty() ? "" : ", ") + std::string(name_of(pass.kernel)) +
             (pass.totals  ? " by totals"
              : pass.depth ? " in depth"
              : walks_runs ? " in runs"
                           : "");
  }
  const Pass& last = plan.passes.back();
  return JsonObject(names)
      .add("blocks", last.blocks)
      .add("warps", last.threads / 32)
      .add("rows", last.rows)
      .add("shared_bytes", last.shared_bytes)
      .add("workspace_bytes", plan.workspace_bytes)
      .str();
}

}  // namespace torch_ext::avg_pool
