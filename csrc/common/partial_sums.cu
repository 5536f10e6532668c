// A block takes one sector of one vector. Its threads share out the rows, and then meet.
#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"

#include "common/partial_sums.h"

namespace torch_ext {
namespace {

constexpr int kColumns = 8, kThreads = 512;

template <typename T>
__global__ void __launch_bounds__(kThreads) add_rows(const __grid_constant__ PartialSumsTask task) {
  using Scalar = Acc<T>;
  __shared__ Scalar of_warps[kThreads / kWarp][kColumns];
  const PartialSums& sums = task.vectors[blockIdx.x % task.kVectors];
  const int own = threadIdx.x % kColumns, column = blockIdx.x / task.kVectors * kColumns + own;
  await_previous_kernel();
  admit_next_kernel();
  if (!sums.total) return;

  Scalar total = 0;
  in_batches<8>(
      threadIdx.x / kColumns, column < task.length ? sums.count : 0, kThreads / kColumns,
      [&](int row) { return static_cast<const Scalar*>(sums.first)[row * sums.pitch + column]; },
      [&](Scalar one) { total += one; });
  total = warp_sum(total, kColumns);
  if (threadIdx.x % kWarp < kColumns) of_warps[threadIdx.x / kWarp][own] = total;
  __syncthreads();
  if (threadIdx.x >= kColumns || column >= task.length) return;
  UNROLL for (int warp = 1; warp < kThreads / kWarp; ++warp) total += of_warps[warp][own];
  store_parameter<T>(sums.total, column * sums.total.n, total);
}

}  // namespace

void add_partial_sums(const PartialSumsTask& task, const Device& device) {
  const Grid grid{int64_t(task.kVectors) * ceil_div(task.length, kColumns), kThreads, 0, true};
  dispatch_dtype(task.dtype, [&]<typename T>(T) { launch<add_rows<T>>(device, grid, task); });
}

}  // namespace torch_ext
