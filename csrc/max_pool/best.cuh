// Finding the winners of several windows at once.
#pragma once

#include "max_pool/strips.cuh"

namespace torch_ext::max_pool {

DEVICE int clamped(int position, int size) { return min(max(position, 0), size - 1); }

// The largest of several packs, and the taps that it came from. A word holds one element, or two of
// 16 bits that each instruction takes together.
template <typename T, int V>
struct Best {
  static constexpr bool kPaired = Pack<T, V>::kPaired;
  static constexpr int kWords = kPaired ? V / 2 : V;
  using Word = std::conditional_t<kPaired, uint32_t, float>;

  Word values[kWords];
  uint32_t taps[kWords];

  DEVICE static Best of(const Pack<T, V>& pack, int tap) {
    Best best;
    UNROLL for (int i = 0; i < kWords; ++i) {
      if constexpr (kPaired) {
        best.values[i] = pack.items[i];
      } else {
        best.values[i] = widen(pack.items[i]);
      }
      best.taps[i] = spread(tap);
    }
    return best;
  }

  DEVICE Best after(int earlier_taps) const {
    Best best = *this;
    UNROLL for (uint32_t& tap : best.taps) tap += spread(earlier_taps);
    return best;
  }

  // The earlier one stays if it equals the maximum. A NaN does not, so the later is asked too.
  DEVICE void take(const Best& later) {
    UNROLL for (int i = 0; i < kWords; ++i) {
      const Word value = later.values[i], most = larger(values[i], value);
      const uint32_t stays = equal(values[i], most) | (equal(value, value) & ~equal(value, most));
      values[i] = most, taps[i] = (taps[i] & stays) | (later.taps[i] & ~stays);
    }
  }

  DEVICE void store(T* pooled, uint8_t* winners) const {
    Pack<T, V> pack;
    UNROLL for (int i = 0; i < kWords; ++i) {
      if constexpr (kPaired) {
        pack.items[i] = values[i];
      } else {
        pack.items[i] = narrow<T>(values[i]);
      }
    }
    pack.store(pooled);
    Winners<uint8_t, V> bytes;
    UNROLL for (int i = 0; i < V; ++i) bytes.of[i] = kPaired ? taps[i / 2] >> i % 2 * 16 : taps[i];
    if (winners) *reinterpret_cast<Winners<uint8_t, V>*>(winners) = bytes;
  }

 private:
  DEVICE static uint32_t spread(int tap) { return kPaired ? tap * 0x10001 : tap; }
  DEVICE static float larger(float a, float b) { return at_least(a, b); }
  DEVICE static uint32_t larger(uint32_t a, uint32_t b) { return pair_at_least<T>(a, b); }
  DEVICE static uint32_t equal(float a, float b) { return a == b ? ~0u : 0; }
  DEVICE static uint32_t equal(uint32_t a, uint32_t b) { return pair_equal<T>(a, b); }
};

}  // namespace torch_ext::max_pool
