// The gradient of an activation that was fused into another operator's output.
#pragma once

#include "common/activation_kind.h"
#include "common/device.h"
#include "common/dtype.h"

namespace torch_ext::activation {

// result[i] = gradient[i] * activation'(input[i]). The result may be the gradient itself.
struct Problem {
  Activation activation;
  DType dtype;
  int64_t count;
  const void *input, *gradient;
  void* result;
};

void run(const Problem& problem, const Device& device);

}  // namespace torch_ext::activation
