// Square filters straight from global memory, for any strides. It has almost no set-up, so it takes
// small problems, and also those that no staging suits.
//
// A thread keeps one channel's filter in registers and visits one point at a time, with all its
// taps' loads in flight together. Threads lie across the channels if those are adjacent in memory.
#include "common/launch.cuh"
#include "common/ptx.cuh"
#include "depthwise/direct.cuh"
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

template <typename T, int K, bool kBackward>
__global__ void __launch_bounds__(kMostPointThreads)
    points(const __grid_constant__ Problem p, const __grid_constant__ Plan plan) {
  constexpr int kTaps = K * K;
  const int lane = threadIdx.x & (plan.channels - 1), members = blockDim.x / plan.channels;
  const int slot = blockIdx.x / plan.channel_groups;
  const int first_channel = (blockIdx.x - slot * plan.channel_groups) * plan.channels;
  const int channel = first_channel + lane;
  const auto for_each_point = [&](const PointGrid& grid, auto body) {
    const int count = channel < p.channels ? grid.count : 0;
#pragma unroll 1
    for (int i = slot * members + threadIdx.x / plan.channels; i < count;
         i += plan.slots * members) {
      body(Point(grid, i));
    }
  };
  await_previous_kernel();
  if (kBackward) admit_next_kernel();

  const bool normalizes = !kBackward && K <= kWidestNormed && p.before && channel < p.channels;
  const Affine<float> norm = normalizes ? read_norm<T>(p.before, channel) : Affine<float>{};
  const float* const staged =
      stage_filters<T, K>(p, first_channel, plan.channels, shared_memory()) + lane * (kTaps + 1);
  float filter[kTaps + 1], gradients[kTaps + 1] = {};
  UNROLL for (int tap = 0; tap <= kTaps; ++tap) filter[tap] = staged[tap];

  const View& source = kBackward ? p.grad_output : p.input;
  const View& target = kBackward ? p.grad_input : p.output;
  for_each_point(kBackward ? plan.inputs : plan.outputs, [&](const Point& at) {
    const Taps<K, kBackward> rows(p.h, at.row, source.h), columns(p.w, at.column, source.w);
    const T* const plane = source.at<T>(at.image, channel);
    float x = 0, sum[] = {kBackward ? 0 : filter[kTaps]};
    if (kBackward && p.grad_weight) x = widen(*p.input.at<T>(at.image, channel, at.row, at.column));
    float found[kTaps];
    UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      found[tap] =
          widen(*stepped(plane, sizeof(T), rows.offsets[tap / K] + columns.offsets[tap % K]));
    }
    if (normalizes) {
      UNROLL for (float& value : found) value = fmaf(value - norm.mean, norm.scale, norm.bias);
      activate<float, kIsCoarse<T>>(p.input_activation, found);
    }
    UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      const float value = rows.exists[tap / K] & columns.exists[tap % K] ? found[tap] : 0;
      sum[0] = fmaf(filter[tap], value, sum[0]);
      if (kBackward) gradients[tap] = fmaf(x, value, gradients[tap]);
    }
    if (!kBackward && p.activation) activate<float>(p.activation, sum);
    if (target) *target.at<T>(at.image, channel, at.row, at.column) = narrow<T>(sum[0]);
  });
  if (!kBackward || !p.needs_parameter_gradients()) return;
  if (p.grad_bias) {
    for_each_point(plan.outputs, [&](const Point& at) {
      gradients[kTaps] += widen(*source.at<T>(at.image, channel, at.row, at.column));
    });
  }

  // Add across the block: within each warp, then through shared memory.
  const int entries = plan.channels * (kTaps + 1);
  float* const parked = reinterpret_cast<float*>(shared_memory() + filter_bytes(plan.channels, K));
#pragma unroll 1
  for (int distance = plan.channels; distance < kWarp; distance *= 2) {
    UNROLL for (float& sum : gradients) sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }
  if (threadIdx.x % kWarp < plan.channels) {
    float* const own = parked + threadIdx.x / kWarp * entries + lane * (kTaps + 1);
    UNROLL for (int tap = 0; tap <= kTaps; ++tap) own[tap] = gradients[tap];
  }
  __syncthreads();
  const int wanted = min(plan.channels, p.channels - first_channel) * (kTaps + 1);
  for (int i = threadIdx.x; i < wanted; i += blockDim.x) {
    float sum = 0;
    for (int warp = 0; warp < blockDim.x / kWarp; ++warp) sum += parked[warp * entries + i];
    p.partial_sums<float>(slot, first_channel)[i] = sum;
  }
}

}  // namespace

void run_points(const Problem& p, const Plan& plan, const Device& device) {
  const Grid grid{plan.blocks, plan.threads, plan.shared_bytes, true};
  dispatch_dtype<2, 4>(p.dtype, [&]<typename T>(T) {
    dispatch_value<3, 5, 7, 9>(p.h.filter, [&]<typename K>(K) {
      if (p.backward) return launch<points<T, K::value, true>>(device, grid, p, plan);
      launch<points<T, K::value, false>>(device, grid, p, plan);
    });
  });
}

}  // namespace torch_ext::depthwise
