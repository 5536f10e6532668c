// A batch norm with its statistics known. Include after numeric.cuh or simd.h.
#pragma once

namespace torch_ext {

// The mean is not folded into the bias, which would lose the spread of a channel whose mean dwarfs
// it.
template <typename Value>
struct Affine {
  Value mean, scale, bias;

  KERNEL_CODE Value normalize(Value x) const { return (x - mean) * scale + bias; }
};

}  // namespace torch_ext
