// What stands between matrix products, forward or backward, as kernels see it. With
// a = curve(x + shift), it computes
//
//   a * scale * kept + residual       a bias with its GELU, or with a layer scale and a drop-path
//   a * (1 + weight * r) + bias       a global response norm, where r is the length of a's plane
//                                     over the mean of those lengths in its image
//
// Both are passes of common/passes. The second has one more each way, for its sums over the planes.
#pragma once

#include "common/passes/images.h"
#include "common/view.h"

namespace torch_ext::affine {

// In the order of CURVES in torch_ext/_ops/affine_kernels.py. These activations need their input
// for backward, so fusing them keeps no more than stock does.
enum class Curve : int { none, gelu, gelu_tanh };

// Forward, the input is x and the other image the residual. Backward, they are the gradient and x.
enum class Pass { sum_squares, apply, sum_gradients, gradient };

// Backward's sums. Those of `sum_gradients` are of g and of g * a.
enum Sum { kOfShift, kOfScale, kBackwardSums };

struct Problem : passes::Images {
  DType dtype;                      // of x
  DType other_dtype, output_dtype;  // of the residual, and of the output and its gradient
  Curve curve;
  View shift, scale, bias;  // for each channel
  View kept;                // for each image

  // A response norm's. The tables are [image][channel], in the accumulator's type.
  View weight;
  double eps;
  View lengths, factors;  // saved for backward, the latter in the place of a scale
  View pulls;             // the gradient that reaches a through its plane's length, over a
  View grad_weights, grad_biases;
};

// Defined by each library for its own device. The responses lead from a response norm's sums to its
// tables.
template <Pass kPass>
void run_pass(const Problem& problem, const Device& device);
void run_responses(const Problem& problem, bool backward, const Device& device);

}  // namespace torch_ext::affine
