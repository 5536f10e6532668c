// One axis of a pooling. Forward and backward, fixed and adaptive, all have the same form: each
// target is a weighted sum over a range of sources, and both ends of that range rise in a line.
#pragma once

#include "common/base.h"

namespace torch_ext::pool {

// floor((x * slope + offset) / divisor) for 0 <= x < 2^30, by two multiplications. The fractions
// have 64 bits and are rounded up, which leaves the floor exact.
class Line {
 public:
  Line() = default;
  Line(int64_t slope, int64_t offset, int64_t divisor) {
    const auto fraction = [&](int64_t rest) {
      return uint64_t(ceil_div(static_cast<unsigned __int128>(rest) << 64, divisor));
    };
    const int64_t rest = (offset % divisor + divisor) % divisor;
    slope_ = slope / divisor, slope_fraction_ = fraction(slope % divisor);
    offset_ = (offset - rest) / divisor, offset_fraction_ = fraction(rest);
  }

  HOST_DEVICE int operator()(uint32_t x) const {
    const uint64_t low = uint64_t(x) * uint32_t(slope_fraction_) + uint32_t(offset_fraction_);
    const uint64_t high =
        uint64_t(x) * uint32_t(slope_fraction_ >> 32) + (offset_fraction_ >> 32) + (low >> 32);
    return x * slope_ + offset_ + uint32_t(high >> 32);
  }

 private:
  uint32_t slope_ = 1, offset_ = 0;
  uint64_t slope_fraction_ = 0, offset_fraction_ = 0;
};

struct Range {
  int begin, end;

  bool operator==(const Range&) const = default;
  HOST_DEVICE int size() const { return end - begin; }
  HOST_DEVICE Range within(int low, int high) const {
    return {begin < low    ? low
            : begin > high ? high
                           : begin,
            end < low    ? low
            : end > high ? high
                         : end};
  }
};

// Range x is [floor((x * slope + first) / divisor), floor((x * slope + last) / divisor)).
class Ranges {
 public:
  Ranges() : Ranges(1, 0, 1, 1) {}
  Ranges(int64_t slope, int64_t first, int64_t last, int64_t divisor)
      : shortest((last - first) / divisor),
        longest(ceil_div(last - first, divisor)),
        slope_(slope),
        divisor_(divisor),
        begin_(slope, first, divisor),
        end_(slope, last, divisor) {}

  HOST_DEVICE Range operator[](int x) const { return {begin_(x), end_(x)}; }

  double step() const { return double(slope_) / divisor_; }
  // This many neighbouring ranges always meet or overlap.
  int64_t meeting() const { return 1 + int64_t(shortest) * divisor_ / slope_; }

  int shortest, longest;

 private:
  int slope_, divisor_;
  Line begin_, end_;
};

struct Axis {
  int sources = 1, targets = 1;
  Ranges ranges;  // for each target; they may reach beyond the sources

  // An output is divided by the length of its window within `counted`. Where that is the same for
  // all, it is part of the problem's scale and neither flag is set.
  bool weighs_sources = false, weighs_targets = false;
  Ranges windows;
  Range counted{};

  int kernel = 1, stride = 1, pad = 0;  // all 0 if the windows follow no such pattern

  static Axis identity(int size) { return {.sources = size, .targets = size}; }

  // Plain sums of `length` neighbours, or in backward copies for as many.
  static Axis blocks(int size, int length, bool backward) {
    const int count = ceil_div(size, length);
    Axis axis = backward ? Axis{count, size, Ranges(1, 0, length, length)}
                         : Axis{size, count, Ranges(length, 0, length, 1)};
    axis.kernel = axis.stride = length;
    return axis;
  }

  bool is_identity() const { return sources == targets && kernel == 1 && stride == 1 && pad == 0; }
  // How many targets read each source, roughly.
  double overlap() const { return targets == 1 ? 1 : ranges.longest / ranges.step(); }
  int longest() const { return ranges.longest < sources ? ranges.longest : sources; }

  HOST_DEVICE Range range(int target) const { return ranges[target].within(0, sources); }

  HOST_DEVICE int count(int output) const {
    const int size = windows[output].within(counted.begin, counted.end).size();
    return size > 0 ? size : 1;
  }
  template <typename Real>
  HOST_DEVICE Real source_weight(int source) const {
    return weighs_sources ? share<Real>(source) : 1;
  }
  template <typename Real>
  HOST_DEVICE Real target_weight(int target) const {
    return weighs_targets ? share<Real>(target) : 1;
  }

 private:
  template <typename Real>
  HOST_DEVICE Real share(int output) const {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(Real) == 4) return __fdividef(1, count(output));
#endif
    return Real(1) / count(output);
  }
};

}  // namespace torch_ext::pool
