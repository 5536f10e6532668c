// Any window. Forward, a thread loops over the taps of each of its outputs. Backward, it loops over
// the windows that hold each of its inputs, so nothing is added atomically.
#include "max_pool/strips.cuh"

#include "common/activation.h"
#include "common/norm/affine.h"

namespace torch_ext::max_pool {
namespace {

template <typename T, int V, typename Winner>
__global__ void __launch_bounds__(kThreads)
    pool(const __grid_constant__ Problem p, const Strips strips) {
  using Scalar = Acc<T>;
  Strip at;
  await_previous_kernel();
  if (!strips.find(at)) return;
  Affine<Scalar> norm[V];
  if (p.norms.before) {
    UNROLL for (int i = 0; i < V; ++i) norm[i] = read_norm<T>(p.norms.before, at.channel + i);
  }
  const Range across = p.w.taps_of(at.column);

  for (int row = at.rows.begin; row < at.rows.end; ++row) {
    const Range down = p.h.taps_of(row);
    Scalar best[V];
    int winner[V];
    UNROLL for (int i = 0; i < V; ++i) {
      best[i] = -INFINITY, winner[i] = down.begin * p.w.kernel + across.begin;
    }
    for (int y = down.begin; y < down.end; ++y) {
      const T* const line = p.image.at<T>(at.image, at.channel, p.h.position(row, y));
      for (int x = across.begin; x < across.end; ++x) {
        Scalar values[V];
        Pack<T, V>::load(line + p.w.position(at.column, x) * p.image.w).to(values);
        if (p.norms.before) {
          UNROLL for (int i = 0; i < V; ++i) values[i] = norm[i].normalize(values[i]);
          activate<Scalar>(p.norms.input_activation, values);
          Pack<T, V>::from(values).to(values);
        }
        UNROLL for (int i = 0; i < V; ++i) {
          const bool wins = values[i] > best[i] || values[i] != values[i];
          if (wins) best[i] = values[i], winner[i] = y * p.w.kernel + x;
        }
      }
    }
    Pack<T, V>::from(best).store(p.pooled.at<T>(at.image, at.channel, row, at.column));
    if (!p.winners) continue;
    Winners<Winner, V> winners;
    UNROLL for (int i = 0; i < V; ++i) winners.of[i] = winner[i];
    *reinterpret_cast<Winners<Winner, V>*>(
        p.winners.at<Winner>(at.image, at.channel, row, at.column)) = winners;
  }
}

template <typename T, int V, typename Winner>
__global__ void __launch_bounds__(kThreads)
    gather(const __grid_constant__ Problem p, const Strips strips) {
  Strip at;
  await_previous_kernel();
  if (!strips.find(at)) return;
  // The tap of a window that lies on a position, or -1 in a gap that dilation leaves.
  const auto tap_on = [](const Axis& axis, int window, int position) {
    const int distance = position - axis.position(window, 0);
    if (axis.dilation == 1) return distance;
    return distance % axis.dilation ? -1 : distance / axis.dilation;
  };
  const Range columns = p.w.windows_over(at.column);

  for (int y = at.rows.begin; y < at.rows.end; ++y) {
    const Range rows = p.h.windows_over(y);
    Acc<T> sums[V] = {};
    for (int row = rows.begin; row < rows.end; ++row) {
      const int down = tap_on(p.h, row, y);
      for (int column = columns.begin; column < columns.end; ++column) {
        const int across = tap_on(p.w, column, at.column);
        if (down < 0 || across < 0) continue;
        Acc<T> gradients[V];
        Pack<T, V>::load(p.pooled.at<T>(at.image, at.channel, row, column)).to(gradients);
        const auto winners = *reinterpret_cast<const Winners<Winner, V>*>(
            p.winners.at<Winner>(at.image, at.channel, row, column));
        UNROLL for (int i = 0; i < V; ++i) {
          if (winners.of[i] == down * p.w.kernel + across) sums[i] += gradients[i];
        }
      }
    }
    Pack<T, V>::from(sums).store(p.image.at<T>(at.image, at.channel, y, at.column));
  }
}

template <typename T, int V, typename Winner>
void launch_generic(const Problem& p, const Device& device) {
  if (p.backward) {
    const Strips strips(p, V, p.h.input, p.w.input, 1, device.limits);
    return launch<gather<T, V, Winner>>(device, strips.grid(), p, strips);
  }
  const Strips strips(p, V, p.h.output, p.w.output, 1, device.limits);
  launch<pool<T, V, Winner>>(device, strips.grid(), p, strips);
}

}  // namespace

const char* run(const Problem& p, const Device& device) {
  if (run_square(p, device)) return "square";
  dispatch_vector<8>(p, [&]<typename T, int V>() {
    p.winner_is_byte() ? launch_generic<T, V, uint8_t>(p, device)
                       : launch_generic<T, 1, int32_t>(p, device);
  });
  return "generic";
}

}  // namespace torch_ext::max_pool
