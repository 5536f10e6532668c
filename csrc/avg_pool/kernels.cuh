// What the pooling kernels share.
#pragma once

#include "avg_pool/plan.h"
#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"

namespace torch_ext::avg_pool {

void launch_walk(const Pass& pass, const Device& device);
void launch_lines(const Pass& pass, const Device& device);
void launch_stretches(const Pass& pass, const Device& device);

template <auto kKernel>
void launch_pass(const Pass& pass, const Device& device) {
  launch<kKernel>(device, {pass.blocks, pass.threads, pass.shared_bytes, true}, pass);
}

struct Item {
  int digits[3], plane, image;

  DEVICE Item(const Pass& pass, int64_t index, bool is_deep = false) {
    UNROLL for (int d = 0; d < 3; ++d) digits[d] = pass.digits[d].take_digit(index);
    plane = is_deep ? pass.planes.take_digit(index) : 0;
    image = index;
  }
};

DEVICE int64_t thread_index() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }

template <typename T, int kCount>
DEVICE void store_pack(T* address, const Acc<T> (&values)[kCount]) {
  const auto pack = Pack<T, kCount>::from(values);
  if constexpr (sizeof pack == 16) {
    store_chunk(address, pack);
  } else {
    pack.store(address);
  }
}

// Where a pooling takes two passes, the dtype that a pass writes is not the one it reads.
template <typename Real, int kCount>
DEVICE void store_any(const View& view, int64_t offset, const Real (&values)[kCount]) {
  if (sizeof(Real) == 8 || view.dtype == DType::float32) {
    store_pack(static_cast<Real*>(view.data) + offset, values);
  } else if constexpr (sizeof(Real) == 4) {
    if (view.dtype == DType::float16) {
      return store_pack(static_cast<Half*>(view.data) + offset, values);
    }
    store_pack(static_cast<BFloat16*>(view.data) + offset, values);
  }
}

}  // namespace torch_ext::avg_pool
