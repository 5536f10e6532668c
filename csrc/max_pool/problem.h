// One max pooling, forward or backward, as kernels see it.
#pragma once

#include "common/device.h"
#include "common/norm/hosted.h"

namespace torch_ext::max_pool {

struct Range {
  int begin, end;
};

struct Axis {
  int input, output, kernel, stride, padding, dilation;

  HOST_DEVICE int position(int window, int tap) const {
    return window * stride - padding + tap * dilation;
  }

  // Those of a window that are not padding.
  HOST_DEVICE Range taps_of(int window) const {
    const int start = position(window, 0), end = ceil_div(input - start, dilation);
    return {start < 0 ? ceil_div(-start, dilation) : 0, end < kernel ? end : kernel};
  }

  // Those whose span holds a position.
  HOST_DEVICE Range windows_over(int position) const {
    const int earliest = position + padding - (kernel - 1) * dilation;
    const int end = (position + padding) / stride + 1;
    return {earliest > 0 ? ceil_div(earliest, stride) : 0, end < output ? end : output};
  }
};

// As in stock, a window's winner is its last NaN, or else the first of its largest values.
struct Problem {
  DType dtype;
  bool backward, channels_last;
  int batch, channels;
  Axis h, w;
  View image, pooled;  // the input and the output, or their gradients
  View winners;        // for each output, the number of its tap, row by row. Optional in forward.
  HostedNorms norms;   // forward only

  HOST_DEVICE bool winner_is_byte() const { return int64_t(h.kernel) * w.kernel <= 256; }
};

// Defined by each library for its own device. Returns the kernel's name.
const char* run(const Problem& problem, const Device& device);

}  // namespace torch_ext::max_pool
