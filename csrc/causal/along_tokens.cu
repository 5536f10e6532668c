// Short filters where tokens are adjacent in memory.
//
// A few lanes, or a warp, have one segment of one channel. They take it a tile at a time, each lane
// with 16 bytes of tokens and the three before those from its neighbour. Backward works the
// activation's input out again, and each lane hands its neighbour the gradient of those three. So
// the walk goes from the last tile to the first, and begins with a tile of the next segment.
#include "causal/short.cuh"

namespace torch_ext::causal {
namespace {

template <typename T, bool kIsAligned, bool kHasMasks, bool kBackward, bool kHasSilu>
__global__ void __launch_bounds__(kThreads, kBackward ? 6 : 8)
    sweep(const __grid_constant__ Problem p) {
  constexpr int kTokens = tokens_of(sizeof(T)), kStages = 4 - kBackward;
  using Item = Pack<T, kTokens>;
  using Halo = Pack<T, kShortTaps>;
  using Masks = Pack<uint32_t, kTokens / 4>;
  enum Part { kInput, kGradient = kBackward, kEarlier, kMasks = kEarlier + kHasMasks, kParts };
  const int lanes = p.plan.lanes, lane = threadIdx.x & (lanes - 1), tile = lanes * kTokens;
  const unsigned index = blockIdx.x * kThreads + threadIdx.x;
  const bool is_live = index < p.plan.threads;
  const unsigned team = is_live * index / lanes, line = team / p.plan.segments;
  const int segment = team % p.plan.segments, n = line / p.channels, channel = line % p.channels;
  const int first = segment * p.plan.span, end = is_live * min(first + p.plan.span, p.outputs);
  const bool warms_up = kBackward && p.plan.segments > 1;
  const unsigned reach = is_live * (min(end + warms_up * kTokens, p.outputs) - first);
  const unsigned inputs = max(min(first + int(reach), p.length) - first, 0);
  const unsigned stored = !p.result ? 0 : max((kBackward ? min(end, p.length) : end) - first, 0);

  // An offset is of this lane's tokens within the segment. The copies run ahead of it.
  int offset = p.plan.span - !warms_up * tile + lane * kTokens, ahead = offset;
  const T* input = p.input.at<T>(n, channel, first + offset);
  const T* gradient = p.gradient.at<T>(n, channel, first + offset);
  const uint8_t* masks = p.masks_of(n) + first + offset;
  T* target = p.result.at<T>(n, channel, first + offset);
  const int lowest_with_halo = first == 0, highest_with_halo = p.length - first;

  Ring<Item, kParts, kStages> ring;
  const auto request = [&] {
    if constexpr (kIsAligned) {
      copy_async<16>(&ring.template part<Item>(kInput), input, ahead < inputs);
      if (kBackward) copy_async<16>(&ring.template part<Item>(kGradient), gradient, ahead < reach);
      const bool has_halo = ahead >= lowest_with_halo && ahead <= highest_with_halo;
      if (lane == 0)
        copy_async<sizeof(Halo)>(&ring.template part<Halo>(kEarlier), input - kShortTaps, has_halo);
      input -= tile, gradient -= tile;
    }
    if (kHasMasks && p.sequences)
      copy_async<kTokens>(&ring.template part<Masks>(kMasks), masks, ahead < reach);
    masks -= tile, ahead -= tile;
  };
  const auto take = [&](Part part, const T*& next, int64_t stride, unsigned count, float* values) {
    if constexpr (kIsAligned) {
      Item(ring.template part<Item>(part)).to(values);
    } else {
      UNROLL for (int i = 0; i < kTokens; ++i) {
        values[i] = widen(
            *(offset + i < count ? next + i * stride : reinterpret_cast<const T*>(&zero_bits)));
      }
      next -= tile * stride;
    }
  };
  await_previous_kernel();
  ring.start(request);
  T opening[kHalo];  // the states, or zeros
  UNROLL for (int i = 0; i < kHalo; ++i) opening[i] = token_at<T>(p, n, channel, i - kHalo);
  Filters<T, 1> filters(p, channel);
  float carried[kHalo] = {};

#pragma unroll 1
  for (; offset >= 0; offset -= tile) {
    ring.turn(request);
    float x[kHalo + kTokens][1], dx[kHalo + kTokens][1] = {}, values[kTokens], earlier[kShortTaps];
    take(kInput, input, p.input.h, inputs, x[kHalo]);
    if (kBackward) take(kGradient, gradient, p.gradient.h, reach, values);
    if (kIsAligned) Halo(ring.template part<Halo>(kEarlier)).to(earlier);
    UNROLL for (int i = 0; i < kHalo; ++i) {
      if (!kIsAligned)
        earlier[1 + i] = widen(token_at<T>(p, n, channel, first + offset + i - kHalo));
      if (kIsAligned && first + offset == 0) earlier[1 + i] = widen(opening[i]);
      const float handed = __shfl_up_sync(kAllLanes, x[kTokens + i][0], 1, lanes);
      x[i][0] = lane ? handed : earlier[1 + i];
    }
    Masks bits = ring.template part<Masks>(kMasks);
    UNROLL for (uint32_t& word : bits.items) word =
        !kHasMasks ? ~0u : width_masks(p) & (p.sequences ? word : ~0u);
    UNROLL for (int i = 0; i < kTokens; ++i) {
      filters.template apply<kBackward, kHasSilu>(bits.items[i / 4], i, x + i, values + i, dx + i);
    }
    if constexpr (kBackward) {
      // The first lane's go to the last one, in the next turn.
      UNROLL for (int i = 0; i < kHalo; ++i) {
        dx[kTokens + i][0] += __shfl_sync(kAllLanes, lane ? dx[i][0] : carried[i], lane + 1, lanes);
        carried[i] = dx[i][0];
      }
      UNROLL for (int i = 0; i < kTokens; ++i) values[i] = dx[kHalo + i][0];
      if (offset >= p.plan.span) filters.forget_sums();
    }

    if constexpr (kIsAligned) {
      if (const Item result = Item::from(values); offset < stored) result.store(target);
    } else {
      UNROLL for (int i = 0; i < kTokens; ++i) {
        if (offset + i < stored) target[i * p.result.h] = narrow<T>(values[i]);
      }
    }
    target -= tile * (kIsAligned ? 1 : p.result.h);
  }
  admit_next_kernel();
  if (kBackward && p.weight_sums) {
    UNROLL for (auto& tap : filters.grad_taps) tap[0] = warp_sum(tap[0], 1, lanes);
    filters.grad_bias[0] = warp_sum(filters.grad_bias[0], 1, lanes);
    if (is_live && lane == 0)
      filters.store_sums(p, int64_t(n) * p.plan.segments + segment, channel);
  }
}

}  // namespace

void run_along_tokens(const Problem& p, const Device& device) {
  enum Kind { kUnaligned, kMasked, kPlain };
  const Kind kind = p.plan.vector == 1                    ? kUnaligned
                    : p.sequences || p.width < kShortTaps ? kMasked
                                                          : kPlain;
  dispatch_kind(p, [&]<typename T, typename Backward, typename Silu>(T, Backward, Silu) {
    dispatch_value<kUnaligned, kMasked, kPlain>(kind, [&]<typename Own>(Own) {
      constexpr auto kKernel =
          sweep<T, Own::value != kUnaligned, Own::value != kPlain, Backward::value, Silu::value>;
      launch<kKernel>(device, grid_of(p.plan), p);
    });
  });
}

}  // namespace torch_ext::causal
