// An optimizer step on the GPU. One launch updates a table of parameters. Before it, one block
// counts the step, which no block of the update could do while others still read the counters; and
// for clipping, one more launch sums the gradients' squares.
#include "adamw/tables.cuh"
#include "common/cuda/launch.cuh"

#include "adamw/update.h"

namespace torch_ext::adamw {
namespace {

static_assert(sizeof(AnyCoefficients) == kCoefficientBytes);

struct Workspace {
  int slots;
  double* squares;                // [slot]
  AnyCoefficients* coefficients;  // [parameter]

  Workspace(const Problem& p, const DeviceLimits& limits)
      : slots(kMeasuringBlocks * limits.multiprocessors),
        squares(static_cast<double*>(p.workspace)),
        coefficients(reinterpret_cast<AnyCoefficients*>(squares + slots)) {}
};

// Thread 0 gets the sum.
DEVICE double block_sum(double value) {
  double* const sums = reinterpret_cast<double*>(shared_memory());
  value = warp_sum(value);
  if (threadIdx.x % kWarp == 0) sums[threadIdx.x / kWarp] = value;
  __syncthreads();
  return warp_sum(threadIdx.x < kThreads / kWarp ? sums[threadIdx.x] : 0);
}
constexpr int kBlockSumBytes = kThreads / kWarp * sizeof(double);

// The blocks take turns over the chunks, last to first, so that the update starts on gradients that
// are still in L2. Each block adds to a slot of its own.
template <typename T, typename Table>
__global__ void __launch_bounds__(kThreads, kMeasuringBlocks)
    sum_squares(const __grid_constant__ Table table, double* squares, bool is_first) {
  constexpr int kWidth = Table::kFlat ? 16 / sizeof(T) : 1;
  constexpr int kRuns = kChunkElements / (kThreads * kWidth), kTogether = kRuns < 4 ? kRuns : 4;
  admit_next_kernel();
  double total = 0;
  for (int index = table.chunks() - 1 - blockIdx.x; index >= 0; index -= gridDim.x) {
    const Chunk chunk = table[index];
    Acc<T> sum = 0;
#pragma unroll 1
    for (int run = 0; run < kRuns; run += kTogether) {
      Pack<T, kWidth> packs[kTogether];
      UNROLL for (int r = 0; r < kTogether; ++r) {
        const int start = ((run + r) * kThreads + threadIdx.x) * kWidth;
        int64_t offsets[kRoles];
        table.locate(chunk.first + start, offsets);
        const T* const grad = static_cast<const T*>(chunk.arrays.of[kGrad]);
        packs[r] = load_run<kWidth>(grad + offsets[kGrad], chunk.size() - start);
      }
      UNROLL for (const auto& pack : packs) {
        Acc<T> values[kWidth];
        pack.to(values);
        UNROLL for (const Acc<T> value : values) sum += value * value;
      }
    }
    total += sum;
  }
  total = block_sum(total);
  if (threadIdx.x == 0) squares[blockIdx.x] = is_first ? total : squares[blockIdx.x] + total;
}

// Consecutive parameters, and the hyperparameters that they use.
struct Counters {
  static constexpr int kMostGroups = 16;
  int first = 0, size = 0, groups = 0;
  Hyperparameters hyperparameters[kMostGroups];
  float* steps[kThreads];
  uint64_t seeds[kThreads];
  uint8_t group_of[kThreads], dtypes[kThreads];

  Counters(const Problem& p, int first) : first(first) {
    const Hyperparameters* latest = nullptr;
    for (; p.updates && size < kThreads && first + size < int(p.parameters.size()); ++size) {
      const Parameter& parameter = p.parameters[first + size];
      if (parameter.hyperparameters != latest) {
        if (groups == kMostGroups) break;
        hyperparameters[groups++] = *(latest = parameter.hyperparameters);
      }
      steps[size] = parameter.step, seeds[size] = parameter.seed;
      group_of[size] = groups - 1, dtypes[size] = uint8_t(parameter.dtype);
    }
  }
};

// One block. It finishes the norm from `slots` sums, and then a thread takes each parameter.
__global__ void __launch_bounds__(kThreads)
    prepare(const __grid_constant__ Counters counters, const Scaling scaling,
            const Workspace workspace, bool measures, int slots) {
  await_previous_kernel();
  admit_next_kernel();
  if (measures) {
    double squares = 0;
    for (int slot = threadIdx.x; slot < slots; slot += kThreads) squares += workspace.squares[slot];
    squares = block_sum(squares);
    if (threadIdx.x == 0) write_norm(scaling, squares);
    __syncthreads();
  }
  if (const int i = threadIdx.x; i < counters.size) {
    workspace.coefficients[counters.first + i] =
        AnyCoefficients(DType(counters.dtypes[i]), counters.hyperparameters[counters.group_of[i]],
                        scaling, counters.steps[i], counters.seeds[i]);
  }
}

// A block takes one chunk. In each turn a thread takes one run of every tensor, 16 bytes of the
// widest.
template <typename T, typename S, typename Table>
__global__ void __launch_bounds__(kThreads)
    update_chunks(const __grid_constant__ Table table, const AnyCoefficients* coefficients) {
  constexpr int kWidth = Table::kFlat ? 16 / (sizeof(T) > sizeof(S) ? sizeof(T) : sizeof(S)) : 1;
  const Chunk chunk = table[blockIdx.x];
  const Arrays& arrays = chunk.arrays;
  await_previous_kernel();
  const Coefficients<Acc<T>> c = coefficients[chunk.parameter].as<T>();

#pragma unroll 1
  for (int start = threadIdx.x * kWidth; start < chunk.size(); start += kThreads * kWidth) {
    const int count = chunk.size() - start;
    int64_t offsets[kRoles];
    table.locate(chunk.first + start, offsets);

    // Nothing is widened until every load is under way.
    uint4 raw[kRoles] = {};
    for_each_role<T, S>(arrays, [&]<typename E>(Role role, E) {
      const auto pack = load_run<kWidth>(static_cast<E*>(arrays.of[role]) + offsets[role], count);
      memcpy(&raw[role], &pack, sizeof pack);
    });
    if (c.skips) return;

    Acc<T> runs[kRoles][kWidth] = {};
    for_each_role<T, S>(arrays, [&]<typename E>(Role role, E) {
      Pack<E, kWidth> pack;
      memcpy(&pack, &raw[role], sizeof pack);
      pack.to(runs[role]);
    });
    const auto update_all = [&](auto dithers) {
      UNROLL for (int i = 0; i < kWidth; ++i) {
        Acc<T> x[kRoles];
        UNROLL for (int role = 0; role < kRoles; ++role) x[role] = runs[role][i];
        update<T, S, decltype(dithers)::value>(c, arrays, x, uint32_t(chunk.first + start + i));
        UNROLL for (int role = 0; role < kRoles; ++role) runs[role][i] = x[role];
      }
    };
    c.dithers ? update_all(std::true_type{}) : update_all(std::false_type{});
    for_each_role<T, S>(arrays, [&]<typename E>(Role role, E) {
      if (role != kGrad) {
        store_run(static_cast<E*>(arrays.of[role]) + offsets[role], count, runs[role]);
      }
    });
  }
}

}  // namespace

void run(const Problem& p, const Device& device) {
  const Workspace workspace(p, device.limits);
  int filled = 0;
  if (p.measures) {
    for_each_table(p, [&]<typename Table>(const Table& table, DType dtype, DType) {
      dispatch_dtype(dtype, [&]<typename T>(T) {
        launch<sum_squares<T, Table>>(device, {workspace.slots, kThreads, kBlockSumBytes}, table,
                                      workspace.squares, filled == 0);
      });
      filled = workspace.slots;
    });
  }

  int prepared = 0;
  do {
    const Counters counters(p, prepared);
    launch<prepare>(device, {1, kThreads, kBlockSumBytes, true}, counters, p.scaling, workspace,
                    p.measures && prepared == 0, filled);
    prepared += counters.size;
  } while (p.updates && prepared < int(p.parameters.size()));
  if (!p.updates) return;

  for_each_table(p, [&]<typename Table>(const Table& table, DType dtype, DType state_dtype) {
    dispatch_dtypes(dtype, state_dtype, [&]<typename T, typename S>(T, S) {
      launch<update_chunks<T, S, Table>>(device, {table.chunks(), kThreads, 0, true}, table,
                                         workspace.coefficients);
    });
  });
}

}  // namespace torch_ext::adamw
