// Channels-last 16-bit pixels that lie off the 4-byte grid, as with an odd number of channels.
//
// A thread keeps one channel, and walks down bands of strips with the arithmetic of nhwc/fma.cu.
// It loads single elements straight from global memory, a step before it needs them. A block's
// threads lie across its channels first.
#include "common/cuda/launch.cuh"
#include "common/cuda/stretch.cuh"
#include "depthwise/direct/tiling.h"
#include "depthwise/kernels.h"
#include "depthwise/walk/fma.cuh"

namespace torch_ext::depthwise {
namespace {

struct Band {
  int image, row, column, rows;  // in positions

  DEVICE Band(const WalkPlan& plan, int item, int columns) {
    const int band = plan.strips.quotient(item);
    image = plan.bands.quotient(band);
    row = (band - image * plan.bands.value) * plan.rows;
    column = (item - band * plan.strips.value) * columns;
    rows = min(plan.rows, plan.height - row);
  }
};

// A thread's channel, and each tensor's bytes from one column to the next.
struct Lane {
  int channel;
  uint32_t source_step, target_step, input_step;
};

// kCount columns of one channel of a tensor, row by row.
template <typename T, int kCount>
class Strip {
 public:
  DEVICE Strip(const View& view, const Placement& at, const Band& band, int channel, uint32_t step)
      : view_(view),
        height_(view ? at.height : 0),
        row_(at.scale * band.row - at.lead_h),
        column_(at.scale * band.column - at.lead_w),
        columns_(-column_, at.width - column_),
        step_(step),
        start_(view.at<T>(band.image, channel, row_, column_)) {}

  // Only starts the loads.
  template <int kRows>
  DEVICE void load(Element<T> (&rows)[kRows][kCount]) {
    UNROLL for (auto& row : rows) present().load(start_, step_, row), advance();
  }

  DEVICE void store(const float (&values)[kCount]) {
    present().store(start_, step_, values), advance();
  }

 private:
  DEVICE Present<kCount> present() const { return columns_.only_if(unsigned(row_) < height_); }
  DEVICE void advance() { start_ += view_.h, ++row_; }

  const View& view_;
  const int height_;
  int row_;
  const int column_;
  const Present<kCount> columns_;
  const uint32_t step_;
  T* start_;
};

template <typename T, int K>
DEVICE void read_filter(const Problem& p, int channel, float (&filter)[K * K + 1]) {
  filter[K * K] = bias_at<T>(p, channel);
  with_weight_type<T>(p, [&]<typename Stored>(Stored) {
    Element<Stored> raw[K * K];
    const Stored* row = p.weight.at<Stored>(channel, 0);
    UNROLL for (int r = 0; r < K; ++r, row += p.weight.h) {
      UNROLL for (int s = 0; s < K; ++s) raw[r * K + s].load(row + s * p.weight.w, true);
    }
    UNROLL for (int tap = 0; tap < K * K; ++tap) filter[tap] = rounded<T>(raw[tap].value());
  });
}

template <typename T, int kCount>
DEVICE void widen_row(const Element<T> (&row)[kCount], float (&values)[kCount]) {
  UNROLL for (int i = 0; i < kCount; ++i) values[i] = row[i].value();
}

template <typename T, int S, typename Walker>
DEVICE void walk_forward(const Problem& p, const WalkPlan& plan, const Band& band, const Lane& lane,
                         Walker& walker) {
  Strip<T, Walker::kSpan> input(p.input, plan.source, band, lane.channel, lane.source_step);
  Strip<T, kWalkInputs / S> output(p.output, plan.target, band, lane.channel, lane.target_step);
  Element<T> fetched[S][Walker::kSpan];
  input.load(fetched);
#pragma unroll 1
  for (int step = 1 - Walker::kDepth; step < band.rows; ++step) {
    float x[S][Walker::kSpan];
    UNROLL for (int j = 0; j < S; ++j) widen_row(fetched[j], x[j]);
    if (step + 1 < band.rows) input.load(fetched);
    UNROLL for (int j = 0; j < S; ++j) walker.take(j, x[j], [](int) { return true; });
    if (step < 0) continue;
    if (p.activation) activate<float, kIsCoarse<T>>(p.activation, walker.finished());
    output.store(walker.finished());
  }
}

template <typename T, int S, typename Walker>
DEVICE void walk_backward(const Problem& p, const WalkPlan& plan, const Band& band,
                          const Lane& lane, Walker& walker) {
  Strip<T, Walker::kSpan> grad_output(p.grad_output, plan.source, band, lane.channel,
                                      lane.source_step);
  Strip<T, kWalkInputs> input(p.input, plan.target, band, lane.channel, lane.input_step);
  Strip<T, kWalkInputs> grad_input(p.grad_input, plan.target, band, lane.channel, lane.target_step);
  Element<T> gradients[1][Walker::kSpan], inputs[S][kWalkInputs];
  grad_output.load(gradients);
#pragma unroll 1
  for (int step = 1 - Walker::kDepth; step < band.rows; ++step) {
    float x[S][kWalkInputs], dx[kWalkInputs];
    widen_row(gradients[0], walker.advance());
    UNROLL for (int j = 0; j < S; ++j) widen_row(inputs[j], x[j]);
    if (step + 1 < band.rows) {
      grad_output.load(gradients);
      if (step >= -1 && p.grad_weight) input.load(inputs);
    }
    if (step < 0) continue;
    walker.add_bias_gradient();
    UNROLL for (int j = 0; j < S; ++j) {
      walker.input_gradient(j, dx), grad_input.store(dx);
      walker.add_weight_gradient(j, x[j]);
    }
  }
}

template <typename T, int K, int S, bool kBackward>
__global__ void __launch_bounds__(kWalkThreads)
    direct_walk(const __grid_constant__ Problem p, const __grid_constant__ WalkPlan plan) {
  constexpr int kColumns = kWalkInputs / S;
  const int split = blockIdx.x / plan.channel_groups;
  const int first_channel = (blockIdx.x - split * plan.channel_groups) * plan.channels;
  const int members = small_quotient(kWalkThreads, plan.channels);
  const int member = small_quotient(threadIdx.x, plan.channels);
  const int index = threadIdx.x - member * plan.channels;
  const auto step_of = [](const View& view) { return pinned(uint32_t(view.w * sizeof(T))); };
  const Lane lane{first_channel + index, step_of(p.source()), step_of(p.target()),
                  step_of(p.input)};
  await_previous_kernel();
  std::conditional_t<kBackward, BackwardWalker<K, S, kColumns, 1>, ForwardWalker<K, S, kColumns, 1>>
      walker;
  float filter[K * K + 1];
  read_filter<T, K>(p, min(lane.channel, p.channels - 1), filter);
  walker.load_filter(filter);

  const int items = member < members && lane.channel < p.channels ? plan.items : 0;
#pragma unroll 1
  for (int item = split * members + member; item < items; item += plan.splits * members) {
    const Band band(plan, item, kColumns);
    if constexpr (kBackward) {
      walk_backward<T, S>(p, plan, band, lane, walker);
    } else {
      walk_forward<T, S>(p, plan, band, lane, walker);
    }
  }

  if constexpr (kBackward) {
    if (!p.needs_parameter_gradients()) return;
    admit_next_kernel();
    walker.write_partial(p, split, first_channel, plan.channels, members, shared_memory(),
                         [&](int group, int member) { return member * plan.channels + group; });
  }
}

}  // namespace

void run_direct_walk(const Problem& p, const Plan& chosen, const Device& device) {
  const auto& plan = chosen.as<WalkPlan>();
  const Grid grid{plan.blocks, plan.threads, plan.shared_bytes, true};
  dispatch_fma(p, [&]<typename T, typename Filter, typename Stride>(T, Filter, Stride) {
    constexpr int K = Filter::value, S = Stride::value;
    if constexpr (sizeof(T) == 2) {
      if (p.backward) return launch<direct_walk<T, K, S, true>>(device, grid, p, plan);
      launch<direct_walk<T, K, S, false>>(device, grid, p, plan);
    }
  });
}

}  // namespace torch_ext::depthwise
