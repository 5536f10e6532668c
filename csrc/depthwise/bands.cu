// Large filters on tensor cores, in either layout.
//
// A block keeps a few channels and takes tiles of their images in turn. It stages each as planes in
// shared memory, with the padding in place. A warp multiplies 16 rows of a plane by a row of the
// filter, written as a band matrix kBlocks 8x8 blocks high, which gives that row's share of 16x16
// results. For the weight gradient it multiplies the same rows, transposed, by the output gradient,
// and each tap's gradient is the sum of one diagonal.
#include "common/launch.cuh"
#include "common/ptx.cuh"
#include "depthwise/direct.cuh"
#include "depthwise/kernels.h"

namespace torch_ext::depthwise {
namespace {

// The part of a rectangle in a block's planes that a tensor has.
template <typename T>
class Patch {
 public:
  // `top` and `left` are the tensor's coordinates of the planes' first element.
  struct Place {
    int image, channel, top, left;
  };

  DEVICE Patch(const View& view, const Place& at, int channels, int rows, int columns, int height,
               int width)
      : view_(view),
        at_(at),
        channels_(channels),
        first_row_(max(-at.top, 0)),
        first_column_(max(-at.left, 0)),
        rows_(min(rows, height - at.top) - first_row_),
        columns_(min(columns, width - at.left) - first_column_) {}

  DEVICE void load(T* planes, int plane, int pitch) const {
    constexpr int kTogether = 16;
    for_each_line(plane, pitch,
                  [&](const T* from, int64_t step, int offset, int skip, int count, auto) {
#pragma unroll 1
                    for (T* to = planes + offset; count > 0; count -= kTogether) {
                      T values[kTogether];
                      UNROLL for (int i = 0; i < kTogether; ++i, from += step) {
                        if (i < count) values[i] = *from;
                      }
                      UNROLL for (int i = 0; i < kTogether; ++i, to += skip) {
                        if (i < count) *to = values[i];
                      }
                    }
                  });
  }

  // Zero times infinity is NaN, so a band can spoil results whose windows are finite. With `mends`,
  // any NaN is computed again by the direct formula.
  DEVICE void store(const Problem& p, const T* planes, int plane, int pitch, bool mends) const {
    for_each_line(plane, pitch,
                  [&](T* to, int64_t step, int offset, int skip, int count, auto locate) {
#pragma unroll 8
                    for (int i = 0; i < count; ++i) to[i * step] = planes[offset + i * skip];
#pragma unroll 1
                    for (int i = 0; mends && i < count; ++i) {
                      const auto [image, channel, row, column] = locate(i);
                      p.backward ? mend_target<T, true>(p, image, channel, row, column)
                                 : mend_target<T, false>(p, image, channel, row, column);
                    }
                  });
  }

 private:
  // Neighbouring threads take elements that are neighbours in memory, and each goes along a line
  // across that direction.
  template <typename Body>
  DEVICE void for_each_line(int plane, int pitch, Body body) const {
    if (rows_ <= 0 || columns_ <= 0) return;
    const bool goes_down = view_.w <= view_.h;
    const int beside = goes_down ? columns_ : rows_, length = goes_down ? rows_ : columns_;
    const unsigned lines = beside * channels_, pieces = max(blockDim.x / lines, 1u);
    const int each = ceil_div(length, pieces);
#pragma unroll 1
    for (unsigned index = threadIdx.x; index < lines * pieces; index += blockDim.x) {
      const unsigned line = index % lines, inner = view_.c == 1 ? channels_ : beside;
      const int channel = view_.c == 1 ? line % inner : line / inner;
      const int position = view_.c == 1 ? line / inner : line % inner, first = index / lines * each;
      const int row = first_row_ + (goes_down ? first : position);
      const int column = first_column_ + (goes_down ? position : first);
      const auto locate = [&](int i) {
        return Place{at_.image, at_.channel + channel, at_.top + row + goes_down * i,
                     at_.left + column + !goes_down * i};
      };
      body(view_.at<T>(at_.image, at_.channel + channel, at_.top + row, at_.left + column),
           goes_down ? view_.h : view_.w, channel * plane + row * pitch + column,
           goes_down ? pitch : 1, min(each, length - first), locate);
    }
  }

  const View& view_;
  const Place at_;
  const int channels_, first_row_, first_column_, rows_, columns_;
};

// A block's planes: the sources with their halo, and the tile's own positions.
template <typename T>
class Tiles {
 public:
  T *const sources, *const own;
  const int first_channel, channels, slot, own_pitch;

  DEVICE Tiles(const Problem& p, const BandTiling& tiling)
      : sources(reinterpret_cast<T*>(shared_memory())),
        own(sources + tiling.channels * tiling.source_plane),
        first_channel(blockIdx.x % ceil_div(p.channels, tiling.channels) * tiling.channels),
        channels(min(tiling.channels, p.channels - first_channel)),
        slot(blockIdx.x / ceil_div(p.channels, tiling.channels)),
        own_pitch(tiling.columns + 8),
        p_(p),
        tiling_(tiling) {}

  DEVICE T* end() const { return own + tiling_.channels * tiling_.own_plane; }

  // Starts on each tile's sources, and calls `body(the tile's patch of `owned`, rows, columns)`.
  template <typename Body>
  DEVICE void for_each(const View& source, const View& owned, bool reversed, Body body) const {
    const Slide h(p_.h, reversed), w(p_.w, reversed);
    const Share<int> share(p_.batch * tiling_.tiles.value, tiling_.slots, slot);
#pragma unroll 1
    for (int index = share.begin; index < share.end; ++index) {
      const int image = tiling_.tiles.quotient(index), tile = index - image * tiling_.tiles.value;
      const int down = tiling_.across.quotient(tile), top = down * tiling_.rows;
      const int left = (tile - down * tiling_.across.value) * tiling_.columns;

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
        Patch<T>(source, {image, first_channel, top - h.lead, left - w.lead}, channels,
                 tiling_.rows + p_.h.reach() - 1, tiling_.columns + p_.w.reach() - 1, h.sources,
                 w.sources)
            .load(sources, tiling_.source_plane, tiling_.source_pitch);
      }
      body(Patch<T>(owned, {image, first_channel, top, left}, channels, tiling_.rows,
                    tiling_.columns, h.targets, w.targets),
           min(tiling_.rows, h.targets - top), min(tiling_.columns, w.targets - left));
    }
  }

 private:
  const Problem& p_;
  const BandTiling& tiling_;
};

// The row that this lane names when four matrices cover 16x16 elements, down and then across.
DEVICE int lane_offset(int pitch) { return threadIdx.x % 16 * pitch + threadIdx.x / 16 % 2 * 8; }

// The output, or with the filter reversed the input gradient.
template <typename T, int kBlocks>
__global__ void __launch_bounds__(256, 3)
    convolve(const __grid_constant__ Problem p, const __grid_constant__ BandTiling tiling) {
  const Tiles<T> tiles(p, tiling);
  const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;

  // Entry e of a filter row holds its taps at e - 7 and e - 6, which is one register of a band.
  constexpr int kEntries = 8 * kBlocks + 8;
  uint32_t* const pairs = reinterpret_cast<uint32_t*>(tiles.end());
  for (int i = threadIdx.x; i < tiles.channels * p.h.filter * kEntries; i += blockDim.x)
    pairs[i] = 0;
  __syncthreads();
#pragma unroll 4
  for (int i = threadIdx.x; i < tiles.channels * p.taps(); i += blockDim.x) {
    const int line = i / p.w.filter, s = i % p.w.filter, r = line % p.h.filter;
    const T weight = narrow<T>(weight_at<T>(p, tiles.first_channel + line / p.h.filter,
                                            p.backward ? p.h.filter - 1 - r : r,
                                            p.backward ? p.w.filter - 1 - s : s));
    T* const entry = reinterpret_cast<T*>(pairs + line * kEntries + s * p.w.dilation + 7);
    entry[0] = entry[-1] = weight;
  }

  tiles.for_each(
      p.source(), p.target(), p.backward, [&](const Patch<T>& patch, int rows, int columns) {
        __syncthreads();
        const unsigned down = ceil_div(rows, 16), across = ceil_div(columns, 16);
        float probe = 0;
#pragma unroll 1
        for (unsigned unit = warp_index(); unit < tiles.channels * down * across;
             unit += blockDim.x / kWarp) {
          const int channel = unit / (down * across), top = unit / across % down * 16,
                    left = unit % across * 16;
          const float bias = p.backward ? 0 : bias_at<T>(p, tiles.first_channel + channel);
          const T* row = tiles.sources + channel * tiling.source_plane + top * tiling.source_pitch +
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
              tiles.own + channel * tiling.own_plane + (top + g) * tiles.own_pitch + left + 2 * t;
          float values[8];
          UNROLL for (int i = 0; i < 8; ++i) values[i] = sums[i / 4][i % 4] + bias;
          probe = fmaf(values[0] + values[2] + values[4] + values[6], 0, probe);
          if (!p.backward && p.activation) activate<float>(p.activation, values);
          UNROLL for (int i = 0; i < 4; ++i) {
            Pack<T, 2>::from(values + 2 * i)
                .store(results + i % 2 * 8 * tiles.own_pitch + i / 2 * 8);
          }
        }
        patch.store(p, tiles.own, tiling.own_plane, tiles.own_pitch,
                    __syncthreads_or(isnan(probe)));
      });
}

// The parameter gradients. A warp has some rows of one channel's filter.
template <typename T, int kBlocks>
__global__ void __launch_bounds__(kBandMostWarps* kWarp)
    correlate(const __grid_constant__ Problem p, const __grid_constant__ BandTiling tiling) {
  constexpr int kRows = band_filter_rows(kBlocks), kHalves = ceil_div(kBlocks, 2);
  const Tiles<T> tiles(p, tiling);
  const int lane = threadIdx.x % kWarp, channel = warp_index() / tiling.row_groups;
  const Share<int> filter_rows(p.h.filter, tiling.row_groups, warp_index() % tiling.row_groups);
  const int count = p.grad_weight ? filter_rows.size() : 0;
  const uint32_t ones = narrow_pair<T>(1, 1);

  float products[kRows][kHalves][4] = {}, column_sums[4] = {};
  tiles.for_each(
      p.grad_weight ? p.input : View{}, p.grad_output, false,
      [&](const Patch<T>& patch, int rows, int columns) {
        patch.load(tiles.own, tiling.own_plane, tiles.own_pitch);
        __syncthreads();
#pragma unroll 1
        for (int top = 0; top < rows && channel < tiles.channels; top += 16) {
#pragma unroll 1
          for (int left = 0; left < columns; left += 16) {
            uint32_t dy[4];
            load_matrices<true>(dy, tiles.own + channel * tiling.own_plane + top * tiles.own_pitch +
                                        left + lane_offset(tiles.own_pitch));
            if (p.grad_bias && filter_rows.begin == 0) {
              mma<T>(column_sums, {ones, ones, ones, ones}, {dy[0], dy[1]}, column_sums);
              mma<T>(column_sums, {ones, ones, ones, ones}, {dy[2], dy[3]}, column_sums);
            }
            const T* row = tiles.sources + channel * tiling.source_plane + left +
                           lane_offset(tiling.source_pitch) +
                           (top + filter_rows.begin * p.h.dilation) * tiling.source_pitch;
            UNROLL for (int r = 0; r < kRows; ++r, row += p.h.dilation * tiling.source_pitch) {
              if (r >= count) break;
              uint32_t x[kHalves + 1][4] =
                  {};  // the upper and lower half of one block, then of the next
              UNROLL for (int b = 0; b <= kBlocks; b += 2)
                  load_matrices<true>(x[b / 2], row + 8 * b);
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
  float* const partial = p.partial_sums<float>(tiles.slot, tiles.first_channel + channel);
  float* const parked = reinterpret_cast<float*>(shared_memory()) + warp_index() * kHalves * 128;
  UNROLL for (int r = 0; r < kRows; ++r) {
    if (r >= filter_rows.size()) break;
    UNROLL for (int i = 0; i < 2 * kHalves; ++i) {
      Pack<float, 2>::from(products[r][i / 2] + i % 2 * 2).store(parked + i * 64 + 2 * lane);
    }
    __syncwarp();
    for (int s = lane; s < p.w.filter; s += kWarp) {
      float sum = 0;
      UNROLL for (int column = 0; column < 8; ++column) sum +=
          parked[(s * p.w.dilation + column) * 8 + column];
      partial[(filter_rows.begin + r) * p.w.filter + s] = sum;
    }
    __syncwarp();
  }
  const float bias = warp_sum(column_sums[0] + column_sums[1], 1, 4);
  if (lane == 0 && filter_rows.begin == 0) partial[p.taps()] = bias;
}

}  // namespace

void run_bands(const Problem& p, const Plan& plan, const Device& device) {
  const auto grid = [&](const BandTiling& tiling) {
    return Grid{int64_t(ceil_div(p.channels, tiling.channels)) * tiling.slots, tiling.threads,
                tiling.shared_bytes};
  };
  const auto& [sliding, correlating] = plan.bands;
  dispatch_dtype<2, 2>(p.dtype, [&]<typename T>(T) {
    dispatch_value<2, 3, 4, 5, 8>(band_blocks(p.w.reach()), [&]<typename Blocks>(Blocks) {
      if (p.target()) launch<convolve<T, Blocks::value>>(device, grid(sliding), p, sliding);
      if (!p.needs_parameter_gradients()) return;
      launch<correlate<T, Blocks::value>>(device, grid(correlating), p, correlating);
    });
  });
}

}  // namespace torch_ext::depthwise
