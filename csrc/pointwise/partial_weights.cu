#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"
#include "pointwise/filter.h"

namespace torch_ext::pointwise {
namespace {

constexpr int kMostWarps = 16, kBatch = 16;

// A block takes a warp's width of weights, and its warps share out their partial sums.
template <typename T>
__global__ void __launch_bounds__(kMostWarps* kWarp)
    add_weights(const PartialWeights partials, const __grid_constant__ Filter gradient) {
  __shared__ float parked[kMostWarps][kWarp];
  const int lane = threadIdx.x % kWarp, warps = blockDim.x / kWarp;
  const unsigned index = blockIdx.x * kWarp + lane;
  const int row = index / partials.columns, column = index % partials.columns;
  const int64_t offset =
      partials.rows_are_outputs ? gradient.offset(row, column) : gradient.offset(column, row);
  float sum = 0;
  await_previous_kernel();
  in_batches<kBatch>(
      threadIdx.x / kWarp, offset < 0 ? 0 : partials.count, warps,
      [&](int i) { return partials.data[i * partials.elements() + index]; },
      [&](float one) { sum += one; });
  parked[threadIdx.x / kWarp][lane] = sum;
  __syncthreads();
  if (threadIdx.x >= kWarp || offset < 0) return;
  for (int warp = 1; warp < warps; ++warp) sum += parked[warp][lane];
  store_parameter<T>(gradient.view, offset, sum);
}

}  // namespace

void add_partial_weights(const PartialWeights& partials, const Filter& gradient,
                         const Device& device) {
  const int warps = std::min(ceil_div(partials.count, kBatch), kMostWarps);
  const Grid grid{ceil_div(partials.elements(), kWarp), warps * kWarp, 0, true};
  gradient.view.dtype == DType::float16
      ? launch<add_weights<Half>>(device, grid, partials, gradient)
      : launch<add_weights<BFloat16>>(device, grid, partials, gradient);
}

}  // namespace torch_ext::pointwise
