// The passes over the images, which common/passes walks, and a response norm's work between them.
#include "common/passes/cpu.h"

#include "affine/arithmetic.h"

namespace torch_ext::affine {
namespace {

template <Pass kPass, typename T, typename Wide, typename Residual>
struct CpuWork : Work<kPass, T, Wide, Residual, false> {
  explicit CpuWork(const Problem&) {}

  static Channel<Vec<T>> read_channel(const Problem& p, int image, int first) {
    RawParameter<T> kept;
    kept.load(p.kept, image * p.kept.c);
    return CpuWork::template channel_of<Vec<T>>(
        p, image, first, kept.value(p.kept), [&](const View& view, int64_t offset) {
          return view ? load_parameters<T>(view, offset, p.channels - first, view.c) : Vec<T>{};
        });
  }
};

}  // namespace

template <Pass kPass>
void run_pass(const Problem& p, const Device& device) {
  dispatch_types<kPass>(
      p, [&]<typename... Types>(Types...) { passes::run<CpuWork<kPass, Types...>>(p, device); });
}

template void run_pass<Pass::sum_squares>(const Problem&, const Device&);
template void run_pass<Pass::apply>(const Problem&, const Device&);
template void run_pass<Pass::sum_gradients>(const Problem&, const Device&);
template void run_pass<Pass::gradient>(const Problem&, const Device&);

void run_responses(const Problem& p, bool backward, const Device&) {
  const double work = 32.0 * p.batch * p.channels * p.tiling.parts;
  dispatch_dtype(p.dtype, [&]<typename T>(T) {
    parallel_for(p.batch, work, [&](int64_t begin, int64_t end) {
      passes::OneThread team;
      for (int64_t image = begin; image < end; ++image) respond<T>(p, backward, image, team);
    });
  });
}

}  // namespace torch_ext::affine
