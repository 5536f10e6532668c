// The launchers of the CUDA kernel families, one file each.
#pragma once

#include "depthwise/plan.h"

namespace torch_ext::depthwise {

void run_general(const Problem& problem, const Plan& plan, const Device& device);
void run_lines_mma(const Problem& problem, const Plan& plan, const Device& device);
void run_lines_fma(const Problem& problem, const Plan& plan, const Device& device);
void run_lattice(const Problem& problem, const Plan& plan, const Device& device);
void run_points(const Problem& problem, const Plan& plan, const Device& device);
void run_bands(const Problem& problem, const Plan& plan, const Device& device);
void run_mosaic_fma(const Problem& problem, const Plan& plan, const Device& device);
void run_mosaic_mma(const Problem& problem, const Plan& plan, const Device& device);
void run_thumbnails(const Problem& problem, const Plan& plan, const Device& device);
void run_planes_fma(const Problem& problem, const Plan& plan, const Device& device);
void run_planes_mma(const Problem& problem, const Plan& plan, const Device& device);

}  // namespace torch_ext::depthwise
