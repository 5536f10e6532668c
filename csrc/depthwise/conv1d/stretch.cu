// Short or dilated lines that are runs of memory.
//
// A block keeps the whole lines of a few channels, or a tile of one long line, and takes a share of
// the images in turn. Each moves as one stretch. A thread keeps its run of positions throughout, so
// its filter, its gradients and the knowledge of what is padding stay in registers.
#include "common/cuda/launch.cuh"
#include "common/cuda/pipeline.cuh"
#include "depthwise/conv1d/window.cuh"
#include "depthwise/kernels.h"

namespace torch_ext::depthwise {
namespace {

// Positions [begin, end) of a block's lines in one tensor.
template <typename T>
class Lines {
 public:
  DEVICE Lines(const View& view, int length, int channel, int channels, int begin, int end)
      : view_(view),
        length_(length),
        begin_(min(max(begin, 0), length)),
        count_((channels - 1) * length + min(end, length) - begin_),
        start_(view.at<T>(0, channel) + begin_) {}

  DEVICE Stretch<T> of(int image) const { return {start_ + image * view_.n, max(count_, 0)}; }
  DEVICE int offset_of(int line, int position) const { return line * length_ + position - begin_; }

 private:
  const View& view_;
  const int length_, begin_, count_;
  T* const start_;
};

// Adds up what the threads of each line have parked as [entry][line][run].
DEVICE void write_partial(const Problem& p, const Conv1dStretchPlan& plan, const float* parked,
                          int channels, float* partial) {
  const int entries = p.w.filter + 1, runs = plan.runs, team = runs < kWarp ? 1 : kWarp;
  const int member = threadIdx.x & (team - 1);
  for (int i = threadIdx.x / team; i < channels * entries; i += blockDim.x / team) {
    const int line = small_quotient(i, entries);
    const float* const own = parked + (i - line * entries) * (blockDim.x + 1) + line * runs;
    float sum = 0;
    for (int run = member; run < runs; run += team) sum += own[run];
    if (team > 1) sum = warp_sum(sum);
    if (member == 0) partial[i] = sum;
  }
}

template <typename T, int kFewestTaps, int kTaps, bool kBackward, bool kDilated>
__global__ void __launch_bounds__(kMostStretchThreads)
    conv1d_stretch(const __grid_constant__ Problem p,
                   const __grid_constant__ Conv1dStretchPlan plan) {
  constexpr int R = stretch_columns(sizeof(T));
  const Slide w(p.w, kBackward);
  const int partial = blockIdx.x / plan.channel_groups, split = partial / plan.tiles;
  const int channel = (blockIdx.x - partial * plan.channel_groups) * plan.channels;
  const int channels = min(plan.channels, p.channels - channel),
            dilation = kDilated ? opaque(p.w.dilation) : 1;
  const int begin = (partial - split * plan.tiles) * plan.length, end = begin + plan.length;
  const Share<int> images(p.batch, plan.splits, split);
  const Lines<T> sources(p.source(), w.sources, channel, channels, begin - w.lead,
                         end - w.lead + p.w.reach() - 1);
  const Lines<T> targets(p.target(), w.targets, channel, channels, begin, end);
  const Lines<T> inputs(p.input, p.w.input, channel, channels, begin, end);

  Pipeline<kStretchStages> ring(shared_memory() + 2 * plan.target_bytes, plan.stage_bytes,
                                images.size());
  int loaded = images.begin;
  const auto load = [&](char* stage) {
    sources.of(loaded).fetch(stage, p.source());
    if (kBackward && p.grad_weight) inputs.of(loaded).fetch(stage + plan.source_bytes, p.input);
    ++loaded;
  };
  await_previous_kernel();
  ring.start(load);

  const int slow = plan.fastest.quotient(threadIdx.x),
            fast = threadIdx.x - slow * plan.fastest.value;
  const int line = plan.is_across_lines ? fast : slow, run = plan.is_across_lines ? slow : fast;
  const bool is_idle = line >= channels || run >= plan.runs;
  LineFilter<T, kFewestTaps, kTaps, kBackward> filter(p, channel + min(line, channels - 1));
  const int position = begin + run + plan.dilation.quotient(run) * (R - 1) * dilation;
  const int first = position - w.lead - filter.unused * dilation;
  const Present<R + kTaps - 1> is_read(
      max(plan.dilation.quotient_up(max(-first, 0)), filter.unused),
      plan.dilation.quotient_up(max(w.sources - first, 0)));
  const auto is_written = positions_in<R>(w.targets, position, plan.dilation);
  float window[R + kTaps - 1] = {}, bias_sum = 0;

  const auto results = [&](int image) { return shared_memory() + (image & 1) * plan.target_bytes; };
#pragma unroll 1
  for (int image = images.begin;; ++image) {
    const char* const stage = ring.next(load);
    if (image > images.begin && p.target()) targets.of(image - 1).store(results(image - 1));
    if (image == images.end) break;
    if (is_idle) continue;

    const T* const staged = sources.of(image).in(stage);
    if (!kBackward) {  // or it would take up registers while the activation runs
      UNROLL for (float& value : window) value = 0;
    }
    is_read.read(staged + sources.offset_of(line, first), window, dilation);
    if (p.target()) {
      float values[R];
      filter.convolve(window, values);
      if (!kBackward && p.activation) activate<float>(p.activation, values);
      T* const own = targets.of(image).in(results(image)) + targets.offset_of(line, position);
      is_written.write(own, values, dilation);
    }
    if (kBackward && p.grad_weight) {
      const T* const x = inputs.of(image).in(stage + plan.source_bytes);
      float values[R] = {};
      is_written.read(x + inputs.offset_of(line, position), values, dilation);
      filter.correlate(window, values);
    }
    if (kBackward && p.grad_bias) {
      float values[R] = {};
      positions_in<R>(w.sources, position, plan.dilation)
          .read(staged + sources.offset_of(line, position), values, dilation);
      UNROLL for (const float value : values) bias_sum += value;
    }
  }

  if (!kBackward || !p.needs_parameter_gradients()) return;
  admit_next_kernel();
  float* const parked = reinterpret_cast<float*>(shared_memory());
  const auto park = [&](int entry, float sum) {
    if (!is_idle) parked[entry * (blockDim.x + 1) + line * plan.runs + run] = sum;
  };
  __syncthreads();
  filter.for_each_gradient(park), park(p.w.filter, bias_sum);
  __syncthreads();
  write_partial(p, plan, parked, channels, p.partial_sums<float>(partial, channel));
}

}  // namespace

void run_conv1d_stretch(const Problem& p, const Plan& chosen, const Device& device) {
  const auto& plan = chosen.as<Conv1dStretchPlan>();
  const Grid grid{plan.blocks, plan.threads, plan.shared_bytes, true};
  dispatch_line_filter(p, [&]<typename T, int kFewestTaps, int kTaps, bool kBackward>() {
    if constexpr (kTaps <= kMostDilatedTaps) {
      if (p.w.dilation > 1)
        return launch<conv1d_stretch<T, kFewestTaps, kTaps, kBackward, true>>(device, grid, p,
                                                                              plan);
    }
    launch<conv1d_stretch<T, kFewestTaps, kTaps, kBackward, false>>(device, grid, p, plan);
  });
}

}  // namespace torch_ext::depthwise
