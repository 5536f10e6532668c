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

  DEVICE explicit Scratch(const Plan& plan)
      : plan_(plan),
        channels_(kChannelsLast ? plan.channels : 1),
        helpers_(kChannelsLast ? small_quotient(blockDim.x, channels_) : blockDim.x),
        helper_(kChannelsLast ? small_quotient(threadIdx.x, channels_) : threadIdx.x),
        channel_(threadIdx.x - helper_ * channels_) {}

  DEVICE Scalar* pivots() const { return counts() + blockDim.x; }
  DEVICE Coefficients<Scalar>* coefficients() const {
    return reinterpret_cast<Coefficients<Scalar>*>(pivots() + channels_);
  }

  // Each thread brings a count, and for each of its channels the mean and the squared deviations
  // if kMeasures, and otherwise two plain sums.
  template <bool kMeasures, typename Chunks, int kOwn>
  DEVICE Sums sum_threads(const Chunks& chunks, Scalar count, const Scalar (&first)[kOwn],
                          const Scalar (&second)[kOwn]) const {
    ShiftedSums<Scalar> own{};
    const auto add = [&](Scalar count, Scalar first, Scalar second) {
      if (kMeasures) return own += {count, first, 0, second};
      own.sum += first, own.sum_sq += second;
    };
    if constexpr (kChannelsLast) {
      using Own = Pack<Scalar, 16 / sizeof(Scalar)>;
      Scalar* const firsts = reinterpret_cast<Scalar*>(shared_memory());
      Scalar* const seconds = firsts + blockDim.x * kOwn;
      UNROLL for (int i = 0; i < kOwn; i += 16 / sizeof(Scalar)) {
        Own::from(first + i).store(firsts + threadIdx.x * kOwn + i);
        Own::from(second + i).store(seconds + threadIdx.x * kOwn + i);
      }
      if (kMeasures && chunks.local_column == 0) counts()[chunks.member] = count;
      __syncthreads();
      const bool are_adjacent = plan_.rows.are_planes;
      const int own_column = are_adjacent ? channel_ * plan_.copies.value : channel_;
      in_batches<kOwn>(
          helper_, helper_ < helpers_ ? chunks.members * plan_.copies.value : 0, helpers_,
          [&](int index) {
            const int member = plan_.copies.quotient(index),
                      copy = index - member * plan_.copies.value;
            const int entry =
                member * plan_.columns + own_column + copy * (are_adjacent ? 1 : channels_);
            return Entry{kMeasures ? counts()[member] : 0, firsts[entry], seconds[entry]};
          },
          [&](const Entry& one) { add(one.count, one.first, one.second); });
    } else {
      __syncthreads();
      add(count, first[0], second[0]);
    }
    return sum_helpers(kMeasures ? sums_about(pivots()[channel_], own) : Sums{own.sum, own.sum_sq});
  }

  DEVICE Sums sum_parts(const Problem& p, int first_channel) const {
    constexpr int kUsualParts = 9;  // for each helper
    const bool helps = helper_ < helpers_ && first_channel + channel_ < p.channels;
    const Sums* const own = p.workspace + first_channel + channel_;
    Sums sums{};
    in_batches<kChannelsLast ? kUsualParts : 1>(
        helper_, helps ? plan_.parts : 0, helpers_,
        [&](int part) { return *stepped(own, p.channels * sizeof(Sums), part); },
        [&](const Sums& one) { sums += one; });
    return sum_helpers(sums);
  }

 private:
  struct Entry {
    Scalar count, first, second;
  };

  DEVICE Scalar* counts() const {
    constexpr int kParked = kChannelsLast ? 2 * kWidth<T> * sizeof(Scalar) : sizeof(Sums);
    return reinterpret_cast<Scalar*>(shared_memory() + blockDim.x * kParked);
  }

  DEVICE Sums sum_helpers(Sums sums) const {
    Sums* const parked = reinterpret_cast<Sums*>(shared_memory());
    const int stride = kChannelsLast ? channels_ : kWarp;
    if (!kChannelsLast) sums = {warp_sum(sums.first), warp_sum(sums.second)};
    __syncthreads();
    parked[threadIdx.x] = sums;
    __syncthreads();
    if (threadIdx.x < channels_) {
      in_batches<8>(
          threadIdx.x + stride, blockDim.x, stride, [&](int i) { return parked[i]; },
          [&](const Sums& one) { sums += one; });
    }
    return sums;
  }

  const Plan& plan_;

  // All threads help: those of a channel take turns over its entries.
  const int channels_, helpers_, helper_, channel_;
};

}  // namespace torch_ext::batch_norm
