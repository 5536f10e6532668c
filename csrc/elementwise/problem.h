// Arithmetic element by element, on operands of any strides and of mixed dtypes. It serves the
// graph nodes that no other kernel fuses, and the backward of fused activations.
#pragma once

#include "common/activation_kind.h"
#include "common/device.h"
#include "common/divisor.h"
#include "common/view.h"

namespace torch_ext::elementwise {

constexpr int kMostDimensions = 8, kThreads = 256;

// f(a), f(a + b), f(a * b) and a * f'(b), where f is the activation. In the order of ARITHMETIC in
// torch_ext/_ops/activation.py.
enum class Arithmetic : int { copy, add, multiply, gradient };

// Without an address, every element is `value`.
struct Operand : Number {
  int64_t strides[kMostDimensions] = {};
};

struct Offsets {
  int64_t a, b, result;
};

// Dimensions go from the result's fastest to its slowest. A row lies along the first, and is cut
// into pieces.
struct Problem {
  Arithmetic arithmetic{};
  Activation activation;
  Operand a, b, result;
  DType widest{};
  int dimensions = 0, piece = 0;
  int64_t row = 0, pieces = 0;
  Divisor digits[kMostDimensions];  // pieces in a row, then the other dimensions' sizes

  // Returns the piece's length.
  HOST_DEVICE int locate(int64_t index, Offsets& at) const {
    const int64_t first = int64_t(digits[0].take_digit(index)) * piece;
    at = {first * a.strides[0], first * b.strides[0], first * result.strides[0]};
    for (int d = 1; d < dimensions; ++d) {
      const int digit = digits[d].take_digit(index);
      at.a += digit * a.strides[d], at.b += digit * b.strides[d];
      at.result += digit * result.strides[d];
    }
    return row - first < piece ? row - first : piece;
  }
};

constexpr int kCpuPiece = 512, kGpuPieceBytes = 16;

// Defined by each library for its own device.
void run(const Problem& problem, const Device& device);

}  // namespace torch_ext::elementwise
