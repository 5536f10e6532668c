// Batch norm in one launch each way.
//
// A block owns one part of one group of channels. It reduces its values as they stream through
// shared memory, meets the group's other blocks at a grid barrier, and applies the result, starting
// with the values that are still on chip. Where all channels are too much for the chip, the grid
// takes the groups in rounds.
#include "batch_norm/passes.cuh"
#include "common/launch.cuh"

namespace torch_ext::batch_norm {
namespace {

// Without a grid barrier, the same kernel is launched once for each side of it.
struct Phases {
  bool reduces, finishes;
};

template <typename T, bool kChannelsLast, bool kBackward>
__global__ void __launch_bounds__(kMostThreads, 1)
    normalize(const __grid_constant__ Problem p, const __grid_constant__ Plan plan,
              const Phases phases) {
  using Chunks = std::conditional_t<kChannelsLast, PixelChunks<T>, PlaneChunks<T>>;
  using Passes = std::conditional_t<kBackward, Backward<T, Chunks>, Forward<T, Chunks>>;
  const Scratch<T, kChannelsLast> scratch(plan);
  const int part = blockIdx.x / plan.groups_per_round;

#pragma unroll 1
  for (int first_group = 0; first_group < plan.groups; first_group += plan.groups_per_round) {
    const int group = first_group + blockIdx.x % plan.groups_per_round;
    const Chunks chunks(p, plan, group, part);
    const Ring ring(plan, group < plan.groups ? chunks.items() : 0);
    Passes passes(p, chunks);
    const auto fetch_for_reduce = [&](int item, char* slot) {
      passes.fetch_for_reduce(item, slot);
    };
    const auto fetch_for_apply = [&](int item, char* slot) { passes.fetch_for_apply(item, slot); };
    const auto fetch_all = [&](int item, char* slot) {
      fetch_for_reduce(item, slot), fetch_for_apply(item, slot);
    };
    const bool applies = phases.finishes && p.applies();
    if (phases.reduces) {
      ring.start_up(fetch_for_reduce);
    } else if (applies) {
      ring.start_down(fetch_all);
    }

    // While the first chunks are on their way, one thread reads each channel's parameters.
    const int own_channel = group * plan.channels + threadIdx.x;
    const bool in_charge = threadIdx.x < plan.channels && own_channel < p.channels;
    const Channel<T> channel = in_charge ? Channel<T>(p, own_channel) : Channel<T>();
    const auto share_coefficients = [&](const Coefficients<Acc<T>>& own) {
      if (in_charge) scratch.coefficients()[threadIdx.x] = own;
      __syncthreads();
      UNROLL for (int i = 0; i < Chunks::kChannels; ++i) {
        passes.coefficients[i] = scratch.coefficients()[chunks.local_channel + i];
      }
    };
    const Acc<T> pivot = !kBackward && in_charge ? Channel<T>::pivot(p, own_channel) : 0;

    Sums sums{};
    if (phases.reduces) {
      if constexpr (kBackward) share_coefficients(channel.saved());
      ring.walk_up(fetch_for_reduce, [&](int item, char* slot) { passes.reduce(item, slot); });
      if (!kBackward && applies && p.residual) ring.start_down(fetch_for_apply);
      if (in_charge) scratch.pivots()[threadIdx.x] = pivot;
      sums = passes.sum_threads(scratch);
      if (plan.parts > 1 && in_charge) p.workspace[int64_t(part) * p.channels + own_channel] = sums;
      if (!phases.finishes) return;
      if (plan.parts > 1) sync_grid();
    }
    if (plan.parts > 1 && p.reduces()) sums = scratch.sum_parts(p, plan, group * plan.channels);

    Coefficients<Acc<T>> own{};
    if (in_charge) {
      own = kBackward ? channel.finish_backward(p, sums, part == 0)
                      : channel.finish_forward(p, sums, pivot, part == 0);
    }
    share_coefficients(own);
    if (applies) ring.walk_down(fetch_all, [&](int item, char* slot) { passes.apply(item, slot); });
    __syncthreads();
  }
}

__global__ void count_batch(int64_t* counter) { ++*counter; }

template <auto kKernel>
void launch_phases(const Problem& p, Plan plan, const Device& device) {
  Grid grid{int64_t(plan.groups_per_round) * plan.parts, plan.threads, plan.shared_bytes};
  if (plan.parts == 1 || !p.reduces()) {
    return launch<kKernel>(device, grid, p, plan, Phases{p.reduces(), true});
  }
  if (plan.cooperative &&
      try_cooperative_launch<kKernel>(device, grid, p, plan, Phases{true, true})) {
    return;
  }
  plan.groups_per_round = plan.groups;
  grid.blocks = int64_t(plan.groups) * plan.parts;
  launch<kKernel>(device, grid, p, plan, Phases{true, false});
  launch<kKernel>(device, grid, p, plan, Phases{false, true});
}

}  // namespace

void run(const Problem& p, const Plan& plan, const Device& device) {
  dispatch_dtype(p.dtype, [&]<typename T>(T) {
    dispatch_value<false, true>(plan.channels_last, [&]<typename ChannelsLast>(ChannelsLast) {
      if (p.backward)
        return launch_phases<normalize<T, ChannelsLast::value, true>>(p, plan, device);
      launch_phases<normalize<T, ChannelsLast::value, false>>(p, plan, device);
    });
  });
  if (p.cumulative) launch<count_batch>(device, {1, 1}, p.counter);
}

}  // namespace torch_ext::batch_norm
