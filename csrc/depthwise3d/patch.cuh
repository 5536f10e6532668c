// A thread's rectangle of a plane, which may reach beyond the plane.
#pragma once

#include "common/cuda/ptx.cuh"

#include "depthwise3d/tile.h"

namespace torch_ext::depthwise3d {

// A register holds an element, or a pair. kSkew is the first column's place in its pair.
template <typename T, Order kOrder, int kRows, int kColumns, int kSkew = 0>
class Patch {
  static constexpr int kPack = kOrder == Order::pairs ? 2 : 1, kLead = kSkew % kPack;
  static constexpr int kWords = ceil_div(kLead + kColumns, kPack);
  using Word = std::conditional_t<sizeof(T) * kPack == 2, uint16_t, uint32_t>;

 public:
  using Row = uint32_t[kWords];

  DEVICE Patch(const Volumes& volumes, int row, int column) : volumes_(volumes) {
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int i = 0; i < kWords; ++i) {
        const bool is_inside = unsigned(row + r) < volumes.height &&
                               unsigned(column - kLead + i * kPack) < volumes.width;
        inside_[(r * kWords + i) / 32] |= unsigned(is_inside) << (r * kWords + i) % 32;
      }
    }
  }

  // What lies outside is left as it is.
  DEVICE void load(const T* corner, int row, Row& words) const {
    for_each(reinterpret_cast<const Word*>(corner - kLead), row,
             [&](int i, Word word) { words[i] = word; });
  }

  DEVICE static float value(const Row& words, int column) {
    const uint32_t word = words[(kLead + column) / kPack];
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(word);
    } else {
      float pair[2];
      widen_pair<T>(word, pair);
      return pair[(kLead + column) % kPack];
    }
  }

  DEVICE void store(T* corner, int row, const float (&values)[kColumns]) const {
    using Packed = Pack<T, kPack>;
    for_each(reinterpret_cast<Packed*>(corner), row,
             [&](int i, Packed& place) { place = Packed::from(values + i * kPack); });
  }

  // Left alone, the compiler works out each bit before a loop, and keeps it in a register.
  DEVICE void keep_packed() { UNROLL for (uint32_t& word : inside_) asm volatile("" : "+r"(word)); }

 private:
  template <typename Element, typename Use>
  DEVICE void for_each(Element* corner, int row, Use use) const {
    Element* const first = stepped(corner, uint32_t(volumes_.h) * sizeof(T), row);
    UNROLL for (int i = 0; i < kWords; ++i) {
      Element* const address = kOrder == Order::channels && i > 0
                                   ? stepped(first, uint32_t(volumes_.w) * sizeof(T), i)
                                   : first + i;
      if (inside_[(row * kWords + i) / 32] >> (row * kWords + i) % 32 & 1) use(i, *address);
    }
  }

  const Volumes& volumes_;
  uint32_t inside_[ceil_div(kRows * kWords, 32)] = {};
};

}  // namespace torch_ext::depthwise3d
