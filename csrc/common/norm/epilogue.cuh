// Summing a GPU kernel's results for a norm: its outputs, or its input gradients.
#pragma once

#include "common/norm/prologue.cuh"

namespace torch_ext {

// A thread's sums for its V channels. Rows are arrays of [column][channel], and
// `exists(column)` is false for padding.
template <typename T, int V>
class MomentsEpilogue {
 public:
  // Counts a row of outputs as they will be stored. The pivot is the thread's first output.
  template <int kSize, typename Exists>
  DEVICE void add_outputs(const float (&row)[kSize], Exists exists) {
    float y[kSize];
    UNROLL for (int i = 0; i < kSize; i += V) Pack<T, V>::from(row + i).to(y + i);
    if (rows_++ == 0) {
      UNROLL for (int i = kSize - 1; i >= 0; --i) {
        if (exists(i / V)) pivot_[i % V] = y[i], columns_ += i % V == 0;
      }
    }
    UNROLL for (int i = 0; i < kSize; ++i) {
      const float distance = y[i] - pivot_[i % V];
      if (!exists(i / V)) continue;
      sum_[i % V] += distance;
      sum_sq_[i % V] = fmaf(distance, distance, sum_sq_[i % V]);
    }
  }

  // Turns a row of inputs into what the kernel saw, and its gradients into those of the norm's
  // output, which it counts.
  template <int kSize, typename Exists>
  DEVICE void add_gradients(const Activation& input_activation, const NormPrologue<T, V>& norm,
                            float (&x)[kSize], float (&gradients)[kSize], Exists exists) {
    with_known_kind(input_activation, [&]<Activation::Kind kKind>(const Activation& activation) {
      UNROLL for (int i = 0; i < kSize; ++i) {
        // Padding is 0 because each kind is 0 at 0, as is a clamp's derivative.
        static_assert(Activation::kKinds == 7, "a new kind must be 0 at 0, or be masked here");
        const float centred = norm.centre(x[i], i % V);
        float z[] = {exists(i / V) ? norm.normalize(centred, i % V) : 0};
        float g[] = {exists(i / V) || Activation::clamps(kKind) ? gradients[i] : 0};
        activate_backward<float, kIsCoarse<T>>(activation, z, g);
        activate<float, kIsCoarse<T>>(activation, z);
        x[i] = z[0], gradients[i] = g[0];
        sum_[i % V] += g[0];
        sum_sq_[i % V] = fmaf(g[0], centred, sum_sq_[i % V]);
      }
    });
  }

  // Adds up the block's strips. Threads lie across its channels first.
  DEVICE void write(const HostedNorms& norms, int all_channels, int partial, int first_channel,
                    int channels, char* scratch) const {
    auto* const parked = reinterpret_cast<ShiftedSums<float>*>(scratch);
    __syncthreads();
    UNROLL for (int v = 0; v < V; ++v) {
      parked[threadIdx.x * V + v] = {float(rows_) * columns_, pivot_[v], sum_[v], sum_sq_[v]};
    }
    __syncthreads();
    const int i = threadIdx.x;
    if (i >= min(channels, all_channels - first_channel)) return;
    ShiftedSums<double> total{};
    for (int entry = i; entry < blockDim.x * V; entry += channels) {
      const ShiftedSums<float> one = parked[entry];
      total += {one.count, one.pivot, one.sum, one.sum_sq};
    }
    norms.partials[int64_t(partial) * all_channels + first_channel + i] = total;
  }

 private:
  int rows_ = 0, columns_ = 0;
  float pivot_[V] = {}, sum_[V] = {}, sum_sq_[V] = {};
};

}  // namespace torch_ext
