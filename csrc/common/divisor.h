// Division by a number that the host knows, as a multiplication and a shift.
#pragma once

#include <bit>

#include "common/base.h"

namespace torch_ext {

class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int divisor) : value(divisor), shift_(std::bit_width(unsigned(divisor - 1))) {
    multiplier_ = (((uint64_t{1} << shift_) - divisor) << 32) / divisor + 1;
  }

  // Exact for 0 <= dividend < 2^31.
  HOST_DEVICE int quotient(int dividend) const {
    const uint32_t high = uint64_t(uint32_t(dividend)) * multiplier_ >> 32;
    return (high + dividend) >> shift_;
  }

  HOST_DEVICE int quotient_up(int dividend) const { return quotient(dividend + value - 1); }

  // Divides a number that is seldom above 2^31, and returns the remainder.
  HOST_DEVICE int take_digit(int64_t& number) const {
    const int64_t rest = number >> 31 ? number / value : quotient(int(number));
    const int digit = unsigned(number) - unsigned(rest) * value;
    number = rest;
    return digit;
  }

  int value = 1;

 private:
  uint32_t shift_ = 0, multiplier_ = 1;
};

}  // namespace torch_ext
