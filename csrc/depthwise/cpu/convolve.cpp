// The CPU kernels, for every filter, layout and dtype.
//
// A task takes one split's share of the batch's bands of rows, for one group of channels. It stages
// a band a few vectors of channels at a time, so lanes never meet and every tap is a whole-vector
// FMA.
#include <numeric>

#include "common/cpu/panel.h"
#include "common/cpu/parallel.h"
#include "depthwise/cpu/arithmetic.h"
#include "depthwise/cpu/tiling.h"

#include "common/activation.h"
#include "common/norm/cpu.h"
#include "depthwise/cpu/nhwc.h"
#include "depthwise/moments.h"

namespace torch_ext::depthwise {
namespace {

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

  Worker(const Problem& p, const CpuPlan& plan)
      : p_(p),
        plan_(plan),
        entries_(p.taps() + 1),
        norms_(p.norms, p.channels),
        input_columns_(read_by(p.w, {0, p.w.output})),
        gradient_columns_(reading(p.w, {0, p.w.input}, {0, p.w.output})) {
    list_taps();
  }

  void run_task(int64_t task) {
    const int split = task % plan_.splits;
    const int first = task / plan_.splits * plan_.channels;
    const int last = std::min(first + plan_.channels, p_.channels);

    // Lanes are input channels, so a multiplier gives each of them several filters.
    const auto for_each_filter = [&](int depth, auto body) {
      const int64_t vectors = ceil_div(last - first, kLanes<T>);
      for (int channel = first; channel < last; channel += depth) {
        for (int copy = 0; copy < p_.multiplier; ++copy) {
          const int64_t index = (copy * vectors + (channel - first) / kLanes<T>)*entries_;
          body(Filter{channel, std::min(depth, last - channel), copy, index});
        }
      }
    };
    norms_.begin_task(first, last);
    if (std::exchange(loaded_channel_, first) != first) {
      parameters_.resize(ceil_div(last - first, kLanes<T>) * p_.multiplier * entries_);
      for_each_filter(kLanes<T>, [&](const Filter& filter) { load_filter(filter); });
    }
    gradients_.assign(p_.needs_parameter_gradients() ? parameters_.size() : 0, V{});

    const int64_t bands = ceil_div(p_.h.output, plan_.rows);
    const Share<int64_t> share(p_.batch * bands, plan_.splits, split);
    for (int64_t band = share.begin; band < share.end; ++band) {
      const int64_t image = band / bands, top = band % bands * plan_.rows;
      const Interval rows = Interval{top, top + plan_.rows}.clipped(p_.h.output);
      for_each_filter(plan_.depth, [&](const Filter& filter) {
        if constexpr (std::is_same_v<T, float>) {
          if (plan_.in_place) return run_in_place(filter, image, rows);
        }
        p_.backward ? backward(filter, image, rows) : forward(filter, image, rows);
      });
    }

    norms_.end_task(split);
    if (gradients_.empty()) return;
    for_each_filter(kLanes<T>, [&](const Filter& filter) {
      Acc<T>* sums = p_.partial_sums<Acc<T>>(split, out_channel(filter));
      for (int i = 0; i < entries_; ++i) {
        store(sums + i, gradients_[filter.index + i], filter.lanes, p_.multiplier * entries_);
      }
    });
  }

 private:
  struct Filter {
    int channel, lanes, copy;
    int64_t index;  // into parameters_ and gradients_, where its layers follow one another

    int layers() const { return ceil_div(lanes, kLanes<T>); }
    int channel_of(int layer) const { return channel + layer * kLanes<T>; }
  };

  // Inputs whose coordinates agree modulo the stride meet the same taps, so the gradient of each
  // such phase is a convolution of stride 1 over the output gradient.
  struct Phase {
    int row, column;
    std::vector<Tap> taps;
  };

  void list_taps() {
    const Axis &h = p_.h, &w = p_.w;
    for (int tap = 0; tap < p_.taps(); ++tap) {
      const int r = tap / w.filter * h.dilation, s = tap % w.filter * w.dilation;
      taps_.push_back({r * input_columns_.size() + s, tap});
    }
    for (int row = 0; p_.grad_input && row < std::min(h.input, h.stride); ++row) {
      for (int column = 0; column < std::min(w.input, w.stride); ++column) {
        Phase& phase = phases_.emplace_back(Phase{row, column, {}});
        for (int tap = 0; tap < p_.taps(); ++tap) {
          const int r = row + h.pad - tap / w.filter * h.dilation;
          const int s = column + w.pad - tap % w.filter * w.dilation;
          if (r % h.stride != 0 || s % w.stride != 0) continue;
          phase.taps.push_back({r / h.stride * gradient_columns_.size() + s / w.stride, tap});
        }
      }
    }
  }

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
    V* entry = &parameters_[filter.index];
    const auto append = [&](const View& view, int r, int s) {
      const int64_t offset = view.offset(out_channel(filter), 0, r, s);
      *entry++ =
          (view ? rounded<T>(load_parameters<T>(view, offset, filter.lanes, view.n * p_.multiplier))
                : V{});
    };
    for (int r = 0; r < p_.h.filter; ++r) {
      for (int s = 0; s < p_.w.filter; ++s) append(p_.weight, r, s);
    }
    append(p_.bias, 0, 0);
    if (p_.norms.after)
      norms_.fold(filter.channel, std::span(&parameters_[filter.index], entries_));
  }

  void stage_inputs(const Filter& filter, int64_t image, Interval rows) {
    if (filter.copy > 0) return;
    inputs_.cover(filter.layers(), read_by(p_.h, rows), input_columns_);
    inputs_.read(input_slab(p_.input, filter, image));
    if (!p_.norms.before) return;
    const Interval inside = read_by(p_.h, rows).clipped(p_.h.input);
    const size_t width = input_columns_.clipped(p_.w.input).size();
    for (int layer = 0; layer < filter.layers() && width > 0; ++layer) {
      for (int64_t row = inside.begin; row < inside.end; ++row) {
        norms_.normalize(filter.channel_of(layer), {inputs_.at(layer, row, 0), width});
      }
    }
  }

  // Where the window of each output in `rows` starts.
  Lattice<V> windows(int layer, Interval rows) {
    return {inputs_.at(layer, read_by(p_.h, rows).begin, -p_.w.pad), p_.h.stride * inputs_.pitch(),
            p_.w.stride};
  }

  void forward(const Filter& filter, int64_t image, Interval rows) {
    stage_inputs(filter, image, rows);
    outputs_.cover(filter.layers(), rows, {0, p_.w.output});
    const auto kernel = p_.w.stride == 1   ? convolve<1, V>
                        : p_.w.stride == 2 ? convolve<2, V>
                                           : convolve<0, V>;
    for (int layer = 0; layer < filter.layers(); ++layer) {
      V* const results = outputs_.at(layer, rows.begin, 0);
      const V* const weights = &parameters_[filter.index + layer * entries_];
      kernel(taps_, weights, weights + p_.taps(), windows(layer, rows),
             {results, outputs_.pitch(), 1}, rows.size(), p_.w.output);
      const std::span band(results, rows.size() * p_.w.output);
      activate<Acc<T>>(p_.activation, band);
      if (p_.norms.moments) norms_.add_outputs(filter.channel_of(layer), band);
    }
    outputs_.write(output_slab(p_.output, filter, image));
  }

  // A band also owns the input rows beside it, and the last band all that are left.
  Interval inputs_beside(Interval rows) const {
    const int64_t bottom = rows.end == p_.h.output ? p_.h.input : rows.end * p_.h.stride;
    return Interval{rows.begin * p_.h.stride, bottom}.clipped(p_.h.input);
  }

  void run_in_place(const Filter& filter, int64_t image, Interval rows) {
    spare_pixels_.resize(2 * plan_.depth);
    dispatch_value<1, 2>(p_.h.stride, [&]<typename Stride>(Stride) {
      PixelRows<Stride::value> pixels(p_, image, filter.channel, filter.lanes, spare_pixels_);
      const V* const weights = &parameters_[filter.index];
      if (!p_.backward) return pixels.forward(rows, weights);
      pixels.backward(inputs_beside(rows), weights,
                      p_.grad_weight ? &gradients_[filter.index] : nullptr);
      if (p_.grad_bias) pixels.add_bias_gradient(rows, &gradients_[filter.index]);
    });
  }

  void backward(const Filter& filter, int64_t image, Interval rows) {
    const Interval input_rows = p_.grad_input ? inputs_beside(rows) : Interval{};
    outputs_.cover(filter.layers(), reading(p_.h, input_rows, rows), gradient_columns_);
    outputs_.read(output_slab(p_.grad_output, filter, image));
    if (input_rows.size() > 0) input_gradient(filter, image, input_rows);

    if (p_.grad_weight) stage_inputs(filter, image, rows);
    for (int layer = 0; layer < filter.layers() && !gradients_.empty(); ++layer) {
      V* const sums = &gradients_[filter.index + layer * entries_];
      if (p_.grad_weight) {
        correlate<V>(taps_, windows(layer, rows),
                     {outputs_.at(layer, rows.begin, 0), outputs_.pitch(), 1}, rows.size(),
                     p_.w.output, sums);
      }
      for (int64_t row = rows.begin; row < rows.end && p_.grad_bias; ++row) {
        const V* gradient = outputs_.at(layer, row, 0);
        sums[p_.taps()] += std::accumulate(gradient, gradient + p_.w.output, V{});
      }
    }
  }

  // `rows` starts on a multiple of the stride.
  void input_gradient(const Filter& filter, int64_t image, Interval rows) {
    const Axis &h = p_.h, &w = p_.w;
    const V zero{};
    input_gradients_.cover(filter.layers(), rows, {0, w.input});
    for (int layer = 0; layer < filter.layers(); ++layer) {
      for (const Phase& phase : phases_) {
        convolve<1, V>(phase.taps, &parameters_[filter.index + layer * entries_],
                       filter.copy == 0 ? &zero : nullptr,
                       {outputs_.at(layer, rows.begin / h.stride, 0), outputs_.pitch(), 1},
                       {input_gradients_.at(layer, rows.begin + phase.row, phase.column),
                        h.stride * input_gradients_.pitch(), w.stride},
                       ceil_div(rows.size() - phase.row, h.stride),
                       ceil_div(w.input - phase.column, w.stride));
      }
    }
    if (p_.norms.before) {
      raw_inputs_.cover(filter.layers(), rows, {0, w.input});
      raw_inputs_.read(input_slab(p_.input, filter, image));
      const size_t count = rows.size() * w.input;
      for (int layer = 0; layer < filter.layers(); ++layer) {
        norms_.add_gradients(filter.channel_of(layer),
                             {raw_inputs_.at(layer, rows.begin, 0), count},
                             {input_gradients_.at(layer, rows.begin, 0), count});
      }
    }
    if (filter.copy == p_.multiplier - 1) {
      input_gradients_.write(input_slab(p_.grad_input, filter, image));
    }
  }

  const Problem& p_;
  const CpuPlan& plan_;
  const int64_t entries_;
  Norms<T> norms_;
  std::vector<V> parameters_, gradients_;
  const Interval input_columns_, gradient_columns_;
  int loaded_channel_ = -1;
  std::vector<Tap> taps_;
  std::vector<Phase> phases_;
  std::vector<float> spare_pixels_;
  Panel<T> inputs_, raw_inputs_, outputs_, input_gradients_;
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

void run(const Problem& p, const Plan& chosen, const Device& device) {
  const auto& plan = chosen.as<CpuPlan>();
  const double work =
      double(p.batch) * p.out_channels() * p.h.output * p.w.output * (4 + p.taps() / 2);
  dispatch_dtype(p.dtype, [&]<typename T>(T) {
    parallel_for(int64_t(plan.splits) * plan.channel_groups, work, [&](int64_t begin, int64_t end) {
      Worker<T> worker(p, plan);
      for (int64_t task = begin; task < end; ++task) worker.run_task(task);
    });
    if (p.needs_parameter_gradients()) finish_parameter_gradients<T>(p, plan.partials);
  });
  if (p.norms.moments) finish_moments(moments_task(p, plan), device);
}

}  // namespace torch_ext::depthwise
