// What becomes of a warp's results, a slab at a time. They are rounded first, as stock's would be.
//
//   forward   sums the next norm's moments; or in inference applies it, a residual and an
//   activation backward  applies the slope and sums for the norm before; or adds a residual's
//   gradient
#pragma once

#include "common/norm/prologue.cuh"
#include "pointwise/tiled/chunks.cuh"

namespace torch_ext::pointwise::tiled {

// Gives each lane one channel's sum over the eight lanes that hold its chunk.
DEVICE float sum_over_pixels(float (&values)[kChunk], int pixel) {
  UNROLL for (int half = kChunk / 2; half > 0; half /= 2) {
    const bool is_upper = pixel & half;
    UNROLL for (int i = 0; i < half; ++i) {
      const float kept = is_upper ? values[i + half] : values[i];
      const float sent = is_upper ? values[i] : values[i + half];
      values[i] = kept + __shfl_xor_sync(kAllLanes, sent, 4 * half);
    }
  }
  return values[0];
}

template <typename T, int kSlabs, Access kAccess, bool kBackward>
class Epilogue {
 public:
  using Rows = Chunk<T>[kRows];

  // Shared memory holds the norm's table, and then each warp's totals. This is made anew for each
  // tile, or all that follows from the thread's index would take registers from the product.
  DEVICE Epilogue(const Problem& p, int first_channel, char* shared)
      : p_(p),
        first_channel_(first_channel),
        thread_(pinned(threadIdx.x)),
        table_(reinterpret_cast<float*>(shared)),
        totals_(reinterpret_cast<ShiftedSums<float>*>(shared + norm_bytes(kChannels))) {}

  DEVICE void start() const {
    const Norm& norm = kBackward ? p_.norms.before : p_.norms.after;
    NormPrologue<T, 1>::stage(norm, matrix().run, first_channel_, kChannels, table_);
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) total(slab) = {};
  }

  // Has L2 fetch what `finish` will read for the warp's pixels.
  DEVICE void prefetch(int first_pixel) const {
    if (!other()) return;
    const int row = p_.pixels.clamped(first_pixel + thread_ % kWarp) * matrix().run;
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      const int channel = first_channel_ + slab * kSlab;
      if (channel < matrix().run) prefetch_to_l2(element_at<T>(other(), row + channel));
    }
  }

  // The loop is rolled, or each activation would be compiled once for each slab.
  DEVICE void finish(int first_pixel, Rows (&results)[kSlabs]) const {
    const int pixels = min(p_.pixels.count - first_pixel, kWarpPixels);
    if (pixels <= 0) return;
    int rows[kRows];
    find_rows<Access::chunks>(p_, matrix(), first_pixel + pixel(), rows);
    Rows others = {};
    const auto load_others = [&](int slab) {
      if (!other() || slab == kSlabs) return;
      const Piece piece = own_piece(slab);
      UNROLL for (int i = 0; i < kRows; ++i) {
        others[i] =
            load_chunk<kAccess>(element_at<T>(other(), rows[i] + piece.offset), piece.count);
      }
    };
    load_others(0);
#pragma unroll 1
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (p_.norms.moments) {
        kBackward ? add_gradients(slab, pixels, others, results[0])
                  : add_outputs(slab, pixels, results[0]);
      } else if (p_.addend || (!kBackward && p_.norms.after)) {
        combine(slab, others, results[0]);
      }
      load_others(slab + 1);
      const Piece piece = own_piece(slab);
      void* const target = kBackward ? p_.grad_input : p_.output.data;
      UNROLL for (int i = 0; i < kRows; ++i) {
        write_chunk<kAccess>(element_at<T>(target, rows[i] + piece.offset),
                             8 * i + pixel() < pixels ? piece.count : 0, results[0][i]);
        UNROLL for (int s = 1; s < kSlabs; ++s) results[s - 1][i] = results[s][i];
      }
    }
  }

  // Adds up the block's warps.
  DEVICE void write_totals(int partial) const {
    __syncthreads();
    const int channels = min(kChannels, matrix().run - first_channel_);
    for (int i = threadIdx.x; i < channels; i += kThreads) {
      ShiftedSums<double> all{};
      for (int warp = 0; warp < kWarps; ++warp) {
        const ShiftedSums<float> one =
            totals_[i / kSlab * kThreads + warp * kWarp + i % kChunk * 4 + i % kSlab / kChunk];
        all += {one.count, one.pivot, one.sum, one.sum_sq};
      }
      p_.norms.partials[int64_t(partial) * matrix().run + first_channel_ + i] = all;
    }
  }

 private:
  static constexpr int kChannels = kSlabs * kSlab;

  DEVICE int pixel() const { return thread_ % kWarp / 4; }
  DEVICE int chunk() const { return thread_ % 4; }
  DEVICE const Matrix& matrix() const { return kBackward ? p_.input : p_.output; }
  DEVICE const void* other() const {
    return kBackward && p_.norms.moments ? p_.input.data : p_.addend;
  }

  DEVICE Piece own_piece(int slab) const {
    const int channel = first_channel_ + slab * kSlab + chunk() * kChunk;
    return {channel, matrix().run - channel};
  }

  DEVICE NormPrologue<T, kChunk> norm_of(int slab) const {
    return {table_ + slab * kSlab + chunk() * kChunk, kChannels};
  }

  // Of the channel that `sum_over_pixels` gives this lane.
  DEVICE ShiftedSums<float>& total(int slab) const { return totals_[slab * kThreads + thread_]; }

  DEVICE void combine(int slab, const Rows& addends, Rows& results) const {
    const auto norm = norm_of(slab);
    with_known_kind(
        kBackward ? Activation{} : p_.activation, [&]<Activation::Kind kKind>(Activation known) {
          UNROLL for (int i = 0; i < kRows; ++i) {
            float z[kChunk], addend[kChunk];
            results[i].to(z), addends[i].to(addend);
            UNROLL for (int c = 0; c < kChunk; ++c) {
              z[c] = (kBackward ? z[c] : norm.normalize(norm.centre(z[c], c), c)) + addend[c];
            }
            results[i] = activated<T, kKind>(known, z);
          }
        });
  }

  // The pivots are the tile's first pixel.
  DEVICE void add_outputs(int slab, int pixels, const Rows& results) const {
    Chunk<T> first;
    UNROLL for (int word = 0; word < 4; ++word) {
      first.items[word] = __shfl_sync(kAllLanes, results[0].items[word], chunk());
    }
    float pivots[kChunk], sums[kChunk] = {}, squares[kChunk] = {}, pivot = 0;
    first.to(pivots);
    UNROLL for (int i = 0; i < kRows; ++i) {
      float y[kChunk];
      results[i].to(y);
      if (8 * i + pixel() >= pixels) continue;
      UNROLL for (int c = 0; c < kChunk; ++c) {
        const float distance = y[c] - pivots[c];
        sums[c] += distance, squares[c] = fmaf(distance, distance, squares[c]);
      }
    }
    UNROLL for (int c = 0; c < kChunk; ++c) pivot = c == pixel() ? pivots[c] : pivot;
    total(slab) +=
        {float(pixels), pivot, sum_over_pixels(sums, pixel()), sum_over_pixels(squares, pixel())};
  }

  DEVICE void add_gradients(int slab, int pixels, const Rows& inputs, Rows& results) const {
    const auto norm = norm_of(slab);
    float sums[kChunk] = {}, products[kChunk] = {};
    with_known_kind(p_.norms.input_activation, [&]<Activation::Kind>(const Activation& known) {
      UNROLL for (int i = 0; i < kRows; ++i) {
        float centred[kChunk], z[kChunk], g[kChunk];
        inputs[i].to(centred), results[i].to(g);
        UNROLL for (int c = 0; c < kChunk; ++c) {
          centred[c] = norm.centre(centred[c], c), z[c] = norm.normalize(centred[c], c);
        }
        activate_backward<float, kIsCoarse<T>>(known, z, g);
        results[i] = Chunk<T>::from(g);
        if (8 * i + pixel() >= pixels) continue;
        UNROLL for (int c = 0; c < kChunk; ++c) {
          sums[c] += g[c], products[c] = fmaf(g[c], centred[c], products[c]);
        }
      }
    });
    total(slab) += {0, 0, sum_over_pixels(sums, pixel()), sum_over_pixels(products, pixel())};
  }

  const Problem& p_;
  const int first_channel_;
  const unsigned thread_;
  float* const table_;
  ShiftedSums<float>* const totals_;
};

}  // namespace torch_ext::pointwise::tiled
