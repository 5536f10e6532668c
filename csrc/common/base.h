// Small tools for host and device code alike.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <type_traits>

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define UNROLL_ON_GPU UNROLL
#define ROLLED_ON_GPU _Pragma("unroll 1")
#else
#define HOST_DEVICE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define UNROLL_ON_GPU
#define ROLLED_ON_GPU
#endif

namespace torch_ext {

template <typename A, typename B>
HOST_DEVICE constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <typename A, typename B>
HOST_DEVICE constexpr auto round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

// The size of the fewest equal parts, no larger than `most`, that cover `total`.
template <typename Int>
constexpr Int even_part(Int total, int64_t most) {
  return ceil_div(total, ceil_div(total, most > 1 ? most : 1));
}

// Part `index` of [0, total) cut into `parts` ranges whose lengths differ by at most one.
template <typename Int>
struct Share {
  Int begin, end;

  HOST_DEVICE Share(Int total, Int parts, Int index) {
    const Int length = total / parts, longer = total % parts;
    begin = index * length + (index < longer ? index : longer);
    end = begin + length + (index < longer);
  }
  HOST_DEVICE Int size() const { return end - begin; }
};

// Raises RuntimeError in Python.
template <typename... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(const char* op, const Parts&... parts) {
  std::ostringstream message;
  ((message << "torch_ext." << op << ": ") << ... << parts);
  throw std::runtime_error(message.str());
}

// Calls `body` with whichever of `kValues` equals `value`, as a compile-time constant.
template <int... kValues, typename Body>
void dispatch_value(int value, Body&& body) {
  const bool found =
      ((value == kValues && (body(std::integral_constant<int, kValues>{}), true)) || ...);
  if (!found) fail("dispatch", "no kernel was built for the value ", value);
}

}  // namespace torch_ext
