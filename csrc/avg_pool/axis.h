// One axis of a pooling. Forward and backward, fixed and adaptive, all have the same form: each
// target is a weighted sum over a range of sources, and both ends of that range rise in a line.
#pragma once

#include "common/base.h"

namespace torch_ext::avg_pool {

// floor((x * slope + offset) / divisor) for 0 <= x < 2^30, without a division. A fixed-point
// estimate is right or one too high, and the sign of the remainder tells which.
class Line {
 public:
  Line(int64_t slope, int64_t offset, int64_t divisor)
      : slope_(slope), offset_(offset), divisor_(divisor) {
    const auto rounded_up = [&](int64_t value) {
      const int64_t scaled = value * (int64_t{1} << 32);
      return scaled / divisor + (scaled % divisor > 0);
    };
    fixed_slope_ = rounded_up(slope), fixed_offset_ = rounded_up(offset);
  }

  HOST_DEVICE int operator()(uint32_t x) const {
    const uint32_t estimate = (x * fixed_slope_ + fixed_offset_) >> 32;
    return estimate - ((x * slope_ + offset_ - estimate * divisor_) >> 31);
  }

 private:
  uint32_t slope_, offset_, divisor_;
  uint64_t fixed_slope_, fixed_offset_;
};

struct Range {
  int begin, end;

  bool operator==(const Range&) const = default;
  HOST_DEVICE int size() const { return end - begin; }
  HOST_DEVICE Range within(int low, int high) const {
    const auto clamp = [=](int x) { return x = x < high ? x : high, x > low ? x : low; };
    return {clamp(begin), clamp(end)};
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

}  // namespace torch_ext::avg_pool
