// The arithmetic of the CUDA-core kernels. A thread walks down a strip kColumns positions wide and
// V channels deep, and reads each row of it once. Rows are arrays of [column][channel].
#pragma once

#include "depthwise/definition.cuh"
#include "depthwise/walk/tiling.h"

namespace torch_ext::depthwise {

template <int K, int S, int kColumns, int V>
class ForwardWalker {
 public:
  static constexpr int kDepth = ceil_div(K, S);  // output rows that one input row can feed
  static constexpr int kSpan = S * (kColumns - 1) + K;

  DEVICE void load_filter(const float* filters) {
    UNROLL for (int v = 0; v < V; ++v) {
      UNROLL for (int tap = 0; tap < K * K; ++tap) filter_[tap][v] = filters[v * (K * K + 1) + tap];
      bias_[v] = filters[v * (K * K + 1) + K * K];
    }
  }

  // Takes row `j` of a step's S input rows. `is_wanted(age)` may rule out the output row that was
  // begun `age` steps ago. Rows age for free: the first product of a step reads the sums of age - 1
  // and writes those of age.
  template <typename IsWanted>
  DEVICE void take(int j, const float (&x)[kSpan * V], IsWanted is_wanted) {
    UNROLL for (int age = kDepth - 1; age >= 0; --age) {
      const int r = S * age + j;
      if (r >= K || !is_wanted(age)) continue;
      UNROLL for (int s = 0; s < K; ++s) {
        UNROLL for (int i = 0; i < kColumns * V; ++i) {
          const int column = i / V, v = i % V;
          const float so_far = j + s > 0 ? sums_[age][i] : age > 0 ? sums_[age - 1][i] : bias_[v];
          sums_[age][i] = fmaf(filter_[r * K + s][v], x[(S * column + s) * V + v], so_far);
        }
      }
    }
  }

  // The output row that was begun kDepth - 1 steps ago.
  DEVICE auto& finished() { return sums_[kDepth - 1]; }

 private:
  float filter_[K * K][V], bias_[V];
  float sums_[kDepth][kColumns * V] = {};
};

// Keeps a window of output gradients. Each step covers S rows of S * kColumns inputs, and the same
// window element serves an input's gradient and the weight gradient of the tap between them.
template <int K, int S, int kColumns, int V>
class BackwardWalker {
 public:
  static constexpr int kDepth = ceil_div(K, S);
  static constexpr int kSpan = kColumns + kDepth - 1, kInputs = S * kColumns;

  DEVICE void load_filter(const float* filters) {
    UNROLL for (int v = 0; v < V; ++v) {
      UNROLL for (int tap = 0; tap < K * K; ++tap) filter_[tap][v] = filters[v * (K * K + 1) + tap];
    }
  }

  // Ages the window, and returns its newest row for the caller to fill.
  DEVICE auto& advance() {
    UNROLL for (int age = kDepth - 1; age > 0; --age) {
      UNROLL for (int i = 0; i < kSpan * V; ++i) window_[age][i] = window_[age - 1][i];
    }
    return window_[0];
  }

  DEVICE void input_gradient(int j, float (&dx)[kInputs * V]) const {
    UNROLL for (int i = 0; i < kInputs * V; ++i) dx[i] = 0;
    for_each_product(
        j, [&](int tap, int v, int i, float dy) { dx[i] = fmaf(filter_[tap][v], dy, dx[i]); });
  }

  DEVICE void add_weight_gradient(int j, const float (&x)[kInputs * V]) {
    for_each_product(j, [&](int tap, int v, int i, float dy) {
      gradients_[v][tap] = fmaf(x[i], dy, gradients_[v][tap]);
    });
  }

  DEVICE void add_bias_gradient() {
    constexpr int kCentre = K / 2 / S;
    UNROLL for (int i = 0; i < kColumns * V; ++i) {
      gradients_[i % V][K * K] += window_[kCentre][(kDepth - 1 - kCentre) * V + i];
    }
  }

  // Adds the gradients of the `members` threads that share each channel, and writes them as
  // partial sum `partial`. `thread_of(group, member)` finds them; a group is V channels.
  template <typename ThreadOf>
  DEVICE void write_partial(const Problem& p, int partial, int first_channel, int channels,
                            int members, char* scratch, ThreadOf thread_of) const {
    constexpr int kSums = V * (K * K + 1), kPitch = parked_pitch(V, K);
    float* parked = reinterpret_cast<float*>(scratch);
    __syncthreads();
    UNROLL for (int i = 0; i < kSums; ++i) {
      parked[threadIdx.x * kPitch + i] = gradients_[i / (K * K + 1)][i % (K * K + 1)];
    }
    __syncthreads();
    const int count = min(channels, p.channels - first_channel) * (K * K + 1);
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      float sum = 0;
      for (int member = 0; member < members; ++member) {
        sum += parked[thread_of(i / kSums, member) * kPitch + i % kSums];
      }
      p.partial_sums<float>(partial, first_channel)[i] = sum;
    }
  }

 private:
  template <typename Body>
  DEVICE void for_each_product(int j, Body body) const {
    UNROLL for (int age = 0; age < kDepth; ++age) {
      const int r = S * age + j;
      if (r >= K) continue;
      UNROLL for (int column = 0; column < kColumns; ++column) {
        UNROLL for (int s = 0; s < K; ++s) {
          UNROLL for (int v = 0; v < V; ++v) {
            body(r * K + s, v, (S * column + s % S) * V + v,
                 window_[age][(column + kDepth - 1 - s / S) * V + v]);
          }
        }
      }
    }
  }

  float filter_[K * K][V];
  float window_[kDepth][kSpan * V] = {};
  float gradients_[V][K * K + 1] = {};
};

// Calls `body` with the element type, filter size and stride of a CUDA-core kernel.
template <typename Body>
void dispatch_fma(const Problem& p, Body body) {
  dispatch_dtype<2, 4>(p.dtype, [&](auto element) {
    dispatch_value<3, 5, 7>(p.h.filter, [&](auto filter) {
      dispatch_value<1, 2>(p.h.stride, [&](auto stride) { body(element, filter, stride); });
    });
  });
}

}  // namespace torch_ext::depthwise
