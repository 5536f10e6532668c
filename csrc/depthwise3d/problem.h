// One depthwise convolution of volumes, forward or backward, as plans and kernels see it.
#pragma once

#include "depthwise/problem.h"

namespace torch_ext::depthwise3d {

using depthwise::Axis;

// The sizes and element strides of a dense batch of volumes.
struct Volumes {
  int depth, height, width;
  int64_t n, c, d, h, w;

  Volumes() = default;
  Volumes(int channels, int depth, int height, int width, bool channels_last)
      : depth(depth), height(height), width(width), w(channels_last ? channels : 1) {
    h = w * width, d = h * height;
    c = channels_last ? 1 : d * depth, n = int64_t(channels) * depth * height * width;
  }

  HOST_DEVICE int64_t offset(int64_t image, int channel, int plane, int row, int column) const {
    return image * n + channel * c + plane * d + row * h + column * w;
  }
};

struct Problem {
  bool backward = false, channels_last = false;
  DType dtype{};
  int batch = 0, channels = 0, multiplier = 0;
  Axis d{}, h{}, w{};
  View weight, bias;  // the weight is contiguous

  // The filter slides over the source, and that produces the target. Forward, they are the input
  // and the output. Backward, they are the gradients of the output and, unless null, of the input.
  const void* source = nullptr;
  void* target = nullptr;
  Volumes sources{}, targets{};

  // For the parameters' gradients, or null. The input is laid out like the target.
  const void* input = nullptr;
  void* partials = nullptr;

  HOST_DEVICE int out_channels() const { return channels * multiplier; }
  HOST_DEVICE int taps() const { return d.filter * h.filter * w.filter; }

  // Each slot has sums for the whole weight and then for the bias. They are added in order, so
  // results repeat bit for bit.
  HOST_DEVICE int64_t slot_size() const { return int64_t(out_channels()) * (taps() + 1); }

  // The tap after the last stands for the bias.
  template <typename Sum>
  HOST_DEVICE Sum& partial(int64_t slot, int out_channel, int tap) const {
    const int64_t place = tap < taps() ? int64_t(out_channel) * taps() + tap
                                       : int64_t(out_channels()) * taps() + out_channel;
    return static_cast<Sum*>(partials)[slot * slot_size() + place];
  }
};

}  // namespace torch_ext::depthwise3d
