// Normalising and activating an input as a GPU kernel loads it.
#pragma once

#include "common/cuda/ptx.cuh"

#include "common/activation.h"
#include "common/norm/affine.h"

namespace torch_ext {

// Calls `body` with an activation whose kind the compiler knows.
template <typename Body>
DEVICE void with_known_kind(const Activation& activation, Body body) {
  const auto as = [&]<Activation::Kind kKind>() {
    body.template operator()<kKind>(Activation{kKind, activation.slope32});
  };
  switch (activation.kind) {
    case Activation::none: return as.template operator()<Activation::none>();
    case Activation::relu: return as.template operator()<Activation::relu>();
    case Activation::relu6: return as.template operator()<Activation::relu6>();
    case Activation::leaky_relu: return as.template operator()<Activation::leaky_relu>();
    case Activation::silu: return as.template operator()<Activation::silu>();
    case Activation::hardswish: return as.template operator()<Activation::hardswish>();
    default:
      static_assert(Activation::kKinds == 7, "a new kind needs a case here");
      return as.template operator()<Activation::gelu>();
  }
}

// Activates and rounds. Clamps take two 16-bit elements at once.
template <typename T, Activation::Kind kKind, int kCount>
DEVICE Pack<T, kCount> activated(const Activation& activation, float (&z)[kCount]) {
  constexpr bool kClampsPairs = Pack<T, kCount>::kPaired && Activation::clamps(kKind);
  if (!kClampsPairs) activate<float, kIsCoarse<T>>(activation, z);
  auto pack = Pack<T, kCount>::from(z);
  if constexpr (kClampsPairs) {
    UNROLL for (uint32_t& pair : pack.items) {
      pair = pair_at_least<T>(pair, 0);
      if (kKind == Activation::relu6) pair = pair_at_most<T>(pair, narrow_pair<T>(6, 6));
    }
  }
  return pack;
}

// The norm before a kernel, for kCount adjacent channels.
template <typename T, int kCount>
class NormPrologue {
 public:
  // Fills a block's table: its scales, then its biases, then its means.
  DEVICE static void stage(const Norm& before, int all_channels, int first_channel, int channels,
                           float* table) {
    for (int i = threadIdx.x; i < channels; i += blockDim.x) {
      Affine<float> norm{};
      if (before && first_channel + i < all_channels) {
        norm = read_norm<T>(before, first_channel + i);
      }
      table[i] = norm.scale, table[channels + i] = norm.bias, table[2 * channels + i] = norm.mean;
    }
  }

  DEVICE NormPrologue(const float* entry, int channels) {
    constexpr int kPack = kCount < 4 ? kCount : 4;
    UNROLL for (int i = 0; i < kCount; i += kPack) {
      Pack<float, kPack>::load(entry + i).to(scale_ + i);
      Pack<float, kPack>::load(entry + channels + i).to(bias_ + i);
      Pack<float, kPack>::load(entry + 2 * channels + i).to(mean_ + i);
    }
  }

  DEVICE float centre(float x, int i) const { return x - mean_[i]; }
  DEVICE float normalize(float centred, int i) const { return fmaf(centred, scale_[i], bias_[i]); }

  template <Activation::Kind kKind>
  DEVICE Pack<T, kCount> applied(const Activation& activation, const Pack<T, kCount>& pack) const {
    float z[kCount];
    pack.to(z);
    UNROLL for (int i = 0; i < kCount; ++i) z[i] = normalize(centre(z[i], i), i);
    return activated<T, kKind>(activation, z);
  }

 private:
  float scale_[kCount], bias_[kCount], mean_[kCount];
};

}  // namespace torch_ext
