// One depthwise convolution, forward or backward, as plans and kernels see it.
#pragma once

#include <compare>

#include "common/activation_kind.h"
#include "common/norm/shifted_sums.h"
#include "common/view.h"

namespace torch_ext::depthwise {

// Along one axis, tap k of output o reads input o * stride + k * dilation - pad.
struct Axis {
  int input, output, filter, stride, pad, dilation;

  auto operator<=>(const Axis&) const = default;
  HOST_DEVICE int reach() const { return (filter - 1) * dilation + 1; }
};

// At stride 1 the input gradient is a convolution too, with the filter reversed. Either way, tap k
// of target t reads source t + k * dilation - lead.
struct Slide {
  int sources, targets, lead;

  HOST_DEVICE Slide(const Axis& axis, bool backward)
      : sources(backward ? axis.output : axis.input),
        targets(backward ? axis.input : axis.output),
        lead(backward ? axis.reach() - 1 - axis.pad : axis.pad) {}
};

// A batch norm beside the convolution. It is absent unless it has a mean.
struct Norm {
  View mean, spread, weight, bias;
  double eps = 0;
  bool spread_is_variance = false;  // and not the inverse standard deviation

  HOST_DEVICE explicit operator bool() const { return bool(mean); }
};

struct Problem {
  bool backward = false;
  DType dtype{};
  int batch = 0, channels = 0, multiplier = 0;
  Axis h{}, w{};
  View input, weight;

  // Forward. A backward kernel that `recomputes` reads the last two as well.
  View output, bias;
  Activation activation;

  // Backward: an absent gradient is not computed.
  View grad_output, grad_input, grad_weight, grad_bias;
  void* workspace = nullptr;

  // The filter sees input_activation(before(input)), and `grad_input` is then the gradient of
  // before(input). In inference, `after` comes between the bias and the activation.
  Norm before, after;
  Activation input_activation;

  // What a batch norm imports in place of its first pass: forward of the output, and backward of
  // `grad_input`. It is added up from shifted_sums of [partial][channel]. Backward, those are plain
  // sums of the gradient g of the norm's output and of g * (x - mean).
  double* moments = nullptr;
  ShiftedSums<double>* shifted_sums = nullptr;

  HOST_DEVICE bool is_normed() const { return before || moments; }
  HOST_DEVICE int out_channels() const { return channels * multiplier; }
  HOST_DEVICE int taps() const { return h.filter * w.filter; }
  HOST_DEVICE bool needs_parameter_gradients() const { return grad_weight || grad_bias; }

  // The tensor that the filter slides over, and the one that the sliding produces.
  HOST_DEVICE const View& source() const { return backward ? grad_output : input; }
  HOST_DEVICE const View& target() const { return backward ? grad_input : output; }

  // The workspace holds numbered partial sums, [partial][out channel][taps + 1]. The extra entry
  // is the bias gradient. They are added in order, so results repeat bit for bit.
  template <typename Sum>
  HOST_DEVICE Sum* partial_sums(int64_t partial, int64_t out_channel) const {
    return static_cast<Sum*>(workspace) + (partial * out_channels() + out_channel) * (taps() + 1);
  }
};

}  // namespace torch_ext::depthwise
