// Staging for channels-last tensors: a block streams down one column tile of the mosaic.
#pragma once

#include "common/pipeline.cuh"
#include "depthwise/plan.h"

namespace torch_ext::depthwise {

// Neighbouring blocks take neighbouring channels, so that they share cache lines while these last.
struct MosaicBlock {
  int first_channel, first_column, partial;
  Share<int> rows;

  DEVICE MosaicBlock(const Plan& plan, int tile_columns)
      : first_channel(blockIdx.x % plan.channel_groups * plan.channels),
        first_column(blockIdx.x / plan.channel_groups % plan.mosaic.column_tiles * tile_columns),
        partial(blockIdx.x / plan.channel_groups),
        rows(plan.mosaic.rows, plan.slots, partial / plan.mosaic.column_tiles) {}
};

// A row or column of the mosaic, as an image and an index in it.
struct MosaicIndex {
  int image, index;

  DEVICE MosaicIndex(int coordinate, int period)
      : image(max(coordinate, 0) / period), index(coordinate - image * period) {}

  DEVICE bool is_inside(int images, int size) const {
    return image < images && unsigned(index) < unsigned(size);
  }
};

// The `pixel`th column of a tensor that a block's tile touches.
DEVICE MosaicIndex column_of(const Plan& plan, const Placement& at, const MosaicBlock& block,
                             int pixel) {
  return {at.scale * block.first_column - at.lead_w + pixel, at.scale * plan.mosaic.period_w};
}

// That column's element offset from the start of a mosaic row, or -1 in the padding.
DEVICE int column_offset(const View& view, const Plan& plan, const Placement& at,
                         const MosaicBlock& block, int pixel) {
  const MosaicIndex column = column_of(plan, at, block, pixel);
  if (!column.is_inside(plan.mosaic.across, at.width)) return -1;
  return column.image * int(view.n) + column.index * int(view.w);
}

// Steps down the rows of one tensor. It is the same in all threads of a block.
template <typename T>
class RowCursor {
 public:
  DEVICE RowCursor(const View& view, const Plan& plan, const Placement& at,
                   const MosaicBlock& block)
      : view_(view),
        plan_(plan),
        at_(at),
        row_(at.scale * block.rows.begin - at.lead_h, at.scale * plan.mosaic.period_h),
        start_(view.at<T>(int64_t(row_.image) * plan.mosaic.across, block.first_channel,
                          row_.index)) {}

  DEVICE bool is_inside() const { return row_.is_inside(plan_.mosaic.down, at_.height); }
  DEVICE T* start() const { return start_; }

  DEVICE void advance() {
    start_ += view_.h;
    if (++row_.index < at_.scale * plan_.mosaic.period_h) return;
    start_ += plan_.mosaic.across * view_.n - row_.index * view_.h;
    row_.index = 0, ++row_.image;
  }

 private:
  const View& view_;
  const Plan& plan_;
  const Placement& at_;
  MosaicIndex row_;
  T* start_;
};

// Copies row after row of a tile to shared memory as [pixel][kChannels], with zeros for padding.
// Each thread moves up to kChunks fixed 16-byte chunks of a row.
template <typename T, int kChannels, int kChunks>
class RowLoader {
 public:
  static constexpr int kPixelBytes = kChannels * sizeof(T);

  DEVICE RowLoader(const Problem& p, const View& view, const Plan& plan, const Placement& at,
                   const MosaicBlock& block, int pixels)
      : cursor_(view, plan, at, block), row_bytes_(pixels * kPixelBytes), aligned_(plan.mosaic.aligned) {
    const int channel = threadIdx.x * 16 % kPixelBytes / sizeof(T);
    words_ = (p.channels - block.first_channel - channel) * int(sizeof(T)) / 4;
    UNROLL for (int i = 0; i < kChunks; ++i) {
      const int offset = column_offset(view, plan, at, block, place(i) / kPixelBytes);
      offsets_[i] = offset < 0 || words_ <= 0 ? -1 : offset + channel;
    }
  }

  DEVICE int row_bytes() const { return row_bytes_; }

  // Unless `wanted`, the row reads as padding.
  DEVICE void load_next(char* shared, bool wanted = true) {
    const bool inside = wanted && cursor_.is_inside();
    const auto for_each_chunk = [&](auto copy) {
      UNROLL for (int i = 0; i < kChunks; ++i) {
        if (i == kChunks - 1 && place(i) >= row_bytes_) break;
        copy(shared + place(i), reinterpret_cast<const char*>(cursor_.start() + offsets_[i]),
             inside && offsets_[i] >= 0);
      }
    };
    if (aligned_) {
      for_each_chunk([](char* to, const char* from, bool present) {
        copy_async<16>(to, from, present);
      });
    } else {
      for_each_chunk([&](char* to, const char* from, bool present) {
        UNROLL for (int word = 0; word < 4; ++word) {
          copy_async<4>(to + 4 * word, from + 4 * word, present && word < words_);
        }
      });
    }
    cursor_.advance();
  }

 private:
  DEVICE static int place(int chunk) { return (threadIdx.x + chunk * blockDim.x) * 16; }

  RowCursor<T> cursor_;
  const int row_bytes_;
  const bool aligned_;
  int words_, offsets_[kChunks];
};

}  // namespace torch_ext::depthwise
