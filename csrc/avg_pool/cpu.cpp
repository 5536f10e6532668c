// Average pooling on the CPU, where vectors can come straight from memory. cpu_panels.cpp takes the
// rest.
#include "avg_pool/cpu_ranges.h"

namespace torch_ext::avg_pool {
namespace {

constexpr int kLongestShortWindow = 7;

// Calls `body(image, channel, y)` for each row of the targets.
template <typename Body>
void for_each_row(const Problem& p, Body body) {
  const int64_t rows = int64_t(p.batch) * p.channels * p.h.targets;
  parallel_for(rows, work_of(p), [&](int64_t begin, int64_t end) {
    Body own = body;
    int y = begin % p.h.targets, channel = begin / p.h.targets % p.channels;
    for (int64_t row = begin, image = begin / p.h.targets / p.channels; row < end; ++row) {
      own(image, channel, y);
      if (++y == p.h.targets) y = 0, ++channel;
      if (channel == p.channels) channel = 0, ++image;
    }
  });
}

// Makes `count` pixels like the first. They are too short to pay for a call of memmove.
template <typename T>
INLINE void repeat_pixel(T* first, int channels, int64_t step, int count) {
  constexpr int L = kLanes<T>;
  for (int i = 1; i < count; ++i) {
    T* const pixel = first + i * step;
    for (int c = 0; c < channels - L; c += L) std::memcpy(pixel + c, first + c, L * sizeof(T));
    std::memcpy(pixel + channels - L, first + channels - L, L * sizeof(T));
  }
}

// Channels are adjacent, and there is a vector of them or more. A task takes some pixels of one
// target row, several vectors at a time. The last vectors may cover some channels a second time.
template <typename T, int kVectors>
void pool_pixels(const Problem& p) {
  using Real = Acc<T>;
  constexpr int L = kLanes<T>, kBlock = 64;
  const int width = targets_a_task(p.w, 256);
  const int64_t across = ceil_div(p.w.targets, width), step = p.source.w;
  const bool is_uniform = p.is_global(p.w);  // one target stands for all
  parallel_for(p.batch * across * p.h.targets, work_of(p), [&](int64_t begin, int64_t end) {
    Stretch<Real> w;
    std::vector<Real> carried(p.channels);
    for (int64_t task = begin; task < end; ++task) {
      const int x = task % across * width, y = task / across % p.h.targets;
      const int64_t image = task / across / p.h.targets;
      const int count = std::min(width, p.w.targets - x);
      w.cover(p.w, is_uniform ? Range{0, 1} : Range{x, x + count}, p.scale);
      const Range rows = p.h.range(y);
      const Real share = p.h.target_weight<Real>(y);
      const T* const corner = p.source.at<T>(image, 0, 0, w.sources.begin);
      const Real* const weights = p.w.weighs_sources ? w.source_weights.data() : nullptr;

      // Calls `put(channel, sums)` with the sums over some of a window's columns.
      const auto sum_block = [&](Range columns, auto put) {
        for (int next = 0; next < p.channels; next += kVectors * L) {
          const int channel = std::min(next, p.channels - kVectors * L);
          Vec<T> sums[kVectors] = {};
          for (int row = rows.begin; row < rows.end; ++row) {
            const Real of_row = p.h.source_weight<Real>(row);
            const T* pixel = corner + row * p.source.h + columns.begin * step + channel;
            for (int s = columns.begin; s < columns.end; ++s, pixel += step) {
              const Real weight = weights ? of_row * weights[s] : of_row;
              UNROLL for (int v = 0; v < kVectors; ++v) sums[v] += load(pixel + v * L) * weight;
            }
          }
          UNROLL for (int v = 0; v < kVectors; ++v) put(channel + v * L, sums[v]);
        }
      };

      for (int t = 0; t < w.targets.size();) {
        const Range columns = w.ranges[t];
        const Real scale = share * w.target_weights[t];
        T* const result = p.target.at<T>(image, 0, y, x + t);
        if (columns.size() <= kBlock) {
          sum_block(columns,
                    [=](int channel, Vec<T> sum) { store(result + channel, sum * scale); });
        } else {
          // Blocks keep the reads near each other and the rounding error small.
          std::vector<double> totals(p.channels);
          for (int s = columns.begin; s < columns.end; s += kBlock) {
            sum_block({s, std::min(s + kBlock, columns.end)},
                      [&](int channel, Vec<T> sum) { store(&carried[channel], sum); });
            for (int c = 0; c < p.channels; ++c) totals[c] += carried[c];
          }
          for (int c = 0; c < p.channels; ++c) carried[c] = totals[c] * scale;
          for (int c = 0; c < p.channels; c += L) {
            store(result + c, load(&carried[c], p.channels - c), p.channels - c);
          }
        }
        const int first = t++;
        while (t < w.targets.size() && w.ranges[t] == columns && !p.w.weighs_targets) ++t;
        repeat_pixel(result, p.channels, p.target.w, is_uniform ? count : t - first);
      }
    }
  });
}

// The lanes add up to the sum of `size` adjacent elements.
template <typename T>
INLINE Vec<T> sum_run(const T* start, unsigned size) {
  constexpr int L = kLanes<T>;
  if (size < L) return load(start, size);
  return sum_of<Vec<T>>({0, int(size / L)}, [=](int i) { return load(start + i * L); }) +
         select_by_bits(~0u << (L - size % L), load(start + size - L), Vec<T>{});
}

template <typename T>
INLINE void fill_run(T* start, int size, Acc<T> value) {
  constexpr int L = kLanes<T>;
  T values[L];
  store(values, splat<Vec<T>>(value));
  if (size < L) return void(std::copy_n(values, size, start));
  for (int i = 0; i < size - L; i += L) std::memcpy(start + i, values, sizeof values);
  std::memcpy(start + size - L, values, sizeof values);
}

// Global pooling of planes that are runs of memory.
template <typename T>
void pool_planes(const Problem& p) {
  const int size = p.image_size(p.w);
  for_each_row(p, [source = p.source, target = p.target, size, backward = p.backward,
                   scale = Acc<T>(p.scale)](int64_t image, int channel, int) {
    const T* const from = source.at<T>(image, channel);
    T* const to = target.at<T>(image, channel);
    backward ? fill_run(to, size, load_one(from) * scale)
             : store(to, splat<Vec<T>>(lane_sum(sum_run(from, size)) * scale), 1);
  });
}

// Vectors lie along each row of a window.
template <typename T>
void pool_long_windows(const Problem& p) {
  using Real = Acc<T>;
  Stretch<Real> w;
  w.cover(p.w, {0, p.w.targets}, p.scale);
  for_each_row(p, [&](int64_t image, int channel, int y) {
    const Range rows = p.h.range(y);
    const Real share = p.h.target_weight<Real>(y);
    for (int x = 0; x < p.w.targets; ++x) {
      const int first = w.sources.begin + w.ranges[x].begin;
      Vec<T> total{};
      for (int row = rows.begin; row < rows.end; ++row) {
        total += sum_run(p.source.at<T>(image, channel, row) + first, w.ranges[x].size());
      }
      const Real mean = lane_sum(total) * share * w.target_weights[x];
      store(p.target.at<T>(image, channel, y, x), splat<Vec<T>>(mean), 1);
    }
  });
}

// Backward with a long stride, where the targets along a row come in runs of one value.
template <typename T>
void fill_runs(const Problem& p) {
  using Real = Acc<T>;
  struct Run {
    Range targets, sources;
  };
  std::vector<Run> runs;
  for (int x = 0; x < p.w.targets; ++x) {
    if (runs.empty() || runs.back().sources != p.w.range(x)) runs.push_back({{x, x}, p.w.range(x)});
    ++runs.back().targets.end;
  }
  for_each_row(p, [&](int64_t image, int channel, int y) {
    const Range rows = p.h.range(y);
    T* const line = p.target.at<T>(image, channel, y);
    for (const auto [targets, sources] : runs) {
      Real sum = 0;
      for (int row = rows.begin; row < rows.end; ++row) {
        for (int s = sources.begin; s < sources.end; ++s) {
          sum += load_one(p.source.at<T>(image, channel, row, s)) * p.h.source_weight<Real>(row) *
                 p.w.source_weight<Real>(s);
        }
      }
      fill_run(line + targets.begin, targets.size(), sum * Real(p.scale));
    }
  });
}

// Short windows at a stride of 1 or 2 along long rows. The rows of a window are summed into a line
// with zeros around it, and vectors slide along that. For stride 2, forward keeps every second
// result, and backward puts a zero after every source.
template <typename T, int kStride>
void pool_long_rows(const Problem& p) {
  using V = Vec<T>;
  using Real = Acc<T>;
  constexpr int L = kLanes<T>;
  const int kernel = p.w.kernel, lead = p.backward ? kernel - 1 - p.w.pad : p.w.pad;
  const int sources = p.w.sources, targets = p.w.targets, outputs = p.backward ? sources : targets;
  std::vector<Real> weights(round_up(outputs, L), p.scale);
  for (int i = 0; (p.w.weighs_sources || p.w.weighs_targets) && i < outputs; ++i) {
    weights[i] /= p.w.count(i);
  }

  std::vector<Real> zeros(p.image_size(p.w) + 2 * kernel + 4 * L);
  for_each_row(p, [&, buffer = std::move(zeros)](int64_t image, int channel, int y) mutable {
    const Range rows = p.h.range(y);
    Real* const line = buffer.data() + lead;
    const T* const from = p.source.at<T>(image, channel);
    const Real* const weight = weights.data();
    const int64_t pitch = p.source.h;
    const bool backward = p.backward;
    Real of_row[kLongestShortWindow];
    for (int i = 0; i < rows.size(); ++i) {
      of_row[i] = p.h.source_weight<Real>(rows.begin + i) * p.h.target_weight<Real>(y);
    }
    for (int s = 0; s < sources; s += L) {
      V sum{};
      for (int i = 0; i < rows.size(); ++i) {
        sum += load(from + (rows.begin + i) * pitch + s, sources - s) * of_row[i];
      }
      if (backward) sum *= load(weight + s);
      if (backward && kStride == 2) {
        store(line + 2 * s, interleave<0>(sum, V{}));
        store(line + 2 * s + L, interleave<1>(sum, V{}));
      } else {
        store(line + s, sum);
      }
    }

    T* const to = p.target.at<T>(image, channel, y);
    const auto window_at = [line, lead, kernel](int position) {
      V sum = load(line - lead + position);
      for (int tap = 1; tap < kernel; ++tap) sum += load(line - lead + position + tap);
      return sum;
    };
    for (int x = 0; x < targets; x += L) {
      const V sum =
          backward || kStride == 1 ? window_at(x) : evens(window_at(2 * x), window_at(2 * x + L));
      store(to + x, backward ? sum : sum * load(weight + x), targets - x);
    }
  });
}

}  // namespace

void run(const Problem& given, const Plan&, const Device&) {
  Problem p = given;
  p.join_rows();
  if (p.image_size(p.w) == 1 || (p.image().h == 1 && p.image().w > 1)) p.transpose();
  const double overlap = std::min<double>(p.h.overlap(), p.h.longest()) *
                         std::min<double>(p.w.overlap(), p.w.longest());
  const bool is_weighted = p.h.weighs_sources || p.w.weighs_sources;
  dispatch_dtype(p.source.dtype, [&]<typename T>(T) {
    constexpr int L = kLanes<T>;
    if (p.source.c == 1 && p.target.c == 1 && p.channels >= L && overlap <= 9 &&
        p.h.longest() <= 256) {
      return p.channels >= 4 * L ? pool_pixels<T, 4>(p) : pool_pixels<T, 1>(p);
    }
    if (p.image().w == 1 && p.image_size(p.h) == 1 && p.is_global(p.h) && p.is_global(p.w)) {
      return pool_planes<T>(p);
    }
    if (p.source.w == 1 && p.w.longest() >= 2 * L && overlap <= 4 && !is_weighted) {
      return pool_long_windows<T>(p);
    }
    if (p.backward && p.target.w == 1 && p.w.ranges.step() * 2 * L <= 1 && overlap <= 4) {
      return fill_runs<T>(p);
    }
    if (p.source.w == 1 && p.target.w == 1 && p.image_size(p.w) >= 12 * L && p.w.kernel > 0 &&
        p.w.stride <= 2 && std::max(p.w.kernel, p.h.longest()) <= kLongestShortWindow) {
      return p.w.stride == 1 ? pool_long_rows<T, 1>(p) : pool_long_rows<T, 2>(p);
    }
    pool_in_panels(p);
  });
}

}  // namespace torch_ext::avg_pool
