// One 1x1 convolution between a narrow tensor and a wide one, which hosts the norm on its wide
// side.
//
//              forward                               backward
//   widening   sums the next norm's moments          finishes that norm's gradient as it loads
//   narrowing  applies the norm before as it loads   sums for that norm, and may then finish it
//
// A wide tensor that follows from a narrow one is worked out again, and not read or written.
#pragma once

#include "common/norm/hosted.h"
#include "pointwise/filter.h"

namespace torch_ext::pointwise::thin {

// torch_ext/_ops/pointwise_kernels.py has the same limits. Both sides are multiples of kChunk.
// Past these the tiled kernels are faster.
constexpr int kMostNarrow = 48, kMostWide = 256;
constexpr int kMostWidened = 64;  // the narrow side, in a widening's forward

// All but a narrowing's forward, which has a kernel of its own.
enum class Pass { widen, narrow_gradient, sum_gradients, wide_gradient };

struct Traits {
  bool reads_wide, writes_wide, writes_narrow, sums_for_norm, sums_for_weight;
};

HOST_DEVICE constexpr Traits traits_of(Pass pass) {
  return {.reads_wide = pass != Pass::widen,
          .writes_wide = pass == Pass::widen || pass == Pass::wide_gradient,
          .writes_narrow = pass == Pass::narrow_gradient,
          .sums_for_norm = pass == Pass::widen || pass == Pass::sum_gradients,
          .sums_for_weight = pass == Pass::narrow_gradient || pass == Pass::sum_gradients};
}

// Tensors are [pixel][channel], dense and aligned.
struct Problem {
  DType dtype;
  bool backward, widens;
  int pixels, narrow, wide;
  const void *narrow_source, *wide_source;
  void* target;
  View weight;  // as [wide][narrow]
  Filter grad_filter;
  const void* addend;  // to a widening's input gradient
  bool finishes;       // a narrowing's input gradient, which is otherwise that of the norm's output

  // `before` is the norm on the wide side, wherever that is. A widening backward finishes it only
  // if it is there, and reads `moments`.
  HostedNorms norms;
  PartialWeights partial_weights;  // [partial][wide][depth]

  // The narrow side as a whole number of steps of a product.
  HOST_DEVICE int depth() const { return round_up(narrow, 16); }
  HOST_DEVICE int slabs() const { return ceil_div(wide, kSlab); }
};

// Defined in the CUDA library only.
void run(const Problem& problem, const Device& device);
void run_narrowing_forward(const Problem& problem, const Device& device);

}  // namespace torch_ext::pointwise::thin
