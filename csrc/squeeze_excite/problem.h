// One squeeze-excite, forward or backward, as kernels see it.
//
// With a = input_activation(norm(x)), it computes activation(a * gate + residual), where the gate
// of each image and channel follows from that image's means of a. Each way takes two passes over
// the images, with the small products between them.
#pragma once

#include "common/device.h"
#include "common/norm/hosted.h"

namespace torch_ext::squeeze_excite {

enum class Pass { pool, scale, sum_gradients, gradient };

// What backward sums for each image and channel. g is the incoming gradient, s the slope of the
// input's activation and xc the input less the norm's mean. The norm's own sums are linear in the
// last four, so it needs no pass of its own.
enum Sum { kGTimesA, kGTimesS, kGTimesSXc, kS, kSXc, kBackwardSums };

HOST_DEVICE constexpr int sums_of(Pass pass) {
  return pass == Pass::sum_gradients ? kBackwardSums : 1;
}
HOST_DEVICE constexpr bool is_summing(Pass pass) {
  return pass == Pass::pool || pass == Pass::sum_gradients;
}

// One image's vectors, in the accumulator's type. Backward's have their gradients.
template <typename Scalar>
struct Vectors {
  Scalar *means, *logits;  // for each channel
  Scalar *hidden, *activated;
};

// How a pass is cut up. A column is some adjacent channels, or one plane; its items are its pixels,
// or packs of them.
struct Tiling {
  int vector = 1;             // elements in an item
  int width = 1, rows = 1;    // of a block's threads: across columns, and along one
  int groups = 1, parts = 1;  // blocks, likewise
};

// Images are dense, aligned and all in one format.
struct Problem {
  DType dtype;
  bool backward, channels_last;
  int batch, channels, plane, hidden;
  Activation hidden_activation, activation;
  bool has_hard_gate;
  HostedNorms norms;
  bool norm_trains;  // its statistics are the batch's, and so have a gradient

  const void* input;
  const void* other;  // the residual, if any, or the output's gradient
  void* result;       // the output, or the input's gradient if that is wanted
  void* gates;        // [image][channel], on a GPU, where the next kernel makes the output
  View reduce_weight, reduce_bias, expand_weight, expand_bias;
  View grad_reduce_weight, grad_reduce_bias, grad_expand_weight, grad_expand_bias;

  void* saved;      // Vectors for each image, written in forward and read in backward
  void* gradients;  // likewise
  void* sums;       // [image][part][sum][channel]
  Tiling tiling;

  HOST_DEVICE int sum_count() const { return backward && norms.before ? kBackwardSums : 1; }
  HOST_DEVICE int64_t vector_elements() const { return 2 * (int64_t(channels) + hidden); }

  template <typename Scalar>
  HOST_DEVICE Vectors<Scalar> vectors(void* all, int image) const {
    Scalar* const own = static_cast<Scalar*>(all) + image * vector_elements();
    return {own, own + channels, own + 2 * channels, own + 2 * channels + hidden};
  }

  template <typename Scalar>
  HOST_DEVICE Scalar* sums_at(int image, int part, int sum) const {
    const int64_t row = (int64_t(image) * tiling.parts + part) * sum_count() + sum;
    return static_cast<Scalar*>(sums) + row * channels;
  }
};

constexpr int kMostPassThreads = 256, kMostBlockChannels = 256;

Tiling make_tiling(const Problem& problem, const DeviceLimits& limits);

// Defined by each library for its own device. The products lead from the first pass's sums to all
// that the second needs, and to the parameters' gradients.
template <Pass kPass>
void run_pass(const Problem& problem, const Device& device);
void run_products(const Problem& problem, const Device& device);

}  // namespace torch_ext::squeeze_excite
