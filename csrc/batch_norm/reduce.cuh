// Adding up what the threads of a block, and the blocks of a group, found for each channel.
#pragma once

#include "batch_norm/chunks.cuh"

#include "batch_norm/channel.h"

namespace torch_ext::batch_norm {

// The start of a block's shared memory. Thread c is in charge of the group's channel c.
template <typename T, bool kChannelsLast>
class Scratch {
 public:
  using Scalar = Acc<T>;

  DEVICE explicit Scratch(const Plan& plan) : channels_(kChannelsLast ? plan.channels : 1) {}

  DEVICE Scalar* pivots() const { return counts() + blockDim.x; }
  DEVICE Coefficients<Scalar>* coefficients() const {
    return reinterpret_cast<Coefficients<Scalar>*>(pivots() + channels_);
  }

  // Each thread brings a count, and two numbers for each of its channels.
  // `add(sums, channel, count, first, second)` folds such a set into a channel's sums.
  template <typename Chunks, int kOwn, typename Add>
  DEVICE Sums sum_threads(const Chunks& chunks, Scalar count, const Scalar (&first)[kOwn],
                          const Scalar (&second)[kOwn], Add add) const {
    Sums sums{};
    if constexpr (kChannelsLast) {
      using Own = Pack<Scalar, 16 / sizeof(Scalar)>;
      Scalar* const firsts = reinterpret_cast<Scalar*>(shared_memory());
      Scalar* const seconds = firsts + blockDim.x * kOwn;
      UNROLL for (int i = 0; i < kOwn; i += 16 / sizeof(Scalar)) {
        Own::from(first + i).store(firsts + threadIdx.x * kOwn + i);
        Own::from(second + i).store(seconds + threadIdx.x * kOwn + i);
      }
      if (chunks.local_channel == 0) counts()[chunks.member] = count;
      __syncthreads();
      for_each_share(chunks.members, [&](int member, int channel) {
        const int entry = member * channels_ + channel;
        add(sums, channel, counts()[member], firsts[entry], seconds[entry]);
      });
    } else {
      __syncthreads();
      add(sums, 0, count, first[0], second[0]);
    }
    return sum_helpers(sums);
  }

  DEVICE Sums sum_parts(const Problem& p, const Plan& plan, int first_channel) const {
    Sums sums{};
    for_each_share(plan.parts, [&](int part, int channel) {
      if (first_channel + channel >= p.channels) return;
      sums += p.workspace[int64_t(part) * p.channels + first_channel + channel];
    });
    return sum_helpers(sums);
  }

 private:
  DEVICE Scalar* counts() const {
    constexpr int kParked = kChannelsLast ? 2 * kWidth<T> * sizeof(Scalar) : sizeof(Sums);
    return reinterpret_cast<Scalar*>(shared_memory() + blockDim.x * kParked);
  }

  // All threads help: those of a channel take turns over its `count` entries.
  template <typename Body>
  DEVICE void for_each_share(int count, Body body) const {
    const int helpers = blockDim.x / channels_, helper = threadIdx.x / channels_;
    if (helper >= helpers) return;
#pragma unroll 4
    for (int i = helper; i < count; i += helpers) body(i, threadIdx.x % channels_);
  }

  DEVICE Sums sum_helpers(Sums sums) const {
    Sums* const parked = reinterpret_cast<Sums*>(shared_memory());
    const int stride = kChannelsLast ? channels_ : kWarp;
    if (!kChannelsLast) sums = {warp_sum(sums.first), warp_sum(sums.second)};
    __syncthreads();
    parked[threadIdx.x] = sums;
    __syncthreads();
    if (threadIdx.x < channels_) {
#pragma unroll 4
      for (int i = threadIdx.x + stride; i < blockDim.x; i += stride) sums += parked[i];
    }
    return sums;
  }

  const int channels_;
};

}  // namespace torch_ext::batch_norm
