// The convolution by its definition, for any filter and any strides.
#pragma once

#include "common/cuda/element.cuh"
#include "depthwise/problem.h"

#include "common/activation.h"
#include "common/norm/affine.h"

namespace torch_ext::depthwise {

// An fp32 parameter of a 16-bit layer is rounded first, as autocast would have done.
template <typename T>
DEVICE Acc<T> weight_at(const Problem& p, int channel, int row, int column) {
  return rounded<T>(load_parameter<T>(p.weight, p.weight.offset(channel, 0, row, column)));
}

template <typename T>
DEVICE Acc<T> bias_at(const Problem& p, int channel) {
  return rounded<T>(load_parameter<T>(p.bias, channel * p.bias.n));
}

// For a thread that reads a whole filter, to which one branch costs less than RawParameter does.
template <typename T, typename Body>
DEVICE void with_weight_type(const Problem& p, Body body) {
  sizeof(T) == 2 && p.weight.dtype == DType::float32 ? body(Acc<T>{}) : body(T{});
}

// The entry after a filter's last tap is the bias.
template <typename T>
DEVICE void store_parameter_gradient(const Problem& p, int channel, int entry, int width,
                                     Acc<T> sum) {
  const bool is_tap = entry < p.taps();
  const View& result = is_tap ? p.grad_weight : p.grad_bias;
  const int tap = is_tap ? entry : 0;
  if (result) store_parameter<T>(result, result.offset(channel, 0, tap / width, tap % width), sum);
}

// The taps [first, last) of an output that fall inside the input.
struct TapRange {
  int origin, first, last;

  DEVICE TapRange(const Axis& axis, int output) : origin(output * axis.stride - axis.pad) {
    first = max(-origin, 0), last = max(axis.input - origin, 0);
    if (axis.dilation > 1)
      first = ceil_div(first, axis.dilation), last = ceil_div(last, axis.dilation);
    last = min(last, axis.filter);
  }
};

// The same element of kCount images, of which `count` are there. Making it only starts the loads.
template <typename T, int kCount>
class Images {
 public:
  DEVICE Images(const T* first, int64_t stride, int count) {
    UNROLL for (int i = 0; i < kCount; ++i, first += stride) raw_[i].load(first, i < count);
  }

  DEVICE Acc<T> operator[](int i) const { return raw_[i].value(); }

 private:
  Element<T> raw_[kCount];
};

// Writes one output element in each of up to kImages images.
template <typename T, int kImages>
DEVICE void write_output(const Problem& p, int image, int channel, int row, int column) {
  const TapRange rows(p.h, row), columns(p.w, column);
  const int64_t step = p.w.dilation * p.input.w;
  const T* const plane = p.input.at<T>(image, p.multiplier == 1 ? channel : channel / p.multiplier);
  Acc<T> sums[kImages];
  const Acc<T> bias = bias_at<T>(p, channel);
  UNROLL for (Acc<T>& sum : sums) sum = bias;
  for (int r = rows.first; r < rows.last; ++r) {
    const T* x = plane + p.input.offset(0, 0, rows.origin + r * p.h.dilation,
                                        columns.origin + columns.first * p.w.dilation);
#pragma unroll 2
    for (int s = columns.first; s < columns.last; ++s, x += step) {
      const Images<T, kImages> values(x, p.input.n, p.batch - image);
      const Acc<T> weight = weight_at<T>(p, channel, r, s);
      UNROLL for (int i = 0; i < kImages; ++i) sums[i] += weight * values[i];
    }
  }
  if (p.norms.after) {
    const Affine<Acc<T>> norm = read_norm<T>(p.norms.after, channel);
    UNROLL for (Acc<T>& sum : sums) sum = norm.normalize(sum);
  }
  activate<Acc<T>>(p.activation, sums);
  UNROLL for (int i = 0; i < kImages; ++i) {
    if (image + i < p.batch) *p.output.at<T>(image + i, channel, row, column) = narrow<T>(sums[i]);
  }
}

// The `count` taps that read an input. From one to the next, the tap rises by `tap_step` and its
// output falls by `output_step`.
struct Readers {
  int tap = 0, output = 0, count = 0, tap_step = 1, output_step;

  DEVICE Readers(const Axis& axis, int input) {
    if (axis.dilation == 1) {
      const unsigned start = input + axis.pad;
      output = min(start / axis.stride, axis.output - 1), tap = start - output * axis.stride;
      tap_step = axis.stride, output_step = 1;
      count = tap < axis.filter ? min(unsigned(axis.filter - 1 - tap) / tap_step, output) + 1 : 0;
      return;
    }
    int divisor = axis.stride;
    for (int other = axis.dilation; other > 0;) {
      const int rest = divisor % other;
      divisor = other, other = rest;
    }
    tap_step = axis.stride / divisor, output_step = axis.dilation / divisor;
    for (; tap < axis.filter; ++tap) {
      const int start = input + axis.pad - tap * axis.dilation;
      if (start < 0) return;
      output = start / axis.stride;
      if (output * axis.stride != start || output >= axis.output) continue;
      count = min((axis.filter - 1 - tap) / tap_step, output / output_step) + 1;
      return;
    }
  }
};

// Writes one element of the input gradient in each of up to kImages images.
template <typename T, int kImages>
DEVICE void write_input_gradient(const Problem& p, int image, int channel, int row, int column) {
  Acc<T> sums[kImages] = {};
  const Readers rows(p.h, row), columns(p.w, column);
  const int64_t step = columns.output_step * p.grad_output.w;
  for (int out = channel * p.multiplier; out < (channel + 1) * p.multiplier; ++out) {
    for (int r = 0; r < rows.count; ++r) {
      const T* dy =
          p.grad_output.at<T>(image, out, rows.output - r * rows.output_step, columns.output);
#pragma unroll 2
      for (int s = 0; s < columns.count; ++s, dy -= step) {
        const Images<T, kImages> values(dy, p.grad_output.n, p.batch - image);
        const Acc<T> weight =
            weight_at<T>(p, out, rows.tap + r * rows.tap_step, columns.tap + s * columns.tap_step);
        UNROLL for (int i = 0; i < kImages; ++i) sums[i] += weight * values[i];
      }
    }
  }
  UNROLL for (int i = 0; i < kImages; ++i) {
    if (image + i >= p.batch) break;
    *p.grad_input.at<T>(image + i, channel, row, column) = narrow<T>(sums[i]);
  }
}

template <typename T, bool kBackward, int kImages>
DEVICE void write_target(const Problem& p, int image, int channel, int row, int column) {
  if constexpr (kBackward) {
    write_input_gradient<T, kImages>(p, image, channel, row, column);
  } else {
    write_output<T, kImages>(p, image, channel, row, column);
  }
}

// Tensor cores multiply by the zeros of a Toeplitz matrix, and zero times infinity is NaN. This
// computes an element again if it came out as NaN.
template <typename T, bool kBackward>
__device__ __noinline__ void mend_target(const Problem& p, int image, int channel, int row,
                                         int column) {
  if (!isnan(widen(*p.target().at<T>(image, channel, row, column)))) return;
  write_target<T, kBackward, 1>(p, image, channel, row, column);
}

// Copies the filter and bias of `count` channels to shared memory, as [channel][K * K + 1]. A
// thread has kInFlight loads under way, since a short kernel would feel each trip to memory.
template <typename T, int K, int kInFlight>
DEVICE float* copy_filters(const Problem& p, int first_channel, int count, char* shared) {
  float* filters = reinterpret_cast<float*>(shared);
  const int entries = count * (K * K + 1);
  const auto view_of = [&](unsigned i) -> const View& {
    return i % (K * K + 1) < K * K ? p.weight : p.bias;
  };
#pragma unroll 1
  for (int first = threadIdx.x; first < entries; first += kInFlight * blockDim.x) {
    RawParameter<T> values[kInFlight];
    UNROLL for (int j = 0; j < kInFlight; ++j) {
      const unsigned i = first + j * blockDim.x, tap = i % (K * K + 1);
      const int channel = first_channel + i / (K * K + 1);
      const View& view = view_of(i);
      values[j].load(view, view.offset(channel, 0, tap / K, tap % K),
                     i < entries && channel < p.channels);
    }
    UNROLL for (int j = 0; j < kInFlight; ++j) {
      const int i = first + j * blockDim.x;
      if (i < entries) filters[i] = rounded<T>(values[j].value(view_of(i)));
    }
  }
  __syncthreads();
  return filters;
}

// The same, with the norm after the convolution folded into them.
template <typename T, int K, int kInFlight = 2>
DEVICE const float* stage_filters(const Problem& p, int first_channel, int count, char* shared) {
  float* const filters = copy_filters<T, K, kInFlight>(p, first_channel, count, shared);
  if (!p.norms.after) return filters;
  for (int i = threadIdx.x; i < min(count, p.channels - first_channel); i += blockDim.x) {
    const Affine<float> norm = read_norm<T>(p.norms.after, first_channel + i);
    float* const filter = filters + i * (K * K + 1);
#pragma unroll 1
    for (int tap = 0; tap < K * K; ++tap) filter[tap] *= norm.scale;
    filter[K * K] = norm.normalize(filter[K * K]);
  }
  __syncthreads();
  return filters;
}

}  // namespace torch_ext::depthwise
