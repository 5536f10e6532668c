// What the planners of the kernels for any filter at stride 1 ask of a problem.
#pragma once

#include <algorithm>
#include <array>

#include "depthwise/plan.h"

namespace torch_ext::depthwise {

// These kernels fold no norm.
inline bool suits_stride1(const Problem& p) {
  return p.h.stride == 1 && p.w.stride == 1 && p.multiplier == 1 && p.dtype != DType::float64 &&
         p.batch > 0 && !p.norms.after;
}

template <typename Test>
bool all_images(const Problem& p, Test test) {
  return std::ranges::all_of(std::array{p.input, p.output, p.grad_output, p.grad_input},
                             [&](const View& view) { return !view || test(view); });
}

inline bool is_one_row(const Problem& p) {
  return p.h.input == 1 && p.h.output == 1 && p.h.filter == 1;
}

inline bool has_adjacent_channels(const Problem& p) { return p.channels > 1 && p.input.c == 1; }

}  // namespace torch_ext::depthwise
