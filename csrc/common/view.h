// What a kernel knows of a tensor.
#pragma once

#include "common/dtype.h"

namespace torch_ext {

// An address and element strides in NCHW order. A null address means that the tensor is absent.
struct View {
  void* data = nullptr;
  DType dtype = DType::float32;
  int64_t n = 0, c = 0, h = 0, w = 0;
  const void* end = nullptr;  // just past the last element, where that is known

  HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  HOST_DEVICE int64_t offset(int64_t image, int64_t channel, int64_t row, int64_t column) const {
    return image * n + channel * c + row * h + column * w;
  }

  // One row of a matrix, as a vector.
  View row(int index) const {
    return {static_cast<char*>(data) + index * n * size_of(dtype), dtype, c};
  }

  template <typename T>
  HOST_DEVICE T* at(int64_t image, int64_t channel, int64_t row = 0, int64_t column = 0) const {
    return static_cast<T*>(data) + offset(image, channel, row, column);
  }
};

// A number that the host knows, or else one that a tensor holds when the kernel runs.
struct Number {
  double value = 0;
  void* address = nullptr;
  DType dtype{};
};

inline bool is_aligned(const void* address, int bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

}  // namespace torch_ext
