#include <torch/csrc/stable/ops.h>

#include <algorithm>

#include "common/cpu/parallel.h"

namespace torch_ext {

void parallel_for(int64_t tasks, double work, const std::function<void(int64_t, int64_t)>& body) {
  constexpr double kWorkWorthAThread = 1 << 16;
  if (tasks == 0) return;
  if (work < 2 * kWorkWorthAThread) return body(0, tasks);
  const auto grain = std::max<int64_t>(1, tasks * kWorkWorthAThread / work);
  torch::stable::parallel_for(0, tasks, grain, body);
}

}  // namespace torch_ext
