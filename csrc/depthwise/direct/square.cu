// Square filters straight from global memory, for any strides. It has almost no set-up, so it takes
// small problems, and also those that no staging suits.
//
// A thread keeps one channel's filter in registers and visits one point at a time, with all its
// taps' loads in flight together. Threads lie across the channels if those are adjacent in memory.
// Consecutive blocks share a group of channels, and in a small backward they are one cluster.
#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"
#include "depthwise/definition.cuh"
#include "depthwise/direct/tiling.h"
#include "depthwise/kernels.h"

namespace torch_ext::depthwise {
namespace {

struct Point {
  int image, row, column;

  DEVICE Point(const PointGrid& grid, int index) {
    const int line = grid.width.quotient(index);
    image = grid.height.quotient(line);
    row = line - image * grid.height.value, column = index - line * grid.width.value;
  }
};

// Where each of K taps along an axis finds its source. One that has none points at the first, so
// that its load needs no branch.
template <int K, bool kBackward>
struct Taps {
  unsigned offsets[K];
  bool exists[K];

  DEVICE Taps(const Axis& axis, int target, int stride) {
    const int shift = axis.stride - 1;  // the stride is 1 or 2
    UNROLL for (int tap = 0; tap < K; ++tap) {
      const int scaled = kBackward ? target + axis.pad - tap : (target << shift) - axis.pad + tap;
      const unsigned source = kBackward ? scaled >> shift : scaled;
      exists[tap] = kBackward ? (source < axis.output) & !(scaled & shift) : source < axis.input;
      offsets[tap] = exists[tap] ? source * stride : 0;
    }
  }
};

// All that one point reads. Making it only starts the loads.
template <typename T, int K, bool kBackward>
struct Window {
  Point at;
  Taps<K, kBackward> rows, columns;
  T sources[K * K], input{};

  DEVICE Window(const Problem& p, const View& source, const Point& point, int channel)
      : at(point), rows(p.h, at.row, source.h), columns(p.w, at.column, source.w) {
    const T* const plane = source.at<T>(at.image, channel);
    UNROLL for (int tap = 0; tap < K * K; ++tap) {
      sources[tap] = *stepped(plane, sizeof(T), rows.offsets[tap / K] + columns.offsets[tap % K]);
    }
    if (kBackward && p.grad_weight) input = *p.input.at<T>(at.image, channel, at.row, at.column);
  }

  DEVICE bool has(int tap) const { return rows.exists[tap / K] & columns.exists[tap % K]; }
};

// Adds up `values` across the lanes that are `channels` apart, and stores sum i in `sums[i]` for
// each i below `count`. At each step a lane keeps half of its values and hands over the others.
template <int kDistance = kWarp / 2, int kSize>
DEVICE void sum_lanes(const float (&values)[kSize], int channels, float* sums, int count = kSize) {
  if constexpr (kDistance > 0) {
    if (kDistance >= channels) {
      constexpr int kHalf = ceil_div(kSize, 2);
      const bool is_upper = threadIdx.x & kDistance;
      float kept[kHalf];
      UNROLL for (int i = 0; i < kHalf; ++i) {
        const float low = values[i], high = i + kHalf < kSize ? values[i + kHalf] : 0;
        kept[i] =
            (is_upper ? high : low) + __shfl_xor_sync(kAllLanes, is_upper ? low : high, kDistance);
      }
      return sum_lanes<kDistance / 2>(kept, channels, sums + is_upper * kHalf,
                                      is_upper ? count - kHalf : min(count, kHalf));
    }
  }
  UNROLL for (int i = 0; i < kSize; ++i) {
    if (i < count) sums[i] = values[i];
  }
}

// Adds up the threads' parameter gradients: within each warp, across the block, and then across
// the cluster if there is one.
template <typename T, int K>
DEVICE void write_gradients(const Problem& p, const SquarePlan& plan, int split, int first_channel,
                            const float (&gradients)[K * K + 1]) {
  constexpr int kEntries = K * K + 1;
  const int pitch = plan.channels * kEntries;
  const int count = min(plan.channels, p.channels - first_channel) * kEntries;
  float* const parked = reinterpret_cast<float*>(shared_memory() + filter_bytes(plan.channels, K));
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x & (plan.channels - 1);
  sum_lanes(gradients, plan.channels, parked + warp * pitch + lane * kEntries);
  __syncthreads();
  float* const totals = plan.is_clustered ? parked : p.partial_sums<float>(split, first_channel);
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    float sum = 0;
#pragma unroll 4
    for (int other = 0; other < blockDim.x / kWarp; ++other) sum += parked[other * pitch + i];
    totals[i] = sum;
  }
  if (!plan.is_clustered) return;

  sync_cluster(plan.splits);
  for (int i = split * blockDim.x + threadIdx.x; i < count; i += plan.splits * blockDim.x) {
    store_parameter_gradient<T>(p, first_channel + i / kEntries, i % kEntries, K,
                                cluster_sum(parked[i], plan.splits));
  }
  release_cluster(plan.splits), await_cluster(plan.splits);
}

template <typename T, int K, bool kBackward>
__global__ void __launch_bounds__(most_point_threads(K))
    direct_square(const __grid_constant__ Problem p, const __grid_constant__ SquarePlan plan) {
  constexpr int kTaps = K * K;
  const View& source = kBackward ? p.grad_output : p.input;
  const View& target = kBackward ? p.grad_input : p.output;
  const PointGrid& grid = kBackward ? plan.inputs : plan.outputs;
  const int shift = __ffs(plan.channels) - 1, lane = threadIdx.x & (plan.channels - 1);
  const int group = blockIdx.x / plan.splits, split = blockIdx.x - group * plan.splits;
  const int first_channel = group * plan.channels;
  const int first = (split * blockDim.x + threadIdx.x) >> shift,
            step = plan.splits * blockDim.x >> shift;

  // Spare threads read what the last one does, so that their first loads need no branch.
  const bool works = first_channel + lane < p.channels;
  const int channel = min(first_channel + lane, p.channels - 1);
  const Point first_point(grid, min(first, grid.count - 1));
  await_previous_kernel();
  if (kBackward) admit_next_kernel();

  // The first window, the norms and the filters all make one trip to memory.
  Window<T, K, kBackward> window(p, source, first_point, channel);
  const bool normalizes = !kBackward && K <= kWidestNormed && p.norms.before;
  RawNorm<T> raw_before, raw_after;
  if (normalizes) raw_before.load(p.norms.before, channel);
  if (!kBackward && p.norms.after) raw_after.load(p.norms.after, channel);
  const float* const staged =
      copy_filters<T, K, K / 2>(p, first_channel, plan.channels, shared_memory());
  float filter[kTaps + 1], gradients[kTaps + 1] = {};
  UNROLL for (int i = 0; i <= kTaps; ++i) filter[i] = staged[lane * (kTaps + 1) + i];
  Affine<float> before{}, after{};
  if (normalizes) before = raw_before.affine(p.norms.before);
  if (!kBackward && p.norms.after) after = raw_after.affine(p.norms.after);

#pragma unroll 1
  for (int index = first; works && index < grid.count;) {
    float found[kTaps], sum[] = {kBackward ? 0 : filter[kTaps]};
    UNROLL for (int tap = 0; tap < kTaps; ++tap) found[tap] = widen(window.sources[tap]);
    if (normalizes) {
      UNROLL for (float& value : found) value = before.normalize(value);
      activate<float, kIsCoarse<T>>(p.norms.input_activation, found);
    }
    UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      const float value = window.has(tap) ? found[tap] : 0;
      sum[0] = fmaf(filter[tap], value, sum[0]);
      if (kBackward) gradients[tap] = fmaf(widen(window.input), value, gradients[tap]);
    }
    if (!kBackward && p.norms.after) sum[0] = after.normalize(sum[0]);
    if (!kBackward && p.activation) activate<float>(p.activation, sum);
    const Point at = window.at;
    if (target) *target.at<T>(at.image, channel, at.row, at.column) = narrow<T>(sum[0]);
    if ((index += step) < grid.count) window = {p, source, Point(grid, index), channel};
  }

  if constexpr (kBackward) {
#pragma unroll 1
    for (int index = first; p.grad_bias && index < plan.outputs.count; index += step) {
      const Point at(plan.outputs, index);
      gradients[kTaps] += widen(*source.at<T>(at.image, channel, at.row, at.column));
    }
    if (p.needs_parameter_gradients()) {
      write_gradients<T, K>(p, plan, split, first_channel, gradients);
    }
  }
}

}  // namespace

void run_direct_square(const Problem& p, const Plan& chosen, const Device& device) {
  const auto& plan = chosen.as<SquarePlan>();
  const Grid grid{plan.blocks, plan.threads, plan.shared_bytes, true,
                  plan.is_clustered ? plan.splits : 1};
  dispatch_dtype<2, 4>(p.dtype, [&]<typename T>(T) {
    dispatch_value<3, 5, 7, 9>(p.h.filter, [&]<typename K>(K) {
      if (p.backward) return launch<direct_square<T, K::value, true>>(device, grid, p, plan);
      launch<direct_square<T, K::value, false>>(device, grid, p, plan);
    });
  });
}

}  // namespace torch_ext::depthwise
