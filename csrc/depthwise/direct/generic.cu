// The kernels for whatever has no tuned path: any filter, stride, dilation, multiplier and strides.
#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"
#include "depthwise/definition.cuh"
#include "depthwise/direct/tiling.h"
#include "depthwise/kernels.h"

namespace torch_ext::depthwise {
namespace {

struct Extent {
  Divisor channels, height, width;
};

// A thread writes the same element of a few images. Threads follow the target's order in memory.
template <typename T, bool kBackward, int kImages>
__global__ void __launch_bounds__(kGenericThreads)
    convolve(const __grid_constant__ Problem p, const Extent extent) {
  int64_t index = int64_t(blockIdx.x) * kGenericThreads + threadIdx.x;
  const bool channels_last = p.target().c < p.target().w;
  int channel = channels_last ? extent.channels.take_digit(index) : 0;
  const int column = extent.width.take_digit(index), row = extent.height.take_digit(index);
  if (!channels_last) channel = extent.channels.take_digit(index);
  if (index * kImages >= p.batch) return;
  write_target<T, kBackward, kImages>(p, index * kImages, channel, row, column);
}

// A block owns ten parameter gradients of `plan.channels` channels, over one split's share of the
// output positions, each in a few images. Its threads cover the channels first and then positions.
template <typename T, int kImages>
__global__ void __launch_bounds__(kGenericThreads)
    correlate(const __grid_constant__ Problem p, const __grid_constant__ Schedule plan,
              const Extent outputs) {
  const int piece = blockIdx.x / plan.channel_groups, pieces = ceil_div(p.taps() + 1, kGenericSums);
  const int channel =
      blockIdx.x % plan.channel_groups * plan.channels + threadIdx.x % plan.channels;
  const int first_tap = piece % pieces * kGenericSums;
  const int split = piece / pieces, member = threadIdx.x / plan.channels;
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
  const int input_channel = channel / p.multiplier;
  const Share<int64_t> share(generic_positions(p), plan.splits, split);
  for (int64_t position = share.begin + member; exists && position < share.end;
       position += members) {
    using Some = Images<T, kImages>;
    int64_t rest = position;
    const int column = outputs.width.take_digit(rest), row = outputs.height.take_digit(rest);
    const int image = rest * kImages, images = p.batch - image;
    const Some dy(p.grad_output.at<T>(image, channel, row, column), p.grad_output.n, images);
    const T* const plane = p.input.at<T>(image, input_channel);
    UNROLL for (int i = 0; i < kGenericSums; ++i) {
      const unsigned h = row * p.h.stride - p.h.pad + down[i];
      const unsigned w = column * p.w.stride - p.w.pad + right[i];
      const bool is_inside = h < p.h.input && w < p.w.input;
      const Some x(plane + p.input.offset(0, 0, h, w), p.input.n, is_inside ? images : 0);
      Acc<T> sum = sums[i];
      UNROLL for (int j = 0; j < kImages; ++j) sum += dy[j] * x[j];
      sums[i] = is_inside ? sum : sums[i];
    }
    UNROLL for (int j = 0; j < kImages; ++j) bias_sum += dy[j];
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

template <typename T, int kConvolved, int kCorrelated>
void launch_generic(const Problem& p, const Schedule& plan, const Device& device) {
  const Extent outputs{Divisor(p.out_channels()), Divisor(p.h.output), Divisor(p.w.output)};
  const Extent extent =
      p.backward ? Extent{Divisor(p.channels), Divisor(p.h.input), Divisor(p.w.input)} : outputs;
  const int64_t threads = int64_t(ceil_div(p.batch, kConvolved)) * extent.channels.value *
                          extent.height.value * extent.width.value;
  const Grid grid{p.target() ? ceil_div(threads, kGenericThreads) : 0, kGenericThreads};
  if (!p.backward) return launch<convolve<T, false, kConvolved>>(device, grid, p, extent);
  launch<convolve<T, true, kConvolved>>(device, grid, p, extent);
  launch<correlate<T, kCorrelated>>(device, {plan.blocks, kGenericThreads, plan.shared_bytes}, p,
                                    plan, outputs);
}

}  // namespace

void run_direct_generic(const Problem& p, const Plan& chosen, const Device& device) {
  const auto& plan = chosen.as<Schedule>();
  dispatch_dtype(p.dtype, [&]<typename T>(T) {
    // A thread pays for all of its images, there or not.
    if (p.batch == 1) return launch_generic<T, 1, 1>(p, plan, device);
    launch_generic<T, kGenericImages, kCorrelatedImages>(p, plan, device);
  });
}

}  // namespace torch_ext::depthwise
