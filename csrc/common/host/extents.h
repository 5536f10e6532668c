// Where a tensor's elements lie, worked out from sizes and strides that something else owns.
#pragma once

#include <cstdint>
#include <span>

namespace torch_ext {

struct Extents {
  std::span<const int64_t> sizes, strides;

  int64_t numel() const {
    int64_t count = 1;
    for (int64_t size : sizes) count *= size;
    return count;
  }

  // Elements from the first to the last.
  int64_t span() const {
    int64_t last = 0;
    for (size_t d = 0; d < sizes.size(); ++d) {
      if (sizes[d] == 0) return 0;
      last += (sizes[d] - 1) * strides[d];
    }
    return last + 1;
  }

  // Whether the elements fill one block of memory, in any order of dimensions.
  bool is_dense() const {
    const int64_t count = numel();
    for (int64_t covered = 1; covered < count;) {
      size_t d = 0;
      while (d < sizes.size() && (sizes[d] == 1 || strides[d] != covered)) ++d;
      if (d == sizes.size()) return false;
      covered *= sizes[d];
    }
    return true;
  }

  // Whether both hold their elements in the same order and spacing.
  bool has_strides_of(const Extents& other) const {
    for (size_t d = 0; d < sizes.size(); ++d) {
      if (sizes[d] > 1 && strides[d] != other.strides[d]) return false;
    }
    return true;
  }
};

}  // namespace torch_ext
