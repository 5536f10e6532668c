// The gated convolution in one kernel.
//
// A thread walks down a strip four columns wide, for V pairs of channels. It activates each row as
// it arrives, while the next is on its way, and keeps the sums of the unfinished rows in registers.
// Neighbouring threads have neighbouring pairs if channels are adjacent in memory, and otherwise
// neighbouring strips.
#include "common/cuda/element.cuh"
#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"
#include "common/divisor.h"
#include "depthwise_glu/problem.h"

#include "depthwise_glu/gate.h"

namespace torch_ext::depthwise_glu {
namespace {

constexpr int kThreads = 128, kColumns = 4, kSpan = kColumns + kFilter - 1;

struct Split {
  Divisor groups, strips, bands;
  int rows;
  int64_t items;
  bool along_channels;
};

// A thread's 2 * V channels lie in two packs. With V = 2 and interleaved channels each pack is a
// pair; otherwise one holds the values and the other the gates. This exchanges the two orders.
template <int V, typename Real>
DEVICE void reorder(const Problem& p, Real (&first)[kColumns * V], Real (&second)[kColumns * V]) {
  if constexpr (V == 2) {
    if (!p.interleaved) return;
    UNROLL for (int i = 0; i < kColumns * V; i += V) {
      const Real gate = first[i + 1];
      first[i + 1] = second[i], second[i] = gate;
    }
  }
}

// The pixels of one row that a strip reads. Bit i of `inside` is set if pixel i is not padding.
template <typename T, int V, bool kAligned>
struct Span {
  Pack<T, V> pixels[kSpan];

  DEVICE void load(const T* first, int64_t step, unsigned inside) {
    UNROLL for (int i = 0; i < kSpan; ++i, first += step) {
      pixels[i] = inside & 1 << i ? Pack<T, V>::load(first) : Pack<T, V>{};
    }
  }

  DEVICE void to(Acc<T>* values) const {
    UNROLL for (int i = 0; i < kSpan; ++i) pixels[i].to(values + i * V);
  }
};

// With kAligned, the strip's own columns are adjacent in memory and move as one pack.
template <typename T>
struct Span<T, 1, true> {
  T left, right;
  Pack<T, kColumns> own;

  DEVICE void load(const T* first, int64_t, unsigned inside) {
    left = inside & 1 ? first[0] : T{};
    own = inside & 2 ? Pack<T, kColumns>::load(first + 1) : Pack<T, kColumns>{};
    right = inside >> (kSpan - 1) ? first[kSpan - 1] : T{};
  }

  DEVICE void to(Acc<T>* values) const {
    values[0] = widen(left), own.to(values + 1), values[kSpan - 1] = widen(right);
  }
};

template <typename T, int V, bool kAligned, bool kBackward>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 || kBackward ? 2 : 3)
    walk(const __grid_constant__ Problem p, const Split split) {
  using Real = Acc<T>;
  int64_t image = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (image >= split.items) return;
  int pair = split.along_channels ? split.groups.take_digit(image) * V : 0;
  const int left = split.strips.take_digit(image) * kColumns;
  const int top = split.bands.take_digit(image) * split.rows;
  if (!split.along_channels) pair = split.groups.take_digit(image) * V;
  const int channels[] = {p.channel_of(pair, 0), p.interleaved ? 2 * pair + V : pair + p.pairs};

  Span<T, V, kAligned> fetched[2];
  const T* source = p.input.at<T>(image, channels[0], top - p.pad_h, left - p.pad_w);
  const int64_t to_second = (channels[1] - channels[0]) * p.input.c;
  unsigned columns_inside = 0;
  UNROLL for (int i = 0; i < kSpan; ++i) {
    columns_inside |= (unsigned(left - p.pad_w + i) < p.width) << i;
  }
  const auto fetch = [&](unsigned row) {
    const unsigned inside = row < p.height ? columns_inside : 0;
    fetched[0].load(source, p.input.w, inside),
        fetched[1].load(source + to_second, p.input.w, inside);
    source += p.input.h;
  };
  await_previous_kernel();
  fetch(top - p.pad_h);

  // An fp32 parameter of a 16-bit layer is rounded first, as autocast would have done.
  Real filters[2][V][kTaps + 1];
  {
    RawParameter<T> raw[2 * V][kTaps + 1];
    UNROLL for (int i = 0; i < 2 * V; ++i) {
      const int channel = channels[i / V] + i % V;
      UNROLL for (int tap = 0; tap < kTaps; ++tap) {
        raw[i][tap].load(p.weight, p.weight.offset(channel, 0, tap / kFilter, tap % kFilter));
      }
      raw[i][kTaps].load(p.bias, channel * p.bias.n);
    }
    UNROLL for (int i = 0; i < 2 * V * (kTaps + 1); ++i) {
      const int own = i / (kTaps + 1), tap = i % (kTaps + 1);
      filters[own / V][own % V][tap] =
          rounded<T>(raw[own][tap].value(tap < kTaps ? p.weight : p.bias));
    }
  }

  // Rows age for free: the first product of a step reads the sums of age - 1 and writes those of
  // age.
  Real sums[kFilter][2][kColumns * V] = {};
  const int bottom = min(top + split.rows, p.out_height()), columns = p.out_width() - left;
  Element<T> next_gradients[kColumns * V];
  const auto fetch_gradients = [&](int row) {
    const int count = row >= top && row < bottom ? columns : 0;
    const T* pixel = p.grad_output.at<T>(image, pair, row, left);
    UNROLL for (int i = 0; i < kColumns; ++i, pixel += p.grad_output.w) {
      UNROLL for (int v = 0; v < V; ++v) {
        next_gradients[i * V + v].load(pixel + v * p.grad_output.c, i < count);
      }
    }
  };
#pragma unroll 1
  for (int row = top - (kFilter - 1); row < bottom; ++row) {
    Real x[2 * kSpan * V];
    fetched[0].to(x), fetched[1].to(x + kSpan * V);
    if (row + 1 < bottom) fetch(row + kFilter - p.pad_h);
    Real gradients[kColumns * V];
    if constexpr (kBackward) {
      UNROLL for (int i = 0; i < kColumns * V; ++i) gradients[i] = next_gradients[i].value();
      fetch_gradients(row + 1);
    }
    activate<Real, kIsCoarse<T>>(p.input_activation, x);
    UNROLL for (int age = kFilter - 1; age >= 0; --age) {
      UNROLL for (int side = 0; side < 2; ++side) {
        UNROLL for (int i = 0; i < kColumns * V; ++i) {
          const Real* const filter = filters[side][i % V];
          Real sum = age > 0 ? sums[age - 1][side][i] : filter[kTaps];
          UNROLL for (int s = 0; s < kFilter; ++s) {
            sum = fma(filter[age * kFilter + s], x[(side * kSpan + s) * V + i], sum);
          }
          sums[age][side][i] = sum;
        }
      }
    }
    if (row < top) continue;

    auto& [values, gates] = sums[kFilter - 1];
    const auto store = [&](int channel, const Real(&results)[kColumns* V]) {
      T* pixel = p.target.at<T>(image, channel, row, left);
      if constexpr (kAligned) {
        Pack<T, kColumns>::from(results).store(pixel);
      } else {
        UNROLL for (int i = 0; i < kColumns; ++i, pixel += p.target.w) {
          if (i < columns) Pack<T, V>::from(results + i * V).store(pixel);
        }
      }
    };
    reorder<V>(p, values, gates);
    if constexpr (kBackward) {
      differentiate_gate<Real, kIsCoarse<T>>(p.gate, values, gates, gradients);
      reorder<V>(p, values, gates);
      store(channels[0], values), store(channels[1], gates);
    } else {
      apply_gate<Real, kIsCoarse<T>>(p.gate, values, gates);
      store(pair, values);
    }
  }
}

// The height of band that costs least, if each also pays for its halo and its filters.
Split split_work(const Problem& p, int width, const DeviceLimits& limits) {
  constexpr int kSetupRows = 4, kTallestBand = 16;
  const int resident =
      ((width == 2 ? 3 : 4) - bool(p.grad_output)) * kThreads * limits.multiprocessors;
  Split split{Divisor(p.pairs / width), Divisor(ceil_div(p.out_width(), kColumns))};
  split.along_channels = p.input.c < p.input.w;
  const int64_t strips = int64_t(p.batch) * split.groups.value * split.strips.value;
  int64_t lowest = INT64_MAX;
  for (int rows = 2; rows <= kTallestBand * width; rows *= 2) {
    const int bands = ceil_div(p.out_height(), rows), height = ceil_div(p.out_height(), bands);
    const int64_t cost = ceil_div(strips * bands, resident) * (height + kSetupRows);
    if (cost < lowest) lowest = cost, split.bands = Divisor(bands), split.rows = height;
  }
  split.items = strips * split.bands.value;
  return split;
}

}  // namespace

void run(const Problem& p, const Device& device) {
  const auto is_paired = [&](const View& view) {
    return view.c == 1 && is_aligned(view.data, 2 * size_of(p.dtype)) &&
           (view.n | view.h | view.w | p.pairs) % 2 == 0;
  };
  const auto has_aligned_strips = [&](const View& view) {
    return view.w == 1 && is_aligned(view.data, kColumns * size_of(p.dtype)) &&
           (view.n | view.c | view.h | p.width) % kColumns == 0;
  };
  const int width = size_of(p.dtype) == 2 && is_paired(p.input) && is_paired(p.target) ? 2 : 1;
  const Split split = split_work(p, width, device.limits);
  const Grid grid{ceil_div(split.items, kThreads), kThreads, 0, true};
  dispatch_dtype(p.dtype, [&]<typename T>(T) {
    const auto launch_walk = [&]<int V, bool kAligned>() {
      p.grad_output ? launch<walk<T, V, kAligned, true>>(device, grid, p, split)
                    : launch<walk<T, V, kAligned, false>>(device, grid, p, split);
    };
    if constexpr (sizeof(T) == 2) {
      if (width == 2) return launch_walk.template operator()<2, false>();
      if (p.pad_w == 1 && has_aligned_strips(p.input) && has_aligned_strips(p.target)) {
        return launch_walk.template operator()<1, true>();
      }
    }
    launch_walk.template operator()<1, false>();
  });
}

}  // namespace torch_ext::depthwise_glu
