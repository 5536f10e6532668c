// What a call does besides normalising. A pass is bound by its instructions when its data is on
// chip, and asking about these for each chunk would be a third of them.
#pragma once

#include "batch_norm/problem.h"
#include "common/cuda/numeric.cuh"

namespace torch_ext::batch_norm {

class FusedFlags {
 public:
  DEVICE explicit FusedFlags(const Problem& p)
      : bits_(p.activation.kind | bool(p.residual) * kResidual | bool(p.mask) * kMask |
              bool(p.grad_residual) * kGradResidual |
              (p.backward && !p.grad_input) * kNoGradInput) {}

  DEVICE Activation activation(const Problem& p) const {
    return {Activation::Kind(bits_ % kResidual), p.activation.slope32, p.activation.slope64};
  }
  DEVICE bool has_residual() const { return bits_ & kResidual; }
  DEVICE bool has_mask() const { return bits_ & kMask; }
  DEVICE bool has_grad_residual() const { return bits_ & kGradResidual; }
  DEVICE bool has_grad_input() const { return !(bits_ & kNoGradInput); }

  // Calls `body` with these flags. Those that models mostly have arrive as constants, so each gets
  // a copy of `body` without the others' branches.
  template <bool kBackward, typename Body>
  DEVICE void specialize(Body body) const {
    constexpr int kShortcut = Activation::relu | kMask | (kBackward ? kGradResidual : kResidual);
    first_match<Activation::none, Activation::relu, Activation::relu6, Activation::silu,
                Activation::hardswish, kShortcut>(body);
  }

 private:
  // The activation's kind takes the bits below these.
  static constexpr int kResidual = 8, kMask = 16, kGradResidual = 32, kNoGradInput = 64;
  static_assert(Activation::kKinds <= kResidual);

  DEVICE explicit FusedFlags(int bits) : bits_(bits) {}

  template <int... kBits, typename Body>
  DEVICE void first_match(Body body) const {
    if (!((bits_ == kBits && (body(FusedFlags(kBits)), true)) || ...)) body(*this);
  }

  const int bits_;
};

}  // namespace torch_ext::batch_norm
