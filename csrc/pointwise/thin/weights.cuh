// A slab's weights in a warp's registers, and its products with them.
#pragma once

#include "pointwise/slab.cuh"
#include "pointwise/thin/tiling.h"

namespace torch_ext::pointwise::thin {

template <typename T, int kDepth>
class SlabWeights {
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
  DEVICE explicit SlabWeights(const char* table) {
    const int g = lane_pixel(), t = lane_chunk();
    const auto element = [&](int row, int column) -> uint32_t {
      return *reinterpret_cast<const uint16_t*>(table + row * kPitch + 2 * column);
    };
    UNROLL for (int step = 0; step < kSteps; ++step) {
      UNROLL for (int i = 0; i < 8; ++i) {
        const int word = i / 2, half = i % 2;
        widening_[step][word][half] = *reinterpret_cast<const uint32_t*>(
            table + channel_of(word, g) * kPitch + 2 * (16 * step + 8 * half + 2 * t));

        // A lane's results for a step are four adjacent narrow channels.
        const int row = 8 * t + 2 * (i % 4), column = 16 * step + g / 2 * 4 + i / 4 * 2 + g % 2;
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
      load_matrices<false>(a, rows + own_row<kDepth>() + 32 * step);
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

  // Adds a tile's narrow rows to a share.
  DEVICE static void add_rows(const char* rows, Pack<float, 4>* shares) {
    UNROLL for (int i = 0; i < 2 * kSteps; ++i) {
      float values[4];
      Pack<T, 4>::load(rows + (i % 2 * 8 + lane_pixel()) * kPitch + i / 2 * 32 + 8 * lane_chunk())
          .to(values);
      Pack<float, 4>& share = shares[i * kWarp + threadIdx.x % kWarp];
      UNROLL for (int j = 0; j < 4; ++j) values[j] += share.items[j];
      share = Pack<float, 4>::from(values);
    }
  }

 private:
  uint32_t widening_[kSteps][4][2], narrowing_[kSteps][2][2][2];
};

}  // namespace torch_ext::pointwise::thin
