// The CPU kernels, for every filter, layout and dtype.
//
// A task takes one slot's share of the batch's bands of rows, for up to 64 channels. It stages a
// band one vector of channels at a time, so lanes never meet and every tap is a whole-vector FMA.
#include <numeric>

#include "common/parallel.h"
#include "depthwise/panel.h"
#include "depthwise/plan.h"

#include "common/activation.h"

namespace torch_ext::depthwise {
namespace {

// Enough independent sums to hide the latency of an FMA, and few enough for 16 registers.
constexpr int kMostSums = 10;

// Covers [0, count) by calls of `body<kSize>(first)`, with sizes as equal as they can be.
template <typename Body>
INLINE void in_blocks(int64_t count, Body body) {
  const int64_t blocks = ceil_div(count, kMostSums);
  if (blocks == 0) return;
  const int64_t size = count / blocks, longer = count % blocks;
  for (int64_t block = 0, first = 0; block < blocks; first += size + (block < longer), ++block) {
    dispatch_value<1, 2, 3, 4, 5, 6, 7, 8, 9, kMostSums>(
        size + (block < longer), [&](auto kSize) { body.template operator()<kSize>(first); });
  }
}

template <typename V>
struct Tap {
  V weight;
  int64_t offset;  // in the source panel
};

// target[i * target_step] = (itself or `start`) + the sum of weight * source[i * step + offset].
// kStep is `step` where that is 1 or 2, and 0 otherwise.
template <int kStep, typename V>
void convolve_row(const std::vector<Tap<V>>& taps, const V* source, int64_t step, const V* start,
                  V* target, int64_t target_step, int64_t count) {
  if (kStep) step = kStep;
  in_blocks(count, [&]<int kSize>(int64_t first) {
    V sums[kSize];
    V* const results = target + first * target_step;
    UNROLL for (int i = 0; i < kSize; ++i) sums[i] = start ? *start : results[i * target_step];
    for (const Tap<V>& tap : taps) {
      const V* pixels = source + first * step + tap.offset;
      UNROLL for (int i = 0; i < kSize; ++i) sums[i] += tap.weight * pixels[i * step];
    }
    UNROLL for (int i = 0; i < kSize; ++i) results[i * target_step] = sums[i];
  });
}

// sums[tap] += the sum of gradient[i] * source[i * step + the tap's offset].
template <typename V>
void correlate_row(const std::vector<Tap<V>>& taps, const V* source, int64_t step,
                   const V* gradient, int64_t count, V* sums) {
  in_blocks(taps.size(), [&]<int kSize>(int64_t first) {
    V products[kSize] = {};
    const V* pixels[kSize];
    UNROLL for (int i = 0; i < kSize; ++i) pixels[i] = source + taps[first + i].offset;
    for (int64_t column = 0; column < count; ++column) {
      UNROLL for (int i = 0; i < kSize; ++i) {
        products[i] += gradient[column] * pixels[i][column * step];
      }
    }
    UNROLL for (int i = 0; i < kSize; ++i) sums[first + i] += products[i];
  });
}

int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }

// The inputs that `outputs` read, padding included.
Interval read_by(const Axis& axis, Interval outputs) {
  return {outputs.begin * axis.stride - axis.pad,
          (outputs.end - 1) * axis.stride - axis.pad + (axis.filter - 1) * axis.dilation + 1};
}

// The outputs, real or not, that read `inputs`, together with `also`.
Interval reading(const Axis& axis, Interval inputs, Interval also) {
  if (inputs.size() == 0) return also;
  const int64_t reach = (axis.filter - 1) * axis.dilation;
  return {std::min(also.begin, floor_div(inputs.begin + axis.pad - reach, axis.stride)),
          std::max(also.end, (inputs.end - 1 + axis.pad) / axis.stride + 1)};
}

template <typename T>
class Worker {
 public:
  using V = Vec<T>;

  Worker(const Problem& p, const Plan& plan) : p_(p), plan_(plan), entries_(p.taps() + 1) {}

  void run_task(int64_t task) {
    const int slot = task / plan_.channel_groups;
    const int first = task % plan_.channel_groups * plan_.channels;
    const int last = std::min(first + plan_.channels, p_.channels);

    // A filter's lanes are input channels, so a multiplier gives each vector several filters.
    const auto for_each_filter = [&](auto body) {
      int64_t index = 0;
      for (int channel = first; channel < last; channel += kLanes<T>) {
        for (int copy = 0; copy < p_.multiplier; ++copy, index += entries_) {
          body(Filter{channel, std::min(kLanes<T>, last - channel), copy, index});
        }
      }
    };
    parameters_.clear();
    for_each_filter([&](const Filter& filter) { load_filter(filter); });
    gradients_.assign(p_.needs_parameter_gradients() ? parameters_.size() : 0, V{});

    const int64_t bands = ceil_div(p_.h.output, plan_.cpu_rows);
    const Share<int64_t> share(p_.batch * bands, plan_.slots, slot);
    for (int64_t band = share.begin; band < share.end; ++band) {
      const int64_t image = band / bands, top = band % bands * plan_.cpu_rows;
      const Interval rows = Interval{top, top + plan_.cpu_rows}.clipped(p_.h.output);
      for_each_filter([&](const Filter& filter) {
        p_.backward ? backward(filter, image, rows) : forward(filter, image, rows);
      });
    }

    if (gradients_.empty()) return;
    for_each_filter([&](const Filter& filter) {
      Acc<T>* sums = p_.partial_sums<Acc<T>>(slot, out_channel(filter));
      for (int i = 0; i < entries_; ++i) {
        store(sums + i, gradients_[filter.index + i], filter.lanes, p_.multiplier * entries_);
      }
    });
  }

 private:
  struct Filter {
    int channel, lanes, copy;
    int64_t index;  // into parameters_ and gradients_
  };

  int out_channel(const Filter& filter) const {
    return filter.channel * p_.multiplier + filter.copy;
  }

  Slab<T> input_slab(const View& view, const Filter& filter, int64_t image) const {
    return {view.at<T>(image, filter.channel),
            filter.lanes,
            p_.h.input,
            p_.w.input,
            view.c,
            view.h,
            view.w};
  }

  Slab<T> output_slab(const View& view, const Filter& filter, int64_t image) const {
    return {view.at<T>(image, out_channel(filter)),
            filter.lanes,
            p_.h.output,
            p_.w.output,
            view.c * p_.multiplier,
            view.h,
            view.w};
  }

  // An fp32 parameter of a 16-bit layer is rounded first, as autocast would have done.
  void load_filter(const Filter& filter) {
    const auto append = [&](const View& view, int r, int s) {
      const int64_t offset = view.offset(out_channel(filter), 0, r, s);
      parameters_.push_back(
          view ? rounded<T>(load_parameters<T>(view, offset, filter.lanes, view.n * p_.multiplier))
               : V{});
    };
    for (int r = 0; r < p_.h.filter; ++r) {
      for (int s = 0; s < p_.w.filter; ++s) append(p_.weight, r, s);
    }
    append(p_.bias, 0, 0);
  }

  // Stages the inputs under `rows` of the output, and lists where each tap falls among them.
  void stage_inputs(const Filter& filter, int64_t image, Interval rows) {
    if (filter.copy == 0) {
      inputs_.cover(read_by(p_.h, rows), read_by(p_.w, {0, p_.w.output}));
      inputs_.read(input_slab(p_.input, filter, image));
    }
    taps_.clear();
    for (int64_t r = 0; r < p_.h.filter; ++r) {
      for (int64_t s = 0; s < p_.w.filter; ++s) {
        taps_.push_back({parameters_[filter.index + r * p_.w.filter + s],
                         r * p_.h.dilation * inputs_.pitch() + s * p_.w.dilation});
      }
    }
  }

  const V* inputs_under(int64_t row) { return inputs_.at(row * p_.h.stride - p_.h.pad, -p_.w.pad); }

  void forward(const Filter& filter, int64_t image, Interval rows) {
    stage_inputs(filter, image, rows);
    const Slab<T> output = output_slab(p_.output, filter, image);
    outputs_.cover(rows, {0, p_.w.output});
    const auto convolve = p_.w.stride == 1   ? convolve_row<1, V>
                          : p_.w.stride == 2 ? convolve_row<2, V>
                                             : convolve_row<0, V>;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      V* results = outputs_.at(row, 0);
      convolve(taps_, inputs_under(row), p_.w.stride, &parameters_[filter.index + p_.taps()],
               results, 1, p_.w.output);
      for (int i = 0; p_.activation && i < p_.w.output; ++i) {
        activate<Acc<T>>(p_.activation, reinterpret_cast<V(&)[1]>(results[i]));
      }
    }
    outputs_.write(output);
  }

  void backward(const Filter& filter, int64_t image, Interval rows) {
    // The band also owns the input rows beside it, and the last band all that are left.
    const int64_t bottom = rows.end == p_.h.output ? p_.h.input : rows.end * p_.h.stride;
    const Interval input_rows =
        Interval{rows.begin * p_.h.stride, p_.grad_input ? bottom : 0}.clipped(p_.h.input);
    outputs_.cover(reading(p_.h, input_rows, rows),
                   reading(p_.w, {0, p_.w.input}, {0, p_.w.output}));
    outputs_.read(output_slab(p_.grad_output, filter, image));
    if (input_rows.size() > 0) input_gradient(filter, image, input_rows);

    if (p_.grad_weight) stage_inputs(filter, image, rows);
    for (int64_t row = rows.begin; row < rows.end && !gradients_.empty(); ++row) {
      const V* gradient = outputs_.at(row, 0);
      V* sums = &gradients_[filter.index];
      if (p_.grad_weight) {
        correlate_row(taps_, inputs_under(row), p_.w.stride, gradient, p_.w.output, sums);
      }
      if (p_.grad_bias) sums[p_.taps()] += std::accumulate(gradient, gradient + p_.w.output, V{});
    }
  }

  // Inputs whose coordinates agree modulo the stride meet the same taps, so each such class is a
  // convolution of stride 1 over the output gradient.
  void input_gradient(const Filter& filter, int64_t image, Interval rows) {
    const Axis &h = p_.h, &w = p_.w;
    const V zero{};
    input_gradients_.cover(rows, {0, w.input});
    for (int64_t top = rows.begin; top < std::min(rows.end, rows.begin + h.stride); ++top) {
      for (int64_t left = 0; left < std::min(w.input, w.stride); ++left) {
        taps_.clear();
        for (int r = 0; r < h.filter; ++r) {
          const int row = top + h.pad - r * h.dilation;
          for (int s = 0; s < w.filter && row % h.stride == 0; ++s) {
            const int column = left + w.pad - s * w.dilation;
            if (column % w.stride != 0) continue;
            taps_.push_back({parameters_[filter.index + r * w.filter + s],
                             row / h.stride * outputs_.pitch() + column / w.stride});
          }
        }
        for (int64_t row = top, i = 0; row < rows.end; row += h.stride, ++i) {
          convolve_row<1>(taps_, outputs_.at(i, 0), 1, filter.copy == 0 ? &zero : nullptr,
                          input_gradients_.at(row, left), w.stride,
                          ceil_div(w.input - left, w.stride));
        }
      }
    }
    if (filter.copy == p_.multiplier - 1) {
      input_gradients_.write(input_slab(p_.grad_input, filter, image));
    }
  }

  const Problem& p_;
  const Plan& plan_;
  const int64_t entries_;
  std::vector<V> parameters_, gradients_;
  std::vector<Tap<V>> taps_;
  Panel<T> inputs_, outputs_, input_gradients_;
};

template <typename T>
void finish_parameter_gradients(const Problem& p, int partials) {
  const int entries = p.taps() + 1;
  const double work = double(p.out_channels()) * entries * (partials + 8);
  parallel_for(p.out_channels(), work, [&](int64_t begin, int64_t end) {
    const int64_t count = (end - begin) * entries;
    std::vector<Acc<T>> totals(count);
    for (int partial = 0; partial < partials; ++partial) {
      const Acc<T>* sums = p.partial_sums<Acc<T>>(partial, begin);
      for (int64_t i = 0; i < count; ++i) totals[i] += sums[i];
    }
    for (int64_t channel = begin; channel < end; channel += kLanes<T>) {
      for (int tap = 0; tap < entries; ++tap) {
        const View& result = tap < p.taps() ? p.grad_weight : p.grad_bias;
        const int entry = tap % p.taps();
        if (!result) continue;
        store_parameters<T>(
            result, result.offset(channel, 0, entry / p.w.filter, entry % p.w.filter),
            load(&totals[(channel - begin) * entries + tap], end - channel, entries), end - channel,
            result.n);
      }
    }
  });
}

}  // namespace

void run(const Problem& p, const Plan& plan, const Device&) {
  const double work =
      double(p.batch) * p.out_channels() * p.h.output * p.w.output * (4 + p.taps() / 2);
  dispatch_dtype(p.dtype, [&]<typename T>(T) {
    parallel_for(int64_t(plan.slots) * plan.channel_groups, work, [&](int64_t begin, int64_t end) {
      Worker<T> worker(p, plan);
      for (int64_t task = begin; task < end; ++task) worker.run_task(task);
    });
    if (p.needs_parameter_gradients()) finish_parameter_gradients<T>(p, plan.partials);
  });
}

}  // namespace torch_ext::depthwise
