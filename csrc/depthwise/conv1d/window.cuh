// The arithmetic of a thread that has a window of one line in registers. Tap t joins position i to
// entry i + t. Backward the filter is reversed, and the window holds gradients.
#pragma once

#include "common/cuda/stretch.cuh"
#include "depthwise/conv1d/tiling.h"
#include "depthwise/definition.cuh"

namespace torch_ext::depthwise {

// For a filter of kFewestTaps to kTaps taps. A shorter one leaves out the first of them.
template <typename T, int kFewestTaps, int kTaps, bool kBackward>
class LineFilter {
 public:
  const int unused;

  DEVICE LineFilter(const Problem& p, int channel) : unused(kTaps - p.w.filter) {
    bias_ = kBackward ? 0 : bias_at<T>(p, channel);
    with_weight_type<T>(p, [&]<typename Stored>(Stored) { load<Stored>(p.weight, channel); });
  }

  template <int kCount>
  DEVICE void convolve(const float (&window)[kCount + kTaps - 1], float (&sums)[kCount]) const {
    UNROLL for (float& sum : sums) sum = bias_;
    for_each_tap([&](int tap) {
      UNROLL for (int i = 0; i < kCount; ++i) sums[i] =
          fmaf(weights_[tap], window[i + tap], sums[i]);
    });
  }

  // The taps advance together, so that no product waits for the one before.
  template <int kCount>
  DEVICE void correlate(const float (&window)[kCount + kTaps - 1], const float (&x)[kCount]) {
    UNROLL for (int i = 0; i < kCount; ++i) {
      UNROLL for (int tap = 0; tap < kTaps; ++tap) {
        if (is_used(tap)) gradients_[tap] = fmaf(x[i], window[i + tap], gradients_[tap]);
      }
    }
  }

  // Calls `use(entry of the weight, this thread's part of its gradient)`.
  template <typename Use>
  DEVICE void for_each_gradient(Use use) const {
    for_each_tap([&](int tap) { use(entry_of(tap), gradients_[tap]); });
  }

 private:
  template <typename Stored>
  DEVICE void load(const View& weight, int channel) {
    Element<Stored> raw[kTaps];
    const Stored* address = weight.at<Stored>(channel, 0, 0, entry_of(0));
    UNROLL for (int tap = 0; tap < kTaps; ++tap, address += kBackward ? -weight.w : weight.w) {
      raw[tap].load(address, is_used(tap));
    }
    UNROLL for (int tap = 0; tap < kTaps; ++tap) weights_[tap] = rounded<T>(raw[tap].value());
  }

  DEVICE bool is_used(int tap) const { return tap >= kTaps - kFewestTaps || tap >= unused; }
  DEVICE int entry_of(int tap) const { return kBackward ? kTaps - 1 - tap : tap - unused; }

  template <typename Body>
  DEVICE void for_each_tap(Body body) const {
    UNROLL for (int tap = kTaps - 1; tap >= 0; --tap) {
      if (!is_used(tap)) break;
      body(tap);
    }
  }

  float weights_[kTaps], bias_, gradients_[kTaps] = {};
};

// Of kCount positions from `first` on, a dilation apart, those that a line of `length` has.
template <int kCount>
DEVICE Present<kCount> positions_in(int length, int first, const Divisor& dilation) {
  return {dilation.quotient_up(max(-first, 0)), dilation.quotient_up(max(length - first, 0))};
}

// Calls `body` with the element type, the bounds on the taps and the direction of a kernel.
template <typename Body>
void dispatch_line_filter(const Problem& p, Body body) {
  dispatch_dtype<2, 4>(p.dtype, [&]<typename T>(T) {
    dispatch_value<4, 8, 16, 24, 32>(line_filter_taps(p.w.filter), [&]<typename Taps>(Taps) {
      constexpr int kTaps = Taps::value, kFewest = kTaps - (kTaps > 8 ? 7 : 3);
      p.backward ? body.template operator()<T, kFewest, kTaps, true>()
                 : body.template operator()<T, kFewest, kTaps, false>();
    });
  });
}

}  // namespace torch_ext::depthwise
