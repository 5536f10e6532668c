// The passes over the images, which common/passes walks. Between a response norm's two, a block
// takes each image, and its threads the channels.
#include "common/passes/pass.cuh"

#include "affine/arithmetic.h"

namespace torch_ext::affine {
namespace {

template <Pass kPass, typename T, typename Wide, typename Residual>
struct GpuWork : Work<kPass, T, Wide, Residual, kIsCoarse<T>> {
  static constexpr int kLoadsInFlight = kPass == Pass::sum_squares ? 8
                                        : kPass == Pass::apply     ? 6
                                                                   : 4;

  DEVICE static Channel<Acc<T>> read_channel(const Problem& p, int image, int index) {
    const auto read = [](const View& view, int64_t offset) {
      return load_parameter<T>(view, offset);
    };
    return GpuWork::template channel_of<Acc<T>>(p, image, index, read(p.kept, image * p.kept.c),
                                                read);
  }
};

constexpr int kMostResponseThreads = kWarp * kWarp;

template <typename T>
__global__ void __launch_bounds__(kMostResponseThreads)
    responses(const __grid_constant__ Problem p, bool backward) {
  await_previous_kernel();
  passes::Block<Acc<T>> block;
  respond<T>(p, backward, blockIdx.x, block);
}

}  // namespace

template <Pass kPass>
void run_pass(const Problem& p, const Device& device) {
  dispatch_types<kPass>(
      p, [&]<typename... Types>(Types...) { passes::run<GpuWork<kPass, Types...>>(p, device); });
}

template void run_pass<Pass::sum_squares>(const Problem&, const Device&);
template void run_pass<Pass::apply>(const Problem&, const Device&);
template void run_pass<Pass::sum_gradients>(const Problem&, const Device&);
template void run_pass<Pass::gradient>(const Problem&, const Device&);

void run_responses(const Problem& p, bool backward, const Device& device) {
  const Grid grid{p.batch, std::min(round_up(p.channels, kWarp), kMostResponseThreads), 0, true};
  dispatch_dtype(p.dtype, [&]<typename T>(T) { launch<responses<T>>(device, grid, p, backward); });
}

}  // namespace torch_ext::affine
