// The passes over the images, which common/passes walks.
#include "common/passes/cpu.h"
#include "squeeze_excite/arithmetic.h"

namespace torch_ext::squeeze_excite {
namespace {

template <typename T, Pass kPass, bool kIsNormed>
class CpuWork : public Work<T, kPass, false, kIsNormed> {
 public:
  using V = Vec<T>;
  using Scalar = Acc<T>;
  static constexpr int L = kLanes<T>;

  explicit CpuWork(const Problem& p) : layers_(ceil_div(p.channels, L)) {
    const double* const moments =
        kPass == Pass::gradient && p.norm_trains ? p.norms.moments : nullptr;
    for (int c = 0; kIsNormed && c < p.channels; ++c) {
      const auto one = read_coefficients<T>(p.norms.before, moments, p.channels, c);
      Coefficients<V>& layer = layers_[c / L];
      layer.mean[c % L] = one.mean, layer.scale[c % L] = one.scale, layer.bias[c % L] = one.bias;
      layer.slope[c % L] = one.slope, layer.offset[c % L] = one.offset;
    }
  }

  Channel<V> read_channel(const Problem& p, int image, int first) const {
    Channel<V> channel{layers_[first / L]};
    const int lanes = p.channels - first;
    if (!is_summing(kPass)) {
      channel.gate =
          gate_of<Scalar>(p, load(p.vectors<Scalar>(p.saved, image).logits + first, lanes));
    }
    if (kPass == Pass::gradient) {
      channel.grad_mean = load(p.vectors<Scalar>(p.gradients, image).means + first, lanes);
    }
    return channel;
  }

 private:
  std::vector<Coefficients<V>> layers_;  // a vector of channels each
};

}  // namespace

template <Pass kPass>
void run_pass(const Problem& p, const Device& device) {
  dispatch_dtype(p.dtype, [&]<typename T>(T) {
    p.norms.before ? passes::run<CpuWork<T, kPass, true>>(p, device)
                   : passes::run<CpuWork<T, kPass, false>>(p, device);
  });
}

template void run_pass<Pass::pool>(const Problem&, const Device&);
template void run_pass<Pass::scale>(const Problem&, const Device&);
template void run_pass<Pass::sum_gradients>(const Problem&, const Device&);
template void run_pass<Pass::gradient>(const Problem&, const Device&);

}  // namespace torch_ext::squeeze_excite
