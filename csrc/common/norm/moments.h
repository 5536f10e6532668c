// From a kernel's partial sums to the moments that a norm imports. Include after numeric.cuh or
// simd.h.
#pragma once

#include "common/norm/hosted.h"

namespace torch_ext {

struct MomentsTask {
  const ShiftedSums<double>* partials;
  double* moments;
  int partial_count, channels;
  double backward_count;  // values in a channel, which backward's sums do not count; 0 forward

  KERNEL_CODE ShiftedSums<double> partial(int index, int channel) const {
    return partials[int64_t(index) * channels + channel];
  }

  KERNEL_CODE void write(int channel, ShiftedSums<double> total) const {
    if (backward_count > 0) {
      total.count = backward_count;
    } else {
      const double shift = total.sum * inverse_of_count(total.count),
                   squares = total.sum_sq - total.sum * shift;
      total.sum = total.pivot + shift, total.sum_sq = squares < 0 ? 0 : squares;
    }
    double* entry = moments + channel;
    entry[0] = total.count, entry[channels] = total.sum;
    entry[2 * int64_t(channels)] = total.sum_sq;
  }
};

struct Device;

// Defined by each library for its own device.
void finish_moments(const MomentsTask& task, const Device& device);

}  // namespace torch_ext
