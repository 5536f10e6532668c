// Global pooling: one window covers each plane.
#include "avg_pool/kernels.cuh"

namespace torch_ext::avg_pool {
namespace {

// For small planes in one dense run. A block copies as many as it has threads to shared memory, and
// each thread sums one. Planes of an even size start at different elements, to spread over the
// banks.
template <typename T>
__global__ void gather(const __grid_constant__ Pass pass) {
  const Problem& p = pass.problem;
  const int size = p.w.sources, first = blockIdx.x * blockDim.x;
  const int bytes = min(p.batch - first, int(blockDim.x)) * size * sizeof(T);
  const char* const run = reinterpret_cast<const char*>(p.source.at<T>(first, 0));
  await_previous_kernel();
#pragma unroll 4
  for (int byte = 16 * threadIdx.x; byte < bytes; byte += 16 * blockDim.x) {
    copy_async_prefix(shared_memory() + byte, run + byte, min(bytes - byte, 16), p.source.end);
  }
  commit_copies(), await_copies<0>();
  __syncthreads();
  if (first + threadIdx.x >= p.batch) return;

  const T* const plane = reinterpret_cast<const T*>(shared_memory()) + threadIdx.x * size;
  const int start = size % 2 == 0 ? threadIdx.x % kWarp % size : 0;
  Acc<T> sum[] = {0};
#pragma unroll 8
  for (int i = start; i < size; ++i) sum[0] += widen(plane[i]);
  for (int i = 0; i < start; ++i) sum[0] += widen(plane[i]);
  sum[0] *= Acc<T>(p.scale);
  store_any(p.target, (first + threadIdx.x) * p.target.n, sum);
}

// For adjacent channels. A block takes one image, with its threads across `pass.lanes` packs of
// channels first and then across the pixels.
template <typename T>
__global__ void gather_pixels(const __grid_constant__ Pass pass) {
  using Real = Acc<T>;
  constexpr int V = 16 / sizeof(T), kTogether = 8;
  const Problem& p = pass.problem;
  const Item item(pass, blockIdx.x);
  const int members = blockDim.x / pass.lanes, member = threadIdx.x / pass.lanes;
  const int first_channel = item.digits[0] * pass.lanes * V;
  const int channel = first_channel + threadIdx.x % pass.lanes * V;
  const int size = channel < p.channels ? p.w.sources : 0;
  const T* pixel = p.source.at<T>(item.image, channel, 0, member);
  const int64_t step = members * p.source.w;
  await_previous_kernel();
  admit_next_kernel();

  Real sums[V] = {};
#pragma unroll 1
  for (int first = member; first < size; first += kTogether * members) {
    Pack<T, V> packs[kTogether] = {};
    UNROLL for (int i = 0; i < kTogether; ++i, pixel += step) {
      if (first + i * members < size) packs[i] = Pack<T, V>::load(pixel);
    }
    UNROLL for (const auto& pack : packs) {
      Real values[V];
      pack.to(values);
      UNROLL for (int i = 0; i < V; ++i) sums[i] += values[i];
    }
  }

  Real* const parked = reinterpret_cast<Real*>(shared_memory());
  Pack<Real, V>::from(sums).store(parked + threadIdx.x * V);
  __syncthreads();
  const int count = min(pass.lanes * V, p.channels - first_channel);
  for (int own = threadIdx.x; own < count; own += blockDim.x) {
    Real sum[] = {0};
#pragma unroll 8
    for (int other = 0; other < members; ++other) sum[0] += parked[other * pass.lanes * V + own];
    sum[0] *= Real(p.scale);
    store_any(p.target, p.target.offset(item.image, first_channel + own, 0, 0), sum);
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
  admit_next_kernel();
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
    dispatch_dtype(pass.problem.source.dtype, [&]<typename T>(T) {
      switch (pass.kernel) {
        case Kernel::gather: return launch_pass<gather<T>>(pass, device);
        case Kernel::gather_pixels: return launch_pass<gather_pixels<T>>(pass, device);
        case Kernel::spread: return launch_pass<spread<T>>(pass, device);
        case Kernel::reduce:
        case Kernel::scan:
        case Kernel::repeat: return launch_lines(pass, device);
        case Kernel::stretches:
        case Kernel::segments: return launch_stretches(pass, device);
        default: return launch_walk(pass, device);
      }
    });
  }
}

}  // namespace torch_ext::avg_pool
