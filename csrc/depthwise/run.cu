#include "common/launch.cuh"
#include "common/ptx.cuh"
#include "depthwise/kernels.h"

#include "depthwise/norm.h"

namespace torch_ext::depthwise {
namespace {

constexpr int kFinishWarps = 16;

// A lane owns one parameter gradient. Each warp adds every 16th partial sum, and the first warp
// adds what the warps found.
template <typename T>
__global__ void finish_parameter_gradients(const __grid_constant__ Problem p, int partials) {
  auto* found = reinterpret_cast<Acc<T>(*)[kWarp]>(shared_memory());
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int64_t index = int64_t(blockIdx.x) * kWarp + lane;
  const int channel = index / (p.taps() + 1), tap = index % (p.taps() + 1);
  const bool exists = channel < p.out_channels();
  await_previous_kernel();

  Acc<T> sum = 0;
  if (exists) {
#pragma unroll 8
    for (int i = warp; i < partials; i += kFinishWarps) {
      sum += p.partial_sums<Acc<T>>(i, channel)[tap];
    }
  }
  found[warp][lane] = sum;
  __syncthreads();
  if (warp > 0 || !exists) return;

  for (int other = 1; other < kFinishWarps; ++other) sum += found[other][lane];
  const View& result = tap < p.taps() ? p.grad_weight : p.grad_bias;
  const int entry = tap % p.taps();
  if (result) {
    store_parameter<T>(result, result.offset(channel, 0, entry / p.w.filter, entry % p.w.filter),
                       sum);
  }
}

constexpr int kMomentWarps = 8;

// A warp adds up one channel's tallies.
__global__ void finish_moments(const __grid_constant__ Problem p, int partials) {
  const int channel = blockIdx.x * kMomentWarps + threadIdx.x / kWarp;
  await_previous_kernel();
  admit_next_kernel();
  if (channel >= p.channels) return;
  Tally<double> total{};
#pragma unroll 4
  for (int i = threadIdx.x % kWarp; i < partials; i += kWarp) {
    total += p.tallies[int64_t(i) * p.channels + channel];
  }
  UNROLL for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    const auto far = [&](double value) { return __shfl_down_sync(kAllLanes, value, distance); };
    total += {far(total.count), far(total.pivot), far(total.first), far(total.second)};
  }
  if (threadIdx.x % kWarp == 0) write_moments(p, channel, total);
}

}  // namespace

void run(const Problem& given, const Plan& plan, const Device& device) {
  const Problem p = arranged(given, plan.arrangement);
  if (!p.target() && !p.needs_parameter_gradients()) return;
  switch (plan.kernel) {
    case Kernel::mosaic_fma: run_mosaic_fma(p, plan, device); break;
    case Kernel::mosaic_mma: run_mosaic_mma(p, plan, device); break;
    case Kernel::planes_fma: run_planes_fma(p, plan, device); break;
    case Kernel::planes_mma: run_planes_mma(p, plan, device); break;
    case Kernel::lines_mma: run_lines_mma(p, plan, device); break;
    case Kernel::lines_fma: run_lines_fma(p, plan, device); break;
    case Kernel::lattice: run_lattice(p, plan, device); break;
    case Kernel::bands: run_bands(p, plan, device); break;
    case Kernel::points: run_points(p, plan, device); break;
    default: run_general(p, plan, device);
  }
  if (p.moments) {
    const Grid grid{ceil_div(p.channels, kMomentWarps), kMomentWarps * kWarp, 0, true};
    launch<finish_moments>(device, grid, p, plan.partials);
  }
  if (!p.needs_parameter_gradients()) return;
  dispatch_dtype(p.dtype, [&]<typename T>(T) {
    const Grid grid{.blocks = ceil_div(int64_t(p.out_channels()) * (p.taps() + 1), kWarp),
                    .threads = kFinishWarps * kWarp,
                    .shared_bytes = kFinishWarps * kWarp * sizeof(Acc<T>),
                    .overlaps_previous = true};
    launch<finish_parameter_gradients<T>>(device, grid, p, plan.partials);
  });
}

}  // namespace torch_ext::depthwise
