// Short filters where channels are adjacent in memory.
//
// A thread has V channels, and slides a window down one segment of a sequence, four tokens at a
// time. Its next tokens arrive in slots of its own in shared memory. Backward works the
// activation's input out again, and spreads each token's gradient over the window, whose oldest is
// then complete.
#include "causal/short.cuh"

namespace torch_ext::causal {
namespace {

// A thread's way down one tensor. Vectors have strides of 32 bits.
template <typename T, int V>
struct Cursor {
  using Stride = std::conditional_t<V == 1, int64_t, int>;

  T* next;
  int left;

  DEVICE T* at(const View& view, int i) const { return next + int64_t(Stride(view.h)) * i; }
  DEVICE void advance(const View& view) { next = at(view, kGroup), left -= kGroup; }
};

template <typename T, int V, bool kBackward, bool kHasSilu>
__global__ void __launch_bounds__(kThreads, kBackward ? 4 : 5)
    slide(const __grid_constant__ Problem p) {
  using Item = Pack<T, V>;
  using Slot = std::conditional_t<V == 1, uint32_t, Item>;
  constexpr int kStages = (sizeof(T) == 2 ? 3 : 2) + !kBackward, kMasks = (1 + kBackward) * kGroup;
  constexpr int kLag = kBackward * kHalo;
  const unsigned index = blockIdx.x * kThreads + threadIdx.x, groups = p.channels / V;
  const int channel = index % groups * V, partial = index / groups, n = partial / p.plan.segments;
  const int first = partial % p.plan.segments * p.plan.span,
            end = min(first + p.plan.span, p.outputs);
  const int reach = min(end + kLag, p.outputs), inputs_end = min(reach, p.length);
  await_previous_kernel();
  if (index >= p.plan.threads) return;

  // Lone elements are too small for asynchronous copies, and are loaded when they are needed.
  Ring<Slot, kMasks + 1, kStages> ring;
  Cursor<const T, V> inputs{p.input.at<T>(n, channel, first), inputs_end - first};
  Cursor<const T, V> gradients{p.gradient.at<T>(n, channel, first), reach - first};
  Cursor<const uint8_t, 1> masks{p.masks_of(n) + first, p.sequences ? reach - first : 0};
  const auto fetch = [&](Cursor<const T, V>& cursor, const View& view, int part) {
    UNROLL for (int i = 0; i < kGroup; ++i) {
      copy_async<sizeof(Slot)>(&ring.template part<Item>(part + i), cursor.at(view, i),
                               i < cursor.left);
    }
    cursor.advance(view);
  };
  const auto request = [&] {
    if (V > 1) fetch(inputs, p.input, 0);
    if (V > 1 && kBackward) fetch(gradients, p.gradient, kGroup);
    if (p.sequences)
      copy_async<4>(&ring.template part<uint32_t>(kMasks), masks.next, masks.left > 0);
    masks.next += kGroup, masks.left -= kGroup;
  };
  const auto take = [&](Cursor<const T, V>& cursor, const View& view, int part,
                        float (*values)[V]) {
    UNROLL for (int i = 0; i < kGroup; ++i) {
      const void* const lone =
          i < cursor.left ? static_cast<const void*>(cursor.at(view, i)) : &zero_bits;
      Item(V > 1 ? ring.template part<Item>(part + i) : Item::load(lone)).to(values[i]);
    }
    if (V == 1) cursor.advance(view);
  };
  ring.start(request);

  // Both begin with the three tokens before the group.
  float x[kHalo + kGroup][V], dx[kHalo + kGroup][V] = {};
  T before[kHalo][V];
  UNROLL for (int i = 0; i < kHalo * V; ++i) before[i / V][i % V] =
      token_at<T>(p, n, channel + i % V, first + i / V - kHalo);
  Filters<T, V> filters(p, channel);
  UNROLL for (int i = 0; i < kHalo * V; ++i) x[i / V][i % V] = widen(before[i / V][i % V]);

  const unsigned stored = !p.result ? 0 : max((kBackward ? min(end, p.length) : end) - first, 0);
  Cursor<T, V> results{p.result.at<T>(n, channel, first - kLag)};
  const auto step = [&](int offset) {
    ring.turn(request);
    float values[kGroup][V];
    take(inputs, p.input, 0, x + kHalo);
    if (kBackward) take(gradients, p.gradient, kGroup, values);
    const uint32_t bits =
        width_masks(p) & (p.sequences ? ring.template part<uint32_t>(kMasks) : ~0u);
    UNROLL for (int i = 0; i < kGroup; ++i) {
      filters.template apply<kBackward, kHasSilu>(bits, i, x + i, values[i], dx + i);
      const Item result = Item::from(values[i]);
      if (unsigned(offset + i - kLag) < stored) result.store(results.at(p.result, i));
    }
    results.advance(p.result);
    UNROLL for (int i = 0; i < kHalo * V; ++i) {
      x[i / V][i % V] = x[kGroup + i / V][i % V], dx[i / V][i % V] = dx[kGroup + i / V][i % V];
    }
  };
  int offset = 0;
#pragma unroll 1
  for (; offset < end - first; offset += kGroup) step(offset);
  admit_next_kernel();

  // The next segment's first tokens complete the gradient of this one's last.
  if (kBackward && p.weight_sums) filters.store_sums(p, partial, channel);
  if (kBackward) step(offset);
}

}  // namespace

void run_along_channels(const Problem& p, const Device& device) {
  dispatch_kind(p, [&]<typename T, typename Backward, typename Silu>(T, Backward, Silu) {
    dispatch_value<1, kGroup>(p.plan.vector, [&]<typename Vector>(Vector) {
      launch<slide<T, Vector::value, Backward::value, Silu::value>>(device, grid_of(p.plan), p);
    });
  });
}

}  // namespace torch_ext::causal
