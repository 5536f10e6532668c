// Tiles for the kernels of stretches.cu.
#include "avg_pool/plan.h"
#include "common/stretch.h"

namespace torch_ext::avg_pool {
namespace {

constexpr int kShortestRow = 7;
constexpr int kMostSegments = 24;  // in a window, which each thread adds up
constexpr int kMostThreads = 512;
constexpr int kLineThreads = 128, kLineItems = 512, kPlaneItems = 128,
              kSegments = 256;           // a block's
constexpr int kStripBytes[] = {16, 24};  // of a column that a thread walks down, at stride 1 and 2

bool is_dense(const View& view, int batch, int64_t height, int64_t width) {
  return view.w == 1 && (height == 1 || view.h == width) && height * width < 1 << 29 &&
         (batch == 1 || view.n == height * width);
}

}  // namespace

std::optional<Pass> plan_stretches(const Problem& p, const DeviceLimits& limits) {
  const Axis &h = p.h, &w = p.w;
  const int bytes = size_of(p.source.dtype);
  const bool is_line = p.is_line();
  if (p.source.dtype != p.target.dtype || bytes > 4 || p.image_size(w) < kShortestRow ||
      w.stride < 1 || w.stride > std::min(w.kernel, 2) ||
      !is_dense(p.source, p.batch, h.sources, w.sources) ||
      !is_dense(p.target, p.batch, h.targets, w.targets)) {
    return {};
  }

  Pass pass{.problem = p, .kernel = Kernel::stretches};
  StretchTiling& tiling = pass.stretch;
  int count =
      stretch_inputs(is_line, w.stride) / (p.backward ? 1 : w.stride);  // of a thread's targets
  int beyond = 0;  // segments after a line's last target that its windows reach
  int items = is_line ? kLineItems : kPlaneItems;
  if (is_line && w.kernel > kMostLineTaps) {
    pass.kernel = Kernel::segments;
    count = stretch_columns(bytes), beyond = w.kernel / count, items = kSegments;
    if (w.stride > 1 || beyond < 1 || beyond > kMostSegments) return {};
  } else if (!is_line) {
    const bool is_square = h.kernel == w.kernel && h.stride == w.stride;
    if (!is_square || w.kernel < 2 || w.kernel > kMostPlaneTaps || w.targets > kMostThreads * count)
      return {};
    const int inputs = kStripBytes[w.stride - 1] / bytes;
    pass.rows = even_part(h.targets, inputs / std::max(h.ranges.step(), 1.0));
  }
  tiling.shift = p.backward ? w.pad % w.stride : 0;

  const int all_across = ceil_div(w.targets + tiling.shift, count);
  const int across = is_line ? even_part(all_across, items - beyond) : all_across;
  const int all_strips = ceil_div(h.targets, pass.rows);
  const int strips = even_part(all_strips, items / across);
  const bool is_whole = across == all_across && strips == all_strips;
  tiling.across = Divisor(across + beyond), tiling.strips = Divisor(strips);
  tiling.columns = across * count, tiling.rows = strips * pass.rows;
  tiling.planes = is_whole ? even_part(p.batch, items / (strips * (across + beyond))) : 1;

  const auto sources = [&](const Axis& axis, int targets) {
    const int64_t reach = targets * axis.ranges.step() + axis.ranges.longest + 1;
    return is_whole ? axis.sources : std::min<int64_t>(reach, axis.sources);
  };
  const int64_t read =
      tiling.planes * sources(h, tiling.rows) * (is_line ? sources(w, tiling.columns) : w.sources);
  const int64_t written = int64_t(tiling.planes) * std::min(tiling.rows, h.targets) *
                          std::min(tiling.columns, w.targets);
  const int all = tiling.planes * strips * tiling.across.value;
  const int64_t target_offset = stretch_bytes(read, bytes) + (beyond ? round_up(all * 8, 16) : 0);
  const int64_t shared_bytes = target_offset + stretch_bytes(written, bytes);
  if (2 * shared_bytes > limits.shared_per_block) return {};
  tiling.target_offset = target_offset, pass.shared_bytes = shared_bytes;
  pass.threads = round_up(beyond    ? ceil_div(all, kOwnSegments)
                          : is_line ? even_part(all, kLineThreads)
                                    : all,
                          32);
  pass.digits[0] = Divisor(ceil_div(all_across, across));
  pass.digits[1] = Divisor(ceil_div(all_strips, strips));
  pass.blocks =
      int64_t(pass.digits[0].value) * pass.digits[1].value * ceil_div(p.batch, tiling.planes);
  return pass;
}

}  // namespace torch_ext::avg_pool
