// Moving the channels of a channels-last pixel: 16 bytes at once if they are aligned, or else 4.
#pragma once

#include "common/cuda/ptx.cuh"
#include "depthwise/nhwc/tiling.h"

namespace torch_ext::depthwise {

// Starts copying 16 bytes of a pixel, from `channel` on. What is not there reads as zero.
template <bool kAligned, bool kWholeLine = false, typename T>
DEVICE void load_chunk(const Problem& p, char* to, const T* from, int channel, bool present) {
  if constexpr (kAligned) return copy_async<16, kWholeLine>(to, from, present);
  constexpr int kPerWord = 4 / sizeof(T);
  UNROLL for (int word = 0; word < 4; ++word) {
    copy_async<4>(to + 4 * word, from + kPerWord * word,
                  present && channel + kPerWord * word < p.channels);
  }
}

// Stores those of 8 channels, from `channel` on, that are there.
template <bool kAligned, typename T>
DEVICE void write_chunk(const Problem& p, T* to, int channel, const Pack<T, 8>& chunk) {
  if (kAligned) store_chunk(to, chunk);
  UNROLL for (int word = 0; word < 4 && !kAligned; ++word) {
    if (channel + 2 * word < p.channels) reinterpret_cast<uint32_t*>(to)[word] = chunk.items[word];
  }
}

// The next norm's input, which is laid out as the output's gradient.
template <typename T>
DEVICE const T* beside_gradient(const Problem& p, const T* gradient) {
  return static_cast<const T*>(p.norms.unfinished.input) +
         (gradient - static_cast<const T*>(p.grad_output.data));
}

// Calls `body` with the plan's alignment as a constant, so that one branch serves many copies.
template <typename Body>
DEVICE void with_alignment(const NhwcPlan& plan, Body body) {
  plan.has_aligned_pixels ? body(std::true_type{}) : body(std::false_type{});
}

}  // namespace torch_ext::depthwise
