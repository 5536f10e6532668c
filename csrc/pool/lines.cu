// Pooling with long windows that lie along memory.
#include "common/launch.cuh"
#include "pool/kernels.cuh"

namespace torch_ext::pool {
namespace {

// For windows that hardly overlap. kLanes threads share one. They read the aligned middle of each
// row 16 bytes at a time, and the elements before and after it one by one.
template <typename T, int kLanes>
__global__ void reduce(const __grid_constant__ Pass pass) {
  using Real = Acc<T>;
  constexpr int kWidth = 16 / sizeof(T), kTogether = 4, kEdges = ceil_div(2 * kWidth, kLanes);
  const Problem& p = pass.problem;
  const int64_t index = thread_index() / kLanes;
  const int lane = threadIdx.x % kLanes;
  const Item item(pass, min(index, pass.items - 1));
  const auto [x, y, channel] = item.digits;
  const Range rows = p.h.range(y), columns = p.w.range(x);
  await_previous_kernel();

  Real total = 0;
  for (int row = rows.begin; row < rows.end; ++row) {
    const T* const start = p.source.at<T>(item.image, channel, row) + columns.begin;
    const int head = min(int(-reinterpret_cast<uintptr_t>(start) % 16 / sizeof(T)), columns.size());
    const int chunks = (columns.size() - head) / kWidth;
    T edges[kEdges] = {};
    UNROLL for (int i = 0; i < kEdges; ++i) {
      const int edge = lane + i * kLanes, position = edge < head ? edge : edge + chunks * kWidth;
      if (position < columns.size()) edges[i] = start[position];
    }
#pragma unroll 1
    for (int first = lane; first < chunks; first += kTogether * kLanes) {
      Pack<T, kWidth> packs[kTogether] = {};
      UNROLL for (int i = 0; i < kTogether; ++i) {
        const int chunk = first + i * kLanes;
        if (chunk < chunks) packs[i] = Pack<T, kWidth>::load(start + head + chunk * kWidth);
      }
      Real sum = 0;
      UNROLL for (int i = 0; i < kTogether; ++i) {
        if (i > 0 && first + i * kLanes >= chunks) break;
        Real values[kWidth];
        packs[i].to(values);
        UNROLL for (const Real value : values) sum += value;
      }
      total += sum;
    }
    UNROLL for (const T edge : edges) total += widen(edge);
  }
  total = warp_sum(total, 1, kLanes);
  if (lane == 0 && index < pass.items) {
    const Real scale = Real(p.scale) * p.h.target_weight<Real>(y) * p.w.target_weight<Real>(x);
    const Real result[] = {total * scale};
    store_any(p.target, p.target.offset(item.image, channel, y, x), result);
  }
}

// For windows that overlap much. A block takes a stretch of one line, and each thread a segment of
// that, no longer than a window. A window is then the end of one segment, some whole ones and the
// start of another: a suffix sum, which takes in the whole ones that every window has, and a prefix
// sum. The cost does not depend on the window, and nothing is subtracted.
template <typename T>
__global__ void scan(const __grid_constant__ Pass pass) {
  using Real = Acc<T>;
  constexpr int kTogether = 16;
  const Problem& p = pass.problem;
  const Item item(pass, blockIdx.x);
  const auto [tile, y, channel] = item.digits;
  const int length = pass.segment.value, threads = blockDim.x;
  Real* const suffixes = reinterpret_cast<Real*>(shared_memory());
  Real* const prefixes = suffixes + threads * length;
  Real* const totals = prefixes + threads * length;
  const int first = tile * pass.tile, end = min(first + pass.tile, p.w.targets);
  const int origin = p.w.ranges[first].begin;
  const unsigned needed = p.w.range(end - 1).end;
  await_previous_kernel();

  const T* const line = p.source.at<T>(item.image, channel, y);
#pragma unroll 1
  for (int turn = 0; turn < length; turn += kTogether) {
    T values[kTogether] = {};
    const int own = turn * threads + threadIdx.x;
    UNROLL for (int i = 0; i < kTogether; ++i) {
      const unsigned source = origin + own + i * threads;
      if (source < needed) values[i] = line[source * p.source.w];
    }
    UNROLL for (int i = 0; i < kTogether; ++i) {
      if (turn + i < length) suffixes[own + i * threads] = widen(values[i]);
    }
  }
  __syncthreads();

  const int start = threadIdx.x * length;
  if (p.w.weighs_sources) {
    for (int i = start; i < start + length; ++i)
      suffixes[i] *= p.w.source_weight<Real>(max(origin + i, 0));
  }
  Real sum = 0;
#pragma unroll 4
  for (int i = start; i < start + length; ++i) prefixes[i] = sum, sum += suffixes[i];
  totals[threadIdx.x] = sum;
  __syncthreads();

  const int shared = pass.segment.quotient(p.w.ranges.shortest) - 1;
  sum = 0;
#pragma unroll 4
  for (int i = threadIdx.x + 1; i < min(threadIdx.x + 1 + shared, threads); ++i) sum += totals[i];
#pragma unroll 4
  for (int i = start + length - 1; i >= start; --i) suffixes[i] = sum += suffixes[i];
  __syncthreads();

  const int64_t offset = p.target.offset(item.image, channel, y, 0);
  const Real scale = p.scale;
  const bool has_odd_segment = (shared + 1) * length != p.w.ranges.longest;
#pragma unroll 2
  for (int x = first + threadIdx.x; x < end; x += threads) {
    const Range range = p.w.ranges[x];
    const int from = range.begin - origin, to = range.end - origin;
    Real result[] = {suffixes[from] + prefixes[to]};
    if (has_odd_segment) {
#pragma unroll 1
      for (int i = pass.segment.quotient(from) + 1 + shared; (i + 1) * length <= to; ++i) {
        result[0] += totals[i];
      }
    }
    result[0] *= scale * p.w.target_weight<Real>(x);
    store_any(p.target, offset + x * p.target.w, result);
  }
}

// The backward of global pooling, into one dense run of planes. A thread writes packs of 16 bytes,
// each of which lies in one plane or two.
template <typename T>
__global__ void spread(const __grid_constant__ Pass pass) {
  using Real = Acc<T>;
  constexpr int kWidth = 16 / sizeof(T);
  const Problem& p = pass.problem;
  const int size = p.w.targets;
  const Real scale = p.scale;
  await_previous_kernel();
  int64_t pack = int64_t(blockIdx.x) * pass.rows * blockDim.x + threadIdx.x;
#pragma unroll 4
  for (int turn = 0; turn < pass.rows && pack < pass.items; ++turn, pack += blockDim.x) {
    int64_t plane = pack * kWidth;
    const int left = size - pass.digits[0].take_digit(plane);
    const bool is_last = plane + 1 == p.batch;
    const Real own = load_one(p.source.at<T>(plane, 0)) * scale;
    const Real next =
        left < kWidth && !is_last ? load_one(p.source.at<T>(plane + 1, 0)) * scale : 0;
    T* const address = static_cast<T*>(p.target.data) + pack * kWidth;
    if (is_last && left < kWidth) {
#pragma unroll 1
      for (int i = 0; i < left; ++i) address[i] = narrow<T>(own);
    } else {
      Real values[kWidth];
      UNROLL for (int i = 0; i < kWidth; ++i) values[i] = i < left ? own : next;
      store_pack(address, values);
    }
  }
}

}  // namespace

void run(const Problem&, const Plan& plan, const Device& device) {
  for (const Pass& pass : plan.passes) {
    const Grid grid{pass.blocks, pass.threads, pass.shared_bytes, true};
    dispatch_dtype(pass.problem.source.dtype, [&]<typename T>(T) {
      switch (pass.kernel) {
        case Kernel::reduce:
          return dispatch_value<4, 8, 32>(pass.lanes, [&](auto lanes) {
            launch<reduce<T, decltype(lanes)::value>>(device, grid, pass);
          });
        case Kernel::scan: return launch<scan<T>>(device, grid, pass);
        case Kernel::spread: return launch<spread<T>>(device, grid, pass);
        default: return launch_walk(pass, device);
      }
    });
  }
}

}  // namespace torch_ext::pool
