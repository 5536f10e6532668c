// For other operators' op.cpp files.
#pragma once

#include "common/activation_kind.h"
#include "common/host/tensor.h"

namespace torch_ext::elementwise {

// activation(input), or given a gradient, gradient * activation'(input).
Tensor apply(const Activation& activation, const Tensor& input, const OptionalTensor& gradient);

}  // namespace torch_ext::elementwise
