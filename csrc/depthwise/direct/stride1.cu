// Stride 1 on CUDA cores, for any filter, dilation and strides, straight from global memory.
//
// A thread takes a run of rows in one column, a dilation apart, so that they meet the same sources.
// For each column of the filter it loads those sources once, up to kTaps rows of the filter at a
// time. Neighbouring threads have neighbouring channels if those are adjacent in memory, and
// otherwise neighbouring columns.
#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"
#include "depthwise/definition.cuh"
#include "depthwise/direct/tiling.h"
#include "depthwise/kernels.h"

namespace torch_ext::depthwise {
namespace {

struct Run {
  int image, row, column;

  DEVICE Run(const Stride1Tiling& tiling, int item, int rows) {
    const int line = tiling.columns.quotient(item);
    image = tiling.runs.quotient(line);
    column = item - line * tiling.columns.value;
    const int run = line - image * tiling.runs.value, stretch = tiling.phases.quotient(run);
    row = run - stretch * tiling.phases.value + stretch * rows * tiling.dilation.value;
  }
};

// Up to `count` rows from `first` on, a dilation apart, with one bit for each that the image has.
struct Rows {
  int first;
  uint32_t present;

  DEVICE Rows(const Divisor& dilation, int first, int count, int height) : first(first) {
    const auto steps_to = [&](int row) {
      return min(dilation.quotient_up(max(row - first, 0)), count);
    };
    present = ((1u << steps_to(height)) - 1) & ~((1u << steps_to(0)) - 1);
  }
};

// V channels of one column of a tensor.
template <typename T, int V>
class Column {
 public:
  DEVICE Column(const View& view, const Problem& p, int image, int channel, const Rows& rows,
                int column)
      : start_(view.at<T>(image, channel, rows.first, column)),
        step_(uint32_t(view.h * sizeof(T)) * p.h.dilation),
        present_(rows.present) {}

  template <int kCount>
  DEVICE void load(float (&values)[kCount][V]) const {
    Pack<T, V> packs[kCount] = {};
    UNROLL for (int i = 0; i < kCount; ++i) {
      if (present_ & 1 << i) packs[i] = Pack<T, V>::load(stepped(start_, step_, i));
    }
    UNROLL for (int i = 0; i < kCount; ++i) packs[i].to(values[i]);
  }

  template <int kCount>
  DEVICE void store(const float (&values)[kCount]) const {
    UNROLL for (int i = 0; i < kCount / V; ++i) {
      if (present_ & 1 << i) Pack<T, V>::from(values + i * V).store(stepped(start_, step_, i));
    }
  }

 private:
  T* const start_;
  const uint32_t step_;
  const uint32_t present_;
};

// The output, or with the filter reversed the input gradient. A block has one group of channels,
// whose filters it keeps in shared memory as [filter column][filter row][channel].
template <typename T, int V, int kTaps>
__global__ void __launch_bounds__(kStride1Threads)
    convolve(const __grid_constant__ Problem p, const __grid_constant__ Stride1Plan plan) {
  constexpr int R = stride1_rows(V);
  const Stride1Tiling& tiling = plan.stride1;
  const Slide h(p.h, p.backward), w(p.w, p.backward);
  const int first_channel = blockIdx.x % plan.channel_groups * plan.channels;
  float* const filters = reinterpret_cast<float*>(shared_memory());
#pragma unroll 4
  for (int i = threadIdx.x; i < plan.channels * p.taps(); i += kStride1Threads) {
    const int channel = small_quotient(i, p.taps()), tap = i - channel * p.taps(),
              r = small_quotient(tap, p.w.filter), s = tap - r * p.w.filter;
    const int place = p.backward ? p.taps() - 1 - (s * p.h.filter + r) : s * p.h.filter + r;
    filters[place * plan.channels + channel] =
        weight_at<T>(p, min(first_channel + channel, p.channels - 1), r, s);
  }
  __syncthreads();

  const int own = threadIdx.x % tiling.lanes * V, channel = first_channel + own;
  if (channel >= p.channels) return;
  float bias[V];
  UNROLL for (int v = 0; v < V; ++v) bias[v] = p.backward ? 0 : bias_at<T>(p, channel + v);
  const Share<int> share(tiling.items, plan.splits, blockIdx.x / plan.channel_groups);
#pragma unroll 1
  for (int item = share.begin + threadIdx.x / tiling.lanes; item < share.end;
       item += kStride1Threads / tiling.lanes) {
    const Run run(tiling, item, R);
    if (run.column >= w.targets) continue;
    float sums[R * V];
    UNROLL for (int i = 0; i < R * V; ++i) sums[i] = bias[i % V];
#pragma unroll 1
    for (int r = 0; r < p.h.filter; r += kTaps) {
      const int taps = min(p.h.filter - r, kTaps);
      const Rows rows(tiling.dilation, run.row + r * p.h.dilation - h.lead, R + taps - 1,
                      h.sources);
#pragma unroll 1
      for (int s = 0; s < p.w.filter && rows.present; ++s) {
        const unsigned column = run.column + s * p.w.dilation - w.lead;
        if (column >= w.sources) continue;
        float window[R + kTaps - 1][V];
        Column<T, V>(p.source(), p, run.image, channel, rows, column).load(window);
        const float* filter = filters + (s * p.h.filter + r) * plan.channels + own;
        UNROLL for (int tap = 0; tap < kTaps; ++tap, filter += plan.channels) {
          if (tap > 0 && tap >= taps) break;
          const auto weights = Pack<float, V>::load(filter);
          UNROLL for (int i = 0; i < R * V; ++i) {
            sums[i] = fmaf(weights.items[i % V], window[i / V + tap][i % V], sums[i]);
          }
        }
      }
    }
    if (!p.backward && p.activation) activate<float>(p.activation, sums);
    const Rows rows(tiling.dilation, run.row, R, h.targets);
    Column<T, V>(p.target(), p, run.image, channel, rows, run.column).store(sums);
  }
}

// The parameter gradients. A warp has a task, up to kTaps rows of one column of the filter, for one
// group of channels and one share of the runs. With kWholeFilter there is one task, and the window
// of output gradients gives the input gradient as well.
template <typename T, int V, int kTaps, bool kWholeFilter>
__global__ void __launch_bounds__(kStride1Threads)
    correlate(const __grid_constant__ Problem p, const __grid_constant__ Stride1Plan plan) {
  constexpr int R = stride1_rows(V);
  const Stride1Tiling& tiling = plan.stride1;
  const Slide h(p.h, true), w(p.w, true);
  const int64_t warp = int64_t(blockIdx.x) * (kStride1Threads / kWarp) + warp_index();
  const int task = warp % tiling.tasks, group = warp / tiling.tasks % plan.channel_groups;
  const int split = warp / tiling.tasks / plan.channel_groups, lane = threadIdx.x % kWarp;
  if (split >= plan.partials) return;
  const int channel = group * plan.channels + lane % tiling.lanes * V;
  const bool exists = channel < p.channels;

  // Taps count from the filter's end.
  const int s = task % p.w.filter, r = task / p.w.filter * kTaps, taps = min(p.h.filter - r, kTaps);
  float weights[kTaps][V];
  UNROLL for (int i = 0; kWholeFilter && i < kTaps * V; ++i) {
    weights[i / V][i % V] =
        exists && i / V < taps ? weight_at<T>(p, channel + i % V, taps - 1 - i / V, 0) : 0;
  }

  float sums[kTaps][V] = {}, bias_sums[V] = {};
  const Share<int> share(tiling.items, plan.partials, split);
#pragma unroll 1
  for (int item = share.begin + lane / tiling.lanes; exists && item < share.end;
       item += kWarp / tiling.lanes) {
    const Run run(tiling, item, R);
    const unsigned column = run.column + s * p.w.dilation - w.lead;
    Rows own(tiling.dilation, run.row, R, run.column < p.w.input ? p.h.input : 0);
    const Rows rows(tiling.dilation, run.row + r * p.h.dilation - h.lead, R + taps - 1,
                    column < w.sources ? h.sources : 0);
    if (kWholeFilter || (p.grad_weight && rows.present)) {
      float x[R][V], window[R + kTaps - 1][V], dx[R * V] = {};
      Column<T, V>(p.input, p, run.image, channel, own, run.column).load(x);
      Column<T, V>(p.grad_output, p, run.image, channel, rows, column).load(window);
      UNROLL for (int tap = 0; tap < kTaps; ++tap) {
        if (tap > 0 && tap >= taps) break;
        UNROLL for (int i = 0; i < R * V; ++i) {
          const float dy = window[i / V + tap][i % V];
          sums[tap][i % V] = fmaf(x[i / V][i % V], dy, sums[tap][i % V]);
          if (kWholeFilter) dx[i] = fmaf(weights[tap][i % V], dy, dx[i]);
        }
      }
      if (kWholeFilter) {
        Column<T, V>(p.grad_input, p, run.image, channel, own, run.column).store(dx);
      }
    }
    if (task == 0 && p.grad_bias) {
      float dy[R][V];
      own = Rows(tiling.dilation, run.row, R, run.column < p.w.output ? p.h.output : 0);
      Column<T, V>(p.grad_output, p, run.image, channel, own, run.column).load(dy);
      UNROLL for (int i = 0; i < R * V; ++i) bias_sums[i % V] += dy[i / V][i % V];
    }
  }

  const auto write = [&](int v, int entry, float value) {
    value = warp_sum(value, tiling.lanes);
    if (exists && lane < tiling.lanes) p.partial_sums<float>(split, channel + v)[entry] = value;
  };
  UNROLL for (int v = 0; v < V; ++v) {
    UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      if (tap < taps) write(v, p.taps() - 1 - ((r + tap) * p.w.filter + s), sums[tap][v]);
    }
    if (task == 0) write(v, p.taps(), bias_sums[v]);
  }
}

template <typename T, int V, int kTaps>
void launch_stride1(const Problem& p, const Stride1Plan& plan, const Device& device) {
  const int64_t warps = int64_t(plan.stride1.tasks) * plan.channel_groups * plan.partials;
  const Grid tasks{ceil_div(warps, kStride1Threads / kWarp), kStride1Threads};
  if (p.grad_input && p.grad_weight && plan.stride1.tasks == 1) {
    return launch<correlate<T, V, kTaps, true>>(device, tasks, p, plan);
  }
  if (p.target()) {
    launch<convolve<T, V, kTaps>>(device, {plan.blocks, plan.threads, plan.shared_bytes}, p, plan);
  }
  if (p.needs_parameter_gradients()) launch<correlate<T, V, kTaps, false>>(device, tasks, p, plan);
}

}  // namespace

void run_direct_stride1(const Problem& p, const Plan& chosen, const Device& device) {
  const auto& plan = chosen.as<Stride1Plan>();
  dispatch_dtype<2, 4>(p.dtype, [&]<typename T>(T) {
    dispatch_value<1, 2>(plan.stride1.width, [&]<typename Width>(Width) {
      dispatch_value<4, 8, 16>(plan.stride1.taps, [&]<typename Taps>(Taps) {
        launch_stride1<T, Width::value, Taps::value>(p, plan, device);
      });
    });
  });
}

}  // namespace torch_ext::depthwise
