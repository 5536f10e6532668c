// Batch norm in one launch each way.
//
// A block owns one part of one group of channels. It reduces its values as they stream through
// shared memory, meets the group's other blocks at a barrier, and applies the result, reading again
// only what did not stay on chip. Those blocks are a cluster, which the GPU starts wherever it has
// room, or else the whole grid meets, and takes as many groups in each round as suit the chip.
#include <cooperative_groups.h>

#include "batch_norm/passes.cuh"
#include "common/cuda/launch.cuh"
#include "common/host/switches.h"

namespace torch_ext::batch_norm {
namespace {

// Without a grid barrier, the same kernel is launched once for each side of it.
struct Phases {
  bool reduces, finishes;
};

template <typename T, bool kChannelsLast, bool kWhole, bool kBackward>
__global__ void __launch_bounds__(resident_threads(kChannelsLast, sizeof(T)), 1)
    normalize(const __grid_constant__ Problem p, const __grid_constant__ Plan plan,
              const Phases phases) {
  using Chunks = std::conditional_t<kChannelsLast, PixelChunks<T, kWhole>, PlaneChunks<T, kWhole>>;
  using Passes = std::conditional_t<kBackward, Backward<T, Chunks>, Forward<T, Chunks>>;
  const Scratch<T, kChannelsLast> scratch(plan);
  const FusedFlags given(p);
  const int at_once = plan.groups_per_round.value, cluster = plan.cluster.quotient(blockIdx.x);
  const int first_part = plan.groups_per_round.quotient(cluster);
  const int part = first_part + blockIdx.x - cluster * plan.cluster.value;
  await_previous_kernel();

#pragma unroll 1
  for (int first_group = 0; first_group < plan.groups; first_group += at_once) {
    const int group = first_group + cluster - first_part * at_once;

    const Chunks chunks(p, plan, group, part);
    const Ring ring(plan, group < plan.groups ? chunks.items() : 0);
    Passes passes(p, chunks);
    const auto fetch_for_reduce = [&](FusedFlags flags) {
      return [&, flags](int item, char* slot) { passes.fetch_for_reduce(flags, item, slot); };
    };
    const auto fetch_for_apply = [&](int item, char* slot) {
      passes.fetch_for_apply(given, item, slot);
    };
    const auto fetch_all = [&](FusedFlags flags) {
      return [&, flags](int item, char* slot) {
        passes.fetch_for_reduce(flags, item, slot), passes.fetch_for_apply(flags, item, slot);
      };
    };
    const auto reduce = [&](FusedFlags flags) {
      ring.walk_up(fetch_for_reduce(flags),
                   [&](int item, char* slot) { passes.reduce(flags, item, slot); });
    };
    const auto apply = [&](FusedFlags flags) {
      ring.walk_down(fetch_all(flags),
                     [&](int item, char* slot) { passes.apply(flags, item, slot); });
    };

    // One thread reads each channel's parameters. They go ahead of the queue of chunks, unless the
    // first pass can do without them.
    const bool applies = phases.finishes && p.applies();
    if (!kBackward && phases.reduces) ring.start_up(fetch_for_reduce(given));
    const int own_channel = group * plan.channels + threadIdx.x;
    const bool in_charge = threadIdx.x < plan.channels && own_channel < p.channels;
    const Channel<T> channel(p, own_channel, in_charge);
    if (kBackward && phases.reduces) ring.start_up(fetch_for_reduce(given));
    if (!phases.reduces && applies) ring.start_down(fetch_all(given));

    const auto share_coefficients = [&](const Coefficients<Acc<T>>& own) {
      if (in_charge) scratch.coefficients()[threadIdx.x] = own;
      __syncthreads();
      UNROLL for (int i = 0; i < Chunks::kChannels; ++i) {
        passes.coefficients[i] = scratch.coefficients()[chunks.local_channel(i)];
      }
    };

    Sums sums{};
    if (phases.reduces) {
      if constexpr (kBackward) share_coefficients(channel.saved(p));
      (kBackward && kWhole) ? given.specialize<kBackward>(reduce) : reduce(given);
      if (!kBackward && applies && p.residual) ring.start_down(fetch_for_apply);
      if (!kBackward && in_charge) scratch.pivots()[threadIdx.x] = channel.pivot(p);
      sums = passes.sum_threads(scratch);
      if (plan.parts > 1 && in_charge) p.workspace[int64_t(part) * p.channels + own_channel] = sums;
      if (!phases.finishes) return;
      if (plan.cluster.value > 1) sync_cluster(plan.cluster.value);
      if (plan.parts > plan.cluster.value) cooperative_groups::this_grid().sync();
    }
    if (plan.parts > 1 && p.reduces()) sums = scratch.sum_parts(p, group * plan.channels);

    Coefficients<Acc<T>> own{};
    if (in_charge) {
      own = kBackward ? channel.finish_backward(p, sums, part == 0)
                      : channel.finish_forward(p, sums, part == 0);
    }
    share_coefficients(own);
    if constexpr (!kBackward) {
      if (p.mask && in_charge && threadIdx.x + part == 0) passes.pad_mask();
    }
    if (applies) kWhole ? given.specialize<kBackward>(apply) : apply(given);
    __syncthreads();
  }
}

// With the sums given and the images left to another kernel, a thread takes a channel.
template <typename T, bool kBackward>
__global__ void finish_channels(const __grid_constant__ Problem p) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  await_previous_kernel();
  admit_next_kernel();
  if (index >= p.channels) return;
  const Channel<T> channel(p, index);
  kBackward ? channel.finish_backward(p, {}, true) : channel.finish_forward(p, {}, true);
}

__global__ void count_batch(int64_t* counter) { ++*counter; }

bool has_whole_chunks(const Problem& p, const Plan& plan) {
  const auto fits = [&](int64_t elements) {
    return elements * size_of(p.dtype) % kChunkBytes == 0;
  };
  return fits(plan.channels_last ? plan.rows.length : p.plane) &&
         std::ranges::all_of(p.images(), [&](const View& view) {
           return is_aligned(view.data, kChunkBytes) && fits(view.n) && view.n < (1 << 28) &&
                  (plan.channels_last || fits(view.c));
         });
}

template <auto kKernel>
void launch_phases(const Problem& p, Plan plan, const Device& device) {
  Grid grid{int64_t(plan.groups_per_round.value) * plan.parts, plan.threads, plan.shared_bytes,
            true, plan.cluster.value};
  if (plan.parts == plan.cluster.value || !p.reduces()) {
    return launch<kKernel>(device, grid, p, plan, Phases{p.reduces(), true});
  }
  if (!is_on(Switch::no_cooperative_launch) &&
      try_cooperative_launch<kKernel>(device, grid, p, plan, Phases{true, true})) {
    return;
  }
  plan.groups_per_round = Divisor(plan.groups);
  grid.blocks = int64_t(plan.groups) * plan.parts;
  launch<kKernel>(device, grid, p, plan, Phases{true, false});
  launch<kKernel>(device, grid, p, plan, Phases{false, true});
}

void run_large(Problem p, const Plan& plan, const Device& device) {
  if (!plan.rows.are_planes) {
    for (View* view :
         {&p.input, &p.residual, &p.output, &p.grad_output, &p.grad_input, &p.grad_residual}) {
      view->n *= plan.rows.copies;
    }
  }
  dispatch_dtype(p.dtype, [&]<typename T>(T) {
    dispatch_value<false, true>(plan.channels_last, [&]<typename Last>(Last) {
      dispatch_value<false, true>(has_whole_chunks(p, plan), [&]<typename Whole>(Whole) {
        constexpr bool kLast = Last::value, kWhole = Whole::value && sizeof(T) < 8;
        if (p.backward) return launch_phases<normalize<T, kLast, kWhole, true>>(p, plan, device);
        launch_phases<normalize<T, kLast, kWhole, false>>(p, plan, device);
      });
    });
  });
}

void run_without_images(const Problem& p, const Device& device) {
  constexpr int kThreads = 64;
  const Grid grid{ceil_div(p.channels, kThreads), kThreads, 0, true};
  dispatch_dtype(p.dtype, [&]<typename T>(T) {
    p.backward ? launch<finish_channels<T, true>>(device, grid, p)
               : launch<finish_channels<T, false>>(device, grid, p);
  });
}

}  // namespace

void run(const Problem& p, const Plan& plan, const Device& device) {
  if (p.reduces() || p.applies()) {
    plan.is_small ? run_small(p, plan, device) : run_large(p, plan, device);
  } else {
    run_without_images(p, device);
  }
  if (p.cumulative) launch<count_batch>(device, {1, 1}, p.counter);
}

}  // namespace torch_ext::batch_norm
