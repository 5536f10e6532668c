// The element types that kernels take, and dispatch over them.
#pragma once

#include "common/base.h"

namespace torch_ext {

enum class DType : int { float16, bfloat16, float32, float64 };

// Storage only: arithmetic happens in Acc<T>.
struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <typename T>
using Acc = std::conditional_t<std::is_same_v<T, double>, double, float>;

HOST_DEVICE constexpr int size_of(DType dtype) {
  return dtype == DType::float64 ? 8 : dtype == DType::float32 ? 4 : 2;
}

constexpr DType accumulator_of(DType dtype) {
  return dtype == DType::float64 ? dtype : DType::float32;
}

// Calls `body` with a value of the element type: `[&]<typename T>(T) { ... }`. Only types of
// kMinBytes to kMaxBytes are instantiated.
template <int kMinBytes = 2, int kMaxBytes = 8, typename Body>
void dispatch_dtype(DType dtype, Body&& body) {
  const auto call = [&]<typename T>(T tag) {
    if constexpr (sizeof(T) >= kMinBytes && sizeof(T) <= kMaxBytes) {
      body(tag);
    } else {
      fail("dispatch", "no kernel was built for elements of ", sizeof(T), " bytes");
    }
  };
  switch (dtype) {
    case DType::float16: return call(Half{});
    case DType::bfloat16: return call(BFloat16{});
    case DType::float32: return call(float{});
    case DType::float64: return call(double{});
  }
}

}  // namespace torch_ext
