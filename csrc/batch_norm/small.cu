// Batch norm for problems so small that set-up is most of their time.
//
// A block, or a cluster of them, owns a few whole channels and keeps their values in registers. It
// reads memory once and needs no grid barrier. Threads lie across its channels first, and hold up
// to R values.
#include "batch_norm/plan.h"
#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"

#include "batch_norm/channel.h"

namespace torch_ext::batch_norm {
namespace {

template <typename T, int R, bool kBackward>
__global__ void __launch_bounds__(kMostThreads, 1)
    normalize_small(const __grid_constant__ Problem p, const __grid_constant__ Plan plan) {
  __shared__ Sums parked[kMostThreads / kWarp][kMostHeldChannels];
  __shared__ Sums block_sums[kMostHeldChannels];
  __shared__ Coefficients<float> shared_coefficients[kMostHeldChannels];
  const int group = blockIdx.x >> (__ffs(plan.parts) - 1), part = blockIdx.x & (plan.parts - 1);
  const int lane = threadIdx.x & (plan.channels - 1);
  const int member = (part * blockDim.x + threadIdx.x) >> (__ffs(plan.channels) - 1);
  const int index = min(group * plan.channels + lane, p.channels - 1);
  const int count = group * plan.channels + lane < p.channels ? p.count() : 0;
  const auto address_of = [&](const View& view, int i) {
    // Places past the end read the last one again, so that no load needs a branch.
    const int place = min(member + i * plan.members, int(p.count()) - 1);
    const int image = plan.plane.quotient(place);
    return stepped(view.at<T>(0, index), sizeof(T), image * int(view.n - p.plane) + place);
  };
  const auto read = [&](const View& view, T(&values)[R]) {
    UNROLL for (int i = 0; i < R; ++i) values[i] = *address_of(view, i);
  };
  const auto write = [&](const View& view, const float (&values)[R]) {
    if (!view) return;
    UNROLL for (int i = 0; i < R; ++i) {
      if (member + i * plan.members < count) *address_of(view, i) = narrow<T>(values[i]);
    }
  };
  await_previous_kernel();

  // The loads in a branch come last, since its end waits for all.
  T inputs[R], residuals[R] = {}, incoming[R] = {};
  read(p.input, inputs);
  if (kBackward) read(p.grad_output, incoming);
  const Channel<T> channel(p, index);
  if (p.residual) read(p.residual, residuals);

  // Forward sums about the thread's first value, and backward about the mean.
  const Coefficients<float> saved =
      kBackward ? channel.saved(p) : Coefficients<float>{widen(inputs[0])};
  float centred[R], g[R], z[R], held = 0, first = 0, second = 0;
  UNROLL for (int i = 0; i < R; ++i) {
    centred[i] = widen(inputs[i]) - saved.mean, g[i] = widen(incoming[i]);
    z[i] = widen(residuals[i]) + (p.gated ? 0 : fmaf(centred[i], saved.scale, saved.bias));
  }
  if (kBackward) activate_backward<float, kIsCoarse<T>>(p.activation, z, g);
  UNROLL for (int i = 0; i < R; ++i) {
    if (member + i * plan.members >= count) continue;
    const float value = kBackward ? g[i] : centred[i];
    ++held, first += value, second = fmaf(value, centred[i], second);
  }
  Sums sums = kBackward ? Sums{first, second}
                        : sums_about<float>(channel.pivot(p), {held, saved.mean, first, second});
#pragma unroll 1
  for (int distance = plan.channels; distance < kWarp; distance *= 2) {
    sums += {__shfl_xor_sync(kAllLanes, sums.first, distance),
             __shfl_xor_sync(kAllLanes, sums.second, distance)};
  }
  if (threadIdx.x % kWarp < plan.channels) parked[threadIdx.x / kWarp][lane] = sums;
  __syncthreads();
  const bool in_charge = threadIdx.x < plan.channels && count > 0;
  if (in_charge) {
    in_batches<4>(
        1, blockDim.x / kWarp, 1, [&](int warp) { return parked[warp][lane]; },
        [&](const Sums& one) { sums += one; });
    block_sums[lane] = sums;
  }
  if (plan.parts > 1) sync_cluster(plan.parts);
  if (in_charge) {
    if (plan.parts > 1) sums = cluster_sum(block_sums[lane], plan.parts);
    shared_coefficients[lane] = kBackward ? channel.finish_backward(p, sums, part == 0)
                                          : channel.finish_forward(p, sums, part == 0);
  }
  __syncthreads();
  release_cluster(plan.parts);

  const Coefficients<float> c = shared_coefficients[lane];
  if constexpr (kBackward) {
    write(p.grad_residual, g);
    UNROLL for (int i = 0; i < R; ++i) {
      g[i] = fmaf(g[i], c.scale, c.offset);
      if (p.training) g[i] = fmaf(centred[i], c.slope, g[i]);
    }
    write(p.grad_input, g);
  } else {
    UNROLL for (int i = 0; i < R; ++i) {
      z[i] = c.normalize(widen(inputs[i])) + widen(residuals[i]);
    }
    activate<float, kIsCoarse<T>>(p.activation, z);
    write(p.output, z);
  }
  await_cluster(plan.parts);
}

}  // namespace

void run_small(const Problem& p, const Plan& plan, const Device& device) {
  const Grid grid{plan.groups * plan.parts, plan.threads, 0, true, plan.parts};
  const int held = std::bit_ceil(std::max<unsigned>(ceil_div(p.count(), plan.members), 4));
  dispatch_dtype<2, 4>(p.dtype, [&]<typename T>(T) {
    dispatch_value<4, 8, kMostHeldValues>(held, [&]<typename R>(R) {
      if (p.backward) return launch<normalize_small<T, R::value, true>>(device, grid, p, plan);
      launch<normalize_small<T, R::value, false>>(device, grid, p, plan);
    });
  });
}

}  // namespace torch_ext::batch_norm
