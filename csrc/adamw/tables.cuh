// How one grid covers many tensors. Their addresses travel as kernel arguments, so a step copies
// nothing to the GPU and can be captured in a graph.
#pragma once

#include "adamw/problem.h"
#include "common/cuda/ptx.cuh"

namespace torch_ext::adamw {

constexpr int kThreads = 256, kTableEntries = 256;
constexpr int kChunkElements = 4096;

// A block's share of one parameter, from element `first` on.
struct Chunk {
  const Arrays& arrays;
  int parameter;  // its position in the problem
  int64_t first;

  DEVICE int size() const { return min(arrays.count - first, int64_t(kChunkElements)); }
};

// Parameters of one dtype whose tensors are flat. A thread moves runs of adjacent elements.
class FlatTable {
 public:
  static constexpr bool kFlat = true;

  HOST_DEVICE int chunks() const { return chunks_; }

  bool has_room_for(const Parameter& parameter) const {
    return size_ < kTableEntries && chunks_ + chunks_of(parameter) < (1 << 30);
  }

  void add(const Parameter& parameter, int position) {
    firsts_[size_] = chunks_;
    positions_[size_] = position;
    arrays_[size_++] = parameter.arrays;
    chunks_ += chunks_of(parameter);
  }

  DEVICE Chunk operator[](int chunk) const {
    int entry = 0;
    UNROLL for (int jump = kTableEntries / 2; jump > 0; jump /= 2) {
      if (entry + jump < size_ && firsts_[entry + jump] <= chunk) entry += jump;
    }
    return {arrays_[entry], positions_[entry], int64_t(chunk - firsts_[entry]) * kChunkElements};
  }

  DEVICE void locate(int64_t index, int64_t (&offsets)[kRoles]) const {
    UNROLL for (int64_t& offset : offsets) offset = index;
  }

 private:
  static int64_t chunks_of(const Parameter& parameter) {
    return ceil_div(parameter.arrays.count, kChunkElements);
  }

  int size_ = 0, chunks_ = 0;
  int firsts_[kTableEntries], positions_[kTableEntries];
  Arrays arrays_[kTableEntries];
};

// One parameter whose tensors are laid out unalike. A thread moves single elements.
class StridedTable {
 public:
  static constexpr bool kFlat = false;

  StridedTable(const Parameter& parameter, int position)
      : arrays_(parameter.arrays), strides_(*parameter.strides), position_(position) {}

  HOST_DEVICE int chunks() const { return ceil_div(arrays_.count, kChunkElements); }

  DEVICE Chunk operator[](int chunk) const {
    return {arrays_, position_, int64_t(chunk) * kChunkElements};
  }

  DEVICE void locate(int64_t index, int64_t (&offsets)[kRoles]) const {
    strides_.locate(index, offsets);
  }

 private:
  Arrays arrays_;
  Strides strides_;
  int position_;
};

// Calls `body(table, dtype, state dtype)` for as few tables as hold all the parameters.
template <typename Body>
void for_each_table(const Problem& p, Body body) {
  std::vector<bool> done(p.parameters.size());
  for (size_t first = 0; first < done.size(); ++first) {
    const Parameter& leader = p.parameters[first];
    if (done[first] || leader.arrays.count == 0) continue;
    if (leader.strides) {
      body(StridedTable(leader, first), leader.dtype, leader.state_dtype);
      continue;
    }
    FlatTable table;
    for (size_t i = first; i < done.size(); ++i) {
      const Parameter& other = p.parameters[i];
      if (done[i] || other.strides || other.arrays.count == 0) continue;
      if (other.dtype != leader.dtype || other.state_dtype != leader.state_dtype) continue;
      if (i > first && !table.has_room_for(other)) break;
      table.add(other, i);
      done[i] = true;
    }
    body(table, leader.dtype, leader.state_dtype);
  }
}

// The first `count` of kWidth elements move as one if they are all there and aligned, which the
// views of a flat buffer need not be. Those that are not there read as zero.
template <typename E, int kWidth>
DEVICE bool moves_whole(const E* address, int count) {
  return count >= kWidth && reinterpret_cast<uintptr_t>(address) % (kWidth * sizeof(E)) == 0;
}

template <int kWidth, typename E>
DEVICE Pack<E, kWidth> load_run(const E* address, int count) {
  if (moves_whole<E, kWidth>(address, count)) return Pack<E, kWidth>::load(address);
  E elements[kWidth];
  UNROLL for (int i = 0; i < kWidth; ++i) elements[i] = i < count ? address[i] : E{};
  Pack<E, kWidth> pack;
  memcpy(&pack, elements, sizeof pack);
  return pack;
}

template <int kWidth, typename E>
DEVICE void store_run(E* address, int count, const Acc<E> (&values)[kWidth]) {
  if (moves_whole<E, kWidth>(address, count)) {
    const auto pack = Pack<E, kWidth>::from(values);
    if constexpr (sizeof pack == 16) return store_chunk(address, pack);
    return pack.store(address);
  }
  UNROLL for (int i = 0; i < kWidth; ++i) {
    if (i < count) address[i] = narrow<E>(values[i]);
  }
}

}  // namespace torch_ext::adamw
