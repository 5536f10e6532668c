// The kernels for whatever has no tuned path: any filter, stride, dilation, multiplier and strides.
#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"
#include "depthwise/definition.cuh"
#include "depthwise/direct/tiling.h"
#include "depthwise/kernels.h"

namespace torch_ext::depthwise {
namespace {

struct Extent {
  int channels, height, width;
};

// Takes the fastest-varying coordinate off a flat index.
DEVICE int take(uint64_t& index, int size) {
  const int coordinate = index % size;
  index /= size;
  return coordinate;
}

// A thread writes the same element of four images. Threads follow the target's order in memory.
template <typename T, bool kBackward>
__global__ void __launch_bounds__(kGenericThreads)
    convolve(const __grid_constant__ Problem p, const Extent extent) {
  uint64_t index = uint64_t(blockIdx.x) * kGenericThreads + threadIdx.x;
  const bool channels_last = p.target().c < p.target().w;
  int channel = channels_last ? take(index, extent.channels) : 0;
  const int column = take(index, extent.width), row = take(index, extent.height);
  if (!channels_last) channel = take(index, extent.channels);
  if (index * kGenericImages >= p.batch) return;
  write_target<T, kBackward, kGenericImages>(p, index * kGenericImages, channel, row, column);
}

// A block owns ten parameter gradients of `plan.channels` channels, over one split's share of the
// output positions. Its threads cover the channels first and then positions.
template <typename T>
__global__ void __launch_bounds__(kGenericThreads)
    correlate(const __grid_constant__ Problem p, const __grid_constant__ Schedule plan) {
  uint64_t block = blockIdx.x;
  const int channel =
      take(block, plan.channel_groups) * plan.channels + threadIdx.x % plan.channels;
  const int first_tap = take(block, ceil_div(p.taps() + 1, kGenericSums)) * kGenericSums;
  const int split = block, member = threadIdx.x / plan.channels;
  const int members = kGenericThreads / plan.channels;
  const bool exists = channel < p.out_channels();

  // Taps past the filter's end, and all when only the bias is wanted, fall outside any image.
  int down[kGenericSums], right[kGenericSums];
  UNROLL for (int i = 0; i < kGenericSums; ++i) {
    const int tap = first_tap + i;
    down[i] = tap < p.taps() && p.grad_weight ? tap / p.w.filter * p.h.dilation : -(1 << 30);
    right[i] = tap % p.w.filter * p.w.dilation;
  }

  Acc<T> sums[kGenericSums] = {}, bias_sum = 0;
  const Share<int64_t> share(int64_t(p.batch) * p.h.output * p.w.output, plan.splits, split);
  for (int64_t position = share.begin + member; exists && position < share.end;
       position += members) {
    uint64_t image = position;
    const int column = take(image, p.w.output), row = take(image, p.h.output);
    const Acc<T> dy = widen(*p.grad_output.at<T>(image, channel, row, column));
    const T* plane = p.input.at<T>(image, channel / p.multiplier);
    bias_sum += dy;
    UNROLL for (int i = 0; i < kGenericSums; ++i) {
      const unsigned h = row * p.h.stride - p.h.pad + down[i];
      const unsigned w = column * p.w.stride - p.w.pad + right[i];
      if (h < p.h.input && w < p.w.input) sums[i] += dy * widen(plane[p.input.offset(0, 0, h, w)]);
    }
  }

  // Add across the block: within each warp, then through shared memory.
  auto* parked = reinterpret_cast<Acc<T>(*)[kGenericThreads]>(shared_memory());
  UNROLL for (int i = 0; i < kGenericSums; ++i) {
    parked[i][threadIdx.x] =
        warp_sum(first_tap + i == p.taps() ? bias_sum : sums[i], plan.channels);
  }
  __syncthreads();
  for (int i = member; exists && i < kGenericSums && first_tap + i <= p.taps(); i += members) {
    Acc<T> sum = 0;
    for (int thread = threadIdx.x % plan.channels; thread < kGenericThreads; thread += kWarp) {
      sum += parked[i][thread];
    }
    p.partial_sums<Acc<T>>(split, channel)[first_tap + i] = sum;
  }
}

}  // namespace

void run_direct_generic(const Problem& p, const Plan& chosen, const Device& device) {
  const auto& plan = chosen.as<Schedule>();
  const Extent extent = p.backward ? Extent{p.channels, p.h.input, p.w.input}
                                   : Extent{p.out_channels(), p.h.output, p.w.output};
  const int64_t threads =
      int64_t(ceil_div(p.batch, kGenericImages)) * extent.channels * extent.height * extent.width;
  const Grid grid{p.target() ? ceil_div(threads, kGenericThreads) : 0, kGenericThreads};
  dispatch_dtype(p.dtype, [&]<typename T>(T) {
    if (!p.backward) return launch<convolve<T, false>>(device, grid, p, extent);
    launch<convolve<T, true>>(device, grid, p, extent);
    launch<correlate<T>>(device, {plan.blocks, kGenericThreads, plan.shared_bytes}, p, plan);
  });
}

}  // namespace torch_ext::depthwise
