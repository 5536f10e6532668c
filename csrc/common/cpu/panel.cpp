// Moves pixels between tensors and panels. All kernels share this one copy of the transposes.
#include "common/cpu/panel.h"

namespace torch_ext {

template <typename T>
void Panel<T>::read(const Slab<T>& slab) {
  const Interval rows = rows_.clipped(slab.height), columns = columns_.clipped(slab.width);
  const std::array shape{int64_t(layers_), rows_.begin - rows.begin, rows.size(), rows_.size()};
  if (std::exchange(padded_for_, shape) != shape) {
    std::fill_n(pixels_.begin(), layers_ * layer_pitch_, V{});
  }
  transfer<false>(slab, rows, columns);
}

template <typename T>
void Panel<T>::write(const Slab<T>& slab) {
  transfer<true>(slab, rows_, columns_);
}

template <typename T>
template <bool kWrites>
void Panel<T>::transfer(Slab<T> slab, Interval rows, Interval columns) {
  if (rows.size() == 0 || columns.size() == 0) return;
  slab.data += rows.begin * slab.row_stride + columns.begin * slab.column_stride;
  const int whole = slab.lane_stride == 1 ? slab.lanes / kSquare : 0;
  const int64_t layer_pitch = layer_pitch_, width = columns.size();

  // Channels-last memory is visited in order, a pixel of all layers at a time.
  for (int64_t row = 0; whole > 0 && row < rows.size(); ++row) {
    T* elements = slab.data + row * slab.row_stride;
    V* pixel = at(0, rows.begin + row, columns.begin);
    for (int64_t i = 0; i < width; ++i, elements += slab.column_stride, ++pixel) {
      for (int layer = 0; layer < whole; ++layer) {
        T* const vector = elements + layer * kSquare;
        __builtin_prefetch(vector + slab.lanes, kWrites, 2);  // for the next slab
        kWrites ? store(vector, pixel[layer * layer_pitch])
                : void(pixel[layer * layer_pitch] = load(vector));
      }
    }
  }
  for (int layer = whole; layer < layers_; ++layer) {
    Slab<T> one = slab;
    one.data += layer * kSquare * slab.lane_stride;
    one.lanes = std::min(kSquare, slab.lanes - layer * kSquare);
    transfer_layer<kWrites>(one, at(layer, rows.begin, columns.begin), rows.size(), width);
  }
}

template <typename T>
template <bool kWrites>
void Panel<T>::transfer_layer(const Slab<T> slab, V* pixels, int64_t height, int64_t width) {
  const bool transposes = slab.column_stride == 1 && slab.lane_stride != 1;

  // Narrow planes are transposed as one long row.
  if (transposes && slab.row_stride == width && height * width >= kSquare && width < 4 * kSquare) {
    return transpose_run<kWrites, true>(slab, slab.data, pixels, height * width, width);
  }
  for (int64_t row = 0; row < height; ++row) {
    T* elements = slab.data + row * slab.row_stride;
    V* line = pixels + row * pitch();
    if (transposes && width >= kSquare) {
      transpose_run<kWrites, false>(slab, elements, line, width, width);
      continue;
    }
    for (int64_t i = 0; i < width; ++i, elements += slab.column_stride) {
      kWrites ? store(elements, line[i], slab.lanes, slab.lane_stride)
              : void(line[i] = load(elements, slab.lanes, slab.lane_stride));
    }
  }
}

// Moves `length` adjacent elements of each channel, a square at a time; the last square overlaps
// the one before it. With kWraps, the run continues over panel rows of `width` pixels.
template <typename T>
template <bool kWrites, bool kWraps>
INLINE void Panel<T>::transpose_run(const Slab<T>& slab, T* elements, V* pixels, int64_t length,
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

template class Panel<Half>;
template class Panel<BFloat16>;
template class Panel<float>;
template class Panel<double>;

}  // namespace torch_ext
