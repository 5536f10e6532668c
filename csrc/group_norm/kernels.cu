// The passes over the images, which common/passes walks. Between them a block takes each group, and
// its threads the sums of that group's channels and parts.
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

}  // namespace

void run_pass(Pass pass, const Problem& p, const Device& device) {
  dispatch_pass(pass, p.dtype, [&]<typename Own, typename T>(Own, T) {
    passes::run<GpuWork<Own::value, T>>(p, device);
  });
}

void finish_groups(const Problem& p, const Device& device) {
  const int64_t entries = round_up(int64_t(p.group_size) * p.tiling.parts, kWarp);
  const Grid grid{p.group_count(), int(std::min<int64_t>(entries, kMostGroupThreads)), 0, true};
  dispatch_dtype(p.dtype, [&]<typename T>(T) { launch<finish<T>>(device, grid, p); });
}

}  // namespace torch_ext::group_norm
