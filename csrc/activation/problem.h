// An activation or its gradient on its own, for the backward of operators that fuse it.
#pragma once

#include "common/activation_kind.h"
#include "common/device.h"
#include "common/dtype.h"

namespace torch_ext::activation {

// result[i] = gradient[i] * activation'(input[i]). The result may be the gradient itself.
// Without a gradient, result[i] = activation(input[i]).
struct Problem {
  Activation activation;
  DType dtype;
  int64_t count;
  const void *input, *gradient;
  void* result;
};

void run(const Problem& problem, const Device& device);

}  // namespace torch_ext::activation
