// Any filter, stride, dilation and multiplier, straight from the definition.
#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"

#include "depthwise3d/plan.h"

namespace torch_ext::depthwise3d {
namespace {

constexpr int kThreads = 128, kRows = 4;

struct Divisors {
  Divisor channels, columns, strips, planes;  // of the target
  Divisor strides[3];
};

// The source that a tap joins to a target, or -1.
template <bool kBackward>
DEVICE int source_of(const Axis& axis, const Divisor& stride, int target, int tap) {
  if constexpr (kBackward) {
    const int spread = target + axis.pad - tap * axis.dilation, source = stride.quotient(spread);
    return spread >= 0 && source * axis.stride == spread && source < axis.output ? source : -1;
  } else {
    const int source = target * axis.stride + tap * axis.dilation - axis.pad;
    return unsigned(source) < axis.input ? source : -1;
  }
}

// A thread has a few rows of one column, which share each weight. Threads lie along memory.
template <typename T, bool kBackward>
__global__ void __launch_bounds__(kThreads)
    convolve(const __grid_constant__ Problem p, const __grid_constant__ Divisors by) {
  int64_t image = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  int channel = p.channels_last ? by.channels.take_digit(image) : 0;
  const int column = by.columns.take_digit(image), row = by.strips.take_digit(image) * kRows;
  const int plane = by.planes.take_digit(image);
  channel = p.channels_last ? channel : by.channels.take_digit(image);
  if (image >= p.batch) return;
  await_previous_kernel();

  Acc<T> sums[kRows] = {};
  const int filters = kBackward ? p.multiplier : 1;
  for (int filter = channel * filters; filter < (channel + 1) * filters; ++filter) {
    const int source_channel = kBackward ? filter : filter / p.multiplier;
    for (int i = 0; i < p.d.filter; ++i) {
      const int z = source_of<kBackward>(p.d, by.strides[0], plane, i);
      const T* const corner =
          static_cast<const T*>(p.source) + p.sources.offset(image, source_channel, z, 0, 0);
      for (int j = 0; z >= 0 && j < p.h.filter; ++j) {
        int ys[kRows];
        UNROLL for (int r = 0; r < kRows; ++r) {
          const bool exists = row + r < p.targets.height;
          ys[r] = exists ? source_of<kBackward>(p.h, by.strides[1], row + r, j) : -1;
        }
        const int first_tap = ((filter * p.d.filter + i) * p.h.filter + j) * p.w.filter;
        for (int k = 0; k < p.w.filter; ++k) {
          const int x = source_of<kBackward>(p.w, by.strides[2], column, k);
          if (x < 0) continue;
          T values[kRows] = {};
          UNROLL for (int r = 0; r < kRows; ++r) {
            if (ys[r] >= 0) values[r] = corner[ys[r] * p.sources.h + x * p.sources.w];
          }
          const Acc<T> weight = rounded<T>(load_parameter<T>(p.weight, first_tap + k));
          UNROLL for (int r = 0; r < kRows; ++r) sums[r] += widen(values[r]) * weight;
        }
      }
    }
  }
  const Acc<T> bias = kBackward ? 0 : rounded<T>(load_parameter<T>(p.bias, channel * p.bias.n));
  T* const to = static_cast<T*>(p.target) + p.targets.offset(image, channel, plane, row, column);
  UNROLL for (int r = 0; r < kRows; ++r) {
    if (row + r < p.targets.height) to[r * p.targets.h] = narrow<T>(sums[r] + bias);
  }
}

// A thread has one tap of one filter, or its bias, over one slot's rows of the output. Threads lie
// across the channels if those are last, and else across the taps.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    correlate(const __grid_constant__ Problem p, int slots) {
  const int64_t index = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  const int64_t slot = index / p.slot_size(), entry = index % p.slot_size();
  if (slot >= slots) return;
  const int filter = p.channels_last ? entry % p.out_channels() : entry / (p.taps() + 1);
  const int tap = p.channels_last ? entry / p.out_channels() : entry % (p.taps() + 1);
  const bool is_bias = tap == p.taps();
  const int i = tap / p.w.filter / p.h.filter, j = tap / p.w.filter % p.h.filter;
  const int shift = tap % p.w.filter * p.w.dilation - p.w.pad;
  const int begin = is_bias ? 0 : ceil_div(max(-shift, 0), p.w.stride);
  const int end =
      is_bias ? p.w.output : min(ceil_div(max(p.w.input - shift, 0), p.w.stride), p.w.output);
  const Share<int64_t> rows(int64_t(p.batch) * p.d.output * p.h.output, slots, slot);
  int row = rows.begin % p.h.output, plane = rows.begin / p.h.output % p.d.output;
  int image = rows.begin / p.h.output / p.d.output;
  await_previous_kernel();

  Acc<T> total = 0;
  for (int64_t left = rows.size(); left > 0; --left) {
    const int z = is_bias ? 0 : source_of<false>(p.d, {}, plane, i);
    const int y = is_bias ? 0 : source_of<false>(p.h, {}, row, j);
    if (z >= 0 && y >= 0) {
      const T* gradient =
          static_cast<const T*>(p.source) + p.sources.offset(image, filter, plane, row, begin);
      const T* input =
          static_cast<const T*>(p.input) +
          p.targets.offset(image, filter / p.multiplier, z, y, begin * p.w.stride + shift);
      Acc<T> sum = 0;
#pragma unroll 4
      for (int x = begin; x < end; ++x) {
        sum += widen(*gradient) * (is_bias ? 1 : widen(*input));
        gradient += p.sources.w, input += p.targets.w * p.w.stride;
      }
      total += sum;
    }
    if (++row == p.h.output) row = 0, ++plane;
    if (plane == p.d.output) plane = 0, ++image;
  }
  p.partial<Acc<T>>(slot, filter, tap) = total;
}

}  // namespace

void run(const Problem& p, const Plan& plan, const Device& device) {
  for (const Walk& walk : plan.walks) launch_walk(p, walk, device);
  if (!plan.walks.empty()) return;
  const Volumes& targets = p.targets;
  const int channels = p.backward ? p.channels : p.out_channels();
  const int strips = ceil_div(targets.height, kRows);
  const Divisors by{Divisor(channels),
                    Divisor(targets.width),
                    Divisor(strips),
                    Divisor(targets.depth),
                    {Divisor(p.d.stride), Divisor(p.h.stride), Divisor(p.w.stride)}};
  const auto grid_of = [](int64_t threads) {
    return Grid{ceil_div(threads, kThreads), kThreads, 0, true};
  };
  const Grid grid = grid_of(p.batch * targets.n / targets.height * strips);
  dispatch_dtype(p.dtype, [&]<typename T>(T) {
    if (!p.backward) return launch<convolve<T, false>>(device, grid, p, by);
    if (p.target) launch<convolve<T, true>>(device, grid, p, by);
    launch<correlate<T>>(device, grid_of(plan.slots * p.slot_size()), p, plan.slots);
  });
}

}  // namespace torch_ext::depthwise3d
