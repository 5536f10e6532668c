// Reads a Number inside a kernel. Include after numeric.cuh or simd.h.
#pragma once

#include "common/view.h"

namespace torch_ext {

KERNEL_CODE double read(const Number& number) {
  if (!number.address) return number.value;
  switch (number.dtype) {
    case DType::float16: return load_one(static_cast<const Half*>(number.address));
    case DType::bfloat16: return load_one(static_cast<const BFloat16*>(number.address));
    case DType::float32: return *static_cast<const float*>(number.address);
    default: return *static_cast<const double*>(number.address);
  }
}

}  // namespace torch_ext
