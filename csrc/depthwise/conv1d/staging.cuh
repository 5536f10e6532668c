// Staging for convolution along lines that are runs of memory.
//
// A warp keeps one channel and takes tiles of its lines in turn, through a ring in shared memory
// that no other warp touches. Tiles move as aligned 16-byte chunks wherever their line starts.
#pragma once

#include "common/cuda/stretch.cuh"
#include "depthwise/conv1d/tiling.h"
#include "depthwise/definition.cuh"

namespace torch_ext::depthwise {

// Elements [first, first + count) of a line. In shared memory they lie `skew()` elements into a
// buffer, so that chunks are aligned there when they are in the tensor.
template <typename T, int kRoom>
struct Span {
  static constexpr int kWidth = 16 / sizeof(T), kBytes = line_buffer_bytes(sizeof(T), kRoom);
  static constexpr int kTurns = ceil_div(kBytes / 16, kWarp);

  T* start;
  const void* tensor_end;
  int first, count, length;  // of which `length` is the line's

  DEVICE Span(const View& view, int image, int channel, int first, int count, int length)
      : start(view.at<T>(image, channel) + first),
        tensor_end(view.end),
        first(first),
        count(count),
        length(length) {}

  DEVICE int skew() const { return Stretch<T>{start}.skew(); }

  // Fills the buffer, with zeros beyond the span and the line.
  DEVICE void fetch(char* buffer) const {
    const int end = min(count, length - first);
    UNROLL for (int turn = 0; turn < kTurns; ++turn) {
      const int chunk = turn * kWarp + threadIdx.x % kWarp, i = chunk * kWidth - skew();
      const int elements = first + i + kWidth <= 0 ? 0 : min(max(end - i, 0), kWidth);
      if (turn + 1 < kTurns || chunk * 16 < kBytes) {
        copy_async_prefix(buffer + chunk * 16, start + i, elements * sizeof(T), tensor_end);
      }
    }
  }

  // Once the copies are done. The line's first chunk may have brought the end of another line.
  DEVICE T* fetched(char* buffer) const {
    T* const elements = reinterpret_cast<T*>(buffer) + skew();
    const int stray = -first - 1 - threadIdx.x % kWarp;
    if (stray >= 0 && threadIdx.x % kWarp < kWidth) elements[stray] = T{};
    return elements;
  }

  // Value i belongs at `position_of(i)` of the span.
  template <int kCount, typename PositionOf>
  DEVICE void write(char* buffer, const float (&values)[kCount], PositionOf position_of) const {
    const Stretch<T> stretch{start, max(min(count, length - first), 0)};
    UNROLL for (int i = 0; i < kCount; ++i) stretch.in(buffer)[position_of(i)] =
        narrow<T>(values[i]);
    __syncwarp();
    stretch.store(buffer, threadIdx.x % kWarp, kWarp);
  }
};

// A warp's share of the work and of shared memory.
template <typename T, int kRoom, bool kBackward>
class LineTiles {
 public:
  static constexpr int kBytes = Span<T, kRoom>::kBytes, kStageBytes = (1 + kBackward) * kBytes;

  const int64_t warp;
  const int channel, split;
  float* const filter;
  char* const results;

  DEVICE LineTiles(const Problem& p, const Conv1dPlan& plan)
      : warp(int64_t(blockIdx.x) * (kLineThreads / kWarp) + warp_index()),
        channel(warp / plan.splits),
        split(warp % plan.splits),
        filter(reinterpret_cast<float*>(
            shared_memory() + warp_index() * line_warp_bytes(sizeof(T), kRoom, kBackward))),
        results(reinterpret_cast<char*>(filter + kRoom)),
        p_(p),
        plan_(plan) {}

  // Calls `fetch(image, first position, stage)` well before `use` with the same arguments.
  template <typename Fetch, typename Use>
  DEVICE void for_each(Fetch fetch, Use use) const {
    const Divisor& per_line = plan_.lines.tiles;
    const Share<int> share(p_.batch * per_line.value, plan_.splits, split);
    const auto with_tile = [&](int tile, auto body) {
      const int image = per_line.quotient(tile);
      body(image, (tile - image * per_line.value) * plan_.lines.length,
           results + kBytes + unsigned(tile) % kLineStages * kStageBytes);
    };
    const auto prefetch = [&](int tile) {
      if (tile < share.end) with_tile(tile, fetch);
      commit_copies();
    };
#pragma unroll 1
    for (int ahead = 0; ahead < kLineStages - 1; ++ahead) prefetch(share.begin + ahead);
    UNROLL for (int first = 0; first < kRoom; first += kWarp) {
      const int tap = first + threadIdx.x % kWarp;
      if (tap < p_.w.filter) filter[tap] = weight_at<T>(p_, channel, 0, tap);
    }
#pragma unroll 1
    for (int tile = share.begin; tile < share.end; ++tile) {
      __syncwarp();
      prefetch(tile + kLineStages - 1);
      await_copies<kLineStages - 1>();
      __syncwarp();
      with_tile(tile, use);
    }
  }

 private:
  const Problem& p_;
  const Conv1dPlan& plan_;
};

}  // namespace torch_ext::depthwise
