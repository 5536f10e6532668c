// Channels-last on CUDA cores.
//
// A block streams down a tile of the mosaic, 16 threads of channels deep and up to 8 strips wide.
// Rows arrive through a ring in shared memory with their padding already in place, so the inner
// loop has constant offsets and no bounds checks. Results go straight to global memory.
#include "common/launch.cuh"
#include "depthwise/kernels.h"
#include "depthwise/mosaic.cuh"
#include "depthwise/walk_fma.cuh"

namespace torch_ext::depthwise {
namespace {

constexpr int kMostThreads = MosaicFma::kMostStrips * MosaicFma::kStripThreads;

// One thread's strip: kPixels columns of the target and V channels.
template <typename T, int V, int kPixels>
class Strip {
 public:
  static constexpr int kChannels = V * MosaicFma::kStripThreads;
  static constexpr int kPixelBytes = kChannels * sizeof(T);

  // Loads tiles whose strips are kWidth pixels wide, with or without a halo.
  template <int kWidth, bool kHalo>
  using Loader = RowLoader<T, kChannels, kWidth * kPixelBytes / 16 / MosaicFma::kStripThreads + kHalo>;

  const int index = threadIdx.x / MosaicFma::kStripThreads;
  const int channel = threadIdx.x % MosaicFma::kStripThreads * V;

  DEVICE Strip(const Problem& p, const View& target, const Plan& plan, const MosaicBlock& block)
      : cursor_(target, plan, plan.target, block) {
    UNROLL for (int i = 0; i < kPixels; ++i) {
      const int offset = column_offset(target, plan, plan.target, block, index * kPixels + i);
      offsets_[i] = offset < 0 || block.first_channel + channel >= p.channels ? -1 : offset + channel;
    }
  }

  template <int kWidth, int kCount>
  DEVICE void read(const char* row, float (&values)[kCount]) const {
    row += index * kWidth * kPixelBytes + channel * sizeof(T);
    UNROLL for (int i = 0; i < kCount / V; ++i) {
      Pack<T, V>::load(row + i * kPixelBytes).to(values + i * V);
    }
  }

  DEVICE bool row_is_inside() const { return cursor_.is_inside(); }
  DEVICE void next_row() { cursor_.advance(); }

  DEVICE void write(const float (&values)[kPixels * V]) const {
    UNROLL for (int i = 0; i < kPixels; ++i) {
      const auto pack = Pack<T, V>::from(values + i * V);
      if (offsets_[i] >= 0) pack.store(cursor_.start() + offsets_[i]);
    }
  }

 private:
  RowCursor<T> cursor_;
  int offsets_[kPixels];
};

template <typename T, int K, int S>
__global__ void __launch_bounds__(kMostThreads, MosaicFma(sizeof(T), K, S, false).blocks)
    mosaic_fma_forward(const __grid_constant__ Problem p, const __grid_constant__ Plan plan) {
  constexpr MosaicFma kTile(sizeof(T), K, S, false);
  constexpr int V = kTile.lanes, kColumns = kTile.columns;
  using Walker = ForwardWalker<K, S, kColumns, V>;
  using Own = Strip<T, V, kColumns>;
  const int columns = plan.mosaic.strips * kColumns;
  const MosaicBlock block(plan, columns);
  const int steps = block.rows.size() + Walker::kDepth - 1;

  typename Own::template Loader<S * kColumns, true> input(p, p.input, plan, plan.source, block,
                                                          S * columns + K - S);
  Pipeline ring(shared_memory() + filter_bytes(Own::kChannels, K), plan.stage_bytes, kTile.kStages,
                kTile.kStages - 1, steps, [&](char* stage) {
                  UNROLL for (int j = 0; j < S; ++j) input.load_next(stage + j * input.row_bytes());
                });
  Own strip(p, p.output, plan, block);
  Walker walker;
  walker.load_filter(stage_filters<T, K>(p, block.first_channel, Own::kChannels, shared_memory()) +
                strip.channel * (K * K + 1));

#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const char* stage = ring.next();
    ring.refill();
    UNROLL for (int j = 0; j < S; ++j) {
      float x[Walker::kSpan * V];
      strip.template read<S * kColumns>(stage + j * input.row_bytes(), x);
      walker.take(j, x, [](int) { return true; });
    }
    if (step < Walker::kDepth - 1) continue;
    if (strip.row_is_inside()) {
      if (p.activation) activate<float>(p.activation, walker.finished());
      strip.write(walker.finished());
    }
    strip.next_row();
  }
}

// All three gradients in one pass over the input, the output gradient and the input gradient.
template <typename T, int K, int S>
__global__ void __launch_bounds__(kMostThreads, MosaicFma(sizeof(T), K, S, true).blocks)
    mosaic_fma_backward(const __grid_constant__ Problem p, const __grid_constant__ Plan plan) {
  constexpr MosaicFma kTile(sizeof(T), K, S, true);
  constexpr int V = kTile.lanes, kColumns = kTile.columns;
  using Walker = BackwardWalker<K, S, kColumns, V>;
  using Own = Strip<T, V, Walker::kInputs>;
  constexpr int kLeadIn = Walker::kDepth - 1;
  const int columns = plan.mosaic.strips * kColumns;
  const MosaicBlock block(plan, columns);
  const int steps = block.rows.size() + kLeadIn;
  char* const stages = shared_memory() + filter_bytes(Own::kChannels, K);

  typename Own::template Loader<kColumns, true> grad_output(p, p.grad_output, plan, plan.source,
                                                            block, columns + kLeadIn);
  typename Own::template Loader<S * kColumns, false> input(p, p.input, plan, plan.target, block,
                                                           S * columns);
  const auto input_row = [&](char* stage, int j) {
    return stage + grad_output.row_bytes() + j * input.row_bytes();
  };
  int loaded = 0;
  Pipeline ring(stages, plan.stage_bytes, kTile.kStages, kTile.kStages - 1, steps, [&](char* stage) {
    grad_output.load_next(stage);
    if (loaded++ < kLeadIn || !p.grad_weight) return;
    UNROLL for (int j = 0; j < S; ++j) input.load_next(input_row(stage, j));
  });
  Own strip(p, p.grad_input, plan, block);
  Walker walker;
  walker.load_filter(stage_filters<T, K>(p, block.first_channel, Own::kChannels, shared_memory()) +
                strip.channel * (K * K + 1));

#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    char* stage = ring.next();
    ring.refill();
    strip.template read<kColumns>(stage, walker.advance());
    if (step < kLeadIn) continue;
    if (p.grad_bias) walker.add_bias_gradient();
    UNROLL for (int j = 0; j < S; ++j, strip.next_row()) {
      if (!strip.row_is_inside()) continue;
      float row[Walker::kInputs * V];
      if (p.grad_input) {
        walker.input_gradient(j, row);
        strip.write(row);
      }
      if (p.grad_weight) {
        strip.template read<S * kColumns>(input_row(stage, j), row);
        walker.add_weight_gradient(j, row);
      }
    }
  }

  if (!p.needs_parameter_gradients()) return;
  admit_next_kernel();
  walker.write_partial(p, block.partial, block.first_channel, Own::kChannels, plan.mosaic.strips,
                       stages, [](int group, int member) {
                         return member * MosaicFma::kStripThreads + group;
                       });
}

}  // namespace

void run_mosaic_fma(const Problem& p, const Plan& plan, const Device& device) {
  const Grid grid{plan.blocks, plan.threads, plan.shared_bytes};
  dispatch_fma(p, [&]<typename T, typename Filter, typename Stride>(T, Filter, Stride) {
    constexpr int K = Filter::value, S = Stride::value;
    if constexpr (!mosaic_uses_mma(sizeof(T), K, S)) {
      if (p.backward) return launch<mosaic_fma_backward<T, K, S>>(device, grid, p, plan);
      launch<mosaic_fma_forward<T, K, S>>(device, grid, p, plan);
    }
  });
}

}  // namespace torch_ext::depthwise
