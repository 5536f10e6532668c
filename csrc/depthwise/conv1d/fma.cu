// Lines on CUDA cores.
//
// A lane computes a few adjacent positions of its warp's tile from a window in registers, which
// moves on for each piece of a long filter. Backward gives all three gradients in one pass, and
// recomputes an activation's input on the way.
#include "common/cuda/launch.cuh"
#include "depthwise/conv1d/staging.cuh"
#include "depthwise/kernels.h"

namespace torch_ext::depthwise {
namespace {

template <typename T, int kCount>
DEVICE void read_window(const T* elements, float (&window)[kCount]) {
  UNROLL for (int i = 0; i < kCount; ++i) window[i] = widen(elements[i]);
}

HOST_DEVICE constexpr int piece_taps(int taps) { return taps <= kMostLineTaps ? taps : 16; }

template <int kTaps, typename T, int kCount>
DEVICE void convolve(const T* elements, const float* filter, int taps, float bias,
                     float (&sums)[kCount]) {
  constexpr int kPiece = piece_taps(kTaps);
  UNROLL for (float& sum : sums) sum = bias;
  do {
    float window[kCount + kPiece - 1];
    read_window(elements, window);
    UNROLL for (int tap = 0; tap < kPiece; ++tap) {
      if (tap > 0 && tap >= taps) break;
      const float weight = filter[tap];
      UNROLL for (int i = 0; i < kCount; ++i) sums[i] = fmaf(weight, window[i + tap], sums[i]);
    }
    elements += kPiece, filter += kPiece, taps -= kPiece;
  } while (kTaps > kPiece && taps > 0);
}

template <typename T, int kTaps>
__global__ void __launch_bounds__(kLineThreads)
    conv1d_fma_forward(const __grid_constant__ Problem p, const __grid_constant__ Conv1dPlan plan) {
  constexpr int R = stretch_columns(sizeof(T)), kRoom = line_room(kTaps);
  const LineTiles<T, kRoom, false> tiles(p, plan);
  if (tiles.channel >= p.channels) return;
  const int own = threadIdx.x % kWarp * R;
  const float bias = bias_at<T>(p, tiles.channel);
  const auto inputs = [&](int image, int first) {
    return Span<T, kRoom>(p.input, image, tiles.channel, first - p.w.pad,
                          plan.lines.length + p.w.filter - 1, p.w.input);
  };
  tiles.for_each([&](int image, int first, char* stage) { inputs(image, first).fetch(stage); },
                 [&](int image, int first, char* stage) {
                   const T* const x = inputs(image, first).fetched(stage);
                   __syncwarp();
                   float sums[R];
                   convolve<kTaps>(x + own, tiles.filter, p.w.filter, bias, sums);
                   if (p.activation) activate<float>(p.activation, sums);
                   Span<T, kRoom>(p.output, image, tiles.channel, first, plan.lines.length,
                                  p.w.output)
                       .write(tiles.results, sums, [=](int i) { return own + i; });
                 });
}

// A tile owns some inputs, and the outputs whose last taps read them.
template <typename T, int kTaps>
__global__ void __launch_bounds__(kLineThreads)
    conv1d_fma_backward(const __grid_constant__ Problem p,
                        const __grid_constant__ Conv1dPlan plan) {
  constexpr int R = stretch_columns(sizeof(T)), kRoom = line_room(kTaps);
  constexpr int kPiece = piece_taps(kTaps);
  const LineTiles<T, kRoom, true> tiles(p, plan);
  if (tiles.channel >= p.channels) return;
  const int halo = p.w.filter - 1, own = threadIdx.x % kWarp * R, owned = plan.lines.length - own;
  const bool reads_input = p.grad_weight || p.activation;
  const float bias = p.activation ? bias_at<T>(p, tiles.channel) : 0;
  const auto gradients = [&](int image, int first) {
    return Span<T, kRoom>(p.grad_output, image, tiles.channel, first + p.w.pad - halo,
                          plan.lines.length + halo, p.w.output);
  };
  const auto inputs = [&](int image, int first) {
    const int beyond = p.activation ? halo : 0;
    return Span<T, kRoom>(p.input, image, tiles.channel, first - halo,
                          plan.lines.length + halo + beyond, p.w.input);
  };

  float weight_sums[kTaps] = {}, bias_sum = 0;  // the last tap's comes first
  const auto fetch = [&](int image, int first, char* stage) {
    gradients(image, first).fetch(stage);
    if (reads_input) inputs(image, first).fetch(stage + tiles.kBytes);
  };
  tiles.for_each(fetch, [&](int image, int first, char* stage) {
    T* const dy = gradients(image, first).fetched(stage) + own;
    const T* const x = inputs(image, first).fetched(stage + tiles.kBytes) + own;
    __syncwarp();
    if (p.activation) {
      float z[R], g[R];
      convolve<kTaps>(x, tiles.filter, p.w.filter, bias, z);
      read_window(dy, g);
      activate_backward<float>(p.activation, z, g);
      const unsigned output = first + p.w.pad - halo + own;
      UNROLL for (int i = 0; i < R; ++i) {
        if (output + i < p.w.output) dy[i] = narrow<T>(g[i]);
      }
      __syncwarp();
    }

    float sums[R] = {};
    UNROLL for (int piece = 0; piece < kTaps; piece += kPiece) {
      if (piece > 0 && piece > halo) break;
      float window[R + kPiece - 1];
      read_window(dy + piece, window);
      if (p.grad_weight) {
        float values[R];
        UNROLL for (int i = 0; i < R; ++i) values[i] = i < owned ? widen(x[halo + i]) : 0;
        UNROLL for (int tap = 0; tap < kPiece; ++tap) {
          if (tap > 0 && piece + tap > halo) break;
          float odd = 0;
          UNROLL for (int i = 0; i < R; ++i) {
            float& sum = i % 2 ? odd : weight_sums[piece + tap];
            sum = fmaf(values[i], window[i + tap], sum);
          }
          weight_sums[piece + tap] += odd;
        }
      }
      if (piece == 0 && p.grad_bias) {
        UNROLL for (int i = 0; i < R; ++i) {
          if (i < owned) bias_sum += window[i];
        }
      }
      if (!p.grad_input) continue;
      UNROLL for (int tap = 0; tap < kPiece; ++tap) {
        if (tap > 0 && piece + tap > halo) break;
        const float weight = tiles.filter[halo - piece - tap];
        UNROLL for (int i = 0; i < R; ++i) sums[i] = fmaf(weight, window[i + tap], sums[i]);
      }
    }
    if (!p.grad_input) return;
    Span<T, kRoom>(p.grad_input, image, tiles.channel, first, plan.lines.length, p.w.input)
        .write(tiles.results, sums, [=](int i) { return own + i; });
  });

  if (!p.needs_parameter_gradients()) return;
  float* const partial = p.partial_sums<float>(tiles.split, tiles.channel);
  UNROLL for (int tap = 0; tap < kTaps; ++tap) {
    if (tap > halo) break;
    const float sum = warp_sum(weight_sums[tap]);
    if (own == 0) partial[halo - tap] = sum;
  }
  bias_sum = warp_sum(bias_sum);
  if (own == 0) partial[p.w.filter] = bias_sum;
}

}  // namespace

void run_conv1d_fma(const Problem& p, const Plan& chosen, const Device& device) {
  const auto& plan = chosen.as<Conv1dPlan>();
  const Grid grid{plan.blocks, plan.threads, plan.shared_bytes};
  const auto run = [&]<typename T, typename Taps>(T, Taps) {
    if (p.backward) return launch<conv1d_fma_backward<T, Taps::value>>(device, grid, p, plan);
    launch<conv1d_fma_forward<T, Taps::value>>(device, grid, p, plan);
  };
  const int taps = p.w.filter <= 4 ? 4 : p.w.filter <= 16 ? 16 : line_room(p.w.filter);
  dispatch_dtype<2, 4>(p.dtype, [&]<typename T>(T element) {
    const auto run_with = [&](auto most) { run(element, most); };
    if constexpr (sizeof(T) == 2) {
      dispatch_value<4, 16, kMostLineTaps>(taps, run_with);
    } else {
      dispatch_value<4, 16, kMostLineTaps, 64, kMostLongTaps>(taps, run_with);
    }
  });
}

}  // namespace torch_ext::depthwise
