// Finding one's way in the mosaic, the picture that a channels-last batch is laid out as. A block
// streams down one column tile of it.
#pragma once

#include "depthwise/nhwc/chunks.cuh"

namespace torch_ext::depthwise {

// Neighbouring blocks take neighbouring channels, so that they share cache lines while these last.
struct MosaicBlock {
  int first_channel, first_column, partial;
  Share<int> rows;

  DEVICE MosaicBlock(const NhwcPlan& plan, int tile_columns)
      : first_channel(blockIdx.x % plan.channel_groups * plan.channels),
        first_column(blockIdx.x / plan.channel_groups % plan.mosaic.column_tiles * tile_columns),
        partial(blockIdx.x / plan.channel_groups),
        rows(plan.mosaic.rows, plan.splits, partial / plan.mosaic.column_tiles) {}
};

// A row or column of a tensor in the mosaic, as an image and an index in it.
struct MosaicIndex {
  int image, index;

  DEVICE MosaicIndex(int coordinate, int scale, const Divisor& period)
      : image(period.quotient(max(coordinate, 0) >> (scale - 1))),  // the scale is 1 or 2
        index(coordinate - image * scale * period.value) {}

  DEVICE bool is_inside(int images, int size) const {
    return image < images && unsigned(index) < unsigned(size);
  }
};

// The `count`th row and column of a tensor that a block touches.
DEVICE MosaicIndex row_of(const NhwcPlan& plan, const Placement& at, const MosaicBlock& block,
                          int count) {
  return {at.scale * block.rows.begin - at.lead_h + count, at.scale, plan.mosaic.period_h};
}

DEVICE MosaicIndex column_of(const NhwcPlan& plan, const Placement& at, const MosaicBlock& block,
                             int count) {
  return {at.scale * block.first_column - at.lead_w + count, at.scale, plan.mosaic.period_w};
}

template <typename T>
DEVICE T* row_start(const View& view, const NhwcPlan& plan, const MosaicIndex& row) {
  // The plan has made sure that these strides fit 32 bits.
  return static_cast<T*>(view.data) + int64_t(row.image * plan.mosaic.across) * int(view.n) +
         int64_t(row.index) * int(view.h);
}

// Elements from the start of a row to a channel of a column, or -1 where there is none.
DEVICE int offset_in_row(const Problem& p, const View& view, const NhwcPlan& plan,
                         const Placement& at, const MosaicIndex& column, int channel) {
  if (channel >= p.channels || !column.is_inside(plan.mosaic.across, at.width)) return -1;
  return column.image * int(view.n) + column.index * int(view.w) + channel;
}

}  // namespace torch_ext::depthwise
