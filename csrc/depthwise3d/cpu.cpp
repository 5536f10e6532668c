// Any convolution of volumes on the CPU. A task takes a vector of channels and a band of rows
// through the whole depth. Planes are staged into panels, so the loops serve every layout.
#include <optional>

#include "common/cpu/panel.h"
#include "common/cpu/parallel.h"
#include "depthwise3d/plan.h"

namespace torch_ext::depthwise3d {
namespace {

// The source that a tap joins to a target, which may lie outside the image.
std::optional<int64_t> source_of(const Axis& axis, bool backward, int64_t target, int tap) {
  if (!backward) return target * axis.stride + tap * axis.dilation - axis.pad;
  const int64_t spread = target + axis.pad - tap * axis.dilation;
  return spread % axis.stride ? std::nullopt : std::optional(spread / axis.stride);
}

// Backward, targets that lie a stride apart have the same taps. Forward, all have.
struct Phase {
  // Target i of the phase reads source i * step + offset, which exists for those in `inside`.
  struct Tap {
    int index;
    int64_t offset;
    Interval inside;
  };
  int64_t targets, step;
  std::vector<Tap> taps;
};

std::vector<Phase> phases_of(const Axis& axis, bool backward) {
  std::vector<Phase> phases(backward ? std::min(axis.stride, axis.input) : 1);
  const int64_t sources = backward ? axis.output : axis.input;
  for (int first = 0; Phase& phase : phases) {
    phase.targets = backward ? ceil_div(axis.input - first, axis.stride) : axis.output;
    phase.step = backward ? 1 : axis.stride;
    const auto count = [&](int64_t end) { return ceil_div(std::max<int64_t>(end, 0), phase.step); };
    for (int tap = 0; tap < axis.filter; ++tap) {
      if (const auto offset = source_of(axis, backward, first, tap)) {
        const Interval inside{count(-*offset), count(sources - *offset)};
        phase.taps.push_back({tap, *offset, inside.clipped(phase.targets)});
      }
    }
    ++first;
  }
  return phases;
}

// Slides a vector of filters over a band of `sources`, and lists the rows that each target reads.
template <typename T>
class Slider {
 public:
  struct Row {
    const Vec<T>* sources;
    int first_tap;
  };

  Slider(const Problem& p, bool backward, const void* sources, const Volumes& layout)
      : p_(p),
        backward_(backward),
        sources_(static_cast<const T*>(sources)),
        layout_(layout),
        depth_(std::min(p.d.reach(), layout.depth)),
        staged_(int64_t(depth_) * (backward ? p.multiplier : 1)) {}

  void start(int64_t image, int channel, Interval band) {
    const Axis& h = p_.h;
    const Interval reached = backward_ ? Interval{(band.begin + h.pad - h.reach() + 1) / h.stride,
                                                  (band.end - 1 + h.pad) / h.stride + 1}
                                       : Interval{band.begin * h.stride - h.pad,
                                                  (band.end - 1) * h.stride - h.pad + h.reach()};
    image_ = image, channel_ = channel, band_ = reached.clipped(layout_.height);
    for (Staged& one : staged_) one.plane = -1;
  }

  // Backward, the rows of all of a channel's filters are listed, with their taps end to end.
  const std::vector<Row>& rows_of(int plane, int row) {
    rows_.clear();
    const int filters = backward_ ? p_.multiplier : 1;
    for (int filter = 0; filter < filters; ++filter) {
      for (int i = 0; i < p_.d.filter; ++i) {
        const int64_t z = source_of(p_.d, backward_, plane, i).value_or(-1);
        for (int j = 0; z >= 0 && z < layout_.depth && j < p_.h.filter; ++j) {
          const int64_t y = source_of(p_.h, backward_, row, j).value_or(-1);
          if (y < 0 || y >= layout_.height) continue;
          rows_.push_back({panel_of(filter, filters, z).at(0, y, 0),
                           ((filter * p_.d.filter + i) * p_.h.filter + j) * p_.w.filter});
        }
      }
    }
    return rows_;
  }

  // The plane of a vector of channels, which lie `spacing` apart.
  static Slab<T> slab_of(const Problem& p, const void* data, const Volumes& layout, int64_t image,
                         int channel, int spacing, int filter, int plane) {
    const int64_t offset = layout.offset(image, channel * spacing + filter, plane, 0, 0);
    return {static_cast<T*>(const_cast<void*>(data)) + offset,
            std::min(kLanes<T>, p.channels - channel),
            layout.height,
            layout.width,
            layout.c * spacing,
            layout.h,
            layout.w};
  }

 private:
  struct Staged {
    Panel<T> panel;
    int plane;
  };

  Panel<T>& panel_of(int filter, int filters, int plane) {
    auto& [panel, held] = staged_[int64_t(filter) * depth_ + plane % depth_];
    if (std::exchange(held, plane) != plane) {
      panel.cover(1, band_, {0, layout_.width});
      panel.read(slab_of(p_, sources_, layout_, image_, channel_, filters, filter, plane));
    }
    return panel;
  }

  const Problem& p_;
  const bool backward_;
  const T* const sources_;
  const Volumes& layout_;
  const int depth_;
  std::vector<Staged> staged_;  // a ring of planes for each filter
  std::vector<Row> rows_;
  int64_t image_ = 0;
  int channel_ = 0;
  Interval band_{};
};

template <typename V, typename Row>
INLINE void convolve_row(const Phase& phase, const std::vector<Row>& rows, const V* weights, V bias,
                         V* targets, int64_t spacing) {
  constexpr int kRun = 8;
  const int64_t step = phase.step;
  for (int64_t first = 0; first < phase.targets; first += kRun) {
    V sums[kRun];
    UNROLL for (V& sum : sums) sum = bias;
    for (const auto& [index, offset, inside] : phase.taps) {
      const int64_t start = first * step + offset, begin = inside.begin - first,
                    end = inside.end - first;
      const auto add_rows = [&](auto exists) __attribute__((always_inline)) {
        for (const Row& row : rows) {
          const V weight = weights[row.first_tap + index];
          UNROLL for (int i = 0; i < kRun; ++i) {
            if (exists(i)) sums[i] += row.sources[start + i * step] * weight;
          }
        }
      };
      if (begin <= 0 && end >= kRun) {
        add_rows([](int) { return true; });
      } else {
        add_rows([=](int i) { return begin <= i && i < end; });
      }
    }
    UNROLL for (int i = 0; i < kRun; ++i) {
      if (first + i < phase.targets) targets[(first + i) * spacing] = sums[i];
    }
  }
}

double work_of(const Problem& p) {
  return double(p.batch) * p.out_channels() * p.taps() * p.d.output * p.h.output * p.w.output;
}

// The output, or the input's gradient.
template <typename T>
void convolve(const Problem& p) {
  using V = Vec<T>;
  constexpr int L = kLanes<T>;
  const std::vector<Phase> phases = phases_of(p.w, p.backward);
  const int64_t vectors = ceil_div(p.channels, L), bands = ceil_div(p.targets.height, kCpuBandRows);
  const int spacing = p.backward ? 1 : p.multiplier, taps = p.taps() * (p.multiplier / spacing);
  parallel_for(p.batch * bands * vectors * spacing, work_of(p), [&](int64_t begin, int64_t end) {
    Slider<T> slider(p, p.backward, p.source, p.sources);
    Panel<T> results;
    std::vector<V> weights(taps);
    for (int64_t task = begin; task < end; ++task) {
      const int filter = task % spacing, channel = task / spacing % vectors * L;
      const int64_t place = task / spacing / vectors, image = place / bands;
      const auto [top, bottom] = Share<int>(p.targets.height, bands, place % bands);
      const int first = channel * p.multiplier + filter, lanes = p.channels - channel;
      for (int tap = 0; tap < taps; ++tap) {
        weights[tap] = rounded<T>(
            load_parameters<T>(p.weight, first * p.taps() + tap, lanes, p.multiplier * p.taps()));
      }
      const V bias =
          p.backward || !p.bias
              ? V{}
              : rounded<T>(load_parameters<T>(p.bias, first * p.bias.n, lanes, spacing * p.bias.n));
      slider.start(image, channel, {top, bottom});
      results.cover(1, {top, bottom}, {0, p.targets.width});
      for (int plane = 0; plane < p.targets.depth; ++plane) {
        for (int row = top; row < bottom; ++row) {
          const auto& rows = slider.rows_of(plane, row);
          for (V* targets = results.at(0, row, 0); const Phase& phase : phases) {
            convolve_row(phase, rows, weights.data(), bias, targets++, phases.size());
          }
        }
        results.write(
            slider.slab_of(p, p.target, p.targets, image, channel, spacing, filter, plane));
      }
    }
  });
}

// Four sums, so that no multiply-add waits for the one before.
template <typename V, typename Term>
INLINE V sum_over(Interval range, Term term) {
  V sums[4] = {};
  int64_t i = range.begin;
  for (; i + 4 <= range.end; i += 4) {
    UNROLL for (int k = 0; k < 4; ++k) sums[k] += term(i + k);
  }
  for (; i < range.end; ++i) sums[0] += term(i);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// The parameters' gradients: forward's slide over the input, with the gradient for the weights.
template <typename T>
void correlate(const Problem& p, int slots) {
  using V = Vec<T>;
  constexpr int L = kLanes<T>;
  const Phase phase = phases_of(p.w, false)[0];
  const int64_t vectors = ceil_div(p.channels, L), bands = ceil_div(p.h.output, kCpuBandRows);
  parallel_for(slots * vectors * p.multiplier, work_of(p), [&](int64_t begin, int64_t end) {
    Slider<T> slider(p, false, p.input, p.targets);
    Panel<T> gradients;
    std::vector<V> totals, sums(p.taps() + 1);
    for (int64_t task = begin; task < end; ++task) {
      const int filter = task % p.multiplier, channel = task / p.multiplier % vectors * L;
      const int64_t slot = task / p.multiplier / vectors;
      const Share<int64_t> places(p.batch * bands, slots, slot);
      totals.assign(sums.size(), V{});
      for (int64_t place = places.begin; place < places.end; ++place) {
        const auto [top, bottom] = Share<int>(p.h.output, bands, place % bands);
        slider.start(place / bands, channel, {top, bottom});
        gradients.cover(1, {top, bottom}, {0, p.w.output});
        for (int plane = 0; plane < p.d.output; ++plane) {
          gradients.read(slider.slab_of(p, p.source, p.sources, place / bands, channel,
                                        p.multiplier, filter, plane));
          for (int row = top; row < bottom; ++row) {
            const V* const gradient = gradients.at(0, row, 0);
            sums.back() += sum_over<V>({0, p.w.output}, [=](int64_t i) { return gradient[i]; });
            for (const auto& [inputs, first_tap] : slider.rows_of(plane, row)) {
              for (const auto& [index, offset, inside] : phase.taps) {
                sums[first_tap + index] += sum_over<V>(inside, [&, step = phase.step](int64_t i) {
                  return gradient[i] * inputs[i * step + offset];
                });
              }
            }
          }
          for (size_t i = 0; i < sums.size(); ++i) totals[i] += std::exchange(sums[i], V{});
        }
      }
      for (int tap = 0; tap <= p.taps(); ++tap) {
        store(&p.partial<Acc<T>>(slot, channel * p.multiplier + filter, tap), totals[tap],
              p.channels - channel, p.multiplier * (tap < p.taps() ? p.taps() : 1));
      }
    }
  });
}

}  // namespace

void run(const Problem& p, const Plan& plan, const Device&) {
  dispatch_dtype(p.dtype, [&]<typename T>(T) {
    if (p.target) convolve<T>(p);
    if (p.input) correlate<T>(p, plan.slots);
  });
}

}  // namespace torch_ext::depthwise3d
