// A ring of shared-memory stages that asynchronous copies keep filled.
#pragma once

#include "common/ptx.cuh"

namespace torch_ext {

// `load(stage)` starts this thread's copies of the next item into `stage`. Up to four items are in
// flight. A ring with a stage more than its depth can refill right after `next`; any other needs a
// barrier between the last read of a stage and `refill`.
template <typename Load>
class Pipeline {
 public:
  DEVICE Pipeline(char* ring, int stage_bytes, int stages, int depth, int items, Load load)
      : ring_(ring),
        stage_bytes_(stage_bytes),
        ring_bytes_(stages * stage_bytes),
        depth_(depth),
        unloaded_(items),
        load_(load) {
#pragma unroll 1
    for (int i = 0; i < depth; ++i) refill();
  }

  // Waits, with the whole block, for the oldest item.
  DEVICE char* next() {
    switch (depth_) {
      case 1: await_copies<0>(); break;
      case 2: await_copies<1>(); break;
      case 3: await_copies<2>(); break;
      default: await_copies<3>();
    }
    __syncthreads();
    return advance(tail_);
  }

  // Commits even when nothing is left to load, so that `next` can go on counting groups.
  DEVICE void refill() {
    if (unloaded_-- > 0) load_(advance(head_));
    commit_copies();
  }

 private:
  DEVICE char* advance(int& offset) const {
    char* stage = ring_ + offset;
    offset += stage_bytes_;
    if (offset == ring_bytes_) offset = 0;
    return stage;
  }

  char* const ring_;
  const int stage_bytes_, ring_bytes_, depth_;
  int unloaded_, head_ = 0, tail_ = 0;
  Load load_;
};

}  // namespace torch_ext
