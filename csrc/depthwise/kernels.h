// The launchers of the CUDA kernel families, one file each.
#pragma once

#include "depthwise/plan.h"

namespace torch_ext::depthwise {

void run_direct_generic(const Problem& problem, const Plan& plan, const Device& device);
void run_conv1d_mma(const Problem& problem, const Plan& plan, const Device& device);
void run_conv1d_fma(const Problem& problem, const Plan& plan, const Device& device);
void run_conv1d_stretch(const Problem& problem, const Plan& plan, const Device& device);
void run_conv1d_mosaic_mma(const Problem& problem, const Plan& plan, const Device& device);
void run_conv1d_stream(const Problem& problem, const Plan& plan, const Device& device);
void run_direct_walk(const Problem& problem, const Plan& plan, const Device& device);
void run_direct_stride1(const Problem& problem, const Plan& plan, const Device& device);
void run_direct_square(const Problem& problem, const Plan& plan, const Device& device);
void run_toeplitz_mma(const Problem& problem, const Plan& plan, const Device& device);
void run_nhwc_fma(const Problem& problem, const Plan& plan, const Device& device);
void run_nhwc_mma(const Problem& problem, const Plan& plan, const Device& device);
void run_nhwc_small_map_mma(const Problem& problem, const Plan& plan, const Device& device);
void run_nchw_fma(const Problem& problem, const Plan& plan, const Device& device);
void run_nchw_mma(const Problem& problem, const Plan& plan, const Device& device);

}  // namespace torch_ext::depthwise
