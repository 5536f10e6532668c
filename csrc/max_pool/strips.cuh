// How all families of kernels spread a result over threads.
//
// A thread takes V adjacent channels of one column, for a strip of rows. Threads lie along memory:
// across the channels first if those are last, and else across the columns.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"
#include "common/divisor.h"
#include "max_pool/problem.h"

namespace torch_ext::max_pool {

constexpr int kThreads = 128;

struct Strip {
  int image, channel, column;
  Range rows;
};

class Strips {
 public:
  // A strip's height is a multiple of `step`, and the larger the more work there is to go round.
  Strips(const Problem& p, int vector, int height, int width, int step, const DeviceLimits& limits)
      : chunks_(p.channels / vector), columns_(width), vector_(vector), height_(height) {
    constexpr int kThreadsToFill = 4096, kMostSteps = 8;
    const int64_t lines = int64_t(p.batch) * chunks_.value * width;
    const int steps = ceil_div(height, step);
    const int64_t steps_each = lines * steps / (limits.multiprocessors * kThreadsToFill);
    const int strips = ceil_div(steps, std::clamp<int64_t>(steps_each, 1, kMostSteps));
    rows_ = ceil_div(steps, strips) * step;
    strips_ = Divisor(ceil_div(height, rows_));
    threads_ = lines * strips_.value;
    channels_last_ = p.channels_last;
  }

  Grid grid() const { return {ceil_div(threads_, kThreads), kThreads, 0, true}; }

  // False for a thread that has none.
  DEVICE bool find(Strip& strip) const {
    int64_t index = int64_t(blockIdx.x) * kThreads + threadIdx.x;
    if (index >= threads_) return false;
    if (channels_last_) strip.channel = chunks_.take_digit(index) * vector_;
    strip.column = columns_.take_digit(index);
    const int first = strips_.take_digit(index) * rows_;
    if (!channels_last_) strip.channel = chunks_.take_digit(index) * vector_;
    strip.image = index, strip.rows = {first, min(first + rows_, height_)};
    return true;
  }

 private:
  Divisor chunks_, columns_, strips_;
  int vector_, height_, rows_;
  int64_t threads_;
  bool channels_last_;
};

// The winners of V adjacent channels, which move as one.
template <typename Winner, int V>
struct alignas(sizeof(Winner) * V) Winners {
  Winner of[V];
};

// Calls `body` with the element type, and the most channels that every tensor can move at once.
template <int kMaxBytes, typename Body>
void dispatch_vector(const Problem& p, Body body) {
  dispatch_dtype<2, kMaxBytes>(p.dtype, [&]<typename T>(T) {
    constexpr int kWide = sizeof(T) < 8 ? 16 / sizeof(T) : 1;
    const auto fits = [](const View& view) {
      return !view ||
             (view.c == 1 && (view.n | view.h | view.w) % kWide == 0 && is_aligned(view.data, 16));
    };
    const bool is_wide = p.channels % kWide == 0 && p.winner_is_byte() && fits(p.image) &&
                         fits(p.pooled) && fits(p.winners);
    is_wide ? body.template operator()<T, kWide>() : body.template operator()<T, 1>();
  });
}

// False if they have no kernel for the problem.
bool run_planes(const Problem& p, const Device& device);
bool run_square(const Problem& p, const Device& device);

}  // namespace torch_ext::max_pool
