#include "activation/problem.h"
#include "common/launch.cuh"
#include "common/numeric.cuh"

#include "common/activation.h"

namespace torch_ext::activation {
namespace {

constexpr int kThreads = 256;

template <typename T, int kCount>
DEVICE void apply_at(const Problem& p, int64_t index) {
  Acc<T> input[kCount], gradient[kCount];
  Pack<T, kCount>::load(static_cast<const T*>(p.input) + index).to(input);
  if (!p.gradient) {
    activate<Acc<T>>(p.activation, input);
    return Pack<T, kCount>::from(input).store(static_cast<T*>(p.result) + index);
  }
  Pack<T, kCount>::load(static_cast<const T*>(p.gradient) + index).to(gradient);
  activate_backward<Acc<T>>(p.activation, input, gradient);
  Pack<T, kCount>::from(gradient).store(static_cast<T*>(p.result) + index);
}

// The first `packs` threads take 16 bytes each; the others take one of the elements left over.
template <typename T>
__global__ void elements(const Problem p, int64_t packs) {
  constexpr int kPack = 16 / sizeof(T);
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (thread < packs) return apply_at<T, kPack>(p, thread * kPack);
  const int64_t index = packs * kPack + (thread - packs);
  if (index < p.count) apply_at<T, 1>(p, index);
}

}  // namespace

void run(const Problem& p, const Device& device) {
  const bool aligned =
      is_aligned(p.input, 16) && is_aligned(p.gradient, 16) && is_aligned(p.result, 16);
  const int pack = 16 / size_of(p.dtype);
  const int64_t packs = aligned ? p.count / pack : 0, threads = p.count - packs * (pack - 1);
  dispatch_dtype(p.dtype, [&]<typename T>(T) {
    launch<elements<T>>(device, {ceil_div(threads, kThreads), kThreads}, p, packs);
  });
}

}  // namespace torch_ext::activation
