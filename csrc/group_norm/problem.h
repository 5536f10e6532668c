// One group norm, forward or backward, as kernels see it. An instance norm has a group for each
// channel. Each way is two passes of common/passes, with each group's numbers worked out between.
#pragma once

#include "common/activation_kind.h"
#include "common/passes/images.h"
#include "common/view.h"

namespace torch_ext::group_norm {

// Forward, the input is x and the other image the residual. Backward, they are the gradient and x.
enum class Pass { measure, apply, sum_gradients, gradient };

// Forward, of each value's distance from its plane's pivot and of the square of that. Backward, of
// the gradient and of its product with the normalised value.
enum Sum { kFirst, kSecond, kSums };

// The tables of each group's numbers.
enum Statistic { kMean, kInvstd, kVariance, kStatistics };

struct Problem : passes::Images {
  DType dtype;
  bool backward;
  bool is_joined;  // the pass that sums goes on to do the rest
  int groups, group_size;
  double eps;
  Activation activation;
  View weight, bias;
  View running_mean, running_var;  // if present, they stand for the statistics

  // Tables of [image][group], in the accumulator's type.
  void* statistics[kStatistics];
  void* pulls[kSums];  // the means of backward's sums, with the weights

  HOST_DEVICE int64_t group_count() const { return int64_t(batch) * groups; }

  template <typename Scalar>
  HOST_DEVICE static Scalar& of_group(void* const* tables, int table, int64_t group) {
    return static_cast<Scalar*>(tables[table])[group];
  }
};

// Sets the tiling, and whether the passes are joined.
void make_plan(Problem& problem, const DeviceLimits& limits);

// Defined by each library for its own device.
void run_pass(Pass pass, const Problem& problem, const Device& device);
void finish_groups(const Problem& problem, const Device& device);

}  // namespace torch_ext::group_norm
