#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"

#include "common/mixed_dtypes.h"
#include "layer_norm/arithmetic.h"

namespace torch_ext::layer_norm {

void run_rows(const Problem& problem, const Device& device);

inline Grid grid_of(const Plan& plan) {
  return {plan.blocks, plan.team * plan.teams, plan.shared_bytes, true};
}

template <typename T>
DEVICE Acc<T> weight_at(const Problem& p, int column) {
  const Acc<T> weight = load_parameter<T>(p.weight, column);
  return p.weight ? weight : 1;
}

}  // namespace torch_ext::layer_norm
