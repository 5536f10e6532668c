// A 3x3 depthwise convolution whose channels gate one another, as kernels see it.
#pragma once

#include "common/activation_kind.h"
#include "common/device.h"
#include "common/view.h"

namespace torch_ext::depthwise_glu {

constexpr int kFilter = 3, kTaps = kFilter * kFilter;

// With z = conv(input_activation(input)) + bias, forward gives z[value] * gate(z[gate]) for each
// pair of channels. Backward gives the gradient of z.
struct Problem {
  DType dtype{};
  int batch = 0, pairs = 0;
  int height = 0, width = 0, pad_h = 0, pad_w = 0;  // of the input
  bool interleaved = false;
  Activation input_activation, gate;
  View input, weight, bias, target;
  View grad_output;  // absent in forward

  HOST_DEVICE int out_height() const { return height + 2 * pad_h - (kFilter - 1); }
  HOST_DEVICE int out_width() const { return width + 2 * pad_w - (kFilter - 1); }

  // Side 0 of a pair is its value, and side 1 its gate.
  HOST_DEVICE int channel_of(int pair, int side) const {
    return interleaved ? 2 * pair + side : pair + side * pairs;
  }
};

void run(const Problem& problem, const Device& device);

}  // namespace torch_ext::depthwise_glu
