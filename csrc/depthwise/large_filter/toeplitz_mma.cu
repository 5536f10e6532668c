// Large filters on tensor cores, in either layout.
//
// A block keeps a few channels and takes tiles of their images in turn. It stages each as planes in
// shared memory, with the padding in place. A warp multiplies 16 rows of a plane by a row of the
// filter, written as a Toeplitz matrix kBlocks 8x8 blocks high, which gives that row's share of
// 16x16 results. For the weight gradient it multiplies the same rows, transposed, by the output
// gradient, and each tap's gradient is the sum of one diagonal.
#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"
#include "depthwise/definition.cuh"
#include "depthwise/kernels.h"
#include "depthwise/large_filter/tiling.h"

namespace torch_ext::depthwise {
namespace {

// What a block has staged: planes of some images and channels, and where their first element lies.
struct Stack {
  int image, images, channel, channels, top, left;
};

// The part of a rectangle in each plane of a stack that a tensor has.
template <typename T>
class Patch {
 public:
  DEVICE Patch(const View& view, const Stack& at, int rows, int columns, int height, int width)
      : view_(view),
        at_(at),
        first_row_(max(-at.top, 0)),
        first_column_(max(-at.left, 0)),
        rows_(min(rows, height - at.top) - first_row_),
        columns_(min(columns, width - at.left) - first_column_) {}

  DEVICE void load(T* planes, int plane, int pitch) const {
    constexpr int kTogether = 16;
    for_each_line(plane, pitch, [&](const Line& line) {
#pragma unroll 1
      for (int first = 0; first < line.count; first += kTogether) {
        const T* const from = stepped(line.start, line.step, first);
        T values[kTogether];
        UNROLL for (int i = 0; i < kTogether; ++i) {
          if (i < line.count - first) values[i] = *stepped(from, line.step, i);
        }
        T* to = planes + line.offset + first * line.skip;
        UNROLL for (int i = 0; i < kTogether; ++i, to += line.skip) {
          if (i < line.count - first) *to = values[i];
        }
      }
    });
  }

  DEVICE void store(const T* planes, int plane, int pitch) const {
    for_each_line(plane, pitch, [&](const Line& line) {
#pragma unroll 4
      for (int i = 0; i < line.count; ++i) {
        *stepped(line.start, line.step, i) = planes[line.offset + i * line.skip];
      }
    });
  }

  // Zero times infinity is NaN, so its zeros can spoil results whose windows are finite. This
  // computes any stored NaN again by the direct formula.
  DEVICE void mend(const Problem& p) const {
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < at_.images * at_.channels * rows_ * columns_; i += blockDim.x) {
      const int line = small_quotient(i, columns_), plane = small_quotient(line, rows_);
      const int image = small_quotient(plane, at_.channels);
      (p.backward ? mend_target<T, true>
                  : mend_target<T, false>)(p, at_.image + image,
                                           at_.channel + plane - image * at_.channels,
                                           at_.top + line - plane * rows_,
                                           at_.left + i - line * columns_);
    }
  }

 private:
  struct Line {
    T* start;
    uint32_t step;     // in the tensor, in bytes
    int offset, skip;  // in the planes
    int count;
  };

  // Neighbouring threads take elements that are neighbours in memory, and each goes along a line
  // across that direction. Lines are cut into pieces where there are threads to spare.
  template <typename Body>
  DEVICE void for_each_line(int plane, int pitch, Body body) const {
    if (rows_ <= 0 || columns_ <= 0) return;
    const bool goes_down = view_.w <= view_.h, along_channels = view_.c == 1;
    const int beside = goes_down ? columns_ : rows_, length = goes_down ? rows_ : columns_;
    const int lines = beside * at_.channels * at_.images,
              pieces = max(small_quotient(blockDim.x, lines), 1);
    const int each = small_quotient(length + pieces - 1, pieces);
#pragma unroll 1
    for (int index = threadIdx.x; index < lines * pieces; index += blockDim.x) {
      int rest = index;
      const auto take = [&](int size) {
        const int before = rest;
        rest = small_quotient(rest, size);
        return before - rest * size;
      };
      const int inner = take(along_channels ? at_.channels : beside);
      const int outer = take(along_channels ? beside : at_.channels);
      const int image = take(at_.images), first = rest * each;
      const int channel = along_channels ? inner : outer, position = along_channels ? outer : inner;
      const int row = first_row_ + (goes_down ? first : position);
      const int column = first_column_ + (goes_down ? position : first);
      body(Line{
          view_.at<T>(at_.image + image, at_.channel + channel, at_.top + row, at_.left + column),
          uint32_t((goes_down ? view_.h : view_.w) * sizeof(T)),
          (image * at_.channels + channel) * plane + row * pitch + column, goes_down ? pitch : 1,
          min(each, length - first)});
    }
  }

  const View& view_;
  const Stack at_;
  const int first_row_, first_column_, rows_, columns_;
};

// A block's planes: the sources with their halo, and the tile's own positions.
template <typename T>
class Tiles {
 public:
  T *const sources, *const own;
  const int first_channel, channels, split, own_pitch;

  DEVICE Tiles(const Problem& p, const ToeplitzTiling& tiling)
      : sources(reinterpret_cast<T*>(shared_memory())),
        own(sources + tiling.planes() * tiling.source_plane),
        first_channel(blockIdx.x % ceil_div(p.channels, tiling.channels) * tiling.channels),
        channels(min(tiling.channels, p.channels - first_channel)),
        split(blockIdx.x / ceil_div(p.channels, tiling.channels)),
        own_pitch(tiling.columns + 8),
        p_(p),
        tiling_(tiling) {}

  DEVICE T* end() const { return own + tiling_.planes() * tiling_.own_plane; }

  // Stages each tile's sources, and calls `body(its patch of `owned`, images, rows, columns)`.
  template <typename Body>
  DEVICE void for_each(const View& source, const View& owned, bool reversed, Body body) const {
    const Slide h(p_.h, reversed), w(p_.w, reversed);
    const Share<int> share(p_.batch * tiling_.tiles.value, tiling_.splits, split);
#pragma unroll 1
    for (int index = share.begin; index < share.end; index += tiling_.images) {
      const int image = tiling_.tiles.quotient(index), tile = index - image * tiling_.tiles.value;
      const int down = tiling_.across.quotient(tile), top = down * tiling_.rows;
      const int left = (tile - down * tiling_.across.value) * tiling_.columns;
      const int images = min(tiling_.images, share.end - index);

      // The padding stays in place from one whole image to the next.
      __syncthreads();
      if (index == share.begin || tiling_.tiles.value > 1) {
        uint4* const last = reinterpret_cast<uint4*>(end());
        for (uint4* chunk = reinterpret_cast<uint4*>(sources) + threadIdx.x; chunk < last;
             chunk += blockDim.x)
          *chunk = {};
        __syncthreads();
      }
      if (source) {
        Patch<T>(source, {image, images, first_channel, channels, top - h.lead, left - w.lead},
                 tiling_.rows + p_.h.reach() - 1, tiling_.columns + p_.w.reach() - 1, h.sources,
                 w.sources)
            .load(sources, tiling_.source_plane, tiling_.source_pitch);
      }
      body(Patch<T>(owned, {image, images, first_channel, channels, top, left}, tiling_.rows,
                    tiling_.columns, h.targets, w.targets),
           images, min(tiling_.rows, h.targets - top), min(tiling_.columns, w.targets - left));
    }
  }

 private:
  const Problem& p_;
  const ToeplitzTiling& tiling_;
};

// The row that this lane names when four matrices cover 16x16 elements, down and then across.
DEVICE int lane_offset(int pitch) { return threadIdx.x % 16 * pitch + threadIdx.x / 16 % 2 * 8; }

// The output, or with the filter reversed the input gradient.
template <typename T, int kBlocks>
__global__ void __launch_bounds__(256, 3)
    convolve(const __grid_constant__ Problem p, const __grid_constant__ ToeplitzTiling tiling) {
  const Tiles<T> tiles(p, tiling);
  const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;

  // Entry e of a filter row holds its taps at e - 7 and e - 6, which is one register of a band.
  constexpr int kEntries = 8 * kBlocks + 8;
  uint32_t* const pairs = reinterpret_cast<uint32_t*>(tiles.end());
  for (int i = threadIdx.x; i < tiles.channels * p.h.filter * kEntries; i += blockDim.x) {
    pairs[i] = 0;
  }
  __syncthreads();
#pragma unroll 4
  for (int i = threadIdx.x; i < tiles.channels * p.taps(); i += blockDim.x) {
    const int line = small_quotient(i, p.w.filter), s = i - line * p.w.filter;
    const int channel = small_quotient(line, p.h.filter), r = line - channel * p.h.filter;
    const T weight = narrow<T>(weight_at<T>(p, tiles.first_channel + channel,
                                            p.backward ? p.h.filter - 1 - r : r,
                                            p.backward ? p.w.filter - 1 - s : s));
    T* const entry = reinterpret_cast<T*>(pairs + line * kEntries + s * p.w.dilation + 7);
    entry[0] = entry[-1] = weight;
  }

  tiles.for_each(
      p.source(), p.target(), p.backward,
      [&](const Patch<T>& patch, int images, int rows, int columns) {
        __syncthreads();
        const int down = ceil_div(rows, 16), across = ceil_div(columns, 16);
        float probe = 0;
#pragma unroll 1
        for (int unit = warp_index(); unit < images * tiles.channels * down * across;
             unit += blockDim.x / kWarp) {
          const int strip = small_quotient(unit, across), plane = small_quotient(strip, down);
          const int top = (strip - plane * down) * 16, left = (unit - strip * across) * 16;
          const int channel = plane - small_quotient(plane, tiles.channels) * tiles.channels;
          const float bias = p.backward ? 0 : bias_at<T>(p, tiles.first_channel + channel);
          const T* row = tiles.sources + plane * tiling.source_plane + top * tiling.source_pitch +
                         left + lane_offset(tiling.source_pitch);
          const uint32_t* filter = pairs + channel * p.h.filter * kEntries + 7 + 2 * t - g;
          float sums[2][4] = {};
#pragma unroll 2
          for (int r = 0; r < p.h.filter;
               ++r, row += p.h.dilation * tiling.source_pitch, filter += kEntries) {
            uint32_t band[kBlocks + 3] = {};  // with zeros before and after
            UNROLL for (int b = 0; b < kBlocks; ++b) band[b + 1] = filter[8 * b];
            UNROLL for (int b = 0; b <= kBlocks; b += 2) {
              uint32_t values[4];
              load_matrices<false>(values, row + 8 * b);
              if (b < kBlocks) mma<T>(sums[0], values, {band[b + 1], band[b + 2]}, sums[0]);
              mma<T>(sums[1], values, {band[b], band[b + 1]}, sums[1]);
            }
          }
          T* const results =
              tiles.own + plane * tiling.own_plane + (top + g) * tiles.own_pitch + left + 2 * t;
          float values[8];
          UNROLL for (int i = 0; i < 8; ++i) values[i] = sums[i / 4][i % 4] + bias;
          probe = fmaf(values[0] + values[2] + values[4] + values[6], 0, probe);
          if (!p.backward && p.activation) activate<float>(p.activation, values);
          UNROLL for (int i = 0; i < 4; ++i) {
            Pack<T, 2>::from(values + 2 * i)
                .store(results + i % 2 * 8 * tiles.own_pitch + i / 2 * 8);
          }
        }
        const bool is_spoilt = __syncthreads_or(isnan(probe));
        patch.store(tiles.own, tiling.own_plane, tiles.own_pitch);
        if (is_spoilt) patch.mend(p);
      });
}

// The parameter gradients. A warp has some rows of one channel's filter.
template <typename T, int kBlocks>
__global__ void __launch_bounds__(kToeplitzMostWarps* kWarp)
    correlate(const __grid_constant__ Problem p, const __grid_constant__ ToeplitzTiling tiling) {
  constexpr int kRows = toeplitz_filter_rows(kBlocks), kHalves = ceil_div(kBlocks, 2);
  const Tiles<T> tiles(p, tiling);
  const int lane = threadIdx.x % kWarp, channel = warp_index() / tiling.row_groups;
  const Share<int> filter_rows(p.h.filter, tiling.row_groups, warp_index() % tiling.row_groups);
  const int count = p.grad_weight ? filter_rows.size() : 0;
  const uint32_t ones = narrow_pair<T>(1, 1);

  float products[kRows][kHalves][4] = {}, column_sums[4] = {};
  tiles.for_each(
      p.grad_weight ? p.input : View{}, p.grad_output, false,
      [&](const Patch<T>& patch, int images, int rows, int columns) {
        patch.load(tiles.own, tiling.own_plane, tiles.own_pitch);
        __syncthreads();
#pragma unroll 1
        for (int strip = 0, down = ceil_div(rows, 16);
             strip < images * down && channel < tiles.channels; ++strip) {
          const int image = small_quotient(strip, down), top = (strip - image * down) * 16;
          const int plane = image * tiles.channels + channel;
#pragma unroll 1
          for (int left = 0; left < columns; left += 16) {
            uint32_t dy[4];
            load_matrices<true>(dy, tiles.own + plane * tiling.own_plane + top * tiles.own_pitch +
                                        left + lane_offset(tiles.own_pitch));
            if (p.grad_bias && filter_rows.begin == 0) {
              mma<T>(column_sums, {ones, ones, ones, ones}, {dy[0], dy[1]}, column_sums);
              mma<T>(column_sums, {ones, ones, ones, ones}, {dy[2], dy[3]}, column_sums);
            }
            const T* row = tiles.sources + plane * tiling.source_plane + left +
                           lane_offset(tiling.source_pitch) +
                           (top + filter_rows.begin * p.h.dilation) * tiling.source_pitch;
            UNROLL for (int r = 0; r < kRows; ++r, row += p.h.dilation * tiling.source_pitch) {
              if (r >= count) break;
              // The upper and lower half of one block, then of the next.
              uint32_t x[kHalves + 1][4] = {};
              UNROLL for (int b = 0; b <= kBlocks; b += 2) {
                load_matrices<true>(x[b / 2], row + 8 * b);
              }
              UNROLL for (int i = 0; i < kHalves; ++i) {
                mma<T>(products[r][i], {x[i][0], x[i][2], x[i][1], x[i][3]}, {dy[0], dy[1]},
                       products[r][i]);
                mma<T>(products[r][i], {x[i][2], x[i + 1][0], x[i][3], x[i + 1][1]}, {dy[2], dy[3]},
                       products[r][i]);
              }
            }
          }
        }
      });

  __syncthreads();
  if (channel >= tiles.channels) return;
  float* const partial = p.partial_sums<float>(tiles.split, tiles.first_channel + channel);
  float* const parked = reinterpret_cast<float*>(shared_memory()) + warp_index() * kHalves * 128;
  UNROLL for (int r = 0; r < kRows; ++r) {
    if (r >= filter_rows.size()) break;
    UNROLL for (int i = 0; i < 2 * kHalves; ++i) {
      Pack<float, 2>::from(products[r][i / 2] + i % 2 * 2).store(parked + i * 64 + 2 * lane);
    }
    __syncwarp();
    for (int s = lane; s < p.w.filter; s += kWarp) {
      float sum = 0;
      UNROLL for (int column = 0; column < 8; ++column) {
        sum += parked[(s * p.w.dilation + column) * 8 + column];
      }
      partial[(filter_rows.begin + r) * p.w.filter + s] = sum;
    }
    __syncwarp();
  }
  const float bias = warp_sum(column_sums[0] + column_sums[1], 1, 4);
  if (lane == 0 && filter_rows.begin == 0) partial[p.taps()] = bias;
}

}  // namespace

void run_toeplitz_mma(const Problem& p, const Plan& chosen, const Device& device) {
  const auto& plan = chosen.as<ToeplitzPlan>();
  const auto grid = [&](const ToeplitzTiling& tiling) {
    return Grid{int64_t(ceil_div(p.channels, tiling.channels)) * tiling.splits, tiling.threads,
                tiling.shared_bytes};
  };
  const auto& [sliding, correlating] = plan.toeplitz;
  dispatch_dtype<2, 2>(p.dtype, [&]<typename T>(T) {
    dispatch_value<2, 3, 4, 5, 8>(toeplitz_blocks(p.w.reach()), [&]<typename Blocks>(Blocks) {
      if (p.target()) launch<convolve<T, Blocks::value>>(device, grid(sliding), p, sliding);
      if (!p.needs_parameter_gradients()) return;
      launch<correlate<T, Blocks::value>>(device, grid(correlating), p, correlating);
    });
  });
}

}  // namespace torch_ext::depthwise
