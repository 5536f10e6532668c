// Max pooling on the CPU. A task takes a band of the result's rows for some channels of one image,
// with channels in the vector lanes. It works in panels, unless the tensors already lie that way.
#include "common/norm/cpu.h"
#include "common/cpu/panel.h"
#include "common/cpu/parallel.h"
#include "max_pool/problem.h"

namespace torch_ext::max_pool {
namespace {

constexpr int kPanelPixels = 512, kPanelChannels = 64;
constexpr int kLayersAtOnce = 4;  // so that no comparison waits for the one before
constexpr int kMostTapsCompared = 25;

// Pixels in layers of one vector of channels: a panel's, or a tensor's own.
template <typename Scalar>
struct Layers {
  Scalar* first;
  int64_t first_row, layer_pitch, row_pitch, column_pitch;

  Scalar* at(int layer, int row, int column) const {
    return first + layer * layer_pitch + (row - first_row) * row_pitch + column * column_pitch;
  }
};

template <typename T>
bool works_in_place(const Problem& p) {
  return sizeof(T) > 2 && !p.norms.before && p.channels % kLanes<T> == 0 && p.image.c == 1 &&
         p.pooled.c == 1;
}

template <typename T, typename Winner>
class Worker {
 public:
  using V = Vec<T>;
  using Scalar = Acc<T>;
  using Taps = decltype(V{} < V{});
  static constexpr int L = kLanes<T>;

  explicit Worker(const Problem& p)
      : p_(p), norms_(p.norms, p.channels), is_in_place_(works_in_place<T>(p)) {
    for (int column = 0; column < p.w.output; ++column) across_.push_back(p.w.taps_of(column));
  }

  void run_task(int64_t image, Range channels, Interval rows) {
    image_ = image, first_ = channels.begin, lanes_ = channels.end - channels.begin;
    layers_ = ceil_div(lanes_, L);
    p_.backward ? scatter(rows) : pool(rows);
  }

 private:
  void pool(Interval rows) {
    const Axis &h = p_.h, &w = p_.w;
    const Interval read =
        Interval{h.position(rows.begin, 0), h.position(rows.end - 1, h.kernel - 1) + 1}.clipped(
            h.input);
    const Layers pixels = open(pixels_, p_.image, read, w.input);
    const Layers pooled = open(pooled_, p_.pooled, rows, w.output);
    if (!is_in_place_) pixels_.read(slab(p_.image, h.input, w.input));
    norms_.begin_task(first_, first_ + lanes_);
    for (int layer = 0; p_.norms.before && layer < layers_; ++layer) {
      const std::span values(pixels_.at(layer, read.begin, 0), read.size() * w.input);
      norms_.normalize(first_ + layer * L, values);
      for (V& value : values) value = rounded<T>(value);
    }
    for (int row = rows.begin; row < rows.end; ++row) {
      const Range down = h.taps_of(row);
      for (int column = 0; column < w.output; ++column) {
        int layer = 0;
        for (; layer + kLayersAtOnce <= layers_; layer += kLayersAtOnce) {
          pool_window<kLayersAtOnce>(pixels, pooled, layer, row, column, down);
        }
        for (; layer < layers_; ++layer) pool_window<1>(pixels, pooled, layer, row, column, down);
      }
    }
    if (!is_in_place_) pooled_.write(slab(p_.pooled, h.output, w.output));
  }

  template <int kLayers>
  INLINE void pool_window(const Layers<Scalar>& pixels, const Layers<Scalar>& pooled, int layer,
                          int row, int column, Range down) const {
    const Axis &h = p_.h, &w = p_.w;
    const Range across = across_[column];
    V best[kLayers];
    Taps winners[kLayers];
    UNROLL for (int i = 0; i < kLayers; ++i) {
      best[i] = splat<V>(-std::numeric_limits<Scalar>::infinity());
      winners[i] = Taps{} + (down.begin * w.kernel + across.begin);
    }
    for (int y = down.begin; y < down.end; ++y) {
      for (int x = across.begin; x < across.end; ++x) {
        const Scalar* const pixel = pixels.at(layer, h.position(row, y), w.position(column, x));
        const Taps tap = Taps{} + (y * w.kernel + x);
        UNROLL for (int i = 0; i < kLayers; ++i) {
          const V value = load(pixel + i * pixels.layer_pitch);
          const Taps wins = (value > best[i]) | (value != value);
          best[i] = wins ? value : best[i], winners[i] = wins ? tap : winners[i];
        }
      }
    }
    UNROLL for (int i = 0; i < kLayers; ++i) store(pooled.at(layer + i, row, column), best[i]);
    if (!p_.winners) return;
    const int64_t stride = p_.winners.c;
    Winner* const first = p_.winners.at<Winner>(image_, first_ + layer * L, row, column);
    Winner packed[kLayers * L];
    UNROLL for (int i = 0; i < kLayers; ++i) store_low_parts(packed + i * L, winners[i]);
    const int lanes = std::min(kLayers * L, lanes_ - layer * L);
    if (lanes == kLayers * L && stride == 1) return void(std::memcpy(first, packed, sizeof packed));
    for (int i = 0; i < lanes; ++i) first[i * stride] = packed[i];
  }

  static INLINE void store_low_parts(Winner* target, Taps taps) {
    typedef Winner Parts __attribute__((vector_size(sizeof(Taps))));
    const Parts low = shuffle<[](int i) { return i % L * int(sizeof(Scalar) / sizeof(Winner)); }>(
        Parts(taps), Parts(taps));
    std::memcpy(target, &low, L * sizeof(Winner));
  }

  // A window within the band goes an element at a time, at a cost that does not grow with its size.
  // Any other compares its winners with each tap in the band or, if it is large, looks each one up.
  void scatter(Interval rows) {
    const Axis h = p_.h, w = p_.w;
    const Interval read{h.windows_over(rows.begin).begin, h.windows_over(rows.end - 1).end};
    const Layers pixels = open(pixels_, p_.image, rows, w.input);
    const Layers pooled = open(pooled_, p_.pooled, read, w.output);
    if (!is_in_place_) pooled_.read(slab(p_.pooled, h.output, w.output));
    const int64_t stride = p_.winners.c;
    std::array<int64_t, 256> offsets{};  // from a window's corner to each tap
    for (int tap = 0; sizeof(Winner) == 1 && tap < h.kernel * w.kernel; ++tap) {
      offsets[tap] = tap / w.kernel * h.dilation * pixels.row_pitch +
                     tap % w.kernel * w.dilation * pixels.column_pitch;
    }
    int64_t cleared = rows.begin;
    const auto clear_until = [&](int64_t end) {
      for (; cleared < std::min(end, rows.end); ++cleared) {
        for (int column = 0; column < w.input; ++column) {
          for (int layer = 0; layer < layers_; ++layer)
            store(pixels.at(layer, cleared, column), V{});
        }
      }
    };

    for (int row = read.begin; row < read.end; ++row) {
      const int top = h.position(row, 0), bottom = h.position(row, h.kernel - 1);
      Range down = h.taps_of(row);
      while (down.begin < down.end && h.position(row, down.begin) < rows.begin) ++down.begin;
      while (down.begin < down.end && h.position(row, down.end - 1) >= rows.end) --down.end;
      clear_until(bottom + 1);
      for (int column = 0; column < w.output; ++column) {
        const int left = w.position(column, 0), right = w.position(column, w.kernel - 1);
        const bool is_inside =
            top >= rows.begin && bottom < rows.end && left >= 0 && right < w.input;
        const Winner* const winners = p_.winners.at<Winner>(image_, first_, row, column);
        for (int layer = 0; layer < layers_; ++layer) {
          const int lanes = std::min(L, lanes_ - layer * L);
          const Winner* const own = winners + layer * L * stride;
          const Scalar* const gradients = pooled.at(layer, row, column);
          if (is_inside && sizeof(Winner) == 1 && lanes == L) {
            Scalar* const corner = pixels.at(layer, top, left);
            UNROLL for (int i = 0; i < L; ++i) corner[offsets[own[i * stride]] + i] += gradients[i];
            continue;
          }
          if (int64_t(h.kernel) * w.kernel > kMostTapsCompared) {
            for (int i = 0; i < lanes; ++i) {
              const int tap = own[i * stride];
              const int y = h.position(row, tap / w.kernel), x = w.position(column, tap % w.kernel);
              if (y >= rows.begin && y < rows.end && x >= 0 && x < w.input)
                pixels.at(layer, y, x)[i] += gradients[i];
            }
            continue;
          }
          Taps taps{};
          UNROLL for (int i = 0; i < L; ++i) taps[i] = i < lanes ? own[i * stride] : 0;
          for (int y = down.begin; y < down.end; ++y) {
            for (int x = across_[column].begin; x < across_[column].end; ++x) {
              Scalar* const sum = pixels.at(layer, h.position(row, y), w.position(column, x));
              store(sum, load(sum) + (taps == y * w.kernel + x ? load(gradients) : V{}));
            }
          }
        }
      }
    }
    clear_until(rows.end);
    if (!is_in_place_) pixels_.write(slab(p_.image, h.input, w.input));
  }

  Layers<Scalar> open(Panel<T>& panel, const View& view, Interval rows, int width) const {
    if (is_in_place_) return {view.at<Scalar>(image_, first_), 0, L, view.h, view.w};
    panel.cover(layers_, rows, {0, width});
    return {reinterpret_cast<Scalar*>(panel.at(0, rows.begin, 0)), rows.begin,
            panel.layer_pitch() * L, panel.pitch() * L, L};
  }

  Slab<T> slab(const View& view, int height, int width) const {
    return {view.at<T>(image_, first_), lanes_, height, width, view.c, view.h, view.w};
  }

  const Problem& p_;
  Norms<T> norms_;
  const bool is_in_place_;
  Panel<T> pixels_, pooled_;
  std::vector<Range> across_;  // the taps of each window in a row
  int64_t image_ = 0;
  int first_ = 0, lanes_ = 0, layers_ = 0;
};

template <typename T, typename Winner>
void run_tasks(const Problem& p) {
  const int64_t height = p.backward ? p.h.input : p.h.output;
  const int64_t rows_at_once =
      std::max(kPanelPixels / p.w.input, p.backward ? 16 : 8) / (p.backward ? 1 : p.h.stride) + 1;
  const int at_once = works_in_place<T>(p) ? p.channels
                      : p.channels_last    ? kPanelChannels
                                           : kPanelChannels / 2;
  const int64_t bands = ceil_div(height, rows_at_once), groups = ceil_div(p.channels, at_once);
  const double work = 8.0 * p.batch * p.channels * p.h.input * p.w.input;
  parallel_for(p.batch * bands * groups, work, [&](int64_t begin, int64_t end) {
    Worker<T, Winner> worker(p);
    for (int64_t task = begin; task < end; ++task) {
      const Share<int64_t> rows(height, bands, task / groups % bands);
      const int first = task % groups * at_once;
      worker.run_task(task / groups / bands, {first, std::min(first + at_once, p.channels)},
                      {rows.begin, rows.end});
    }
  });
}

}  // namespace

const char* run(const Problem& p, const Device&) {
  dispatch_dtype(p.dtype, [&]<typename T>(T) {
    p.winner_is_byte() ? run_tasks<T, uint8_t>(p) : run_tasks<T, int32_t>(p);
  });
  return "cpu";
}

}  // namespace torch_ext::max_pool
