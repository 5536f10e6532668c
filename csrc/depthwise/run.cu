#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"
#include "depthwise/definition.cuh"
#include "depthwise/kernels.h"

namespace torch_ext::depthwise {
namespace {

constexpr int kMostFinishWarps = 16, kSumsPerWarp = 8;

// A lane owns one parameter gradient. The warps take turns over the partial sums, and the first
// adds what they found.
template <typename T>
__global__ void finish_parameter_gradients(const __grid_constant__ Problem p, int partials) {
  auto* found = reinterpret_cast<Acc<T>(*)[kWarp]>(shared_memory());
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const unsigned index = blockIdx.x * kWarp + lane;
  const int channel = index / (p.taps() + 1), tap = index % (p.taps() + 1);
  const bool exists = channel < p.out_channels();
  await_previous_kernel();

  Acc<T> sum = 0;
  in_batches<kSumsPerWarp>(
      warp, exists ? partials : 0, warps,
      [&](int i) { return p.partial_sums<Acc<T>>(i, channel)[tap]; },
      [&](Acc<T> one) { sum += one; });
  found[warp][lane] = sum;
  __syncthreads();
  if (warp > 0 || !exists) return;

  for (int other = 1; other < warps; ++other) sum += found[other][lane];
  store_parameter_gradient<T>(p, channel, tap, p.w.filter, sum);
}

constexpr int kMomentWarps = 4;

// A warp adds up one channel's shifted_sums.
__global__ void __launch_bounds__(kMomentWarps* kWarp, 1)
    finish_moments(const __grid_constant__ Problem p, int partials) {
  const int channel = blockIdx.x * kMomentWarps + threadIdx.x / kWarp;
  await_previous_kernel();
  admit_next_kernel();
  if (channel >= p.channels) return;
  ShiftedSums<double> total{};
  in_batches<8>(
      threadIdx.x % kWarp, partials, kWarp,
      [&](int i) { return p.shifted_sums[int64_t(i) * p.channels + channel]; },
      [&](const ShiftedSums<double>& one) { total += one; });
  UNROLL for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    const auto far = [&](double value) { return __shfl_down_sync(kAllLanes, value, distance); };
    total += {far(total.count), far(total.pivot), far(total.sum), far(total.sum_sq)};
  }
  if (threadIdx.x % kWarp == 0) write_moments(p, channel, total);
}

}  // namespace

void run(const Problem& given, const Plan& plan, const Device& device) {
  const Problem p = arranged(given, plan.arrangement);
  if (!p.target() && !p.needs_parameter_gradients()) return;
  switch (plan.kernel) {
    case Kernel::nhwc_fma: run_nhwc_fma(p, plan, device); break;
    case Kernel::nhwc_mma: run_nhwc_mma(p, plan, device); break;
    case Kernel::nhwc_small_map_mma: run_nhwc_small_map_mma(p, plan, device); break;
    case Kernel::nchw_fma: run_nchw_fma(p, plan, device); break;
    case Kernel::nchw_mma: run_nchw_mma(p, plan, device); break;
    case Kernel::conv1d_mma: run_conv1d_mma(p, plan, device); break;
    case Kernel::conv1d_fma: run_conv1d_fma(p, plan, device); break;
    case Kernel::direct_stride1: run_direct_stride1(p, plan, device); break;
    case Kernel::toeplitz_mma: run_toeplitz_mma(p, plan, device); break;
    case Kernel::direct_square: run_direct_square(p, plan, device); break;
    default: run_direct_generic(p, plan, device);
  }
  if (p.moments) {
    const Grid grid{ceil_div(p.channels, kMomentWarps), kMomentWarps * kWarp, 0, true};
    launch<finish_moments>(device, grid, p, plan.partials);
  }
  if (!p.needs_parameter_gradients() || plan.is_clustered) return;
  dispatch_dtype(p.dtype, [&]<typename T>(T) {
    const int threads =
        std::clamp(ceil_div(plan.partials, kSumsPerWarp), 1, kMostFinishWarps) * kWarp;
    const Grid grid{.blocks = ceil_div(int64_t(p.out_channels()) * (p.taps() + 1), kWarp),
                    .threads = threads,
                    .shared_bytes = threads * int(sizeof(Acc<T>)),
                    .overlaps_previous = true};
    launch<finish_parameter_gradients<T>>(device, grid, p, plan.partials);
  });
}

}  // namespace torch_ext::depthwise
