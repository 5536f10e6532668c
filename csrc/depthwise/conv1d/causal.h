// A convolution of up to four taps that pads its start by all but one, as csrc/causal takes it.
#pragma once

#include "causal/problem.h"
#include "depthwise/plan.h"

namespace torch_ext::depthwise {

struct CausalPlan : Schedule {
  causal::Plan own;
};

inline causal::Problem as_causal(const Problem& p) {
  const auto sequence = [](const View& view) {
    return View{view.data, view.dtype, view.n, view.c, view.w};
  };
  causal::Problem own{.dtype = p.dtype,
                      .backward = p.backward,
                      .has_silu = p.activation.kind == Activation::silu,
                      .rounds_parameters = true,
                      .batch = p.batch,
                      .channels = p.channels,
                      .width = p.w.filter,
                      .length = p.w.input,
                      .outputs = p.w.output,
                      .input = sequence(p.input),
                      .weight = {p.weight.data, p.weight.dtype, p.weight.n, p.weight.w},
                      .bias = p.bias,
                      .gradient = sequence(p.grad_output),
                      .result = sequence(p.target())};
  if (p.workspace && p.needs_parameter_gradients()) {
    const int sums = p.taps() + 1;
    own.weight_sums = {p.workspace, DType::float32, int64_t(p.channels) * sums, sums, 1};
    own.bias_sums = {static_cast<float*>(p.workspace) + p.taps(), DType::float32, own.weight_sums.n,
                     sums};
  }
  return own;
}

}  // namespace torch_ext::depthwise
