// 16-bit channels-first windows that halve an image: 2x2, or 3x3 with a padding of one.
//
// A thread walks down a strip 16 bytes wide, which is four windows. Their middle taps are its even
// columns, and their other taps its odd ones, so each instruction serves a pair of windows.
#include "max_pool/best.cuh"

#include "common/norm/prologue.cuh"

namespace torch_ext::max_pool {
namespace {

constexpr int kWindows = 4, kColumns = 2 * kWindows, kRowsInStep = 4;

template <typename T, int K>
DEVICE Best<T, kWindows> best_of_line(const Pack<T, kColumns>& line, uint32_t before,
                                      bool is_first) {
  using Line = Best<T, kWindows>;
  const auto [a, b, c, d] = line.items;
  const Line even = Line::of({{__byte_perm(a, b, 0x5410), __byte_perm(c, d, 0x5410)}}, K - 2);
  const Line odd = Line::of({{__byte_perm(a, b, 0x7632), __byte_perm(c, d, 0x7632)}}, K - 1);
  Line best = even;
  if (K == 3) {
    // A tap in the padding repeats its neighbour, value and number alike.
    best = Line::of({{__byte_perm(before, a, 0x7610), __byte_perm(b, c, 0x7632)}}, 0);
    best.taps[0] = is_first;
    best.take(even);
  }
  best.take(odd);
  return best;
}

template <typename T, int K, bool kNormed>
__global__ void __launch_bounds__(kThreads)
    pool(const __grid_constant__ Problem p, const Strips strips) {
  constexpr int kPadding = K - 2, kRows = 2 * kRowsInStep + kPadding;
  Strip at;
  await_previous_kernel();
  if (!strips.find(at)) return;
  const auto norm = kNormed ? read_norm<T>(p.norms.before, at.channel) : Affine<float>{};
  const T* const image = p.image.at<T>(at.image, at.channel, 0, at.column * kColumns);
  T* const pooled = p.pooled.at<T>(at.image, at.channel, 0, at.column * kWindows);
  uint8_t* const winners = p.winners.at<uint8_t>(at.image, at.channel, 0, at.column * kWindows);

#pragma unroll 1
  for (int row = at.rows.begin; row < at.rows.end; row += kRowsInStep) {
    const int top = 2 * row - kPadding;
    Pack<T, kColumns> lines[kRows];
    Pack<T, 2> before[kRows] = {};
    UNROLL for (int y = 0; y < kRows; ++y) {
      const T* const line = stepped(image, p.image.h * sizeof(T), clamped(top + y, p.h.input));
      lines[y] = Pack<T, kColumns>::load(line);
      if (kPadding) before[y].items[0] = line[at.column ? -1 : 0].bits;
    }
    if constexpr (kNormed) {
      with_known_kind(p.norms.input_activation, [&]<Activation::Kind kKind>(Activation known) {
        const auto apply = [&]<int kCount>(Pack<T, kCount>& pack) {
          float z[kCount];
          pack.to(z);
          UNROLL for (float& value : z) value = norm.normalize(value);
          pack = activated<T, kKind>(known, z);
        };
        UNROLL for (int y = 0; y < kRows; ++y) apply(lines[y]), apply(before[y]);
      });
    }

    Best<T, kWindows> across[kRows];
    UNROLL for (int y = 0; y < kRows; ++y) {
      across[y] = best_of_line<T, K>(lines[y], before[y].items[0], at.column == 0);
    }
    UNROLL for (int i = 0; i < kRowsInStep; ++i) {
      const int first = top + 2 * i;
      const auto line = [&](int y) {
        return across[2 * i + y].after(K * (clamped(first + y, p.h.input) - first));
      };
      Best<T, kWindows> best = line(0);
      UNROLL for (int y = 1; y < K; ++y) best.take(line(y));
      if (row + i >= at.rows.end) break;
      best.store(stepped(pooled, p.pooled.h * sizeof(T), row + i),
                 p.winners ? stepped(winners, p.winners.h, row + i) : nullptr);
    }
  }
}

// A row of a thread's windows and the next one, which may reach its last column.
template <typename T, int K>
class Windows {
 public:
  DEVICE void load(const T* gradients, const uint8_t* winners, bool exists, bool has_next) {
    gradients_ = Pack<T, kWindows>::load(gradients);
    const uint32_t taps = *reinterpret_cast<const uint32_t*>(winners);
    taps_ = exists ? taps : kNone;
    if (K == 2) return;
    const int next = has_next ? kWindows : 0, next_tap = winners[next];
    next_gradient_ = gradients[next], next_tap_ = exists & has_next ? next_tap : kNone;
  }

  // Adds what they give to the line of their taps in row `down`.
  DEVICE void spread(int down, float (&line)[kColumns]) const {
    float values[kWindows + 1];
    gradients_.to(values), values[kWindows] = widen(next_gradient_);
    UNROLL for (int i = 0; i <= kWindows; ++i) {
      const uint32_t tap = i < kWindows ? taps_ >> 8 * i & 0xff : next_tap_;
      UNROLL for (int across = 0; across < K; ++across) {
        const unsigned column = 2 * i + across - (K - 2);
        if (column < kColumns && tap == down * K + across) line[column] += values[i];
      }
    }
  }

 private:
  static constexpr uint32_t kNone = ~0u;
  Pack<T, kWindows> gradients_;
  T next_gradient_{};
  uint32_t taps_, next_tap_ = kNone;
};

// Backward, a row is two lines of the image.
template <typename T, int K>
__global__ void __launch_bounds__(kThreads)
    gather(const __grid_constant__ Problem p, const Strips strips) {
  constexpr int kPadding = K - 2;
  Strip at;
  await_previous_kernel();
  if (!strips.find(at)) return;
  T* const image = p.image.at<T>(at.image, at.channel, 0, at.column * kColumns);
  const T* const pooled = p.pooled.at<T>(at.image, at.channel, 0, at.column * kWindows);
  const uint8_t* const winners =
      p.winners.at<uint8_t>(at.image, at.channel, 0, at.column * kWindows);
  const bool has_next = (at.column + 1) * kWindows < p.w.output;

#pragma unroll 1
  for (int first = at.rows.begin; first < at.rows.end; first += kRowsInStep) {
    Windows<T, K> windows[kRowsInStep + kPadding];
    UNROLL for (int i = 0; i < kRowsInStep + kPadding; ++i) {
      const int row = min(first + i, p.h.output - 1);
      windows[i].load(stepped(pooled, p.pooled.h * sizeof(T), row),
                      stepped(winners, p.winners.h, row), row == first + i, has_next);
    }
    UNROLL for (int y = 0; y < 2 * kRowsInStep; ++y) {
      float line[kColumns] = {};
      windows[y / 2].spread(y % 2 + kPadding, line);
      if (kPadding && y % 2) windows[y / 2 + kPadding].spread(0, line);
      if (2 * first + y >= p.h.input) break;
      store_chunk(stepped(image, p.image.h * sizeof(T), 2 * first + y),
                  Pack<T, kColumns>::from(line));
    }
  }
}

bool moves_at_once(const View& view, int count, int element_bytes) {
  return !view || (view.w == 1 && (view.n | view.c | view.h) % count == 0 && view.h < 1 << 29 &&
                   is_aligned(view.data, count * element_bytes));
}

}  // namespace

bool run_planes(const Problem& p, const Device& device) {
  const int kernel = p.h.kernel;
  const auto halves = [&](const Axis& a) {
    return a.kernel == kernel && a.stride == 2 && a.dilation == 1 && a.padding == kernel - 2 &&
           a.input == 2 * a.output;
  };
  if (size_of(p.dtype) != 2 || p.channels_last || kernel > 3 || !halves(p.h) || !halves(p.w) ||
      p.w.input % kColumns != 0 || !moves_at_once(p.image, kColumns, 2) ||
      !moves_at_once(p.pooled, kWindows, 2) || !moves_at_once(p.winners, kWindows, 1)) {
    return false;
  }
  const Strips strips(p, 1, p.h.output, p.w.input / kColumns, kRowsInStep, device.limits);
  dispatch_dtype<2, 2>(p.dtype, [&]<typename T>(T) {
    dispatch_value<2, 3>(kernel, [&]<typename K>(K) {
      if (p.backward) return launch<gather<T, K::value>>(device, strips.grid(), p, strips);
      p.norms.before ? launch<pool<T, K::value, true>>(device, strips.grid(), p, strips)
                     : launch<pool<T, K::value, false>>(device, strips.grid(), p, strips);
    });
  });
  return true;
}

}  // namespace torch_ext::max_pool
