// Dispatch for kernels that read or write fp32 beside a 16-bit type, as autocast's layers do.
#pragma once

#include <algorithm>

#include "common/dtype.h"

namespace torch_ext {

// Returns the output's dtype.
inline DType expect_mix(const char* op, DType input, DType output) {
  if (input != output && size_of(input) + size_of(output) != 6) {
    fail(op, "expected an input and an output of one dtype, or of float32 and 16 bits, got others");
  }
  return output;
}

// In the order of DTYPE_CODES in torch_ext/_ops/dispatch.py.
inline DType dtype_from_code(const char* op, int64_t code) {
  if (code < 0 || code > int(DType::float64))
    fail(op, "expected a dtype code from 0 to 3, got ", code);
  return DType(code);
}

// Calls `body` with a value of each type.
template <int kMaxBytes = 8, typename Body>
void dispatch_mix(DType a, DType b, Body&& body) {
  dispatch_dtype<2, kMaxBytes>(size_of(a) < size_of(b) ? a : b, [&]<typename T>(T narrow) {
    if constexpr (sizeof(T) == 2) {
      if (a != b) return a == DType::float32 ? body(float{}, narrow) : body(narrow, float{});
    }
    body(narrow, narrow);
  });
}

// Elements that fill 16 bytes of the widest type. float64 is moved an element at a time.
constexpr int vector_of(int widest_bytes) { return widest_bytes < 8 ? 16 / widest_bytes : 1; }

template <typename... Types>
constexpr int kVectorOf = vector_of(std::max({sizeof(Types)...}));

}  // namespace torch_ext
