// Any window. Forward, a thread loops over the taps of each of its outputs. Backward, it loops over
// the windows that hold each of its inputs, so nothing is added atomically.
#include "max_pool/strips.cuh"

#include "common/activation.h"
#include "common/norm/affine.h"

namespace torch_ext::max_pool {
namespace {

template <typename T, int V, typename Winner, bool kNormed>
__global__ void __launch_bounds__(kThreads)
    pool(const __grid_constant__ Problem p, const Strips strips) {
  using Scalar = Acc<T>;
  Strip at;
  await_previous_kernel();
  if (!strips.find(at)) return;
  Affine<Scalar> norm[V];
  if (kNormed) {
    UNROLL for (int i = 0; i < V; ++i) norm[i] = read_norm<T>(p.norms.before, at.channel + i);
  }
  const Range across = p.w.taps_of(at.column);
  const T* const left =
      p.image.at<T>(at.image, at.channel, 0, p.w.position(at.column, across.begin));
  const int64_t step_down = p.h.dilation * p.image.h, step_across = p.w.dilation * p.image.w;

  for (int row = at.rows.begin; row < at.rows.end; ++row) {
    const Range down = p.h.taps_of(row);
    Scalar best[V];
    int winner[V];
    UNROLL for (int i = 0; i < V; ++i) {
      best[i] = -INFINITY, winner[i] = down.begin * p.w.kernel + across.begin;
    }
    const T* line = left + p.h.position(row, down.begin) * p.image.h;
#pragma unroll 1
    for (int y = down.begin; y < down.end; ++y, line += step_down) {
      const T* pixel = line;
      const int end = y * p.w.kernel + across.end;
#pragma unroll 2
      for (int tap = y * p.w.kernel + across.begin; tap < end; ++tap, pixel += step_across) {
        Scalar values[V];
        Pack<T, V>::load(pixel).to(values);
        if (kNormed) {
          UNROLL for (int i = 0; i < V; ++i) values[i] = norm[i].normalize(values[i]);
          activate<Scalar>(p.norms.input_activation, values);
          Pack<T, V>::from(values).to(values);
        }
        UNROLL for (int i = 0; i < V; ++i) {
          const bool wins = values[i] > best[i] || values[i] != values[i];
          if (wins) best[i] = values[i], winner[i] = tap;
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

template <typename T, int V, typename Winner, bool kDilates>
__global__ void __launch_bounds__(kThreads)
    gather(const __grid_constant__ Problem p, const Strips strips) {
  Strip at;
  await_previous_kernel();
  if (!strips.find(at)) return;
  // The tap of a window that lies on a position. In a gap that dilation leaves, it is so far below
  // zero that no winner has it.
  const auto tap_on = [](const Axis& axis, int window, int position, int scale) {
    const int distance = position - axis.position(window, 0);
    if (!kDilates) return distance * scale;
    return distance % axis.dilation ? INT_MIN / 2 : distance / axis.dilation * scale;
  };
  const Range columns = p.w.windows_over(at.column);
  const T* const pooled = p.pooled.at<T>(at.image, at.channel, 0, columns.begin);
  const Winner* const winners = p.winners.at<Winner>(at.image, at.channel, 0, columns.begin);

  for (int y = at.rows.begin; y < at.rows.end; ++y) {
    const Range rows = p.h.windows_over(y);
    Acc<T> sums[V] = {};
#pragma unroll 1
    for (int row = rows.begin; row < rows.end; ++row) {
      const int down = tap_on(p.h, row, y, p.w.kernel);
      const T* gradient = pooled + row * p.pooled.h;
      const Winner* winner = winners + row * p.winners.h;
#pragma unroll 2
      for (int column = columns.begin; column < columns.end; ++column) {
        const int tap = down + tap_on(p.w, column, at.column, 1);
        Acc<T> gradients[V];
        Pack<T, V>::load(gradient).to(gradients);
        const auto taps = *reinterpret_cast<const Winners<Winner, V>*>(winner);
        UNROLL for (int i = 0; i < V; ++i) {
          if (taps.of[i] == tap) sums[i] += gradients[i];
        }
        gradient += p.pooled.w, winner += p.winners.w;
      }
    }
    Pack<T, V>::from(sums).store(p.image.at<T>(at.image, at.channel, y, at.column));
  }
}

template <typename T, int V, typename Winner>
void launch_generic(const Problem& p, const Device& device) {
  if (p.backward) {
    const Strips strips(p, V, p.h.input, p.w.input, 1, device.limits);
    return dispatch_value<false, true>(
        p.h.dilation > 1 || p.w.dilation > 1, [&]<typename Dilates>(Dilates) {
          launch<gather<T, V, Winner, Dilates::value>>(device, strips.grid(), p, strips);
        });
  }
  const Strips strips(p, V, p.h.output, p.w.output, 1, device.limits);
  dispatch_value<false, true>(bool(p.norms.before), [&]<typename Normed>(Normed) {
    launch<pool<T, V, Winner, Normed::value>>(device, strips.grid(), p, strips);
  });
}

}  // namespace

const char* run(const Problem& p, const Device& device) {
  if (run_planes(p, device)) return "planes";
  if (run_square(p, device)) return "square";
  dispatch_vector<8>(p, [&]<typename T, int V>() {
    p.winner_is_byte() ? launch_generic<T, V, uint8_t>(p, device)
                       : launch_generic<T, 1, int32_t>(p, device);
  });
  return "generic";
}

}  // namespace torch_ext::max_pool
