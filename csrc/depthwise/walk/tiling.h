// What the plans and kernels that walk down strips, in either layout, must agree on.
#pragma once

#include "depthwise/plan.h"

namespace torch_ext::depthwise {

// Tuned kernels walk down a grid of positions, one for each element of the coarser tensor. This
// says where a tensor lies on that grid: positions [a, b) touch its rows or columns
// [scale * a - lead, scale * b - lead + halo).
struct Placement {
  int height, width, scale, lead_h, lead_w, halo;
};

// What the threads of a CUDA-core kernel park to add up their parameter gradients.
HOST_DEVICE constexpr int parked_pitch(int channels_per_thread, int filter) {
  return channels_per_thread * (filter * filter + 1) | 1;
}

// A tensor-core warp walks 16 strips of 8 columns.
constexpr int kMmaStrips = 16, kMmaColumns = 8;

}  // namespace torch_ext::depthwise
