// Moving a matrix's chunks, and a warp's 32 pixels of one slab in shared memory.
#pragma once

#include "pointwise/slab.cuh"
#include "pointwise/tiled/plan.h"

namespace torch_ext::pointwise::tiled {

template <typename T>
DEVICE T* element_at(const void* data, int offset) {
  return stepped(static_cast<T*>(const_cast<void*>(data)), sizeof(T), offset);
}

// All but the first `count` elements read as zero.
template <Access kAccess, typename T>
DEVICE Chunk<T> load_chunk(const T* from, int count) {
  if constexpr (kAccess != Access::ragged) return count > 0 ? Chunk<T>::load(from) : Chunk<T>{};
  Chunk<T> chunk{};
  UNROLL for (int i = 0; i < kChunk; ++i) {
    const uint32_t bits = i < count ? reinterpret_cast<const uint16_t*>(from)[i] : 0;
    chunk.items[i / 2] |= bits << i % 2 * 16;
  }
  return chunk;
}

template <Access kAccess, typename T>
DEVICE void write_chunk(T* to, int count, const Chunk<T>& chunk) {
  if (kAccess != Access::ragged && count > 0) store_chunk(to, chunk);
  UNROLL for (int i = 0; i < kChunk && kAccess == Access::ragged; ++i) {
    if (i < count) to[i] = T{uint16_t(chunk.items[i / 2] >> i % 2 * 16)};
  }
}

// Starts copying the first `count` elements of a chunk, and zeros for the rest.
template <Access kAccess, typename T>
DEVICE void fetch_chunk(char* to, const T* from, int count) {
  if constexpr (kAccess == Access::chunks) copy_async<16, true>(to, from, count > 0);
  if constexpr (kAccess == Access::runs) copy_async_cached(to, from, count * sizeof(T));
  if constexpr (kAccess == Access::ragged) load_chunk<kAccess>(from, count).store(to);
}

// Of a chunk among a warp's pixels. The swizzle spreads eight pixels over all banks.
DEVICE int place_of(int pixel, int chunk) {
  return pixel * 2 * kSlab + (chunk ^ pixel / 2 % 4) * 16;
}

// Of a thread's rows, which are eight pixels apart.
template <Access kAccess>
DEVICE void find_rows(const Problem& p, const Matrix& matrix, int first, int (&rows)[kRows]) {
  if (kAccess != Access::runs && matrix.is_dense) {
    UNROLL for (int i = 0; i < kRows; ++i) rows[i] = p.pixels.clamped(first + 8 * i) * matrix.run;
  } else {
    UNROLL for (int i = 0; i < kRows; ++i) rows[i] = matrix.offset(p.pixels[first + 8 * i]);
  }
}

template <Access kAccess>
DEVICE Piece piece_of(const Matrix& matrix, int chunk) {
  if (kAccess == Access::chunks) return {chunk * kChunk, matrix.run - chunk * kChunk};
  return matrix.piece(chunk);
}

template <typename T, Access kAccess>
DEVICE void fetch_rows(char* to, const void* data, const int (&rows)[kRows], const Piece& piece) {
  const T* const start = element_at<T>(data, piece.offset);
  UNROLL for (int i = 0; i < kRows; ++i) {
    fetch_chunk<kAccess>(to + i * kWarpBytes / kRows, element_at<T>(start, rows[i]), piece.count);
  }
}

// Many pixels share a gate, so it passes through L1 as a stem's runs do.
template <typename T, Access kAccess>
DEVICE void fetch_gates(const Problem& p, char* to, int first, const Piece& piece) {
  int rows[kRows];
  UNROLL for (int i = 0; i < kRows; ++i) rows[i] = p.pixels[first + 8 * i].image * p.input.run;
  const Piece whole = piece.count > 0 ? Piece{piece.offset, kChunk} : Piece{0, 0};
  kAccess == Access::ragged ? fetch_rows<T, kAccess>(to, p.gate, rows, piece)
                            : fetch_rows<T, Access::runs>(to, p.gate, rows, whole);
}

// A warp's pixels as operands of the tensor cores: [16 pixels][16 channels][register].
using Fragments = uint32_t[2][2][4];

template <bool kTransposed>
class FragmentReader {
 public:
  DEVICE explicit FragmentReader(int warps_place) {
    const int lane = threadIdx.x % kWarp;
    const int own = kTransposed ? place_of(lane % 8 + lane / 16 * 8, lane / 8 % 2)
                                : place_of(lane % 16, lane / 16);
    UNROLL for (int half = 0; half < 2; ++half) places_[half] =
        pinned(warps_place + (own ^ 32 * half));
  }

  DEVICE void read(const char* stage, Fragments& fragments) const {
    UNROLL for (int i = 0; i < 4; ++i) {
      load_matrices<kTransposed>(fragments[i / 2][i % 2],
                                 stage + places_[i % 2] + i / 2 * kWarpBytes / 2);
    }
  }

  // By the gates that were fetched beside them.
  template <typename T>
  DEVICE void scale(const char* gates, Fragments& fragments) const {
    Fragments factors;
    read(gates, factors);
    UNROLL for (int i = 0; i < 16; ++i) {
      uint32_t& word = fragments[i / 8][i / 4 % 2][i % 4];
      word = pair_product<T>(word, factors[i / 8][i / 4 % 2][i % 4]);
    }
  }

 private:
  int places_[2];
};

}  // namespace torch_ext::pointwise::tiled
