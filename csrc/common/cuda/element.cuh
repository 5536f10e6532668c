// Loading single elements from global memory well before they are needed.
#pragma once

#include "common/cuda/numeric.cuh"

namespace torch_ext {

// Hides that a step is the same in all threads. The compiler would keep each of its multiples in a
// pair of uniform registers, and add that in two instructions where `stepped` takes one.
DEVICE uint32_t opaque(uint32_t step) { return step + threadIdx.z; }

// It fills a register. The compiler would pack two 16-bit values in one, and so wait for both.
template <typename T>
class Element {
 public:
  // Zero unless some bit of `exists` is set.
  DEVICE void load(const T* address, uint32_t exists) {
    if constexpr (sizeof(T) == 2) {
      asm volatile(
          "{ .reg .pred exists; setp.ne.u32 exists, %2, 0; mov.b32 %0, 0; "
          "@exists ld.global.u16 %0, [%1]; }"
          : "=&r"(bits_)
          : "l"(address), "r"(exists));
    } else {
      bits_ = exists ? *address : 0;
    }
  }

  DEVICE Acc<T> value() const {
    if constexpr (sizeof(T) == 2) {
      return widen(T{uint16_t(bits_)});
    } else {
      return bits_;
    }
  }

 private:
  std::conditional_t<sizeof(T) == 2, uint32_t, T> bits_ = 0;
};

}  // namespace torch_ext
