// Channels-first on tensor cores.
//
// A warp is 16 walkers of one channel, each a strip of 8 columns down one band of one plane. Lanes
// gather their operands from the flat runs two columns at a time, so walkers can lie anywhere.
#include "common/cuda/launch.cuh"
#include "depthwise/kernels.h"
#include "depthwise/nchw/staging.cuh"
#include "depthwise/walk/mma.cuh"

namespace torch_ext::depthwise {
namespace {

// Two adjacent columns of a tensor. With kPaired they are one aligned word, and either both or
// neither are padding.
template <typename T, bool kPaired>
struct Pair {
  uint32_t mask;  // the bits that are not padding

  DEVICE void place(int column, int width) {
    const auto is_inside = [&](int at) { return unsigned(at) < unsigned(width); };
    mask = pinned((is_inside(column) ? 0xffff : 0) | (is_inside(column + 1) ? 0xffff0000 : 0));
  }

  DEVICE uint32_t read(const T* at, uint32_t row_mask) const {
    const uint32_t word =
        kPaired ? *reinterpret_cast<const uint32_t*>(at) : at[0].bits | uint32_t(at[1].bits) << 16;
    return word & mask & row_mask;
  }

  DEVICE void write(T* at, bool row_is_inside, uint32_t word) const {
    if constexpr (kPaired) {
      if (row_is_inside && mask) *reinterpret_cast<uint32_t*>(at) = word;
    } else {
      if (row_is_inside && mask) at[0].bits = word;
      if (row_is_inside && mask >> 16) at[1].bits = word >> 16;
    }
  }
};

template <typename T, bool kBackward>
DEVICE void mend_block(const Problem& p, const NchwPlan& plan, const NchwBlock& block) {
  const Placement& at = plan.target;
  for (int index = block.tiles.begin; index < block.tiles.end; ++index) {
    const NchwTile tile(plan.planes, index);
    const int rows = min(plan.planes.bands * plan.planes.rows, at.height - tile.first_position);
    const int images = min(plan.planes.images, p.batch - tile.first_image);
    for (int i = threadIdx.x; i < images * block.channels * rows * at.width; i += blockDim.x) {
      const int row = i / at.width, plane = row / rows;
      mend_target<T, kBackward>(p, tile.first_image + plane / block.channels,
                                block.first_channel + plane % block.channels,
                                tile.first_position + row % rows, i % at.width);
    }
  }
}

template <typename T, int K, bool kBackward, bool kPaired>
__global__ void __maxnreg__(nchw_mma_registers(K, kBackward))
    nchw_mma(const __grid_constant__ Problem p, const __grid_constant__ NchwPlan plan) {
  const NchwStream<T, kBackward> stream(p, plan);
  const int lane = threadIdx.x % kWarp, warp = warp_index();
  const int crew = blockDim.x / kWarp / plan.channels;  // warps on one channel
  const int channel = warp / crew, walker = warp % crew * kMmaStrips + lane / 4;
  const int rows = plan.planes.rows, input_rows = p.grad_weight ? rows : 0;
  const bool convolves = !kBackward || p.grad_input;
  const bool correlates = kBackward && p.needs_parameter_gradients();

  // Windows start on an even column. Each lane serves two walkers.
  const int shift = plan.source.lead_w % 2, window_lead = plan.source.lead_w + shift;
  const WalkerPlace places[2] = {{plan.planes, stream.block, channel, walker},
                                 {plan.planes, stream.block, channel, walker + 8}};
  const auto own_column = [&](int i) { return places[i].strip * kMmaColumns + 2 * (lane % 4); };
  Pair<T, kPaired> window[4], own[2];
  UNROLL for (int i = 0; i < 4; ++i) {
    window[i].place(own_column(i % 2) - window_lead + i / 2 * 8, plan.source.width);
  }
  int window_starts[2], own_starts[2];
  UNROLL for (int i = 0; i < 2; ++i) {
    own[i].place(own_column(i), plan.target.width);
    window_starts[i] = stream.source.start_of(places[i], own_column(i) - window_lead);
    own_starts[i] = stream.target.start_of(places[i], own_column(i));
  }

  ToeplitzConvolution<T, K> convolution;
  ToeplitzCorrelation<T, K> correlation(kMmaStrips);
  FiniteWatch watch;
  const auto prepare = [&] {
    const float* filters =
        stage_filters<T, K>(p, stream.block.first_channel, plan.channels, shared_memory());
    convolution.load_filter(filters + channel * (K * K + 1), kBackward, shift);
  };

  stream.run(prepare, [&](const NchwTile& tile) {
    Column<T> source[2], input[2], target[2];
    UNROLL for (int i = 0; i < 2; ++i) {
      source[i] = stream.source.column(tile, places[i], window_starts[i]);
      input[i] = stream.input.column(tile, places[i], own_starts[i]);
      target[i] = stream.target.column(tile, places[i], own_starts[i]);
    }

    // Operands are read a step ahead, to hide the latency of shared memory.
    uint32_t next_source[4], next_input[2];
    const auto read_step = [&](int step) {
      UNROLL for (int i = 0; i < 2; ++i) {
        next_source[i] = window[i].read(source[i].at, source[i].mask());
        next_source[i + 2] = window[i + 2].read(source[i].at + 8, source[i].mask());
        source[i].advance();
        if (!kBackward) continue;
        next_input[i] = own[i].read(input[i].at, input[i].mask() & (step - input_rows) >> 31);
        input[i].advance();
      }
    };
    const auto take_step = [&](int step, bool finishes_row) {
      const uint32_t a[] = {next_source[0], next_source[1], next_source[2], next_source[3]};
      const uint32_t x[] = {next_input[0], next_input[1]};
      read_step(step + 1);
      float result[4];
      if (convolves) convolution.step(a, result);
      if (correlates) {
        correlation.step({transpose_matrix(a[0]), transpose_matrix(a[2]), transpose_matrix(a[1]),
                          transpose_matrix(a[3])},
                         transpose_matrix(x[0]), transpose_matrix(x[1]),
                         p.grad_bias && unsigned(step - K / 2) < rows);
      }
      if (!convolves || !finishes_row) return;
      watch.see(result);
      if (!kBackward && p.activation) activate<float>(p.activation, result);
      UNROLL for (int i = 0; i < 2; ++i) {
        own[i].write(target[i].at, target[i].is_inside(),
                     narrow_pair<T>(result[2 * i], result[2 * i + 1]));
        target[i].advance();
      }
    };

    // The last K - 1 steps read no inputs, so the correlation ends a tile with an empty window.
    read_step(0);
    UNROLL for (int step = 0; step < K - 1; ++step) take_step(step, false);
#pragma unroll 2
    for (int step = K - 1; step < rows + K - 1; ++step) take_step(step, true);
  });

  if (correlates) {
    admit_next_kernel();
    const int partial = stream.block.split * crew + warp % crew;
    if (channel < stream.block.channels) {
      correlation.write_partial(
          p.partial_sums<float>(partial, stream.block.first_channel + channel), shift);
    }
  }
  if (watch.tripped_in_block()) mend_block<T, kBackward>(p, plan, stream.block);
}

}  // namespace

void run_nchw_mma(const Problem& p, const Plan& chosen, const Device& device) {
  const auto& plan = chosen.as<NchwPlan>();
  const Grid grid{plan.blocks, plan.threads, plan.shared_bytes, true};
  dispatch_dtype<2, 2>(p.dtype, [&]<typename T>(T) {
    dispatch_value<3, 5, 7>(p.h.filter, [&]<typename K>(K) {
      dispatch_value<false, true>(plan.planes.paired, [&]<typename Paired>(Paired) {
        constexpr bool kPaired = Paired::value;
        if (p.backward) {
          return launch<nchw_mma<T, K::value, true, kPaired>>(device, grid, p, plan);
        }
        launch<nchw_mma<T, K::value, false, kPaired>>(device, grid, p, plan);
      });
    });
  });
}

}  // namespace torch_ext::depthwise
