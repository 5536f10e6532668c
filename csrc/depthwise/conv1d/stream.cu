// Sequences whose channels are adjacent, straight from global memory.
//
// A thread keeps one channel, and streams along its share of the batch's positions. Its window
// stays in registers from step to step, so each element is loaded once, a step before it is needed.
// Multiply-adds then bound the longer filters.
#include "common/cuda/launch.cuh"
#include "depthwise/conv1d/window.cuh"
#include "depthwise/kernels.h"

namespace torch_ext::depthwise {
namespace {

// One phase of one line of a tensor, from some position on.
template <typename T>
class Cursor {
 public:
  DEVICE Cursor(const View& view, int length, const Divisor& dilation, int image, int channel,
                int position)
      : address_(view.at<T>(image, channel, 0, position)),
        step_(opaque(uint32_t(view.w * sizeof(T)) * dilation.value)),
        begin_(dilation.quotient_up(max(-position, 0))),
        end_(dilation.quotient_up(max(length - position, 0))) {}

  template <int kCount>
  DEVICE void load(Element<T> (&elements)[kCount]) {
    static_assert(kCount < 32);
    Present<kCount>(begin_, end_).load(address_, step_, elements);
    advance(kCount);
  }

  template <int kCount>
  DEVICE void store(const float (&values)[kCount]) {
    Present<kCount>(begin_, end_).store(address_, step_, values);
    advance(kCount);
  }

 private:
  DEVICE void advance(int count) {
    address_ = stepped(address_, step_, count), begin_ -= count, end_ -= count;
  }

  T* address_;
  const uint32_t step_;
  int begin_, end_;
};

template <typename T, int kFewestTaps, int kTaps, bool kBackward>
__global__ void __launch_bounds__(kStreamThreads, stream_blocks(kTaps, kBackward))
    conv1d_stream(const __grid_constant__ Problem p,
                  const __grid_constant__ Conv1dStreamPlan plan) {
  constexpr int kOld = kTaps - 1, R = stream_positions(kTaps);
  const int thread = blockIdx.x * kStreamThreads + threadIdx.x;
  const int split = thread / p.channels, channel = thread - split * p.channels;
  if (split >= plan.splits) return;
  const Slide w(p.w, kBackward);
  const int dilation = p.w.dilation, lag = p.w.reach() - 1 - w.lead;
  const Share<int> share(p.batch * dilation * plan.steps.value, plan.splits, split);
  await_previous_kernel();
  LineFilter<T, kFewestTaps, kTaps, kBackward> filter(p, channel);
  float bias_sum = 0;

#pragma unroll 1
  for (int step = share.begin; step < share.end;) {
    const int phase = plan.steps.quotient(step), image = plan.dilation.quotient(phase);
    const int last = min((phase + 1) * plan.steps.value, share.end) - 1;

    // Backward starts early, so that every output's gradient passes through for the bias.
    const int position = phase - image * dilation +
                         (step - phase * plan.steps.value) * R * dilation - kBackward * lag;
    const auto cursor = [&](const View& view, int length, int first) {
      return Cursor<T>(view, length, plan.dilation, image, channel, first);
    };
    Cursor<T> sources = cursor(p.source(), w.sources, position + lag - kOld * dilation);
    Cursor<T> targets = cursor(p.target(), p.target() ? w.targets : -lag, position);
    Cursor<T> inputs = cursor(p.input, p.grad_weight ? w.targets : -lag, position);
    Element<T> old[kOld], fresh[R], x[R];
    sources.load(old), sources.load(fresh);
    float window[kOld + R], values[R];
    UNROLL for (int i = 0; i < kOld; ++i) window[R + i] = old[i].value();

#pragma unroll 1
    for (; step <= last; ++step) {
      UNROLL for (int i = 0; i < kOld + R; ++i) {
        window[i] = i < kOld ? window[R + i] : fresh[i - kOld].value();
      }
      sources.load(fresh);
      if (kBackward) inputs.load(x);
      filter.convolve(window, values);
      if (!kBackward && p.activation) activate<float>(p.activation, values);
      targets.store(values);
      if constexpr (kBackward) {
        UNROLL for (int i = 0; i < R; ++i) values[i] = x[i].value();
        filter.correlate(window, values);
        UNROLL for (int i = 0; i < R; ++i) bias_sum += window[kOld + i];
      }
    }
  }

  if (!kBackward || !p.needs_parameter_gradients()) return;
  admit_next_kernel();
  float* const partial = p.partial_sums<float>(split, channel);
  filter.for_each_gradient([&](int entry, float sum) { partial[entry] = sum; });
  partial[p.w.filter] = bias_sum;
}

}  // namespace

void run_conv1d_stream(const Problem& p, const Plan& chosen, const Device& device) {
  const auto& plan = chosen.as<Conv1dStreamPlan>();
  const Grid grid{plan.blocks, plan.threads, 0, true};
  dispatch_line_filter(p, [&]<typename T, int kFewestTaps, int kTaps, bool kBackward>() {
    launch<conv1d_stream<T, kFewestTaps, kTaps, kBackward>>(device, grid, p, plan);
  });
}

}  // namespace torch_ext::depthwise
