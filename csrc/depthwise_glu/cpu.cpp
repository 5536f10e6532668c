// The gated convolution on the CPU. A task stages a band of rows of some pairs into two panels, one
// of values and one of gates, and convolves each with the depthwise kernels' loops.
#include "common/cpu/panel.h"
#include "common/cpu/parallel.h"
#include "depthwise/cpu/arithmetic.h"
#include "depthwise_glu/problem.h"

#include "depthwise_glu/gate.h"

namespace torch_ext::depthwise_glu {
namespace {

using namespace depthwise;

constexpr int kPanelPixels = 512, kPairsAtOnce = 32;

template <typename T>
class Worker {
 public:
  using V = Vec<T>;

  explicit Worker(const Problem& p) : p_(p), columns_{-p.pad_w, p.width + p.pad_w} {
    for (int tap = 0; tap < kTaps; ++tap) {
      taps_[tap] = {tap / kFilter * columns_.size() + tap % kFilter, tap};
    }
  }

  void run_task(int64_t image, int first_pair, Interval rows) {
    const int pairs = std::min(kPairsAtOnce, p_.pairs - first_pair),
              layers = ceil_div(pairs, kLanes<T>);
    const int64_t width = p_.out_width(), spacing = 1 + p_.interleaved;
    const auto slab = [&](const View& view, int channel, int64_t step, int64_t height,
                          int64_t width) {
      return Slab<T>{
          view.at<T>(image, channel), pairs, height, width, view.c * step, view.h, view.w};
    };
    const auto pair_slab = [&](const View& view) {
      return slab(view, first_pair, 1, p_.out_height(), width);
    };

    const Interval read{rows.begin - p_.pad_h, rows.end - p_.pad_h + kFilter - 1};
    inputs_.cover(layers, read, columns_);
    for (int side = 0; side < 2; ++side) {
      inputs_.read(slab(p_.input, p_.channel_of(first_pair, side), spacing, p_.height, p_.width));
      sums_[side].cover(layers, rows, {0, width});
      for (int layer = 0; layer < layers; ++layer) {
        V* const window = inputs_.at(layer, read.begin, columns_.begin);
        activate<Acc<T>>(p_.input_activation, std::span(window, read.size() * columns_.size()));
        const auto filter = load_filter(p_.channel_of(first_pair + layer * kLanes<T>, side),
                                        pairs - layer * kLanes<T>);
        convolve<1, V>(taps_, filter.data(), &filter[kTaps], {window, inputs_.pitch(), 1},
                       {sums_[side].at(layer, rows.begin, 0), width, 1}, rows.size(), width);
      }
    }

    if (p_.grad_output) {
      gradients_.cover(layers, rows, {0, width}), gradients_.read(pair_slab(p_.grad_output));
    }
    for (int layer = 0; layer < layers; ++layer) {
      V* const values = sums_[0].at(layer, rows.begin, 0);
      V* const gates = sums_[1].at(layer, rows.begin, 0);
      for (int64_t i = 0; i < rows.size() * width; ++i) {
        V value[] = {values[i]}, gate[] = {gates[i]};
        p_.grad_output ? differentiate_gate<Acc<T>>(p_.gate, value, gate,
                                                    {gradients_.at(layer, rows.begin, 0)[i]})
                       : apply_gate<Acc<T>>(p_.gate, value, gate);
        values[i] = value[0], gates[i] = gate[0];
      }
    }
    if (!p_.grad_output) return sums_[0].write(pair_slab(p_.target));
    for (int side = 0; side < 2; ++side) {
      sums_[side].write(
          slab(p_.target, p_.channel_of(first_pair, side), spacing, p_.out_height(), width));
    }
  }

 private:
  // The taps and then the bias. An fp32 parameter of a 16-bit layer is rounded first.
  std::array<V, kTaps + 1> load_filter(int channel, int lanes) const {
    std::array<V, kTaps + 1> filter{};
    for (int tap = 0; tap <= kTaps; ++tap) {
      const View& view = tap < kTaps ? p_.weight : p_.bias;
      const int64_t offset = view.offset(channel, 0, tap / kFilter, tap % kFilter);
      if (view) {
        filter[tap] =
            rounded<T>(load_parameters<T>(view, offset, lanes, view.n * (1 + p_.interleaved)));
      }
    }
    return filter;
  }

  const Problem& p_;
  const Interval columns_;
  Tap taps_[kTaps];
  Panel<T> inputs_, sums_[2], gradients_;
};

}  // namespace

void run(const Problem& p, const Device&) {
  const int64_t height = p.out_height(), groups = ceil_div(p.pairs, kPairsAtOnce);
  const int64_t bands = ceil_div(height, std::max(kPanelPixels / p.out_width(), 8));
  const double work = 32.0 * p.batch * p.pairs * height * p.out_width();
  dispatch_dtype(p.dtype, [&]<typename T>(T) {
    parallel_for(p.batch * bands * groups, work, [&](int64_t begin, int64_t end) {
      Worker<T> worker(p);
      for (int64_t task = begin; task < end; ++task) {
        const Share<int64_t> rows(height, bands, task / groups % bands);
        worker.run_task(task / groups / bands, task % groups * kPairsAtOnce,
                        {rows.begin, rows.end});
      }
    });
  });
}

}  // namespace torch_ext::depthwise_glu
