// One depthwise convolution, forward or backward, as plans and kernels see it.
#pragma once

#include <compare>

#include "common/activation_kind.h"
#include "common/norm/hosted.h"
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

  HostedNorms norms;

  HOST_DEVICE bool is_normed() const { return norms.has_parts(); }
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
