// What the kernels for filters of up to four taps share.
//
// A shorter filter is the end of one of four, whose first taps are masked like those that would
// reach into another sequence. A masked tap is skipped and not multiplied by 0, so no NaN gets
// past.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"

#include "causal/problem.h"

namespace torch_ext::causal {

constexpr int kHalo = kShortTaps - 1;

void run_along_channels(const Problem& problem, const Device& device);
void run_along_tokens(const Problem& problem, const Device& device);

inline Grid grid_of(const Plan& plan) {
  return {ceil_div(plan.threads, kThreads), kThreads, 0, true};
}

// Calls `body` with a value of the element type, and with `backward` and `has_silu` as constants.
template <typename Body>
void dispatch_kind(const Problem& p, Body body) {
  dispatch_dtype<2, 4>(p.dtype, [&](auto element) {
    dispatch_value<0, 1>(p.backward, [&](auto backward) {
      dispatch_value<0, 1>(p.has_silu, [&](auto has_silu) { body(element, backward, has_silu); });
    });
  });
}

// The masks of four tokens, for the filter's width alone.
DEVICE uint32_t width_masks(const Problem& p) { return (0xf0 >> p.width & 0xf) * 0x01010101u; }

// Any token of a channel, the states' too. It is zero if there is none.
template <typename T>
DEVICE T token_at(const Problem& p, int n, int channel, int t) {
  const bool is_state = t < 0 && p.states && t > -p.width;
  const T* address =
      is_state ? p.states.at<T>(n, channel, t + p.width - 1) : p.input.at<T>(n, channel, t);
  return *(is_state || (t >= 0 && t < p.length) ? address : reinterpret_cast<const T*>(&zero_bits));
}

// SiLU of 2h is h * (1 + tanh(h)).
template <typename T>
DEVICE float times_twice_sigmoid(float factor, float h, float* tanh) {
  if constexpr (kIsCoarse<T>) {
    return fmaf(factor, *tanh = rough_tanh(h), factor);
  } else {
    const float twice = reciprocal(fmaf(0.5f, exponential(-2 * h), 0.5f));
    return *tanh = twice - 1, factor * twice;
  }
}

template <typename T>
DEVICE float silu_of_twice(float h) {
  float tanh;
  return times_twice_sigmoid<T>(h, h, &tanh);
}

// The gradient of h.
template <typename T>
DEVICE float pull_through_silu(float gradient, float h) {
  float tanh;
  const float scaled = times_twice_sigmoid<T>(gradient, h, &tanh);
  return fmaf(scaled, fmaf(-h, tanh, h), scaled);
}

// V channels' filters, which are halved for a SiLU. Backward, also their gradients.
template <typename T, int V>
struct Filters {
  float taps[kShortTaps][V], bias[V];
  float grad_taps[kShortTaps][V] = {}, grad_bias[V] = {};

  DEVICE Filters(const Problem& p, int channel) {
    RawParameter<T> raw[kShortTaps + 1][V];
    UNROLL for (int v = 0; v < V; ++v) {
      UNROLL for (int k = 0; k < kShortTaps; ++k) {
        const int own = k - kShortTaps + p.width;
        raw[k][v].load(p.weight, p.weight.offset(channel + v, own, 0, 0), own >= 0);
      }
      raw[kShortTaps][v].load(p.bias, (channel + v) * p.bias.n);
    }
    UNROLL for (int v = 0; v < V; ++v) {
      UNROLL for (int k = 0; k < kShortTaps; ++k) taps[k][v] =
          as_used(p, raw[k][v].value(p.weight));
      bias[v] = as_used(p, raw[kShortTaps][v].value(p.bias));
    }
  }

  // `x` is a token's window. Gives its output, or replaces the gradient of that by the gradient of
  // the window's oldest token.
  template <bool kBackward, bool kHasSilu>
  DEVICE void apply(uint32_t masks, int token, const float (*x)[V], float* values, float (*dx)[V]) {
    unsigned counts[kShortTaps];
    UNROLL for (int k = 0; k < kShortTaps; ++k) counts[k] = masks & 1u << (token % 4 * 8 + k);
    UNROLL for (int v = 0; v < V; ++v) {
      // Backward has no use for a padding token's.
      float z = kBackward || counts[kHalo] ? fmaf(taps[kHalo][v], x[kHalo][v], bias[v]) : 0;
      UNROLL for (int k = 0; k < kHalo; ++k) add_if(counts[k], z, taps[k][v], x[k][v]);
      if constexpr (kBackward) {
        const float dz = kHasSilu ? pull_through_silu<T>(values[v], z) : values[v];
        dx[kHalo][v] = 0;
        UNROLL for (int k = 0; k < kShortTaps; ++k) {
          add_if(counts[k], dx[k][v], taps[k][v], dz),
              add_if(counts[k], grad_taps[k][v], x[k][v], dz);
        }
        add_if(counts[kHalo], grad_bias[v], 1, dz);
        values[v] = dx[0][v];
      } else {
        values[v] = kHasSilu ? silu_of_twice<T>(z) : z;
      }
    }
  }

  DEVICE void forget_sums() {
    UNROLL for (int i = 0; i < kShortTaps * V; ++i) grad_taps[i / V][i % V] = grad_bias[i % V] = 0;
  }

  DEVICE void store_sums(const Problem& p, int64_t partial, int channel) const {
    UNROLL for (int v = 0; v < V; ++v) {
      UNROLL for (int k = 0; k < kShortTaps; ++k) {
        const int own = k - kShortTaps + p.width;
        if (own >= 0)
          *p.weight_sums.at<float>(partial, channel + v, own) = grad_taps[k][v] * scale_of(p);
      }
      *p.bias_sums.at<float>(partial, channel + v) = grad_bias[v] * scale_of(p);
    }
  }

 private:
  DEVICE static float scale_of(const Problem& p) { return p.has_silu ? 0.5f : 1; }

  DEVICE static float as_used(const Problem& p, float parameter) {
    return (p.rounds_parameters ? rounded<T>(parameter) : parameter) * scale_of(p);
  }

  // Left to itself, the compiler adds a move or a shift to each.
  DEVICE static void add_if(unsigned flag, float& sum, float a, float b) {
    asm("{ .reg .pred p; setp.ne.s32 p, %3, 0; @p fma.rn.f32 %0, %1, %2, %0; }"
        : "+f"(sum)
        : "f"(a), "f"(b), "r"(flag));
  }
};

// A thread's own slots in shared memory: kParts of them for each of the stages, which take turns.
template <typename Slot, int kParts, int kStages>
class Ring {
 public:
  DEVICE Ring() {
    __shared__ Slot slots[kStages * kParts * kThreads];
    own_ = slots + threadIdx.x;
  }

  // `request` starts the copies into the slots of the moment. Before the first turn it has filled
  // all stages but one.
  template <typename Request>
  DEVICE void start(Request request) {
    UNROLL for (int stage = 1; stage < kStages; ++stage) refill(request);
  }

  // Refills the stage that was read last, and waits for the oldest.
  template <typename Request>
  DEVICE void turn(Request request) {
    refill(request);
    await_copies<kStages - 1>();
  }

  template <typename Item>
  DEVICE Item& part(int index) const {
    return reinterpret_cast<Item&>(own_[index * kThreads]);
  }

 private:
  template <typename Request>
  DEVICE void refill(Request request) {
    request(), commit_copies();
    const bool wraps = ++stage_ == kStages;
    stage_ = wraps ? 0 : stage_, own_ += (wraps ? 1 - kStages : 1) * kParts * kThreads;
  }

  Slot* own_;
  int stage_ = 0;
};

}  // namespace torch_ext::causal
