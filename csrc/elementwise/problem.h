// Arithmetic element by element, on operands of any strides and of mixed dtypes. It serves the
// graph nodes that no other kernel fuses, and the backward of fused activations.
#pragma once

#include "common/activation_kind.h"
#include "common/device.h"
#include "common/divisor.h"
#include "common/view.h"

namespace torch_ext::elementwise {

constexpr int kMostDimensions = 8, kThreads = 256;

// In the order of ARITHMETIC in torch_ext/_ops/activation.py. A comparison gives 1 or 0.
enum class Arithmetic : int {
  copy,  // f(a), where f is the activation
  add,   // f(a + b), and so on
  multiply,
  gradient,  // a * f'(b)
  clip,      // a ReLU with any bounds and the activation's slope
  clip_gradient,
  subtract,
  divide,
  least,
  greatest,
  equal,
  unequal,
  greater,
  at_least,
  less,
  at_most,
  both,
  either,
};

// Elements that are no floats. Eight flags are that many booleans, and count as the bits of a byte.
enum class Storage : int { floats, boolean, int8, uint8, eight_flags };

// Without an address, every element is `value`.
struct Operand : Number {
  Storage storage{};
  int64_t strides[kMostDimensions] = {};

  HOST_DEVICE int whole_number(int64_t offset) const {
    if (storage == Storage::int8) return static_cast<const int8_t*>(address)[offset];
    const auto* const bytes = static_cast<const uint8_t*>(address);
    if (storage != Storage::eight_flags) return bytes[offset];
    int bits = 0;
    UNROLL for (int i = 0; i < 8; ++i) bits |= (bytes[8 * offset + i] != 0) << i;
    return bits;
  }

  // Integers are only written by copies, of numbers that fit.
  template <typename Real>
  HOST_DEVICE void set_whole_number(int64_t offset, Real number) const {
    auto* const bytes = static_cast<uint8_t*>(address);
    if (storage == Storage::boolean) return void(bytes[offset] = number != 0);
    if (storage != Storage::eight_flags) return void(bytes[offset] = int(number));
    UNROLL for (int i = 0; i < 8; ++i) bytes[8 * offset + i] = int(number) >> i & 1;
  }
};

struct Offsets {
  int64_t a, b, result;
};

// Dimensions go from the result's fastest to its slowest. A row lies along the first, and is cut
// into pieces.
struct Problem {
  Arithmetic arithmetic{};
  Activation activation;
  double low = 0, high = 0;  // of a clip
  Operand a, b, result;
  DType widest{};
  int dimensions = 0, piece = 0;
  int64_t row = 0, pieces = 0;
  Divisor digits[kMostDimensions];  // pieces in a row, then the other dimensions' sizes

  HOST_DEVICE bool reads_b() const {
    return arithmetic != Arithmetic::copy && arithmetic != Arithmetic::clip;
  }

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
