// The passes over the images, which common/passes walks.
#include "common/passes/pass.cuh"
#include "squeeze_excite/arithmetic.h"

namespace torch_ext::squeeze_excite {
namespace {

template <typename T, Pass kPass>
struct GpuWork : Work<T, kPass, kIsCoarse<T>, true> {
  using Scalar = Acc<T>;
  static constexpr int kLoadsInFlight = kPass == Pass::pool ? 8 : kPass == Pass::scale ? 6 : 4;

  DEVICE static Channel<Scalar> read_channel(const Problem& p, int image, int index) {
    const double* const moments =
        kPass == Pass::gradient && p.norm_trains ? p.norms.moments : nullptr;
    Channel<Scalar> channel{};
    if (!is_summing(kPass)) channel.gate = p.vectors<Scalar>(p.saved, image).logits[index];
    if (kPass == Pass::gradient)
      channel.grad_mean = p.vectors<Scalar>(p.gradients, image).means[index];
    static_cast<Coefficients<Scalar>&>(channel) =
        read_coefficients<T>(p.norms.before, moments, p.channels, index);
    if (!is_summing(kPass)) channel.gate = gate_of<Scalar>(p, channel.gate);
    return channel;
  }
};

}  // namespace

template <Pass kPass>
void run_pass(const Problem& p, const Device& device) {
  dispatch_dtype(p.dtype, [&]<typename T>(T) { passes::run<GpuWork<T, kPass>>(p, device); });
}

template void run_pass<Pass::pool>(const Problem&, const Device&);
template void run_pass<Pass::scale>(const Problem&, const Device&);
template void run_pass<Pass::sum_gradients>(const Problem&, const Device&);
template void run_pass<Pass::gradient>(const Problem&, const Device&);

}  // namespace torch_ext::squeeze_excite
