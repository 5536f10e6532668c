// One batch norm, forward or backward, as plans and kernels see it.
#pragma once

#include <array>

#include "common/activation_kind.h"
#include "common/view.h"

namespace torch_ext::batch_norm {

// What the first pass finds for a channel. Forward: the sums of x - pivot and of its square, where
// the pivot is the channel's first value. Backward: the sums of g and of g * (x - mean), where g is
// the gradient before the activation.
struct alignas(16) Sums {
  double first, second;

  HOST_DEVICE void operator+=(const Sums& other) { first += other.first, second += other.second; }
};

// Images are [batch][channel][plane] with strides n, c and 1. Channels-last tensors have a plane of
// one element, a channel stride of 1 and a "batch" of all their pixels.
struct Problem {
  bool backward = false, training = false;
  DType dtype{};
  int64_t batch = 0, plane = 0;
  int channels = 0;
  Activation activation;

  View input, residual, weight, bias;
  View mean, invstd;  // written in forward and read in backward

  // For a residual under a piecewise-linear activation: one bit an element, set where the slope is
  // 1. Written in forward and read in backward, in an order that is the kernels' own.
  uint8_t* mask = nullptr;

  // Forward. The next statistics may be the running ones.
  View output, running_mean, running_var, next_mean, next_var;
  int64_t* counter = nullptr;
  bool cumulative = false;          // the momentum is 1 / (counter + 1)
  bool variance_is_invstd = false;  // in evaluation, `running_var` holds 1 / sqrt(variance + eps)
  Number momentum, eps;

  // Backward: an absent gradient is not computed.
  View grad_output, grad_input, grad_residual, grad_weight, grad_bias;
  bool gated = false;  // the residual is not added to the activation's input, but is that input

  // A synchronised norm is two calls around a collective. The first exports [3][channel]: the
  // count, then the mean and squared deviations, or in backward the two sums. The second imports
  // them.
  double* exported = nullptr;
  const double* imported = nullptr;
  int ranks = 0;

  Sums* workspace = nullptr;  // [part][channel]

  std::array<View, 6> images() const {
    return {input, residual, output, grad_output, grad_input, grad_residual};
  }

  HOST_DEVICE bool channels_last() const { return plane == 1; }
  HOST_DEVICE int64_t count() const { return batch * plane; }
  HOST_DEVICE bool reduces() const { return !imported && (training || grad_weight || grad_bias); }
  HOST_DEVICE bool applies() const { return output || grad_input || grad_residual; }

  // Room for either device's order. torch_ext/_ops/batch_norm_kernels.py has the same rule.
  HOST_DEVICE int64_t mask_pitch() const {
    return channels_last() ? ceil_div(channels, 8) : plane / 8 + 2;
  }
  HOST_DEVICE int64_t mask_bytes() const {
    return batch * (channels_last() ? 1 : channels) * mask_pitch() + 4;
  }
};

}  // namespace torch_ext::batch_norm
