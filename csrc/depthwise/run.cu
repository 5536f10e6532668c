#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"
#include "depthwise/conv1d/causal.h"
#include "depthwise/definition.cuh"
#include "depthwise/kernels.h"
#include "depthwise/moments.h"

namespace torch_ext::depthwise {
namespace {

constexpr int kMostFinishThreads = 512, kSumsAThread = 8, kSector = 8;

// A block owns a few adjacent parameter gradients. Its threads take turns over the partial sums,
// and the first ones add what they found.
template <typename T>
__global__ void finish_parameter_gradients(const __grid_constant__ Problem p, int partials,
                                           int columns) {
  auto* found = reinterpret_cast<Acc<T>(*)[kWarp]>(shared_memory());
  const int warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const unsigned index = blockIdx.x * columns + (threadIdx.x & (columns - 1));
  const int channel = index / (p.taps() + 1), tap = index % (p.taps() + 1);
  const bool exists = channel < p.out_channels();
  await_previous_kernel();

  Acc<T> sum = 0;
  in_batches<kSumsAThread>(
      threadIdx.x / columns, exists ? partials : 0, blockDim.x / columns,
      [&](int i) { return p.partial_sums<Acc<T>>(i, channel)[tap]; },
      [&](Acc<T> one) { sum += one; });
  found[warp][threadIdx.x % kWarp] = sum = warp_sum(sum, columns);
  __syncthreads();
  if (threadIdx.x >= columns || !exists) return;

  for (int other = 1; other < warps; ++other) sum += found[other][threadIdx.x];
  store_parameter_gradient<T>(p, channel, tap, p.w.filter, sum);
}

void run_causal(const Problem& p, const Plan& plan, const Device& device) {
  causal::Problem own = as_causal(p);
  own.plan = plan.as<CausalPlan>().own;
  causal::run(own, device);
}

}  // namespace

void run(const Problem& given, const Plan& plan, const Device& device) {
  const Problem p = plan.as_shown(given);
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
    case Kernel::conv1d_stretch: run_conv1d_stretch(p, plan, device); break;
    case Kernel::conv1d_stream: run_conv1d_stream(p, plan, device); break;
    case Kernel::conv1d_mosaic_mma: run_conv1d_mosaic_mma(p, plan, device); break;
    case Kernel::direct_walk: run_direct_walk(p, plan, device); break;
    case Kernel::direct_stride1: run_direct_stride1(p, plan, device); break;
    case Kernel::toeplitz_mma: run_toeplitz_mma(p, plan, device); break;
    case Kernel::direct_square: run_direct_square(p, plan, device); break;
    default: run_direct_generic(p, plan, device);
  }
  if (p.norms.moments) finish_moments(moments_task(p, plan), device);
  if (!p.needs_parameter_gradients() || plan.is_clustered) return;
  dispatch_dtype(p.dtype, [&]<typename T>(T) {
    // Fewer columns spread many sums of few gradients over more multiprocessors.
    const int columns = plan.partials > kMostFinishThreads / kWarp * kSumsAThread ? kSector : kWarp;
    const int wanted =
        std::clamp(ceil_div(plan.partials, kSumsAThread), 1, kMostFinishThreads / columns);
    const int threads = round_up(wanted * columns, kWarp);
    const Grid grid{.blocks = ceil_div(int64_t(p.out_channels()) * (p.taps() + 1), columns),
                    .threads = threads,
                    .shared_bytes = threads * int(sizeof(Acc<T>)),
                    .overlaps_previous = true};
    launch<finish_parameter_gradients<T>>(device, grid, p, plan.partials, columns);
  });
}

}  // namespace torch_ext::depthwise
