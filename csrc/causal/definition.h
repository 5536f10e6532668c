// The operators by their definitions, as loops whose turns are independent, for any width, dtype
// and strides. Include after numeric.cuh or simd.h. `S` is the accumulator's type.
#pragma once

#include "causal/problem.h"

namespace torch_ext::causal {

// Gives zero if the view is absent.
template <typename S>
KERNEL_CODE S read(const View& view, int64_t n, int64_t c = 0, int64_t h = 0) {
  if (!view) return 0;
  switch (view.dtype) {
    case DType::float16: return load_one(view.at<Half>(n, c, h));
    case DType::bfloat16: return load_one(view.at<BFloat16>(n, c, h));
    case DType::float32: return *view.at<float>(n, c, h);
    default: return *view.at<double>(n, c, h);
  }
}

template <typename S>
KERNEL_CODE void write(const View& view, int64_t n, int64_t c, int64_t h, S value) {
  const int64_t offset = view.offset(n, c, h, 0);
  switch (view.dtype) {
    case DType::float16: return store_parameter<Half>(view, offset, value);
    case DType::bfloat16: return store_parameter<BFloat16>(view, offset, value);
    case DType::float32: return void(*view.at<float>(n, c, h) = value);
    default: *view.at<double>(n, c, h) = value;
  }
}

template <typename S>
KERNEL_CODE S logistic(S x) {
  return 1 / (1 + std::exp(-x));
}

// Whether the output at token t reads token `source`. The states go with the first token.
KERNEL_CODE bool counts(const Problem& p, int n, int t, int source) {
  if (!p.sequences) return true;
  const int64_t own = p.sequences(n, t);
  return own >= 0 && own == p.sequences(n, source < 0 ? 0 : source);
}

template <typename S>
struct Definition {
  Problem p;

  KERNEL_CODE S token(int n, int c, int t) const {
    return t < 0 ? read<S>(p.states, n, c, t + p.width - 1) : read<S>(p.input, n, c, t);
  }

  KERNEL_CODE S convolution(int n, int c, int t) const {
    S total = counts(p, n, t, t) ? read<S>(p.bias, c) : 0;
    for (int k = 0, source = t - p.width + 1; k < p.width; ++k, ++source) {
      if (counts(p, n, t, source)) total += read<S>(p.weight, c, k) * token(n, c, source);
    }
    return total;
  }

  // The gradient of that.
  KERNEL_CODE S pull(int n, int c, int t) const {
    const S gradient = counts(p, n, t, t) ? read<S>(p.gradient, n, c, t) : 0;
    if (!p.has_silu) return gradient;
    const S z = convolution(n, c, t), share = logistic(z);
    return gradient * share * (1 + z * (1 - share));
  }

  KERNEL_CODE S& kept_pull(int n, int c, int t) const {
    const int64_t place = p.input.c < p.input.h ? int64_t(t) * p.channels + c : int64_t(c) * p.length + t;
    return static_cast<S*>(p.workspace)[int64_t(n) * p.channels * p.length + place];
  }

  template <typename Pull>
  KERNEL_CODE S gradient_of(int n, int c, int source, Pull pull_at) const {
    S total = 0;
    for (int k = 0, t = source + p.width - 1; k < p.width && t >= 0; ++k, --t) {
      if (t < p.length && counts(p, n, t, source)) total += read<S>(p.weight, c, k) * pull_at(t);
    }
    return total;
  }
};

// Each of these is called for every sequence n, channel c and a third index.

template <typename S>
struct Forward : Definition<S> {
  KERNEL_CODE void operator()(int n, int c, int t) const {
    const S z = this->convolution(n, c, t);
    write(this->p.result, n, c, t, this->p.has_silu ? z * logistic(z) : z);
  }
};

template <typename S>
struct KeepPulls : Definition<S> {
  KERNEL_CODE void operator()(int n, int c, int t) const { this->kept_pull(n, c, t) = this->pull(n, c, t); }
};

template <typename S>
struct InputGradient : Definition<S> {
  KERNEL_CODE void operator()(int n, int c, int source) const {
    const auto pull_at = [&](int t) { return this->kept_pull(n, c, t); };
    write(this->p.result, n, c, source, this->gradient_of(n, c, source, pull_at));
  }
};

template <typename S>
struct StateGradient : Definition<S> {
  KERNEL_CODE void operator()(int n, int c, int place) const {
    const auto pull_at = [&](int t) { return this->pull(n, c, t); };
    write(this->p.grad_states, n, c, place, this->gradient_of(n, c, place - this->p.width + 1, pull_at));
  }
};

template <typename S>
struct ParameterSums : Definition<S> {
  KERNEL_CODE void operator()(int n, int c, int segment) const {
    const Problem& p = this->p;
    const int first = segment * p.plan.span, end = p.length - first < p.plan.span ? p.length : first + p.plan.span;
    const int64_t partial = int64_t(n) * p.plan.segments + segment;
    for (int k = 0; k <= p.width; ++k) {  // the bias is last
      S total = 0;
      for (int t = first, source = t + k - p.width + 1; t < end; ++t, ++source) {
        if (k == p.width) {
          total += this->kept_pull(n, c, t);
        } else if (counts(p, n, t, source)) {
          total += this->kept_pull(n, c, t) * this->token(n, c, source);
        }
      }
      *(k < p.width ? p.weight_sums : p.bias_sums).template at<S>(partial, c, k) = total;
    }
  }
};

template <typename S>
struct Decode {
  Update u;

  KERNEL_CODE void operator()(int n, int c, int) const {
    const int64_t row = u.rows ? u.rows(n) : n;
    if (row < 0 || row >= u.state_rows) {
      for (int t = 0; t < u.length; ++t) write(u.result, n, c, t, S{});
      return;
    }

    // A state that is not a ring is like one whose next place is its first.
    const int size = u.state_length;
    const int next = u.positions && size ? (u.positions(n) % size + size) % size : 0;
    for (int t = 0; t < u.length; ++t) {
      S z = read<S>(u.bias, c);
      for (int k = 0, source = t - u.width + 1; k < u.width; ++k, ++source) {
        const int place = next + source + (next + source < 0 ? size : 0);
        const S x = source < 0 ? read<S>(u.states, row, c, place) : read<S>(u.input, n, c, source);
        z += read<S>(u.weight, c, k) * x;
      }
      write(u.result, n, c, t, u.has_silu ? z * logistic(z) : z);
    }
    for (int i = u.positions && u.length < size ? size - u.length : 0; i < size; ++i) {
      const int source = i + u.length - size;
      const S x = source < 0 ? read<S>(u.states, row, c, i + u.length) : read<S>(u.input, n, c, source);
      write(u.states, row, c, u.positions ? (next + source) % size : i, x);
    }
  }
};

template <typename S>
struct CopyEndings {
  Endings e;

  KERNEL_CODE void operator()(int n, int c, int place) const {
    const int64_t end = e.bounds(n + 1), back = e.state_length - place;
    const bool exists = end >= back && end - back < e.tokens && end - back >= e.bounds(n);
    write(e.result, n, c, place, exists ? read<S>(e.input, end - back, c) : S{});
  }
};

// The indices that such a body is called for. The channels vary fastest if they do in memory.
struct Box {
  int batch, channels, length;
  bool is_channels_last;

  HOST_DEVICE int64_t volume() const { return int64_t(batch) * channels * length; }
};

// Defined by each library for its own device.
template <typename Body>
void for_each(const Box& box, const Body& body, const Device& device);

template <template <typename> class Body, typename Task>
void for_each_in(bool is_double, const Box& box, const Task& task, const Device& device) {
  if (box.volume() == 0) return;
  is_double ? for_each(box, Body<double>{{task}}, device) : for_each(box, Body<float>{{task}}, device);
}

template <template <typename> class Body>
void for_each_token(const Problem& p, int length, const Device& device) {
  const Box box{p.batch, p.channels, length, p.input.c < p.input.h};
  for_each_in<Body>(p.dtype == DType::float64, box, p, device);
}

// All but the gradient of the states.
inline void run_general(const Problem& p, const Device& device) {
  if (!p.backward) return for_each_token<Forward>(p, p.length, device);
  for_each_token<KeepPulls>(p, p.length, device);
  if (p.result) for_each_token<InputGradient>(p, p.length, device);
  if (p.weight_sums) for_each_token<ParameterSums>(p, p.plan.segments, device);
}

// Only one file of each library includes this one.
void run(const Update& u, const Device& device) {
  const bool is_double = u.input.dtype == DType::float64 || u.states.dtype == DType::float64;
  for_each_in<Decode>(is_double, {u.batch, u.channels, 1, true}, u, device);
}

void run(const Endings& e, const Device& device) {
  const Box box{e.batch, e.channels, e.state_length, true};
  for_each_in<CopyEndings>(e.input.dtype == DType::float64, box, e, device);
}

}  // namespace torch_ext::causal
