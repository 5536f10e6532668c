#include "common/cpu/simd.h"

#include "common/norm/moments.h"

namespace torch_ext {

void finish_moments(const MomentsTask& task, const Device&) {
  for (int channel = 0; channel < task.channels; ++channel) {
    ShiftedSums<double> total{};
    for (int i = 0; i < task.partial_count; ++i) total += task.partial(i, channel);
    task.write(channel, total);
  }
}

}  // namespace torch_ext
