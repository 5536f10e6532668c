// Pooling with long windows that lie along memory.
#include "avg_pool/kernels.cuh"

namespace torch_ext::avg_pool {
namespace {

// For windows that hardly overlap. kLanes threads share one. They read the aligned middle of each
// row 16 bytes at a time, and the elements before and after it one by one.
template <typename T, int kLanes>
__global__ void reduce(const __grid_constant__ Pass pass) {
  using Real = Acc<T>;
  constexpr int kWidth = 16 / sizeof(T), kTogether = kLanes == 32 ? 4 : 6,
                kEdges = ceil_div(2 * kWidth, kLanes);
  const Problem& p = pass.problem;
  const int64_t index = thread_index() / kLanes;
  const int lane = threadIdx.x % kLanes;
  const Item item(pass, min(index, pass.items - 1));
  const auto [x, y, channel] = item.digits;
  const Range rows = p.h.range(y), columns = p.w.range(x);
  await_previous_kernel();
  admit_next_kernel();

  Real total = 0;
  for (int row = rows.begin; row < rows.end; ++row) {
    const T* const start = p.source.at<T>(item.image, channel, row) + columns.begin;
    const int head = min(int(-reinterpret_cast<uintptr_t>(start) % 16 / sizeof(T)), columns.size());
    const int chunks = (columns.size() - head) / kWidth;
    T edges[kEdges] = {};
    UNROLL for (int i = 0; i < kEdges; ++i) {
      if (chunks * kWidth == columns.size()) break;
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

  const T* const line = p.source.at<T>(item.image, channel, y) + origin;
  if constexpr (sizeof(T) == 4) {
#pragma unroll 4
    for (int i = threadIdx.x; i < threads * length; i += threads) {
      copy_async<4>(suffixes + i, line + i, origin + i < needed);
    }
    commit_copies(), await_copies<0>();
  } else {
    constexpr int kTogether = 16;
#pragma unroll 1
    for (int own = threadIdx.x; own < threads * length; own += kTogether * threads) {
      T values[kTogether] = {};
      UNROLL for (int i = 0; i < kTogether; ++i) {
        if (origin + own + i * threads < needed) values[i] = line[own + i * threads];
      }
      UNROLL for (int i = 0; i < kTogether; ++i) {
        if (own + i * threads < threads * length) suffixes[own + i * threads] = widen(values[i]);
      }
    }
  }
  __syncthreads();

  const int start = threadIdx.x * length;
  if (p.w.weighs_sources) {
    for (int i = start; i < start + length; ++i) {
      suffixes[i] *= p.w.source_weight<Real>(max(origin + i, 0));
    }
  }
  Real sum = 0;
#pragma unroll 4
  for (int i = start; i < start + length; ++i) prefixes[i] = sum, sum += suffixes[i];
  totals[threadIdx.x] = sum;
  __syncthreads();

  // The shortest window holds `whole` segments, or one more if it starts at `later` or after.
  const int shortest = p.w.ranges.shortest, whole = pass.segment.quotient(shortest) - 1;
  const int beyond = min(threadIdx.x + 1 + whole, threads - 1);
  const int later = start + (whole + 2) * length - shortest;
  sum = 0;
#pragma unroll 4
  for (int i = threadIdx.x + 1; i < beyond; ++i) sum += totals[i];
  Real with_one_more = sum + totals[beyond];
#pragma unroll 4
  for (int i = start + length - 1; i >= start; --i) {
    sum += suffixes[i], with_one_more += suffixes[i];
    suffixes[i] = i >= later ? with_one_more : sum;
  }
  __syncthreads();

  const int64_t offset = p.target.offset(item.image, channel, y, 0);
  const Real scale = p.scale;
  if (const int stride = p.w.stride; p.target.dtype == p.source.dtype && p.target.w == 1 &&
                                     !p.w.weighs_targets && stride > 0 &&
                                     (stride == 1 || !p.backward)) {
    T* const results = static_cast<T*>(p.target.data) + offset + first;
#pragma unroll 4
    for (int x = threadIdx.x; x < end - first; x += threads) {
      results[x] = narrow<T>((suffixes[x * stride] + prefixes[x * stride + shortest]) * scale);
    }
    return;
  }
#pragma unroll 2
  for (int x = first + threadIdx.x; x < end; x += threads) {
    const Range range = p.w.ranges[x];
    const int from = range.begin - origin, to = range.end - origin;
    const int last = pass.segment.quotient(to);
    const Real crossed = last * length > from + shortest ? totals[last - 1] : 0;
    const Real weight = scale * p.w.target_weight<Real>(x);
    const Real result[] = {(suffixes[from] + crossed + prefixes[to]) * weight};
    store_any(p.target, offset + x * p.target.w, result);
  }
}

// Backward, where each aligned 16 bytes of a row lie under the same windows. A thread writes one
// such pack in each of a few lines.
template <typename T>
__global__ void repeat(const __grid_constant__ Pass pass) {
  using Real = Acc<T>;
  constexpr int kWidth = 16 / sizeof(T);
  if (thread_index() >= pass.items) return;
  const Problem& p = pass.problem;
  const Item item(pass, thread_index());
  const int x = item.digits[0] * kWidth, first = item.image * kPlanesTogether;
  const Range range = p.w.range(x);
  await_previous_kernel();

  Real sums[kPlanesTogether] = {};
#pragma unroll 2
  for (int source = range.begin; source < range.end; ++source) {
    const Real weight = Real(p.scale) * p.w.source_weight<Real>(source);
    UNROLL for (int i = 0; i < kPlanesTogether; ++i) {
      sums[i] += load_one(p.source.at<T>(min(first + i, p.batch - 1), 0, 0, source)) * weight;
    }
  }
  UNROLL for (int i = 0; i < kPlanesTogether; ++i) {
    Real values[kWidth];
    UNROLL for (Real& value : values) value = sums[i];
    if (first + i < p.batch) store_pack(p.target.at<T>(first + i, 0) + x, values);
  }
}

}  // namespace

void launch_lines(const Pass& pass, const Device& device) {
  dispatch_dtype(pass.problem.source.dtype, [&]<typename T>(T) {
    if (pass.kernel == Kernel::scan) return launch_pass<scan<T>>(pass, device);
    if (pass.kernel == Kernel::repeat) return launch_pass<repeat<T>>(pass, device);
    dispatch_value<2, 4, 32>(pass.lanes, [&](auto lanes) {
      launch_pass<reduce<T, decltype(lanes)::value>>(pass, device);
    });
  });
}

}  // namespace torch_ext::avg_pool
