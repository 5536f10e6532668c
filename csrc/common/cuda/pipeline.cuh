// A ring of shared-memory stages that asynchronous copies keep filled.
#pragma once

#include "common/cuda/ptx.cuh"

namespace torch_ext {

// `load(stage)` starts this thread's copies of the next item into `stage`. While the block reads
// one stage, all the others are in flight.
template <int kStages>
class Pipeline {
 public:
  DEVICE Pipeline(char* ring, int stage_bytes, int items)
      : ring_(ring), stage_bytes_(stage_bytes), unloaded_(items) {}

  template <typename Load>
  DEVICE void start(Load load) {
#pragma unroll 1
    for (int i = 1; i < kStages; ++i) refill(load);
  }

  // Waits, with the whole block, for the oldest item, and reuses the stage of the one before it.
  template <typename Load>
  DEVICE const char* next(Load load) {
    return next(load, [](char*) {});
  }

  // Before the others see the item, `prepare(stage)` may change what this thread copied of it.
  template <typename Load, typename Prepare>
  DEVICE const char* next(Load load, Prepare prepare) {
    await_copies<kStages - 2>();
    prepare(ring_ + (head_ + 1) % kStages * stage_bytes_);
    __syncthreads();
    refill(load);
    return ring_ + head_ * stage_bytes_;
  }

 private:
  // Commits even when nothing is left to load, so that `next` can go on counting groups.
  template <typename Load>
  DEVICE void refill(Load load) {
    if (unloaded_-- > 0) load(ring_ + head_ * stage_bytes_);
    commit_copies();
    head_ = (head_ + 1) % kStages;
  }

  char* const ring_;
  const int stage_bytes_;
  int unloaded_;
  unsigned head_ = 0;
};

}  // namespace torch_ext
