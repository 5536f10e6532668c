#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"

#include "common/norm/moments.h"

namespace torch_ext {
namespace {

constexpr int kMomentWarps = 4;

// A warp adds up one channel's partial sums.
__global__ void __launch_bounds__(kMomentWarps* kWarp, 1) add_partials(const MomentsTask task) {
  const int channel = blockIdx.x * kMomentWarps + threadIdx.x / kWarp;
  await_previous_kernel();
  admit_next_kernel();
  if (channel >= task.channels) return;
  ShiftedSums<double> total{};
  in_batches<8>(
      threadIdx.x % kWarp, task.partial_count, kWarp,
      [&](int i) { return task.partial(i, channel); },
      [&](const ShiftedSums<double>& one) { total += one; });
  UNROLL for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    const auto far = [&](double value) { return __shfl_down_sync(kAllLanes, value, distance); };
    total += {far(total.count), far(total.pivot), far(total.sum), far(total.sum_sq)};
  }
  if (threadIdx.x % kWarp == 0) task.write(channel, total);
}

}  // namespace

void finish_moments(const MomentsTask& task, const Device& device) {
  const Grid grid{ceil_div(task.channels, kMomentWarps), kMomentWarps * kWarp, 0, true};
  launch<add_partials>(device, grid, task);
}

}  // namespace torch_ext
