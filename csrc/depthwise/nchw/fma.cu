// Channels-first on CUDA cores.
//
// Each thread is a walker: it takes a strip of 7 positions down one band of one plane. The threads
// of a channel are consecutive.
#include "common/cuda/launch.cuh"
#include "depthwise/kernels.h"
#include "depthwise/nchw/staging.cuh"
#include "depthwise/walk/fma.cuh"

namespace torch_ext::depthwise {
namespace {

constexpr int kColumns = kNchwFmaColumns;

// kCount adjacent columns of a tensor, with a bit for each that is not padding.
template <int kCount>
struct Span {
  int start;
  uint32_t present;

  template <typename T>
  DEVICE Span(const Runs<T>& runs, const Placement& at, const WalkerPlace& place) {
    const int first = at.scale * kColumns * place.strip - at.lead_w;
    start = runs.start_of(place, first);
    const int begin = max(-first, 0), end = min(max(at.width - first, begin), kCount);
    present = pinned((1u << end) - (1u << begin));
  }

  template <typename T>
  DEVICE void read(const Column<T>& column, float (&values)[kCount]) const {
    const uint32_t mask = column.mask() & present;
    UNROLL for (int i = 0; i < kCount; ++i) values[i] = widen(mask >> i & 1 ? column.at[i] : T{});
  }

  template <typename T>
  DEVICE void write(const Column<T>& column, const float (&values)[kCount]) const {
    const uint32_t mask = column.mask() & present;
    UNROLL for (int i = 0; i < kCount; ++i) {
      const T value = narrow<T>(values[i]);
      if (mask >> i & 1) column.at[i] = value;
    }
  }
};

DEVICE WalkerPlace place_of_thread(const NchwPlan& plan, const NchwBlock& block) {
  const int members = kNchwFmaThreads / plan.channels;
  return WalkerPlace(plan.planes, block, threadIdx.x / members, threadIdx.x % members);
}

template <typename T, int K, int S>
__global__ void __maxnreg__(nchw_fma_registers(K, false))
    nchw_fma_forward(const __grid_constant__ Problem p, const __grid_constant__ NchwPlan plan) {
  using Walker = ForwardWalker<K, S, kColumns, 1>;
  const NchwStream<T, false> stream(p, plan);
  const WalkerPlace place = place_of_thread(plan, stream.block);
  const Span<Walker::kSpan> inputs(stream.source, plan.source, place);
  const Span<kColumns> outputs(stream.target, plan.target, place);
  const unsigned rows = plan.planes.rows;
  Walker walker;

  const auto prepare = [&] {
    walker.load_filter(
        stage_filters<T, K>(p, stream.block.first_channel, plan.channels, shared_memory()) +
        place.channel * (K * K + 1));
  };
  stream.run(prepare, [&](const NchwTile& tile) {
    Column<T> input = stream.source.column(tile, place, inputs.start);
    Column<T> output = stream.target.column(tile, place, outputs.start);
#pragma unroll 1
    for (int step = 0; step < rows + Walker::kDepth - 1; ++step) {
      UNROLL for (int j = 0; j < S; ++j, input.advance()) {
        float x[Walker::kSpan];
        inputs.read(input, x);
        walker.take(j, x, [&](int age) { return K == 3 || unsigned(step - age) < rows; });
      }
      if (step < Walker::kDepth - 1) continue;
      if (p.activation) activate<float>(p.activation, walker.finished());
      outputs.write(output, walker.finished());
      output.advance();
    }
  });
}

template <typename T, int K, int S>
__global__ void __maxnreg__(nchw_fma_registers(K, true))
    nchw_fma_backward(const __grid_constant__ Problem p, const __grid_constant__ NchwPlan plan) {
  using Walker = BackwardWalker<K, S, kColumns, 1>;
  const NchwStream<T, true> stream(p, plan);
  const WalkerPlace place = place_of_thread(plan, stream.block);
  const Span<Walker::kSpan> window(stream.source, plan.source, place);
  const Span<Walker::kInputs> own(stream.target, plan.target, place);
  Walker walker;

  const auto prepare = [&] {
    walker.load_filter(
        stage_filters<T, K>(p, stream.block.first_channel, plan.channels, shared_memory()) +
        place.channel * (K * K + 1));
  };
  stream.run(prepare, [&](const NchwTile& tile) {
    Column<T> grad_output = stream.source.column(tile, place, window.start);
    Column<T> input = stream.input.column(tile, place, own.start);
    Column<T> grad_input = stream.target.column(tile, place, own.start);
#pragma unroll 1
    for (int step = 1 - Walker::kDepth; step < plan.planes.rows; ++step) {
      window.read(grad_output, walker.advance());
      grad_output.advance();
      if (step < 0) continue;
      if (p.grad_bias) walker.add_bias_gradient();
      UNROLL for (int j = 0; j < S; ++j, input.advance(), grad_input.advance()) {
        float x[Walker::kInputs], dx[Walker::kInputs];
        if (p.grad_weight) {
          own.read(input, x);
          walker.add_weight_gradient(j, x);
        }
        if (p.grad_input) {
          walker.input_gradient(j, dx);
          own.write(grad_input, dx);
        }
      }
    }
  });

  if (!p.needs_parameter_gradients()) return;
  admit_next_kernel();
  const int members = kNchwFmaThreads / plan.channels;
  walker.write_partial(p, stream.block.split, stream.block.first_channel, plan.channels, members,
                       stream.buffers,
                       [&](int channel, int member) { return channel * members + member; });
}

}  // namespace

void run_nchw_fma(const Problem& p, const Plan& chosen, const Device& device) {
  const auto& plan = chosen.as<NchwPlan>();
  const Grid grid{plan.blocks, plan.threads, plan.shared_bytes, true};
  dispatch_fma(p, [&]<typename T, typename Filter, typename Stride>(T, Filter, Stride) {
    constexpr int K = Filter::value, S = Stride::value;
    if constexpr (!nchw_uses_mma(sizeof(T), S)) {
      if (p.backward) return launch<nchw_fma_backward<T, K, S>>(device, grid, p, plan);
      launch<nchw_fma_forward<T, K, S>>(device, grid, p, plan);
    }
  });
}

}  // namespace torch_ext::depthwise
