// One optimizer step over many tensors, as kernels see it.
#pragma once

#include <memory>
#include <vector>

#include "common/device.h"
#include "common/view.h"

namespace torch_ext::adamw {

// The tensors that belong to one parameter.
enum Role : int { kParam, kGrad, kExpAvg, kExpAvgSq, kMaxExpAvgSq, kResidual, kRoles };

// PyTorch's formula, and that of Hugging Face transformers with and without its bias correction.
enum class Formula : uint8_t { torch, transformers, uncorrected };

struct Hyperparameters {
  Number lr, beta1, beta2;
  double eps, weight_decay;
  Formula formula;
  bool maximize, dithers;
};

// Where the elements are, if a parameter's tensors are not all one run in the same order. The
// parameter's fastest dimension comes first.
struct Strides {
  static constexpr int kMostDimensions = 16;
  int dimensions;
  int64_t sizes[kMostDimensions], of[kRoles][kMostDimensions];

  HOST_DEVICE void locate(int64_t index, int64_t (&offsets)[kRoles]) const {
    UNROLL for (int role = 0; role < kRoles; ++role) offsets[role] = 0;
    for (int d = 0; d < dimensions; index /= sizes[d++]) {
      UNROLL for (int role = 0; role < kRoles; ++role) {
        offsets[role] += index % sizes[d] * of[role][d];
      }
    }
  }
};

struct Arrays {
  void* of[kRoles];  // null for a role that is not in use
  int64_t count;
};

struct Parameter {
  Arrays arrays;
  DType dtype, state_dtype;
  float* step;
  uint64_t seed;
  const Hyperparameters* hyperparameters;
  std::unique_ptr<Strides> strides;
};

// What all parameters of a step share.
struct Scaling {
  Number grad_scale{1}, found_inf;
  void* norm = nullptr;  // of the unscaled gradients; null if they are not clipped
  DType norm_dtype{};
  double max_norm = 0;
};

// A step whose norm spans devices or ranks is two calls: one measures, and the other updates.
struct Problem {
  std::vector<Parameter> parameters;
  Scaling scaling;
  bool measures = false, updates = false;
  void* workspace = nullptr;
};

// A GPU's workspace holds a sum of squares for each measuring block, and then each parameter's
// coefficients.
constexpr int kMeasuringBlocks = 6;  // on each multiprocessor
constexpr int kCoefficientBytes = 96;

inline int64_t workspace_bytes(const Problem& p, const DeviceLimits& limits) {
  if (!limits.is_gpu()) return 0;
  return kMeasuringBlocks * limits.multiprocessors * sizeof(double) +
         p.parameters.size() * kCoefficientBytes;
}

// Defined by each library for its own device.
void run(const Problem& problem, const Device& device);

// Calls `body` with a value of the parameter's element type and one of its moments'.
template <typename Body>
void dispatch_dtypes(DType dtype, DType state_dtype, Body&& body) {
  if (dtype == DType::float64) return body(double{}, double{});
  dispatch_dtype<2, 4>(dtype, [&](auto value) {
    dispatch_dtype<2, 4>(state_dtype, [&](auto moment) { body(value, moment); });
  });
}

}  // namespace torch_ext::adamw
