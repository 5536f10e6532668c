// The operators by their definitions, as loops whose turns are independent, for any width, dtype
// and strides. Include after numeric.cuh or simd.h.
//
// A turn has some `Channels`: one on a GPU, and a vector's worth on a CPU. Their `read(view,
// offset, stride)` and `write` take any dtype, and a `Value` has a number for each.
#pragma once

#include "causal/problem.h"
#include "common/activation.h"

namespace torch_ext::causal {

// Whether the output at token t reads token `source`. The states go with the first token.
KERNEL_CODE bool counts(const Problem& p, int n, int t, int source) {
  if (!p.sequences) return true;
  const int64_t own = p.sequences(n, t);
  return own >= 0 && own == p.sequences(n, source < 0 ? 0 : source);
}

// Some channels of sequence `n`. An absent tensor reads as zeros.
template <typename Channels>
struct Place {
  using Value = typename Channels::Value;

  int64_t n;
  Channels channels;

  KERNEL_CODE Value get(const View& view, int t) const {
    return view ? channels.read(view, view.offset(n, channels.first, t, 0), view.c) : Value{};
  }

  KERNEL_CODE void set(const View& view, int t, Value value) const {
    channels.write(view, view.offset(n, channels.first, t, 0), view.c, value);
  }

  KERNEL_CODE Value parameter(const View& view, int k = 0) const {
    return view ? channels.read(view, view.offset(channels.first, k, 0, 0), view.n) : Value{};
  }

  KERNEL_CODE Value token(const Problem& p, int t) const {
    return t < 0 ? get(p.states, t + p.width - 1) : get(p.input, t);
  }

  KERNEL_CODE Value convolution(const Problem& p, int t) const {
    Value total = counts(p, n, t, t) ? parameter(p.bias) : Value{};
    for (int k = 0, source = t - p.width + 1; k < p.width; ++k, ++source) {
      if (counts(p, n, t, source)) total += parameter(p.weight, k) * token(p, source);
    }
    return total;
  }

  // The gradient of that.
  KERNEL_CODE Value pull(const Problem& p, int t) const {
    const Value gradient = counts(p, n, t, t) ? get(p.gradient, t) : Value{};
    return p.has_silu ? gradient * silu_slope<false>(convolution(p, t)) : gradient;
  }

  template <typename Pull>
  KERNEL_CODE Value gradient_of(const Problem& p, int source, Pull pull_at) const {
    Value total{};
    for (int k = 0, t = source + p.width - 1; k < p.width && t >= 0; ++k, --t) {
      if (t < p.length && counts(p, n, t, source)) total += parameter(p.weight, k) * pull_at(t);
    }
    return total;
  }
};

// Each of these is called for every place, and for each value of a third index.

struct Forward {
  Problem p;

  template <typename Place>
  KERNEL_CODE void operator()(const Place& at, int t) const {
    const auto z = at.convolution(p, t);
    at.set(p.result, t, p.has_silu ? silu<false>(z) : z);
  }
};

struct KeepPulls {
  Problem p;
  View pulls;

  template <typename Place>
  KERNEL_CODE void operator()(const Place& at, int t) const {
    at.set(pulls, t, at.pull(p, t));
  }
};

struct InputGradient {
  Problem p;
  View pulls;

  template <typename Place>
  KERNEL_CODE void operator()(const Place& at, int source) const {
    at.set(p.result, source, at.gradient_of(p, source, [&](int t) { return at.get(pulls, t); }));
  }
};

struct StateGradient {
  Problem p;

  template <typename Place>
  KERNEL_CODE void operator()(const Place& at, int index) const {
    const auto pull_at = [&](int t) { return at.pull(p, t); };
    at.set(p.grad_states, index, at.gradient_of(p, index - p.width + 1, pull_at));
  }
};

struct ParameterSums {
  Problem p;
  View pulls;

  template <typename Place>
  KERNEL_CODE void operator()(const Place& at, int segment) const {
    const int first = segment * p.plan.span;
    const int end = p.length - first < p.plan.span ? p.length : first + p.plan.span;
    const Place partial{at.n * p.plan.segments + segment, at.channels};
    typename Place::Value of_bias{};
    for (int t = first; t < end; ++t) of_bias += at.get(pulls, t);
    partial.set(p.bias_sums, 0, of_bias);
    for (int k = 0; k < p.width; ++k) {
      typename Place::Value total{};
      for (int t = first, source = t + k - p.width + 1; t < end; ++t, ++source) {
        if (counts(p, at.n, t, source)) total += at.get(pulls, t) * at.token(p, source);
      }
      partial.set(p.weight_sums, k, total);
    }
  }
};

struct Decode {
  Update u;

  template <typename Place>
  KERNEL_CODE void operator()(const Place& at, int) const {
    const Place kept{u.rows ? u.rows(at.n) : at.n, at.channels};
    if (kept.n < 0 || kept.n >= u.state_rows) {
      for (int t = 0; t < u.length; ++t) at.set(u.result, t, typename Place::Value{});
      return;
    }

    // A state that is not a ring is like one whose next place is its first.
    const int size = u.state_length;
    const int next = u.positions && size ? (u.positions(at.n) % size + size) % size : 0;
    for (int t = 0; t < u.length; ++t) {
      auto z = at.parameter(u.bias);
      for (int k = 0, source = t - u.width + 1; k < u.width; ++k, ++source) {
        const int index = next + source + (next + source < 0 ? size : 0);
        z += at.parameter(u.weight, k) *
             (source < 0 ? kept.get(u.states, index) : at.get(u.input, source));
      }
      at.set(u.result, t, u.has_silu ? silu<false>(z) : z);
    }
    for (int i = u.positions && u.length < size ? size - u.length : 0; i < size; ++i) {
      const int source = i + u.length - size;
      const auto x = source < 0 ? kept.get(u.states, i + u.length) : at.get(u.input, source);
      kept.set(u.states, u.positions ? (next + source) % size : i, x);
    }
  }
};

struct CopyEndings {
  Endings e;

  template <typename Place>
  KERNEL_CODE void operator()(const Place& at, int index) const {
    const int64_t end = e.bounds(at.n + 1), back = e.state_length - index;
    const bool exists = end >= back && end - back < e.tokens && end - back >= e.bounds(at.n);
    at.set(e.result, index,
           Place{exists ? end - back : 0, at.channels}.get(exists ? e.input : View{}, 0));
  }
};

// The indices that such a body is called for.
struct Box {
  int batch, channels, length;
  bool is_channels_last;
  bool is_double;

  HOST_DEVICE int64_t volume() const { return int64_t(batch) * channels * length; }
};

inline Box box_of(const Problem& p, int length) {
  return {p.batch, p.channels, length, p.input.c < p.input.h, p.dtype == DType::float64};
}

// Defined by each library for its own device.
template <typename Body>
void for_each(const Box& box, const Body& body, const Device& device);

// All but the gradient of the states.
inline void run_general(const Problem& p, const Device& device) {
  const Box box = box_of(p, p.length);
  if (!p.backward) return for_each(box, Forward{p}, device);
  View pulls{p.workspace, accumulator_of(p.dtype), int64_t(p.channels) * p.length, 1, p.channels};
  if (device.limits.is_gpu() && !box.is_channels_last) pulls.c = p.length, pulls.h = 1;
  for_each(box, KeepPulls{p, pulls}, device);
  if (p.result) for_each(box, InputGradient{p, pulls}, device);
  if (p.weight_sums) for_each(box_of(p, p.plan.segments), ParameterSums{p, pulls}, device);
}

// Only one file of each library includes this one.
void run(const Update& u, const Device& device) {
  const bool is_double = u.input.dtype == DType::float64 || u.states.dtype == DType::float64;
  for_each({u.batch, u.channels, 1, true, is_double}, Decode{u}, device);
}

void run(const Endings& e, const Device& device) {
  const bool is_double = e.input.dtype == DType::float64;
  for_each({e.batch, e.channels, e.state_length, true, is_double}, CopyEndings{e}, device);
}

}  // namespace torch_ext::causal
