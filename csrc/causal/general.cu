// A thread for each turn of the definition's loops, and the choice among the kernels.
#include "causal/short.cuh"

#include "causal/definition.h"

namespace torch_ext::causal {
namespace {

template <typename Body>
__global__ void __launch_bounds__(kThreads) visit(Box box, const __grid_constant__ Body body) {
  const int64_t index = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  const int inner = box.is_channels_last ? box.channels : box.length;
  const int outer = box.is_channels_last ? box.length : box.channels;
  const int64_t line = index / inner;
  const int i = line % outer, j = index % inner;
  await_previous_kernel();
  admit_next_kernel();
  if (index >= box.volume()) return;
  body(line / outer, box.is_channels_last ? j : i, box.is_channels_last ? i : j);
}

struct MakeMasks {
  Problem p;

  DEVICE void operator()(int n, int, int t) const {
    const int last = p.length - 1;
    int64_t indices[kShortTaps];
    UNROLL for (int k = 0; k < kShortTaps; ++k) {
      indices[k] = p.sequences(n, min(max(t + k - kHalo, 0), last));
    }
    unsigned mask = 0;
    UNROLL for (int k = 0; k < kShortTaps; ++k) mask |= (indices[k] == indices[kHalo]) << k;
    p.masks_of(n)[t] = t <= last && indices[kHalo] >= 0 ? mask : 0;
  }
};

}  // namespace

template <typename Body>
void for_each(const Box& box, const Body& body, const Device& device) {
  launch<visit<Body>>(device, {ceil_div(box.volume(), kThreads), kThreads, 0, true}, box, body);
}

void run(const Problem& p, const Device& device) {
  if (p.plan.kernel == Plan::general) {
    run_general(p, device);
  } else {
    if (p.sequences) for_each({p.batch, 1, p.mask_pitch()}, MakeMasks{p}, device);
    (p.plan.kernel == Plan::along_tokens ? run_along_tokens : run_along_channels)(p, device);
  }
  if (p.grad_states) for_each_token<StateGradient>(p, p.width - 1, device);
}

}  // namespace torch_ext::causal
