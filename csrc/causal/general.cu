// A thread for each turn of the definition's loops, and the choice among the kernels.
#include "causal/short.cuh"

#include "causal/definition.h"

namespace torch_ext::causal {
namespace {

template <typename Scalar>
struct OneChannel {
  using Value = Scalar;

  int first;

  DEVICE Value read(const View& view, int64_t offset, int64_t) const {
    switch (view.dtype) {
      case DType::float16: return widen(static_cast<const Half*>(view.data)[offset]);
      case DType::bfloat16: return widen(static_cast<const BFloat16*>(view.data)[offset]);
      case DType::float32: return static_cast<const float*>(view.data)[offset];
      default: return static_cast<const double*>(view.data)[offset];
    }
  }

  DEVICE void write(const View& view, int64_t offset, int64_t, Value value) const {
    switch (view.dtype) {
      case DType::float16: return store_parameter<Half>(view, offset, value);
      case DType::bfloat16: return store_parameter<BFloat16>(view, offset, value);
      case DType::float32: return store_parameter<float>(view, offset, value);
      default: return store_parameter<double>(view, offset, value);
    }
  }
};

template <typename Scalar, typename Body>
__global__ void __launch_bounds__(kThreads) visit(Box box, const __grid_constant__ Body body) {
  const int64_t index = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  const int inner = box.is_channels_last ? box.channels : box.length;
  const int outer = box.is_channels_last ? box.length : box.channels;
  const int64_t line = index / inner;
  const int i = line % outer, j = index % inner;
  await_previous_kernel();
  admit_next_kernel();
  if (index >= box.volume()) return;
  body(Place<OneChannel<Scalar>>{line / outer, {box.is_channels_last ? j : i}},
       box.is_channels_last ? i : j);
}

struct MakeMasks {
  Problem p;

  template <typename Place>
  DEVICE void operator()(const Place& at, int t) const {
    const int n = at.n, last = p.length - 1;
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
  const Grid grid{ceil_div(box.volume(), kThreads), kThreads, 0, true};
  box.is_double ? launch<visit<double, Body>>(device, grid, box, body)
                : launch<visit<float, Body>>(device, grid, box, body);
}

void run(const Problem& p, const Device& device) {
  if (p.plan.kernel == Plan::general) {
    run_general(p, device);
  } else {
    if (p.sequences) for_each({p.batch, 1, p.mask_pitch()}, MakeMasks{p}, device);
    (p.plan.kernel == Plan::along_tokens ? run_along_tokens : run_along_channels)(p, device);
  }
  if (p.grad_states) for_each(box_of(p, p.width - 1), StateGradient{p}, device);
}

}  // namespace torch_ext::causal
