// Convolution along lines that are runs of memory, with up to 32 taps.
//
// A warp keeps one channel and takes tiles of its lines in turn, through a ring in shared memory
// that no other warp touches. Tiles move as aligned 16-byte chunks wherever their line starts. A
// lane computes a few adjacent positions from a window in registers. Backward gives all three
// gradients in one pass, and recomputes an activation's input on the way.
#include "common/launch.cuh"
#include "common/ptx.cuh"
#include "depthwise/direct.cuh"
#include "depthwise/kernels.h"

namespace torch_ext::depthwise {
namespace {

// Elements [first, first + count) of a line. In shared memory they lie `skew()` elements into a
// buffer, so that chunks are aligned there when they are in the tensor.
template <typename T>
struct Span {
  static constexpr int kWidth = 16 / sizeof(T), kBytes = line_buffer_bytes(sizeof(T));
  static constexpr int kTurns = ceil_div(kBytes / 16, kWarp);

  T* start;
  int first, count, length;  // of which `length` is the line's

  DEVICE Span(const View& view, int image, int channel, int first, int count, int length)
      : start(view.at<T>(image, channel) + first), first(first), count(count), length(length) {}

  DEVICE int skew() const { return reinterpret_cast<uintptr_t>(start) % 16 / sizeof(T); }

  // Fills the buffer, with zeros beyond the span and the line.
  DEVICE void fetch(char* buffer) const {
    const int end = min(count, length - first);
    UNROLL for (int turn = 0; turn < kTurns; ++turn) {
      const int chunk = turn * kWarp + threadIdx.x % kWarp, i = chunk * kWidth - skew();
      const int elements = first + i + kWidth <= 0 ? 0 : min(max(end - i, 0), kWidth);
      if (turn + 1 < kTurns || chunk * 16 < kBytes) {
        copy_async_prefix(buffer + chunk * 16, start + i, elements * sizeof(T));
      }
    }
  }

  // Once the copies are done. The line's first chunk may have brought the end of another line.
  DEVICE T* fetched(char* buffer) const {
    T* const elements = reinterpret_cast<T*>(buffer) + skew();
    const int stray = -first - 1 - threadIdx.x % kWarp;
    if (stray >= 0 && threadIdx.x % kWarp < kWidth) elements[stray] = T{};
    return elements;
  }

  template <int kCount>
  DEVICE void write(char* buffer, const float (&values)[kCount]) const {
    T* const elements = reinterpret_cast<T*>(buffer) + skew();
    const int lane = threadIdx.x % kWarp, end = max(min(count, length - first), 0);
    UNROLL for (int i = 0; i < kCount; ++i) elements[lane * kCount + i] = narrow<T>(values[i]);
    __syncwarp();
    const int head = min(-skew() & (kWidth - 1), end), chunks = (end - head) / kWidth;
    UNROLL for (int turn = 0; turn < kTurns; ++turn) {
      const int chunk = turn * kWarp + lane, i = head + chunk * kWidth;
      if (chunk < chunks) store_chunk(start + i, Pack<T, kWidth>::load(elements + i));
    }
    if (const int i = lane < head ? lane : lane + chunks * kWidth; i < end) start[i] = elements[i];
  }
};

template <typename T, int kCount>
DEVICE void read_window(const T* elements, float (&window)[kCount]) {
  UNROLL for (int i = 0; i < kCount; ++i) window[i] = widen(elements[i]);
}

// A warp's share of the work and of shared memory.
template <typename T, bool kBackward>
class Tiles {
 public:
  static constexpr int kBytes = Span<T>::kBytes, kStageBytes = (1 + kBackward) * kBytes;

  const int64_t warp;
  const int channel, slot;
  float* const filter;
  char* const results;

  DEVICE Tiles(const Problem& p, const Plan& plan)
      : warp(int64_t(blockIdx.x) * (kLineThreads / kWarp) + warp_index()),
        channel(warp / plan.slots),
        slot(warp % plan.slots),
        filter(reinterpret_cast<float*>(shared_memory() +
                                        warp_index() * line_warp_bytes(sizeof(T), kBackward))),
        results(reinterpret_cast<char*>(filter + kMostLineTaps)),
        p_(p),
        plan_(plan) {}

  // Calls `fetch(image, first position, stage)` well before `use` with the same arguments.
  template <typename Fetch, typename Use>
  DEVICE void for_each(Fetch fetch, Use use) const {
    const Divisor& per_line = plan_.lines.tiles;
    const Share<int> share(p_.batch * per_line.value, plan_.slots, slot);
    const auto with_tile = [&](int tile, auto body) {
      const int image = per_line.quotient(tile);
      body(image, (tile - image * per_line.value) * plan_.lines.length,
           results + kBytes + unsigned(tile) % kLineStages * kStageBytes);
    };
    const auto prefetch = [&](int tile) {
      if (tile < share.end) with_tile(tile, fetch);
      commit_copies();
    };
#pragma unroll 1
    for (int ahead = 0; ahead < kLineStages - 1; ++ahead) prefetch(share.begin + ahead);
    if (const int tap = threadIdx.x % kWarp; tap < p_.w.filter)
      filter[tap] = weight_at<T>(p_, channel, 0, tap);
#pragma unroll 1
    for (int tile = share.begin; tile < share.end; ++tile) {
      __syncwarp();
      prefetch(tile + kLineStages - 1);
      await_copies<kLineStages - 1>();
      __syncwarp();
      with_tile(tile, use);
    }
  }

 private:
  const Problem& p_;
  const Plan& plan_;
};

template <int kTaps, typename T, int kCount>
DEVICE void convolve(const T* elements, const float* filter, int taps, float bias,
                     float (&sums)[kCount]) {
  float window[kCount + kTaps - 1];
  read_window(elements, window);
  UNROLL for (int tap = 0; tap < kTaps; ++tap) {
    if (tap > 0 && tap >= taps) break;
    const float weight = filter[tap];
    UNROLL for (int i = 0; i < kCount; ++i) sums[i] =
        fmaf(weight, window[i + tap], tap ? sums[i] : bias);
  }
}

template <typename T, int kTaps>
__global__ void __launch_bounds__(kLineThreads)
    lines_forward(const __grid_constant__ Problem p, const __grid_constant__ Plan plan) {
  constexpr int R = line_columns(sizeof(T));
  const Tiles<T, false> tiles(p, plan);
  if (tiles.channel >= p.channels) return;
  const float bias = bias_at<T>(p, tiles.channel);
  const auto inputs = [&](int image, int first) {
    return Span<T>(p.input, image, tiles.channel, first - p.w.pad,
                   plan.lines.length + p.w.filter - 1, p.w.input);
  };
  tiles.for_each([&](int image, int first, char* stage) { inputs(image, first).fetch(stage); },
                 [&](int image, int first, char* stage) {
                   const T* const x = inputs(image, first).fetched(stage);
                   __syncwarp();
                   float sums[R];
                   convolve<kTaps>(x + threadIdx.x % kWarp * R, tiles.filter, p.w.filter, bias,
                                   sums);
                   if (p.activation) activate<float>(p.activation, sums);
                   Span<T>(p.output, image, tiles.channel, first, plan.lines.length, p.w.output)
                       .write(tiles.results, sums);
                 });
}

// A tile owns some inputs, and the outputs whose last taps read them.
template <typename T, int kTaps>
__global__ void __launch_bounds__(kLineThreads)
    lines_backward(const __grid_constant__ Problem p, const __grid_constant__ Plan plan) {
  constexpr int R = line_columns(sizeof(T));
  const Tiles<T, true> tiles(p, plan);
  if (tiles.channel >= p.channels) return;
  const int halo = p.w.filter - 1, own = threadIdx.x % kWarp * R, owned = plan.lines.length - own;
  const bool reads_input = p.grad_weight || p.activation;
  const float bias = p.activation ? bias_at<T>(p, tiles.channel) : 0;
  const auto gradients = [&](int image, int first) {
    return Span<T>(p.grad_output, image, tiles.channel, first + p.w.pad - halo,
                   plan.lines.length + halo, p.w.output);
  };
  const auto inputs = [&](int image, int first) {
    const int beyond = p.activation ? halo : 0;
    return Span<T>(p.input, image, tiles.channel, first - halo, plan.lines.length + halo + beyond,
                   p.w.input);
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

    float window[R + kTaps - 1];
    read_window(dy, window);
    if (p.grad_weight) {
      float values[R];
      UNROLL for (int i = 0; i < R; ++i) values[i] = i < owned ? widen(x[halo + i]) : 0;
      UNROLL for (int tap = 0; tap < kTaps; ++tap) {
        if (tap > 0 && tap > halo) break;
        float odd = 0;
        UNROLL for (int i = 0; i < R; ++i) {
          float& sum = i % 2 ? odd : weight_sums[tap];
          sum = fmaf(values[i], window[i + tap], sum);
        }
        weight_sums[tap] += odd;
      }
    }
    if (p.grad_bias) {
      UNROLL for (int i = 0; i < R; ++i) {
        if (i < owned) bias_sum += window[i];
      }
    }
    if (!p.grad_input) return;
    float sums[R] = {};
    UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      if (tap > 0 && tap > halo) break;
      const float weight = tiles.filter[halo - tap];
      UNROLL for (int i = 0; i < R; ++i) sums[i] = fmaf(weight, window[i + tap], sums[i]);
    }
    Span<T>(p.grad_input, image, tiles.channel, first, plan.lines.length, p.w.input)
        .write(tiles.results, sums);
  });

  if (!p.needs_parameter_gradients()) return;
  float* const partial = p.partial_sums<float>(tiles.slot, tiles.channel);
  UNROLL for (int tap = 0; tap < kTaps; ++tap) {
    if (tap > halo) break;
    const float sum = warp_sum(weight_sums[tap]);
    if (own == 0) partial[halo - tap] = sum;
  }
  bias_sum = warp_sum(bias_sum);
  if (own == 0) partial[p.w.filter] = bias_sum;
}

}  // namespace

void run_lines(const Problem& p, const Plan& plan, const Device& device) {
  const Grid grid{plan.blocks, plan.threads, plan.shared_bytes};
  const int most_taps = p.w.filter <= 4 ? 4 : p.w.filter <= 16 ? 16 : kMostLineTaps;
  dispatch_dtype<2, 4>(p.dtype, [&]<typename T>(T) {
    dispatch_value<4, 16, kMostLineTaps>(most_taps, [&]<typename Taps>(Taps) {
      if (p.backward) return launch<lines_backward<T, Taps::value>>(device, grid, p, plan);
      launch<lines_forward<T, Taps::value>>(device, grid, p, plan);
    });
  });
}

}  // namespace torch_ext::depthwise
