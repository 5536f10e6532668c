// Moving rows whose length or start is off the 16-byte grid.
//
// Rows that follow one another in memory are one stretch, which moves in the aligned chunks that it
// touches, whatever rows they cut through. In shared memory it lies as far off the grid as it does
// in the tensor, and threads read and write it there element by element.
#pragma once

#include "common/cuda/element.cuh"
#include "common/cuda/ptx.cuh"
#include "common/stretch.h"

namespace torch_ext {

template <typename T>
struct Stretch {
  static constexpr int kWidth = 16 / sizeof(T);

  T* start;
  int count;

  DEVICE int skew() const { return reinterpret_cast<uintptr_t>(start) % 16 / sizeof(T); }
  DEVICE T* in(const char* buffer) const {
    return reinterpret_cast<T*>(const_cast<char*>(buffer)) + skew();
  }

  // The whole block starts the copies.
  DEVICE void fetch(char* buffer, const View& tensor) const {
    const char* const from = reinterpret_cast<const char*>(start - skew());
    const int end = count > 0 ? (skew() + count) * sizeof(T) : 0;
    int byte = 16 * threadIdx.x;
#pragma unroll 1
    for (; byte + 16 <= end; byte += 16 * blockDim.x) {
      copy_async<16>(buffer + byte, from + byte, true);
    }
    if (byte < end) copy_async_prefix(buffer + byte, from + byte, end - byte, tensor.end);
  }

  // By a team of a warp or more.
  DEVICE void store(const char* buffer, int member = threadIdx.x, int team = blockDim.x) const {
    const T* const elements = in(buffer);
    const int head = min(-skew() & (kWidth - 1), count), tail = head + ((count - head) & -kWidth);
#pragma unroll 1
    for (int i = head + member * kWidth; i < tail; i += team * kWidth) {
      store_chunk(start + i, Pack<T, kWidth>::load(elements + i));
    }
    if (const int i = member < head ? member : member - head + tail; i < count) {
      start[i] = elements[i];
    }
  }
};

// Which of a thread's kCount elements exist.
template <int kCount>
class Present {
 public:
  // Those from `begin` up to `end`, which may be out of bounds.
  DEVICE Present(int begin, int end) : bits_(below(end) & ~below(begin)) {}

  DEVICE auto operator[](int i) const { return bits_ & Bits{1} << i; }

  DEVICE Present only_if(bool condition) const { return Present(condition ? bits_ : 0); }

  // From global memory, `bytes` apart. It only starts the loads, and the others read as zero.
  template <typename T>
  DEVICE void load(T* first, uint32_t bytes, Element<T> (&elements)[kCount]) const {
    UNROLL for (int i = 0; i < kCount; ++i) elements[i].load(stepped(first, bytes, i), (*this)[i]);
  }

  template <typename T>
  DEVICE void store(T* first, uint32_t bytes, const float (&values)[kCount]) const {
    UNROLL for (int i = 0; i < kCount; ++i) {
      const T value = narrow<T>(values[i]);
      if ((*this)[i]) *stepped(first, bytes, i) = value;
    }
  }

  // From shared memory. The other values must be zero, so a loop need clear them only once.
  template <typename T>
  DEVICE void read(const T* first, float (&values)[kCount], int step = 1) const {
    const Present exists = unhoisted();
    const uint32_t address = shared_address(first);
    UNROLL for (int i = 0; i < kCount; ++i) {
      if constexpr (sizeof(T) == 2) {
        // In the value's own register. The compiler would pass all through a few, and so wait.
        uint32_t bits = __float_as_uint(values[i]);
        if (exists[i]) {
          asm volatile("ld.shared.u16 %0, [%1];"
                       : "=r"(bits)
                       : "r"(address + i * step * 2)
                       : "memory");
        }
        values[i] = widen(T{uint16_t(bits)});
      } else if (exists[i]) {
        values[i] = first[i * step];
      }
    }
  }

  template <typename T>
  DEVICE void write(T* first, const float (&values)[kCount], int step = 1) const {
    const Present exists = unhoisted();
    UNROLL for (int i = 0; i < kCount; ++i, first += step) {
      const T value = narrow<T>(values[i]);
      if (exists[i]) *first = value;
    }
  }

 private:
  using Bits = std::conditional_t<(kCount < 32), uint32_t, uint64_t>;
  DEVICE explicit Present(Bits bits) : bits_(bits) {}

  // One instruction turns eight bits into predicates. In a loop, the compiler would rather keep a
  // register for each bit.
  DEVICE Present unhoisted() const {
    Bits bits = bits_;
    if constexpr (sizeof bits == 4) asm volatile("" : "+r"(bits));
    if constexpr (sizeof bits == 8) asm volatile("" : "+l"(bits));
    return Present(bits);
  }

  DEVICE static Bits below(int i) { return (Bits{1} << min(max(i, 0), kCount)) - 1; }

  Bits bits_;
};

}  // namespace torch_ext
