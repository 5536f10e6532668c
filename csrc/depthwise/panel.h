// Staging for the CPU kernels. A panel is a rectangle of pixels, each one vector of channels, with
// its padding in place. Whatever a tensor's layout and dtype, the arithmetic sees only panels.
#pragma once

#include <algorithm>
#include <vector>

#include "common/simd.h"

namespace torch_ext::depthwise {

struct Interval {
  int64_t begin, end;

  int64_t size() const { return std::max<int64_t>(end - begin, 0); }
  Interval clipped(int64_t limit) const {
    return {std::max<int64_t>(begin, 0), std::min(end, limit)};
  }
};

// Up to one vector of channels of one image.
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

  void cover(Interval rows, Interval columns) {
    rows_ = rows, columns_ = columns;
    pixels_.resize(std::max<size_t>(pixels_.size(), rows.size() * pitch()));
  }

  int64_t pitch() const { return columns_.size(); }
  V* at(int64_t row, int64_t column) {
    return pixels_.data() + (row - rows_.begin) * pitch() + (column - columns_.begin);
  }

  void read(const Slab<T>& slab) {
    const Interval rows = rows_.clipped(slab.height), columns = columns_.clipped(slab.width);
    for (int64_t row = rows_.begin; row < rows_.end; ++row) {
      const bool has_pixels = row >= rows.begin && row < rows.end && columns.size() > 0;
      V* const first = at(row, columns_.begin);
      std::fill(first, has_pixels ? at(row, columns.begin) : first + pitch(), V{});
      if (has_pixels) std::fill(at(row, columns.end), first + pitch(), V{});
    }
    transfer<false>(slab, rows, columns);
  }

  void write(const Slab<T>& slab) { transfer<true>(slab, rows_, columns_); }

 private:
  static constexpr int kSquare = kLanes<T>;

  template <bool kWrites>
  void transfer(Slab<T> slab, Interval rows, Interval columns) {
    if (rows.size() == 0 || columns.size() == 0) return;
    T* const corner = slab.data + rows.begin * slab.row_stride + columns.begin * slab.column_stride;
    V* const pixels = at(rows.begin, columns.begin);
    const int64_t width = columns.size(), pitch = this->pitch();
    const bool transposes = slab.column_stride == 1 && slab.lane_stride != 1;

    // Narrow planes are transposed as one long row.
    if (transposes && slab.row_stride == width && rows.size() * width >= kSquare &&
        width < 4 * kSquare) {
      return transpose_run<kWrites, true>(slab, corner, pixels, rows.size() * width, width);
    }
    for (int64_t row = 0; row < rows.size(); ++row) {
      T* elements = corner + row * slab.row_stride;
      V* line = pixels + row * pitch;
      if (transposes && width >= kSquare) {
        transpose_run<kWrites, false>(slab, elements, line, width, width);
      } else if (slab.lane_stride == 1 && slab.lanes == kSquare) {
        for (int64_t i = 0; i < width; ++i, elements += slab.column_stride) {
          __builtin_prefetch(elements + 64 / sizeof(T), kWrites, 2);  // for a later slab
          kWrites ? store(elements, line[i]) : void(line[i] = load(elements));
        }
      } else {
        for (int64_t i = 0; i < width; ++i, elements += slab.column_stride) {
          kWrites ? store(elements, line[i], slab.lanes, slab.lane_stride)
                  : void(line[i] = load(elements, slab.lanes, slab.lane_stride));
        }
      }
    }
  }

  // Moves `length` adjacent elements of each channel, a square at a time; the last square overlaps
  // the one before it. With kWraps, the run continues over panel rows of `width` pixels.
  template <bool kWrites, bool kWraps>
  INLINE void transpose_run(const Slab<T>& slab, T* elements, V* pixels, int64_t length,
                            int64_t width) {
    const int64_t gap = pitch() - width;
    for (int64_t next = 0; next < length; next += kSquare) {
      const int64_t first = std::min(next, length - kSquare);
      int64_t column = kWraps ? uint32_t(first) % uint32_t(width) : first;
      V* pixel = pixels + first + (kWraps ? uint32_t(first) / uint32_t(width) * gap : 0);
      V square[kSquare];
      const auto for_each_pixel = [&](auto move) {
        UNROLL for (int i = 0; i < kSquare; ++i) {
          move(square[i], *pixel++);
          if (kWraps && ++column == width) column = 0, pixel += gap;
        }
      };
      if constexpr (kWrites) {
        for_each_pixel([](V& held, const V& pixel) { held = pixel; });
        transpose(square);
        UNROLL for (int lane = 0; lane < kSquare; ++lane) {
          if (lane < slab.lanes) store(elements + lane * slab.lane_stride + first, square[lane]);
        }
      } else {
        UNROLL for (int lane = 0; lane < kSquare; ++lane) {
          square[lane] = lane < slab.lanes ? load(elements + lane * slab.lane_stride + first) : V{};
        }
        transpose(square);
        for_each_pixel([](const V& held, V& pixel) { pixel = held; });
      }
    }
  }

  Interval rows_{}, columns_{};
  std::vector<V> pixels_;
};

}  // namespace torch_ext::depthwise
