#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"
#include "depthwise/conv1d/causal.h"
#include "depthwise/definition.cuh"
#include "depthwise/kernels.h"
#include "depthwise/moments.h"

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

void run_causal(const Problem& p, const Plan& plan, const Device& device) {
  causal::Problem own = as_causal(p);
  own.plan = plan.as<CausalPlan>().own;
  causal::run(own, device);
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
    case Kernel::conv1d_causal: run_causal(p, plan, device); break;
    case Kernel::conv1d_mma: run_conv1d_mma(p, plan, device); break;
    case Kernel::conv1d_fma: run_conv1d_fma(p, plan, device); break;
    case Kernel::direct_stride1: run_direct_stride1(p, plan, device); break;
    case Kernel::toeplitz_mma: run_toeplitz_mma(p, plan, device); break;
    case Kernel::direct_square: run_direct_square(p, plan, device); break;
    default: run_direct_generic(p, plan, device);
  }
  if (p.norms.moments) finish_moments(moments_task(p, plan), device);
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
