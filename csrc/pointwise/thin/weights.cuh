// A warp's products with its slab: kSlab adjacent channels of the wide side.
//
// Lane 4 * g + t holds pixels g and g + 8 of a tile, and channels 8 * t to 8 * t + 7 of the slab:
// two packs of 16 bytes. The order of a product's columns and of its inner index is free, so the
// weights are permuted to make those packs the tensor cores' own fragments.
#pragma once

#include "common/cuda/ptx.cuh"
#include "pointwise/tiling.h"

namespace torch_ext::pointwise {

template <typename T>
using Chunk = Pack<T, kChunk>;

template <typename T, int kDepth>
class Slab {
 public:
  static constexpr int kSteps = kDepth / 16, kPitch = pitch_of(kDepth);

  // Rounds a slab's weights into a table of [channel][narrow], with zeros for padding. The block's
  // groups share the work.
  DEVICE static void stage(const Problem& p, int first_channel, int group, int groups,
                           char* table) {
    constexpr int kBatch = 16;
    const int lane = threadIdx.x % kWarp;
    for (int first = group * kBatch; first < kDepth; first += groups * kBatch) {
      RawParameter<T> raw[kBatch];
      int places[kBatch];
      UNROLL for (int b = 0; b < kBatch; ++b) {
        const int element = (first + b) * kWarp + lane;  // lanes follow the weight's memory
        const int row = p.widens ? element / kDepth : lane;
        const int column = p.widens ? element % kDepth : first + b;
        const bool exists = first_channel + row < p.wide && column < p.narrow;
        raw[b].load(p.weight, p.weight.offset(first_channel + row, column, 0, 0), exists);
        places[b] = row * kPitch + 2 * column;
      }
      UNROLL for (int b = 0; b < kBatch; ++b) {
        *reinterpret_cast<T*>(table + places[b]) = narrow<T>(raw[b].value(p.weight));
      }
    }
  }

  // What a pass does not use costs it no register.
  DEVICE explicit Slab(const char* table) {
    const auto element = [&](int row, int column) -> uint32_t {
      return *reinterpret_cast<const uint16_t*>(table + row * kPitch + 2 * column);
    };
    UNROLL for (int step = 0; step < kSteps; ++step) {
      UNROLL for (int i = 0; i < 8; ++i) {
        const int word = i / 2, half = i % 2;
        widening_[step][word][half] = *reinterpret_cast<const uint32_t*>(
            table + channel_of(word, g()) * kPitch + 2 * (16 * step + 8 * half + 2 * t()));

        // A lane's results for a step are four adjacent narrow channels.
        const int row = 8 * t() + 2 * (i % 4),
                  column = 16 * step + g() / 2 * 4 + i / 4 * 2 + g() % 2;
        narrowing_[step][i / 4][i % 4 / 2][half] = element(row, column) | element(row + 1, column)
                                                                              << 16;
      }
    }
  }

  // wide = narrow * weights, for a tile's narrow rows in shared memory.
  DEVICE void widen(const char* rows, float (&wide)[2][kChunk]) const {
    float sums[4][4] = {};
    UNROLL for (int step = 0; step < kSteps; ++step) {
      uint32_t a[4];
      load_matrices<false>(a, own_row(rows) + 32 * step);
      UNROLL for (int word = 0; word < 4; ++word) {
        mma<T>(sums[word], a, widening_[step][word], sums[word]);
      }
    }
    UNROLL for (int i = 0; i < 16; ++i) wide[i / 2 % 2][i / 4 * 2 + i % 2] = sums[i / 4][i % 4];
  }

  // Leaves this slab's share of wide * weights in shared memory, as [step][half][lane].
  DEVICE void narrow_into(const Chunk<T> (&wide)[2], Pack<float, 4>* shares) const {
    UNROLL for (int step = 0; step < kSteps; ++step) {
      float sums[2][4] = {};
      UNROLL for (int i = 0; i < 4; ++i) {
        const int pair = i % 2, word = i / 2 * 2;
        const uint32_t a[] = {wide[0].items[word], wide[1].items[word], wide[0].items[word + 1],
                              wide[1].items[word + 1]};
        mma<T>(sums[pair], a, narrowing_[step][pair][i / 2], sums[pair]);
      }
      UNROLL for (int h = 0; h < 2; ++h) {
        shares[(2 * step + h) * kWarp + threadIdx.x % kWarp] = {
            {sums[0][2 * h], sums[0][2 * h + 1], sums[1][2 * h], sums[1][2 * h + 1]}};
      }
    }
  }

  // The weights' gradient += transpose(wide) * narrow.
  DEVICE void accumulate(const Chunk<T> (&wide)[2], const char* rows) {
    uint32_t a[2][4];
    UNROLL for (int i = 0; i < 8; ++i) {
      a[i / 4][i % 4] = transpose_matrix(wide[i / 2 % 2].items[i / 4 * 2 + i % 2]);
    }
    UNROLL for (int step = 0; step < kSteps; ++step) {
      uint32_t b[4];
      load_matrices<true>(b, own_row(rows) + 32 * step);
      UNROLL for (int i = 0; i < 4; ++i) {
        float (&sums)[4] = gradient_[i / 2][2 * step + i % 2];
        mma<T>(sums, a[i / 2], {b[i % 2 * 2], b[i % 2 * 2 + 1]}, sums);
      }
    }
  }

  // Into [channel][kDepth], for the slab's first `channels`.
  DEVICE void write_gradient(float* rows, int channels) const {
    UNROLL for (int word = 0; word < 4; ++word) {
      const int channel = channel_of(word, g());
      if (channel >= channels) continue;
      UNROLL for (int n = 0; n < 2 * kSteps; ++n) {
        Pack<float, 2>::from(gradient_[word / 2][n] + word % 2 * 2)
            .store(rows + channel * kDepth + 8 * n + 2 * t());
      }
    }
  }

 private:
  DEVICE static int g() { return threadIdx.x % kWarp / 4; }
  DEVICE static int t() { return threadIdx.x % 4; }

  // Of a column of the 8 x 8 matrix that one word of every lane's pack makes.
  DEVICE static int channel_of(int word, int column) {
    return column / 2 * 8 + 2 * word + column % 2;
  }

  DEVICE static const char* own_row(const char* rows) {
    return rows + threadIdx.x % 16 * kPitch + threadIdx.x % kWarp / 16 * 16;
  }

  uint32_t widening_[kSteps][4][2], narrowing_[kSteps][2][2][2];
  float gradient_[2][2 * kSteps][4] = {};
};

}  // namespace torch_ext::pointwise
