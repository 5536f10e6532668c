// The CPU's kernel for channels-last 3x3 in fp32, where staging would cost more than the
// arithmetic.
//
// It takes a row a few columns at a time, and goes through their channels in the order of memory.
// Pixels are found through a table of addresses, in which padding is a pixel of zeros.
#pragma once

#include <span>

#include "common/cpu/panel.h"
#include "depthwise/problem.h"

#include "common/activation.h"

namespace torch_ext::depthwise {

// For some channels of one image. Filters and their gradients are [vector of channels][tap, bias].
template <int S>
class PixelRows {
 public:
  // `spare` has room for two pixels, of which the first is zeros.
  PixelRows(const Problem& p, int64_t image, int first_channel, int channels,
            std::span<float> spare)
      : p_(p),
        image_(image),
        first_channel_(first_channel),
        channels_(channels),
        zeros_(spare.data()),
        discarded_(spare.data() + spare.size() / 2) {}

  void forward(Interval rows, const Floats* filters) {
    constexpr int kSpan = S * (kColumns - 1) + K;
    for (int row = rows.begin; row < rows.end; ++row) {
      for (int left = 0; left < p_.w.output; left += kColumns) {
        float *x[K][kSpan], *y[kColumns];
        for (int r = 0; r < K; ++r) {
          find(x[r], p_.input, &Axis::input, S * row - p_.h.pad + r, S * left - p_.w.pad, zeros_);
        }
        find(y, p_.output, &Axis::output, row, left, discarded_);

        for_each_vector<float>(channels_, [&](int channel, auto lanes) {
          const Floats* const filter = filters + channel / L * kEntries;
          Floats sums[kColumns];
          UNROLL for (Floats& sum : sums) sum = filter[kTaps];
          UNROLL for (int r = 0; r < K; ++r) {
            UNROLL for (int i = 0; i < kSpan; ++i) {
              const Floats value = load(x[r][i] + channel, lanes);
              UNROLL for (int column = 0; column < kColumns; ++column) {
                if (const unsigned s = i - S * column; s < K) {
                  sums[column] += filter[r * K + s] * value;
                }
              }
            }
          }
          if (p_.activation) activate<float>(p_.activation, sums);
          UNROLL for (int i = 0; i < kColumns; ++i) store(y[i] + channel, sums[i], lanes);
        });
      }
    }
  }

  // Takes rows of the input. One load of an output's gradient serves both other gradients.
  void backward(Interval rows, const Floats* filters, Floats* gradients) {
    constexpr int kBefore = (K - 1) / S, kSpan = kBefore + kColumns / S;
    for (int row = rows.begin; row < rows.end; ++row) {
      // Blocks start where a window does, so that the taps which meet each column are known.
      const int first_tap = (row + p_.h.pad) % S;
      for (int left = -(p_.w.pad % S); left < p_.w.input; left += kColumns) {
        float *dy[K][kSpan], *x[kColumns], *dx[kColumns];
        for (int r = first_tap; r < K; r += S) {
          find(dy[r], p_.grad_output, &Axis::output, (row + p_.h.pad - r) / S,
               (left + p_.w.pad) / S - kBefore, zeros_);
        }
        find(x, p_.grad_weight ? p_.input : View{}, &Axis::input, row, left, zeros_);
        find(dx, p_.grad_input, &Axis::input, row, left, discarded_);

        for_each_vector<float>(channels_, [&](int channel, auto lanes) {
          Floats inputs[kColumns], sums[kColumns] = {};
          UNROLL for (int i = 0; i < kColumns; ++i) inputs[i] = load(x[i] + channel, lanes);
          for (int r = first_tap; r < K; r += S) {
            const int entry = channel / L * kEntries + r * K;
            Floats products[K] = {};
            UNROLL for (int i = 0; i < kSpan; ++i) {
              const Floats value = load(dy[r][i] + channel, lanes);
              UNROLL for (int s = 0; s < K; ++s) {
                const unsigned column = S * (i - kBefore) + s;
                if (column >= kColumns) continue;
                sums[column] += filters[entry + s] * value, products[s] += inputs[column] * value;
              }
            }
            UNROLL for (int s = 0; s < K; ++s) {
              if (gradients) gradients[entry + s] += products[s];
            }
          }
          UNROLL for (int i = 0; i < kColumns; ++i) store(dx[i] + channel, sums[i], lanes);
        });
      }
    }
  }

  // Takes rows of the output.
  void add_bias_gradient(Interval rows, Floats* gradients) {
    for (int row = rows.begin; row < rows.end; ++row) {
      const float* const dy = p_.grad_output.at<float>(image_, first_channel_, row);
      for_each_vector<float>(channels_, [&](int channel, auto lanes) {
        Floats sum{};
        for (int i = 0; i < p_.w.output; ++i) {
          sum += load(dy + i * p_.grad_output.w + channel, lanes);
        }
        gradients[channel / L * kEntries + kTaps] += sum;
      });
    }
  }

 private:
  static constexpr int K = 3, kTaps = K * K, kEntries = kTaps + 1, kColumns = 4, L = kLanes<float>;

  // `size` says on which side of the convolution the tensor is.
  template <int kCount>
  INLINE void find(float* (&pixels)[kCount], const View& view, int Axis::* size, int row, int left,
                   float* outside) const {
    const unsigned width = view && unsigned(row) < unsigned(p_.h.*size) ? p_.w.*size : 0;
    const int64_t first = view.offset(image_, first_channel_, row, left);
    UNROLL for (int i = 0; i < kCount; ++i) {
      pixels[i] = unsigned(left + i) < width ? static_cast<float*>(view.data) + (first + i * view.w)
                                             : outside;
    }
  }

  const Problem& p_;
  const int64_t image_;
  const int first_channel_, channels_;
  float *const zeros_, *const discarded_;
};

}  // namespace torch_ext::depthwise
