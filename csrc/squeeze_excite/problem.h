// One squeeze-excite, forward or backward, as kernels see it.
//
// With a = input_activation(norm(x)), it computes activation(a * gate + residual), where the gate
// of each image and channel follows from that image's means of a. Each way takes two passes over
// the images, with the small products between them.
#pragma once

#include "common/norm/hosted.h"
#include "common/passes/images.h"

namespace torch_ext::squeeze_excite {

enum class Pass { pool, scale, sum_gradients, gradient };

// What backward sums for each image and channel. g is the incoming gradient, s the slope of the
// input's activation and xc the input less the norm's mean. The norm's own sums are linear in the
// last four, so it needs no pass of its own.
enum Sum { kGTimesA, kGTimesS, kGTimesSXc, kS, kSXc, kBackwardSums };

HOST_DEVICE constexpr bool is_summing(Pass pass) {
  return pass == Pass::pool || pass == Pass::sum_gradients;
}

// One image's vectors, in the accumulator's type. Backward's have their gradients.
template <typename Scalar>
struct Vectors {
  Scalar *means, *logits;  // for each channel
  Scalar *hidden, *activated;
};

// The other image is the residual, if any, or the output's gradient. The result is the output, or
// the input's gradient if that is wanted.
struct Problem : passes::Images {
  DType dtype;
  bool backward;
  int hidden;
  Activation hidden_activation, activation;
  bool has_hard_gate;
  HostedNorms norms;
  bool norm_trains;  // its statistics are the batch's, and so have a gradient

  void* gates;  // [image][channel], on a GPU, where the next kernel makes the output
  View reduce_weight, reduce_bias, expand_weight, expand_bias;
  View grad_reduce_weight, grad_reduce_bias, grad_expand_weight, grad_expand_bias;

  void* saved;      // Vectors for each image, written in forward and read in backward
  void* gradients;  // likewise

  HOST_DEVICE int64_t vector_elements() const { return 2 * (int64_t(channels) + hidden); }

  template <typename Scalar>
  HOST_DEVICE Vectors<Scalar> vectors(void* all, int image) const {
    Scalar* const own = static_cast<Scalar*>(all) + image * vector_elements();
    return {own, own + channels, own + 2 * channels, own + 2 * channels + hidden};
  }
};

// Defined by each library for its own device. The products lead from the first pass's sums to all
// that the second needs, and to the parameters' gradients.
template <Pass kPass>
void run_pass(const Problem& problem, const Device& device);
void run_products(const Problem& problem, const Device& device);

}  // namespace torch_ext::squeeze_excite
