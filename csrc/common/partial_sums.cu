// A block takes a few columns of one vector. Its threads share out the rows, and then meet.
#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"

#include "common/partial_sums.h"

namespace torch_ext {
namespace {

constexpr int kThreads = 512;

template <typename T, int kColumns>
__global__ void __launch_bounds__(kThreads) add_rows(const __grid_constant__ PartialSumsTask task) {
  using Scalar = Acc<T>;
  constexpr int kTeam = kColumns > kWarp ? kColumns : kWarp;
  __shared__ Scalar of_teams[kThreads / kTeam][kColumns];
  const PartialSums& sums = task.vectors[blockIdx.x % task.kVectors];
  const int own = threadIdx.x % kColumns, column = blockIdx.x / task.kVectors * kColumns + own;
  const int length = task.length * sums.width;
  await_previous_kernel();
  admit_next_kernel();
  if (!sums.total || column - own >= length) return;

  Scalar total = 0;
  in_batches<8>(
      threadIdx.x / kColumns, column < length ? sums.count : 0, kThreads / kColumns,
      [&](int row) { return static_cast<const Scalar*>(sums.first)[row * sums.pitch + column]; },
      [&](Scalar one) { total += one; });
  total = warp_sum(total, kColumns);
  if (threadIdx.x % kTeam < kColumns) of_teams[threadIdx.x / kTeam][own] = total;
  __syncthreads();
  if (threadIdx.x >= kColumns || column >= length) return;
  UNROLL for (int team = 1; team < kThreads / kTeam; ++team) total += of_teams[team][own];
  store_parameter<T>(sums.total, column * sums.total.n, total);
}

}  // namespace

void add_partial_sums(const PartialSumsTask& task, const Device& device) {
  constexpr int kSector = 8, kMany = 128, kLong = 8192;
  const int length = task.length * std::ranges::max(task.vectors, {}, &PartialSums::width).width;
  dispatch_dtype(task.dtype, [&]<typename T>(T) {
    dispatch_value<kSector, kMany>(length < kLong ? kSector : kMany, [&]<typename Columns>(
                                                                         Columns) {
      const Grid grid{int64_t(task.kVectors) * ceil_div(length, Columns::value), kThreads, 0, true};
      launch<add_rows<T, Columns::value>>(device, grid, task);
    });
  });
}

}  // namespace torch_ext
