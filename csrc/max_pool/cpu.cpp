// Max pooling on the CPU. A task takes a band of the result's rows for some channels of one image,
// in panels, so channels lie in the vector lanes whatever the layout.
#include "common/norm/cpu.h"
#include "common/cpu/panel.h"
#include "common/cpu/parallel.h"
#include "max_pool/problem.h"

namespace torch_ext::max_pool {
namespace {

constexpr int kPanelPixels = 512, kChannelsAtOnce = 32;

template <typename T, typename Winner>
class Worker {
 public:
  using V = Vec<T>;
  using Taps = decltype(V{} < V{});
  static constexpr int L = kLanes<T>;

  explicit Worker(const Problem& p) : p_(p), norms_(p.norms, p.channels) {}

  void run_task(int64_t image, int first_channel, Interval rows) {
    image_ = image, first_ = first_channel;
    lanes_ = std::min(kChannelsAtOnce, p_.channels - first_channel);
    p_.backward ? scatter(rows) : pool(rows);
  }

 private:
  void pool(Interval rows) {
    const Axis &h = p_.h, &w = p_.w;
    const Interval read =
        Interval{h.position(rows.begin, 0), h.position(rows.end - 1, h.kernel - 1) + 1}.clipped(
            h.input);
    cover(read, rows);
    pixels_.read(slab(p_.image, h.input, w.input));
    norms_.begin_task(first_, first_ + lanes_);
    for (int layer = 0; layer * L < lanes_; ++layer) {
      if (p_.norms.before) {
        const std::span values(pixels_.at(layer, read.begin, 0), read.size() * w.input);
        norms_.normalize(first_ + layer * L, values);
        for (V& value : values) value = rounded<T>(value);
      }
      for_each_window(rows, [&](int row, int column, Range down, Range across) {
        V best = splat<V>(-std::numeric_limits<Acc<T>>::infinity());
        Taps winner = Taps{} + (down.begin * w.kernel + across.begin);
        for_each_tap(layer, row, column, down, across, [&](const V& value, int tap) {
          const Taps wins = (value > best) | (value != value);
          best = wins ? value : best, winner = wins ? Taps{} + tap : winner;
        });
        *pooled_.at(layer, row, column) = best;
        if (p_.winners) move_winners<true>(layer, row, column, winner);
      });
    }
    pooled_.write(slab(p_.pooled, h.output, w.output));
  }

  void scatter(Interval rows) {
    const Axis &h = p_.h, &w = p_.w;
    const Interval read{h.windows_over(rows.begin).begin, h.windows_over(rows.end - 1).end};
    cover(rows, read);
    pooled_.read(slab(p_.pooled, h.output, w.output));
    for (int layer = 0; layer * L < lanes_; ++layer) {
      std::fill_n(pixels_.at(layer, rows.begin, 0), rows.size() * w.input, V{});
      for_each_window(read, [&](int row, int column, Range down, Range across) {
        while (down.begin < down.end && h.position(row, down.begin) < rows.begin) ++down.begin;
        while (down.begin < down.end && h.position(row, down.end - 1) >= rows.end) --down.end;
        const V gradient = *pooled_.at(layer, row, column);
        Taps winner{};
        move_winners<false>(layer, row, column, winner);
        for_each_tap(layer, row, column, down, across,
                     [&](V& sum, int tap) { sum += winner == tap ? gradient : V{}; });
      });
    }
    pixels_.write(slab(p_.image, h.input, w.input));
  }

  void cover(Interval pixel_rows, Interval pooled_rows) {
    pixels_.cover(ceil_div(lanes_, L), pixel_rows, {0, p_.w.input});
    pooled_.cover(ceil_div(lanes_, L), pooled_rows, {0, p_.w.output});
  }

  Slab<T> slab(const View& view, int height, int width) const {
    return {view.at<T>(image_, first_), lanes_, height, width, view.c, view.h, view.w};
  }

  template <typename Body>
  INLINE void for_each_window(Interval rows, Body body) {
    for (int column = columns_.size(); column < p_.w.output; ++column) {
      columns_.push_back(p_.w.taps_of(column));
    }
    for (int row = rows.begin; row < rows.end; ++row) {
      const Range down = p_.h.taps_of(row);
      for (int column = 0; column < p_.w.output; ++column) {
        body(row, column, down, columns_[column]);
      }
    }
  }

  template <typename Body>
  INLINE void for_each_tap(int layer, int row, int column, Range down, Range across, Body body) {
    const Axis w = p_.w;
    for (int y = down.begin; y < down.end; ++y) {
      V* const line = pixels_.at(layer, p_.h.position(row, y), 0);
      for (int x = across.begin; x < across.end; ++x) {
        body(line[w.position(column, x)], y * w.kernel + x);
      }
    }
  }

  template <bool kWrites>
  INLINE void move_winners(int layer, int row, int column, Taps& taps) const {
    Winner* const first = p_.winners.at<Winner>(image_, first_ + layer * L, row, column);
    const auto move = [&](auto lanes, auto stride) {
      for (int i = 0; i < lanes; ++i) {
        kWrites ? void(first[i * stride] = taps[i]) : void(taps[i] = first[i * stride]);
      }
    };
    const int lanes = std::min(L, lanes_ - layer * L);
    lanes == L&& p_.winners.c == 1 ? move(std::integral_constant<int, L>{}, std::true_type{})
                                   : move(lanes, p_.winners.c);
  }

  const Problem& p_;
  Norms<T> norms_;
  Panel<T> pixels_, pooled_;
  std::vector<Range> columns_;  // the taps of each window in a row
  int64_t image_ = 0;
  int first_ = 0, lanes_ = 0;
};

template <typename T, typename Winner>
void run_tasks(const Problem& p) {
  const int64_t height = p.backward ? p.h.input : p.h.output;
  const int64_t rows_at_once =
      std::max(kPanelPixels / p.w.input, 8) / (p.backward ? 1 : p.h.stride) + 1;
  const int64_t bands = ceil_div(height, rows_at_once),
                groups = ceil_div(p.channels, kChannelsAtOnce);
  const double work = 8.0 * p.batch * p.channels * p.h.input * p.w.input;
  parallel_for(p.batch * bands * groups, work, [&](int64_t begin, int64_t end) {
    Worker<T, Winner> worker(p);
    for (int64_t task = begin; task < end; ++task) {
      const Share<int64_t> rows(height, bands, task / groups % bands);
      worker.run_task(task / groups / bands, task % groups * kChannelsAtOnce,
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
