// What the mosaic's CUDA-core kernels do for the batch norms on either side of the convolution.
#pragma once

#include "common/cuda/ptx.cuh"
#include "depthwise/definition.cuh"

namespace torch_ext::depthwise {

// Calls `body` with an activation whose kind the compiler knows.
template <typename Body>
DEVICE void with_known_kind(const Activation& activation, Body body) {
  const auto as = [&]<Activation::Kind kKind>() {
    body.template operator()<kKind>(Activation{kKind, activation.slope32});
  };
  switch (activation.kind) {
    case Activation::none: return as.template operator()<Activation::none>();
    case Activation::relu: return as.template operator()<Activation::relu>();
    case Activation::relu6: return as.template operator()<Activation::relu6>();
    case Activation::leaky_relu: return as.template operator()<Activation::leaky_relu>();
    case Activation::silu: return as.template operator()<Activation::silu>();
    case Activation::hardswish: return as.template operator()<Activation::hardswish>();
    default: return as.template operator()<Activation::gelu>();
  }
}

// The norm before the convolution, for kCount adjacent channels.
template <typename T, int kCount>
class NormPrologue {
 public:
  // Fills a block's table: its scales, then its biases, then its means.
  DEVICE static void stage(const Problem& p, int first_channel, int channels, float* table) {
    for (int i = threadIdx.x; i < channels; i += blockDim.x) {
      Affine<float> norm{};
      if (p.before && first_channel + i < p.channels) {
        norm = read_norm<T>(p.before, first_channel + i);
      }
      table[i] = norm.scale, table[channels + i] = norm.bias, table[2 * channels + i] = norm.mean;
    }
  }

  DEVICE NormPrologue(const float* entry, int channels) {
    constexpr int kPack = kCount < 4 ? kCount : 4;
    UNROLL for (int i = 0; i < kCount; i += kPack) {
      Pack<float, kPack>::load(entry + i).to(scale_ + i);
      Pack<float, kPack>::load(entry + channels + i).to(bias_ + i);
      Pack<float, kPack>::load(entry + 2 * channels + i).to(mean_ + i);
    }
  }

  DEVICE float centre(float x, int i) const { return x - mean_[i]; }
  DEVICE float normalize(float centred, int i) const { return fmaf(centred, scale_[i], bias_[i]); }

  // Normalises and activates 16 bytes in place. Clamps take two 16-bit elements at once.
  template <Activation::Kind kKind>
  DEVICE void apply(const Activation& activation, char* chunk) const {
    constexpr bool kClampsPairs = sizeof(T) == 2 && Activation::clamps(kKind);
    float z[kCount];
    Pack<T, kCount>::load(chunk).to(z);
    UNROLL for (int i = 0; i < kCount; ++i) z[i] = normalize(centre(z[i], i), i);
    if (!kClampsPairs) activate<float, kIsCoarse<T>>(activation, z);
    auto pack = Pack<T, kCount>::from(z);
    if constexpr (kClampsPairs) {
      UNROLL for (uint32_t& pair : pack.items) {
        pair = pair_at_least<T>(pair, 0);
        if (kKind == Activation::relu6) pair = pair_at_most<T>(pair, narrow_pair<T>(6, 6));
      }
    }
    pack.store(chunk);
  }

 private:
  float scale_[kCount], bias_[kCount], mean_[kCount];
};

// A thread's shifted_sums of its V channels. Rows are arrays of [column][channel], and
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

  // Turns a row of inputs into what the filter saw, and its gradients into those of the norm's
  // output, which it counts.
  template <int kSize, typename Exists>
  DEVICE void add_gradients(const Problem& p, const NormPrologue<T, V>& norm, float (&x)[kSize],
                            float (&gradients)[kSize], Exists exists) {
    with_known_kind(p.input_activation, [&]<Activation::Kind kKind>(const Activation& activation) {
      UNROLL for (int i = 0; i < kSize; ++i) {
        // Every activation is 0 at 0, and so is a clamp's derivative.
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
  DEVICE void write(const Problem& p, int partial, int first_channel, int channels,
                    char* scratch) const {
    auto* const parked = reinterpret_cast<ShiftedSums<float>*>(scratch);
    __syncthreads();
    UNROLL for (int v = 0; v < V; ++v) {
      parked[threadIdx.x * V + v] = {float(rows_) * columns_, pivot_[v], sum_[v], sum_sq_[v]};
    }
    __syncthreads();
    const int i = threadIdx.x;
    if (i >= min(channels, p.channels - first_channel)) return;
    ShiftedSums<double> total{};
    for (int entry = i; entry < blockDim.x * V; entry += channels) {
      const ShiftedSums<float> one = parked[entry];
      total += {one.count, one.pivot, one.sum, one.sum_sq};
    }
    p.shifted_sums[int64_t(partial) * p.channels + first_channel + i] = total;
  }

 private:
  int rows_ = 0, columns_ = 0;
  float pivot_[V] = {}, sum_[V] = {}, sum_sq_[V] = {};
};

}  // namespace torch_ext::depthwise
