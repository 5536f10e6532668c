// The usual windows, K x K at stride S, with all of a step's loads in flight at once.
//
// A thread walks down its strip a few rows a step. Coordinates are clamped to the image, so padding
// needs no branch: a tap there repeats its neighbour, value and number alike.
#include "max_pool/best.cuh"

#include "common/norm/prologue.cuh"

namespace torch_ext::max_pool {
namespace {

template <int V, int K>
constexpr int kRowsInStep = V == 1  ? 4
                            : K > 3 ? 1
                                    : 2;

template <typename T, int V, int K, int S, bool kNormed>
__global__ void __launch_bounds__(kThreads)
    pool(const __grid_constant__ Problem p, const Strips strips) {
  constexpr int kOutputs = kRowsInStep<V, K>, kRows = (kOutputs - 1) * S + K;
  Strip at;
  await_previous_kernel();
  if (!strips.find(at)) return;
  Affine<float> norm[V];
  if (kNormed) {
    UNROLL for (int i = 0; i < V; ++i) norm[i] = read_norm<T>(p.norms.before, at.channel + i);
  }
  const T* columns[K];
  int across[K];
  UNROLL for (int x = 0; x < K; ++x) {
    const int first = at.column * S - p.w.padding, column = clamped(first + x, p.w.input);
    columns[x] = p.image.at<T>(at.image, at.channel, 0, column), across[x] = column - first;
  }
  T* const pooled = p.pooled.at<T>(at.image, at.channel, 0, at.column);
  uint8_t* const winners = p.winners.at<uint8_t>(at.image, at.channel, 0, at.column);

#pragma unroll 1
  for (int row = at.rows.begin; row < at.rows.end; row += kOutputs) {
    const int top = row * S - p.h.padding;
    Pack<T, V> taps[kRows][K];
    UNROLL for (int y = 0; y < kRows; ++y) {
      UNROLL for (int x = 0; x < K; ++x) {
        taps[y][x] = Pack<T, V>::load(
            stepped(columns[x], p.image.h * sizeof(T), clamped(top + y, p.h.input)));
      }
    }
    if constexpr (kNormed) {
      with_known_kind(p.norms.input_activation, [&]<Activation::Kind kKind>(Activation known) {
        UNROLL for (int i = 0; i < kRows * K; ++i) {
          float z[V];
          taps[i / K][i % K].to(z);
          UNROLL for (int v = 0; v < V; ++v) z[v] = norm[v].normalize(z[v]);
          taps[i / K][i % K] = activated<T, kKind>(known, z);
        }
      });
    }

    Best<T, V> lines[kRows];
    UNROLL for (int y = 0; y < kRows; ++y) {
      lines[y] = Best<T, V>::of(taps[y][0], across[0]);
      UNROLL for (int x = 1; x < K; ++x) lines[y].take(Best<T, V>::of(taps[y][x], across[x]));
    }
    UNROLL for (int i = 0; i < kOutputs; ++i) {
      const auto line = [&](int y) {
        const int first = top + i * S;
        return lines[i * S + y].after(K * (clamped(first + y, p.h.input) - first));
      };
      Best<T, V> best = line(0);
      UNROLL for (int y = 1; y < K; ++y) best.take(line(y));
      if (row + i >= at.rows.end) break;
      best.store(stepped(pooled, p.pooled.h * sizeof(T), row + i),
                 p.winners ? stepped(winners, p.winners.h, row + i) : nullptr);
    }
  }
}

// Backward, rows and columns count cells: the S x S pixels at which a window starts. A cell lies in
// its own window and the kReach - 1 before it, each way.
template <typename T, int V, int K, int S>
__global__ void __launch_bounds__(kThreads)
    gather(const __grid_constant__ Problem p, const Strips strips) {
  constexpr int kCells = kRowsInStep<V, K>, kReach = ceil_div(K, S), kRows = kCells + kReach - 1;
  using Bytes = Winners<uint8_t, V>;
  Strip at;
  await_previous_kernel();
  if (!strips.find(at)) return;
  const T* pooled[kReach];
  const uint8_t* winners[kReach];
  UNROLL for (int x = 0; x < kReach; ++x) {
    const int column = clamped(at.column - x, p.w.output);
    pooled[x] = p.pooled.at<T>(at.image, at.channel, 0, column);
    winners[x] = p.winners.at<uint8_t>(at.image, at.channel, 0, column);
  }
  const int left = at.column * S - p.w.padding;
  T* const image = p.image.at<T>(at.image, at.channel, 0, left);

#pragma unroll 1
  for (int cell = at.rows.begin; cell < at.rows.end; cell += kCells) {
    Pack<T, V> gradients[kRows][kReach];
    Bytes taps[kRows][kReach];
    UNROLL for (int y = 0; y < kRows; ++y) {
      const int wanted = cell - kReach + 1 + y, row = clamped(wanted, p.h.output);
      UNROLL for (int x = 0; x < kReach; ++x) {
        const auto gradient = Pack<T, V>::load(stepped(pooled[x], p.pooled.h * sizeof(T), row));
        const bool exists = (row == wanted) & (unsigned(at.column - x) < p.w.output);
        gradients[y][x] = exists ? gradient : Pack<T, V>{};
        taps[y][x] = *reinterpret_cast<const Bytes*>(stepped(winners[x], p.winners.h, row));
      }
    }

    UNROLL for (int y = 0; y < kCells * S; ++y) {
      UNROLL for (int x = 0; x < S; ++x) {
        float sums[V] = {};
        UNROLL for (int down = y % S; down < K; down += S) {
          UNROLL for (int across = x; across < K; across += S) {
            const int row = y / S + kReach - 1 - down / S;
            float values[V];
            gradients[row][across / S].to(values);
            UNROLL for (int i = 0; i < V; ++i) {
              if (taps[row][across / S].of[i] == down * K + across) sums[i] += values[i];
            }
          }
        }
        const int row = cell * S - p.h.padding + y;
        if (unsigned(row) < p.h.input && unsigned(left + x) < p.w.input) {
          Pack<T, V>::from(sums).store(stepped(image, p.image.h * sizeof(T), row) + x * p.image.w);
        }
      }
    }
  }
}

template <int K, int S>
bool try_window(const Problem& p, const Device& device) {
  // Overlapping windows would normalise each value too often.
  constexpr bool kHostsNorm = S > 1;
  const auto fits = [](const Axis& a) { return a.kernel == K && a.stride == S && a.dilation == 1; };
  if (!fits(p.h) || !fits(p.w) || (p.norms.before && !kHostsNorm)) return false;
  dispatch_vector<4>(p, [&]<typename T, int V>() {
    const auto strips_of = [&](int height, int width) {
      return Strips(p, V, height, width, kRowsInStep<V, K>, device.limits);
    };
    if (p.backward) {
      const Strips cells =
          strips_of(ceil_div(p.h.input + p.h.padding, S), ceil_div(p.w.input + p.w.padding, S));
      return launch<gather<T, V, K, S>>(device, cells.grid(), p, cells);
    }
    const Strips strips = strips_of(p.h.output, p.w.output);
    p.norms.before ? launch<pool<T, V, K, S, kHostsNorm>>(device, strips.grid(), p, strips)
                   : launch<pool<T, V, K, S, false>>(device, strips.grid(), p, strips);
  });
  return true;
}

}  // namespace

bool run_square(const Problem& p, const Device& device) {
  if (p.dtype == DType::float64 || std::max({p.image.h, p.pooled.h, p.winners.h}) >= 1 << 29) {
    return false;
  }
  return try_window<3, 2>(p, device) || try_window<2, 2>(p, device) ||
         try_window<3, 1>(p, device) || try_window<5, 1>(p, device);
}

}  // namespace torch_ext::max_pool
