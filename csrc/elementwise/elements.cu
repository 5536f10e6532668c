// A thread takes one piece of a row: 16 bytes of the widest operand. Each operand's dtype, and
// whether it can move as one vector, is found out at run time, once a piece.
#include "common/cuda/launch.cuh"
#include "common/cuda/numeric.cuh"

#include "elementwise/combine.h"

namespace torch_ext::elementwise {
namespace {

// Calls `body(address, is_whole)` with the operand's own element type.
template <int kCount, typename Body>
DEVICE void visit(const Operand& operand, int64_t offset, int length, Body body) {
  const auto as = [&]<typename T>(T) {
    if constexpr (kCount * sizeof(T) <= kGpuPieceBytes) {
      T* const address = static_cast<T*>(operand.address) + offset;
      const bool is_aligned = reinterpret_cast<uintptr_t>(address) % (kCount * sizeof(T)) == 0;
      body(address, is_aligned && operand.strides[0] == 1 && length == kCount);
    }
  };
  switch (operand.dtype) {
    case DType::float16: return as(Half{});
    case DType::bfloat16: return as(BFloat16{});
    case DType::float32: return as(float{});
    case DType::float64: return as(double{});
  }
}

template <typename Real, int kCount>
DEVICE void read(const Operand& operand, int64_t offset, int length, Real (&values)[kCount]) {
  if (!operand.address) {
    UNROLL for (Real& value : values) value = operand.value;
    return;
  }
  if (operand.storage != Storage::floats) {
    UNROLL for (int i = 0; i < kCount; ++i) {
      if (i < length) values[i] = operand.whole_number(offset + i * operand.strides[0]);
    }
    return;
  }
  visit<kCount>(operand, offset, length, [&]<typename T>(T* address, bool is_whole) {
    Acc<T> own[kCount] = {};
    if (is_whole) {
      Pack<T, kCount>::load(address).to(own);
    } else {
      UNROLL for (int i = 0; i < kCount; ++i, address += operand.strides[0]) {
        if (i < length) own[i] = widen(*address);
      }
    }
    UNROLL for (int i = 0; i < kCount; ++i) values[i] = own[i];
  });
}

template <typename Real, int kCount>
__global__ void __launch_bounds__(kThreads) elements(const __grid_constant__ Problem p) {
  const int64_t index = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (index >= p.pieces) return;
  Offsets at;
  const int length = p.locate(index, at);
  Real a[kCount] = {}, b[kCount] = {};
  read(p.a, at.a, length, a);
  if (p.reads_b()) read(p.b, at.b, length, b);
  combine<Real>(p, a, b);
  if (p.result.storage != Storage::floats) {
    UNROLL for (int i = 0; i < kCount; ++i) {
      if (i < length) p.result.set_whole_number(at.result + i * p.result.strides[0], a[i]);
    }
    return;
  }
  visit<kCount>(p.result, at.result, length, [&]<typename T>(T* address, bool is_whole) {
    Acc<T> own[kCount];
    UNROLL for (int i = 0; i < kCount; ++i) own[i] = a[i];
    if (is_whole) return Pack<T, kCount>::from(own).store(address);
    UNROLL for (int i = 0; i < kCount; ++i, address += p.result.strides[0]) {
      if (i < length) *address = narrow<T>(own[i]);
    }
  });
}

}  // namespace

void run(const Problem& p, const Device& device) {
  dispatch_dtype(p.widest, [&]<typename T>(T) {
    launch<elements<Acc<T>, kGpuPieceBytes / sizeof(T)>>(
        device, {ceil_div(p.pieces, kThreads), kThreads}, p);
  });
}

}  // namespace torch_ext::elementwise
