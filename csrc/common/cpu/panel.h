// Staging for the CPU kernels. A panel is a rectangle of pixels with its padding in place, in
// layers of one vector of channels. Whatever a tensor's layout and dtype, the arithmetic sees only
// panels.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "common/cpu/simd.h"

namespace torch_ext {

struct Interval {
  int64_t begin, end;

  int64_t size() const { return std::max<int64_t>(end - begin, 0); }
  Interval clipped(int64_t limit) const {
    return {std::max<int64_t>(begin, 0), std::min(end, limit)};
  }
};

// Some channels of one image.
template <typename T>
struct Slab {
  T* data;
  int lanes;
  int64_t height, width;
  int64_t lane_stride, row_stride, column_stride;
};

template <typename T>
class Panel {
 public:
  using V = Vec<T>;

  void cover(int layers, Interval rows, Interval columns) {
    layers_ = layers, rows_ = rows, columns_ = columns;
    layer_pitch_ = round_up(rows.size() * pitch(), 4) + 2;  // keeps layers in different cache sets
    pixels_.resize(std::max<size_t>(pixels_.size(), layers * layer_pitch_));
  }

  int64_t pitch() const { return columns_.size(); }
  int64_t layer_pitch() const { return layer_pitch_; }
  V* at(int layer, int64_t row, int64_t column) {
    return pixels_.data() + layer * layer_pitch_ + (row - rows_.begin) * pitch() +
           (column - columns_.begin);
  }

  // A panel reads slabs of one size, always under the same columns.
  void read(const Slab<T>& slab);
  void write(const Slab<T>& slab);

 private:
  static constexpr int kSquare = kLanes<T>;

  template <bool kWrites>
  void transfer(Slab<T> slab, Interval rows, Interval columns);
  template <bool kWrites>
  void transfer_layer(Slab<T> slab, V* pixels, int64_t height, int64_t width);
  template <bool kWrites, bool kWraps>
  void transpose_run(const Slab<T>& slab, T* elements, V* pixels, int64_t length, int64_t width);

  int layers_ = 0;
  int64_t layer_pitch_ = 0;
  Interval rows_{}, columns_{};
  std::array<int64_t, 4> padded_for_{};  // the zeros stay in place while this does not change
  std::vector<V> pixels_;
};

}  // namespace torch_ext
