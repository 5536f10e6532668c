// The passes over the images, which common/passes walks. Between them a block takes each group, and
// its threads the sums of that group's channels and parts. Where a block can hold whole groups,
// one kernel does all three, and a few lanes of a warp take each group.
#include "common/passes/pass.cuh"

#include "group_norm/arithmetic.h"

namespace torch_ext::group_norm {
namespace {

template <Pass kPass, typename T>
struct GpuWork : Work<kPass, T, kIsCoarse<T>> {
  static constexpr int kLoadsInFlight = kPass == Pass::measure ? 8 : 4;

  DEVICE static Channel<Acc<T>> read_channel(const Problem& p, int image, int index) {
    return GpuWork::one_channel(p, image, index);
  }
};

constexpr int kMostGroupThreads = 512;

template <typename T>
__global__ void __launch_bounds__(kMostGroupThreads) finish(const __grid_constant__ Problem p) {
  await_previous_kernel();
  admit_next_kernel();
  finish_group<T>(p, blockIdx.x, passes::Block<double>{});
}

struct Lanes {
  int member, size;

  DEVICE double sum(double value) const { return warp_sum(value, 1, size); }
};

template <typename First, typename Second, int V, bool kChannelsLast>
__global__ void __launch_bounds__(passes::kMostThreads, 2) join(const __grid_constant__ Problem p) {
  const passes::Tiling& t = p.tiling;
  const int block = blockIdx.x % t.groups, image = blockIdx.x / t.groups;
  passes::take_part<First, V, kChannelsLast, passes::Turn::first>(p, image, block, 0);
  __syncthreads();

  const int most = t.width * (kChannelsLast ? V : 1) / p.group_size, first = block * most;
  const int count = min(most, p.groups - first), threads = blockDim.x / kWarp * kWarp;
  const int size = min(1 << (31 - __clz(max(threads / count, 1))), kWarp);
  for (int next = 0; next < count && threadIdx.x < threads; next += threads / size) {
    const int group = first + min(next + int(threadIdx.x) / size, count - 1);
    finish_group<typename First::Input>(p, int64_t(image) * p.groups + group,
                                        Lanes{int(threadIdx.x) % size, size});
  }
  __syncthreads();
  passes::take_part<Second, V, kChannelsLast, passes::Turn::second>(p, image, block, 0);
}

}  // namespace

void run_pass(Pass pass, const Problem& p, const Device& device) {
  dispatch_pass(pass, p.dtype, [&]<typename Own, typename T>(Own, T) {
    using Work = GpuWork<Own::value, T>;
    if constexpr (Work::kSums > 0 && sizeof(T) < 8) {
      constexpr Pass kNext = Own::value == Pass::measure ? Pass::apply : Pass::gradient;
      using Next = GpuWork<kNext, T>;
      if (p.is_joined) {
        const Grid grid = passes::grid_of<Work>(p);
        if (p.tiling.vector == 1) return launch<join<Work, Next, 1, false>>(device, grid, p);
        return p.channels_last ? launch<join<Work, Next, kVectorOf<T>, true>>(device, grid, p)
                               : launch<join<Work, Next, kVectorOf<T>, false>>(device, grid, p);
      }
    }
    passes::run<Work, Work::kSums ? passes::Turn::first : passes::Turn::second>(p, device);
  });
}

void finish_groups(const Problem& p, const Device& device) {
  const int64_t entries = round_up(int64_t(p.group_size) * p.tiling.parts, kWarp);
  const Grid grid{p.group_count(), int(std::min<int64_t>(entries, kMostGroupThreads)), 0, true};
  dispatch_dtype(p.dtype, [&]<typename T>(T) { launch<finish<T>>(device, grid, p); });
}

}  // namespace torch_ext::group_norm
