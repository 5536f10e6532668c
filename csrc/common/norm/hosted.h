// The batch norms on either side of a kernel, which it works for. This folder has the parts that
// any kernel can host, and knows no operator's problem.
//
//            prologue: on the input, as it loads   epilogue: on the results
//   forward  normalise and activate                sum the next norm's moments, or fold it in
//   backward the same, for the weight gradient,    apply the slope, and sum for the norm before,
//            or finish the next norm's gradient    or finish that norm's gradient too
#pragma once

#include "common/activation_kind.h"
#include "common/norm/shifted_sums.h"
#include "common/view.h"

namespace torch_ext {

// A norm's vectors. It is absent unless it has a mean.
struct Norm {
  View mean, spread, weight, bias;
  double eps = 0;
  bool spread_is_variance = false;  // and not the inverse standard deviation

  HOST_DEVICE explicit operator bool() const { return bool(mean); }
};

// Backward, the norm after a kernel may have left its last pass to it. The kernel is then given the
// gradient of that norm's output.
struct UnfinishedNorm {
  Norm norm;
  const double* moments = nullptr;
  const void* input = nullptr;  // the norm's, laid out as that gradient

  HOST_DEVICE explicit operator bool() const { return input != nullptr; }
};

struct HostedNorms {
  // The kernel sees input_activation(before(input)), and its input gradient is then that of
  // before(input). In inference, `after` comes between its bias and its activation.
  Norm before, after;
  Activation input_activation;
  UnfinishedNorm unfinished;

  // What a norm imports in place of its first pass, as [3][channel]: forward of the output, and
  // backward of the input gradient. It is added up from `partials`, [partial][channel]. Backward,
  // those are plain sums of the gradient g of the norm's output and of g * (x - mean).
  double* moments = nullptr;
  ShiftedSums<double>* partials = nullptr;

  // Whether there is more to do than to fold `after` into the weights.
  HOST_DEVICE bool has_parts() const { return before || moments || unfinished; }
};

// Of a block's table of the norm before it, in shared memory.
HOST_DEVICE constexpr int norm_bytes(int channels) { return round_up(channels * 3 * 4, 128); }

}  // namespace torch_ext
