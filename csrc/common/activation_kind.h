// Which activation a kernel applies.
#pragma once

#include "common/base.h"

namespace torch_ext {

struct Activation {
  // In the order of ACTIVATIONS in torch_ext/_ops/activation.py.
  enum Kind : int { none, relu, relu6, leaky_relu, silu, hardswish, gelu };
  static constexpr int kKinds = gelu + 1;

  Kind kind = none;
  float slope32 = 0;  // spares GPU threads a conversion from double
  double slope64 = 0;

  static Activation from_code(const char* op, int64_t code, double negative_slope) {
    if (code < none || code >= kKinds) {
      fail(op, "expected an activation code from 0 to ", kKinds - 1, ", got ", code);
    }
    return {Kind(code), float(negative_slope), negative_slope};
  }

  HOST_DEVICE static constexpr bool clamps(Kind kind) { return kind == relu || kind == relu6; }

  HOST_DEVICE explicit operator bool() const { return kind != none; }

  template <typename Scalar>
  HOST_DEVICE Scalar slope() const {
    return std::is_same_v<Scalar, double> ? Scalar(slope64) : Scalar(slope32);
  }
};

}  // namespace torch_ext
