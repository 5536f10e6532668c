// Pooling of any windows in any layout on the CPU. A task stages a tile into a panel that holds one
// channel in each vector lane, and sums first across its rows and then down its columns.
#include "avg_pool/cpu_ranges.h"

namespace torch_ext::avg_pool {
namespace {

// Calls `put(t, sum of get(s) over the range of t)` for each target of a stretch.
template <typename V, typename Real, typename Get, typename Put>
INLINE void sum_ranges(const Axis& axis, const Stretch<Real>& stretch, std::vector<V>& suffixes,
                       Get get, Put put) {
  const Range* const ranges = stretch.ranges.data();
  const int count = stretch.targets.size();
  if (axis.longest() <= 3) {
    for (int t = 0; t < count; ++t) {
      const auto [begin, end] = ranges[t];
      V sum = begin < end ? get(begin) : V{};
      if (begin + 1 < end) sum += get(begin + 1);
      if (begin + 2 < end) sum += get(begin + 2);
      put(t, sum);
    }
  } else if (axis.overlap() <= 3) {
    for (int t = 0; t < count; ++t) put(t, sum_of<V>(ranges[t], get));
  } else {
    // A range is a suffix of the sources before `middle` and a prefix of those after it. Each
    // source is added twice whatever the window, and nothing is subtracted.
    suffixes.resize(axis.longest() + 1);
    V* const suffix = suffixes.data();
    V prefix{};
    for (int t = 0, middle = -1, reached = 0; t < count; ++t) {
      const auto [begin, end] = ranges[t];
      if (begin > middle) {
        V sum = suffix[0] = prefix = V{};
        for (int s = middle = reached = end; s > begin; --s) {
          suffix[end - s + 1] = sum += get(s - 1);
        }
      }
      while (reached < end) prefix += get(reached++);
      put(t, suffix[middle - begin] + prefix);
    }
  }
}

// Sums down the columns of a panel that is `width` wide.
template <typename V, typename Real>
void pool_down(const Axis& axis, const Stretch<Real>& stretch, std::vector<V>& suffixes,
               const V* sources, V* targets, int64_t width) {
  const Real* const weights = stretch.target_weights.data();
  if (axis.longest() > 3) {
    for (int x = 0; x < width; ++x) {
      sum_ranges(
          axis, stretch, suffixes, [=](int s) { return sources[s * width + x]; },
          [=](int t, V sum) { targets[t * width + x] = sum * weights[t]; });
    }
    return;
  }
  for (int t = 0; t < stretch.targets.size(); ++t) {
    const V* const first = sources + stretch.ranges[t].begin * width;
    dispatch_value<0, 1, 2, 3>(stretch.ranges[t].size(), [=, weight = weights[t]](auto rows) {
      for (int x = 0; x < width; ++x) {
        V sum{};
        UNROLL for (int row = 0; row < decltype(rows)::value; ++row) sum += first[row * width + x];
        targets[t * width + x] = sum * weight;
      }
    });
  }
}

// Moves `count` pixels of up to a vector of channels between a tensor and a panel.
template <typename T>
class Lanes {
 public:
  static constexpr int L = kLanes<T>;

  Lanes(const View& view, int channels) : view_(view), channels_(std::min(channels, L)) {}

  INLINE void load_row(const T* start, int count, Vec<T>* row) const {
    for_each_square(
        count,
        [&](int x) {
          Vec<T> square[L] = {};
          UNROLL for (int c = 0; c < L; ++c) {
            if (c < channels_) square[c] = load(start + c * view_.c + x);
          }
          transpose(square);
          UNROLL for (int i = 0; i < L; ++i) row[x + i] = square[i];
        },
        [&](int x) { row[x] = load(start + x * view_.w, channels_, view_.c); });
  }

  INLINE void store_row(T* start, int count, const Vec<T>* row) const {
    for_each_square(
        count,
        [&](int x) {
          Vec<T> square[L];
          UNROLL for (int i = 0; i < L; ++i) square[i] = row[x + i];
          transpose(square);
          UNROLL for (int c = 0; c < L; ++c) {
            if (c < channels_) store(start + c * view_.c + x, square[c]);
          }
        },
        [&](int x) { store(start + x * view_.w, row[x], channels_, view_.c); });
  }

  // Whether rows of this length follow each other without a gap, and so can move as one.
  bool joins(int width) const { return view_.h == width * view_.w; }

 private:
  // The last square may cover some pixels a second time.
  template <typename Square, typename Pixel>
  INLINE void for_each_square(int count, Square square, Pixel pixel) const {
    if (view_.w == 1 && count >= L) {
      for (int x = 0; x < count; x += L) square(std::min(x, count - L));
    } else {
      for (int x = 0; x < count; ++x) pixel(x);
    }
  }

  const View view_;
  const int channels_;
};

template <typename T>
void pool_panels(const Problem& p) {
  using V = Vec<T>;
  using Real = Acc<T>;
  constexpr int kPanelPixels = 16384 / sizeof(V) * 2;
  const int width = targets_a_task(p.w, p.h.targets == 1 ? kPanelPixels : kPanelPixels / 8);
  const int height =
      targets_a_task(p.h, kPanelPixels / std::max<double>(width, width * p.w.ranges.step()));
  const int64_t groups = ceil_div(p.channels, kLanes<T>);
  const int64_t across = ceil_div(p.w.targets, width), down = ceil_div(p.h.targets, height);

  // Consecutive tasks are neighbours in memory.
  const int64_t inner = p.image().c == 1 ? groups : 1, outer = groups / inner;
  parallel_for(p.batch * groups * down * across, work_of(p), [&](int64_t begin, int64_t end) {
    std::vector<V> sources, sums, targets, suffixes;
    Stretch<Real> h, w;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t tile = task / inner, plane = tile / across / down, image = plane / outer;
      const int x = tile % across * width, y = tile / across % down * height;
      const int channel = (task % inner + plane % outer) * kLanes<T>;
      w.cover(p.w, {x, std::min(x + width, p.w.targets)}, p.scale);
      h.cover(p.h, {y, std::min(y + height, p.h.targets)}, 1);
      const int rows = h.sources.size(), columns = w.sources.size(), count = w.targets.size();
      const Lanes<T> reader(p.source, p.channels - channel), writer(p.target, p.channels - channel);

      const int together =
          reader.joins(columns) && columns < 8 * kLanes<T> ? std::min(rows, 16) : 1;
      sources.resize(int64_t(together) * columns), sums.resize(int64_t(rows) * count);
      for (int row = 0; row < rows; ++row) {
        V* const line = sources.data() + row % together * columns;
        if (row % together == 0) {
          reader.load_row(p.source.at<T>(image, channel, h.sources.begin + row, w.sources.begin),
                          std::min(together, rows - row) * columns, line);
        }
        for (size_t s = 0; s < w.source_weights.size(); ++s) line[s] *= w.source_weights[s];
        const Real weight = p.h.weighs_sources ? h.source_weights[row] : 1;
        const Real* const weights = w.target_weights.data();
        V* const result = sums.data() + int64_t(row) * count;
        sum_ranges(
            p.w, w, suffixes, [=](int s) { return line[s]; },
            [=](int t, V sum) { result[t] = sum * (weight * weights[t]); });
      }

      const V* results = sums.data();
      if (!p.h.is_identity()) {
        targets.resize(int64_t(h.targets.size()) * count);
        pool_down(p.h, h, suffixes, results, targets.data(), count);
        results = targets.data();
      }
      const int stored = writer.joins(count) ? h.targets.size() : 1;
      for (int row = 0; row < h.targets.size(); row += stored) {
        writer.store_row(p.target.at<T>(image, channel, y + row, x), stored * count,
                         results + int64_t(row) * count);
      }
    }
  });
}

}  // namespace

void pool_in_panels(const Problem& p) {
  dispatch_dtype(p.source.dtype, [&]<typename T>(T) { pool_panels<T>(p); });
}

}  // namespace torch_ext::avg_pool
