// What a thread does to its chunks, in each pass of forward and of backward.
#pragma once

#include "batch_norm/fused_flags.cuh"
#include "batch_norm/reduce.cuh"

namespace torch_ext::batch_norm {

// A slot holds a chunk of each tensor, a block's worth of chunks apart.
template <typename T>
DEVICE void read_staged(const char* slot, int tensor, Acc<T> (&values)[kWidth<T>]) {
  Pack<T, kWidth<T>>::load(slot + tensor * blockDim.x * kChunkBytes).to(values);
}

DEVICE char* staged(char* slot, int tensor) { return slot + tensor * blockDim.x * kChunkBytes; }

template <typename T, typename Chunks>
class Forward {
 public:
  using Scalar = Acc<T>;
  using Chunk = typename Chunks::Chunk;
  static constexpr int V = kWidth<T>, kOwn = Chunks::kChannels;

  Coefficients<Scalar> coefficients[kOwn];

  DEVICE Forward(const Problem& p, const Chunks& chunks)
      : p_(p),
        chunks_(chunks),
        input_(p.input, chunks),
        residual_(p.residual, chunks),
        output_(p.output, chunks) {}

  DEVICE void fetch_for_reduce(FusedFlags, int item, char* slot) const {
    input_.fetch(chunks_[item], slot);
  }

  DEVICE void fetch_for_apply(FusedFlags flags, int item, char* slot) const {
    if (flags.has_residual()) residual_.fetch(chunks_[item], staged(slot, 1));
  }

  // Welford's update, which loses nothing to a large mean or to an outlier.
  DEVICE void reduce(FusedFlags, int item, const char* slot) {
    const Chunk chunk = chunks_[item];
    if (!chunk.exists()) return;
    Scalar x[V];
    read_staged<T>(slot, 0, x);
    if constexpr (kOwn > 1) {
      const Scalar share = reciprocal(++count_);
      UNROLL for (int i = 0; i < V; ++i) {
        const Scalar distance = x[i] - mean_[i];
        mean_[i] += distance * share;
        squares_[i] += distance * (x[i] - mean_[i]);
      }
    } else {
      if (count_ == 0) mean_[0] = widen(reinterpret_cast<const T*>(slot)[chunk.first]);
      if (chunk.is_partial()) {
        UNROLL for (int i = 0; i < V; ++i) {
          x[i] = i >= chunk.first && i < chunk.last ? x[i] : mean_[0];
        }
      }
      Scalar sum = 0, squares = 0;
      UNROLL for (int i = 0; i < V; ++i) {
        const Scalar distance = x[i] - mean_[0];
        sum += distance, squares += distance * distance;
      }
      count_ += chunk.last - chunk.first;
      const Scalar shift = sum * reciprocal(count_);
      mean_[0] += shift;
      squares_[0] += squares - sum * shift;
    }
  }

  template <typename Scratch>
  DEVICE Sums sum_threads(const Scratch& scratch) const {
    return scratch.template sum_threads<true>(chunks_, count_, mean_, squares_);
  }

  DEVICE void apply(FusedFlags flags, int item, const char* slot) const {
    const Chunk chunk = chunks_[item];
    Scalar z[V];
    read_staged<T>(slot, 0, z);
    UNROLL for (int i = 0; i < V; ++i) z[i] = coefficients[i % kOwn].normalize(z[i]);
    if (flags.has_residual()) {
      Scalar residual[V];
      read_staged<T>(slot, 1, residual);
      UNROLL for (int i = 0; i < V; ++i) z[i] += residual[i];
      if (flags.has_mask()) write_mask(flags.activation(p_), chunk, z);
    }
    activate<Scalar, kIsCoarse<T>>(flags.activation(p_), z);
    output_.store(chunk, z);
  }

  // Backward fetches whole words of the mask, which may reach three bytes into a gap.
  DEVICE void pad_mask() const {
    const Gap gap = chunks_.gap_in_mask();
    for (int i = 0; i < 3 && gap.begin + i < gap.end; ++i) {
      p_.mask[gap.begin + i] = p_.mask[gap.end - 1 - i] = 0;
    }
  }

 private:
  // Lanes whose chunks are shorter than a byte of the mask pool their bits.
  DEVICE void write_mask(const Activation& activation, const Chunk& chunk,
                         const Scalar (&z)[V]) const {
    unsigned bits = 0;
    const auto gather = [&](Activation::Kind kind) {
      UNROLL for (int i = 0; i < V; ++i) bits |= unsigned(passes_gradient({kind}, z[i])) << i;
    };
    switch (activation.kind) {
      case Activation::leaky_relu: gather(Activation::leaky_relu); break;
      case Activation::relu6: gather(Activation::relu6); break;
      default: gather(Activation::relu);
    }
    bits = chunk.has_bits ? (bits << chunk.bit % 8) | 256 : 0;
    UNROLL for (int lane = 1; lane < 8 / V; lane *= 2) {
      bits |= __shfl_xor_sync(kAllLanes, bits, lane);
    }
    if (bits && (V == 8 || chunk.bit % 8 == 0)) p_.mask[chunk.bit >> 3] = bits;
  }

  const Problem& p_;
  const Chunks chunks_;
  const ChannelStream<T, Chunks::kAreWhole> input_, residual_, output_;
  Scalar count_ = 0, mean_[kOwn] = {}, squares_[kOwn] = {};
};

template <typename T, typename Chunks>
class Backward {
 public:
  using Scalar = Acc<T>;
  using Chunk = typename Chunks::Chunk;
  static constexpr int V = kWidth<T>, kOwn = Chunks::kChannels;

  Coefficients<Scalar> coefficients[kOwn];

  DEVICE Backward(const Problem& p, const Chunks& chunks)
      : p_(p),
        chunks_(chunks),
        input_(p.input, chunks),
        grad_output_(p.grad_output, chunks),
        residual_(p.residual, chunks),
        grad_input_(p.grad_input, chunks),
        grad_residual_(p.grad_residual, chunks) {}

  DEVICE void fetch_for_reduce(FusedFlags flags, int item, char* slot) const {
    const Chunk chunk = chunks_[item];
    input_.fetch(chunk, slot);
    grad_output_.fetch(chunk, staged(slot, 1));
    if (flags.has_residual()) residual_.fetch(chunk, staged(slot, 2));
    if (flags.has_mask())
      copy_async<4>(mask_word(slot), p_.mask + (chunk.bit >> 5 << 2), chunk.exists());
  }

  DEVICE void fetch_for_apply(FusedFlags, int, char*) const {}

  DEVICE void reduce(FusedFlags flags, int item, char* slot) {
    const Chunk chunk = chunks_[item];
    if (!chunk.exists()) return;
    Scalar centred[V], g[V];
    read(flags, chunk, slot, centred, g);
    if (kOwn == 1 && chunk.is_partial()) {
      UNROLL for (int i = 0; i < V; ++i) {
        if (i < chunk.first || i >= chunk.last) centred[i] = g[i] = 0;
      }
    }
    UNROLL for (int i = 0; i < V; ++i) {
      sum_[i % kOwn] += g[i];
      products_[i % kOwn] += g[i] * centred[i];
    }
  }

  template <typename Scratch>
  DEVICE Sums sum_threads(const Scratch& scratch) const {
    return scratch.template sum_threads<false>(chunks_, 0, sum_, products_);
  }

  DEVICE void apply(FusedFlags flags, int item, char* slot) const {
    const Chunk chunk = chunks_[item];
    Scalar centred[V], g[V];
    read(flags, chunk, slot, centred, g);
    if (flags.has_grad_residual()) grad_residual_.store(chunk, g);
    if (!flags.has_grad_input()) return;
    UNROLL for (int i = 0; i < V; ++i) {
      const Coefficients<Scalar>& c = coefficients[i % kOwn];
      g[i] = fma(g[i], c.scale, c.offset);
      if (p_.training) g[i] = fma(centred[i], c.slope, g[i]);
    }
    grad_input_.store(chunk, g);
  }

 private:
  // The mask takes the residual's place in a slot, at 4 bytes a thread.
  DEVICE static char* mask_word(char* slot) {
    return staged(slot, 2) - threadIdx.x * (kChunkBytes - 4);
  }

  // The input less its mean, and the gradient before the activation.
  DEVICE void read(FusedFlags flags, const Chunk& chunk, char* slot, Scalar (&centred)[V],
                   Scalar (&g)[V]) const {
    const Activation activation = flags.activation(p_);
    read_staged<T>(slot, 0, centred);
    read_staged<T>(slot, 1, g);
    UNROLL for (int i = 0; i < V; ++i) centred[i] -= coefficients[i % kOwn].mean;
    if (flags.has_mask()) {
      const uint32_t bits = *reinterpret_cast<const uint32_t*>(mask_word(slot)) >> (chunk.bit & 31);
      // With the kind tested for each element, the compiler branches on every bit.
      if (activation.kind == Activation::leaky_relu) {
        const Scalar slope = activation.slope<Scalar>();
        UNROLL for (int i = 0; i < V; ++i) g[i] *= bits & 1 << i ? 1 : slope;
      } else {
        UNROLL for (int i = 0; i < V; ++i) g[i] = bits & 1 << i ? g[i] : 0;
      }
    } else if (activation) {
      Scalar z[V];
      UNROLL for (int i = 0; i < V; ++i) {
        z[i] = fma(centred[i], coefficients[i % kOwn].scale, coefficients[i % kOwn].bias);
      }
      if (flags.has_residual()) {
        Scalar residual[V];
        read_staged<T>(slot, 2, residual);
        UNROLL for (int i = 0; i < V; ++i) z[i] = p_.gated ? residual[i] : z[i] + residual[i];
      }
      activate_backward<Scalar, kIsCoarse<T>>(activation, z, g);
    }
  }

  const Problem& p_;
  const Chunks chunks_;
  const ChannelStream<T, Chunks::kAreWhole> input_, grad_output_, residual_, grad_input_,
      grad_residual_;
  Scalar sum_[kOwn] = {}, products_[kOwn] = {};
};

}  // namespace torch_ext::batch_norm
