// The CPU kernels.
//
// A task is one part of one group of channels, and walks it in short strips of vectors. A
// channels-last strip is one vector of channels down a few pixels; a channels-first strip runs
// along a plane, with the same channel in every lane. Strips sum in the accumulator type, and are
// added up in double.
#include <vector>

#include "batch_norm/plan.h"
#include "common/parallel.h"
#include "common/simd.h"

#include "batch_norm/channel.h"

namespace torch_ext::batch_norm {
namespace {

constexpr int kStripPixels = 16, kStripElements = 512;

template <typename T>
struct Strip {
  int entry;  // of the task's vectors of channels
  int channel;
  int64_t image, element;
  int vectors, last_lanes;
  int64_t bit, bit_step;
  bool across_channels;

  INLINE int lanes(int i) const {
    return across_channels || i == vectors - 1 ? last_lanes : kLanes<T>;
  }
};

// A strip's vectors in one tensor.
template <typename T>
class Strand {
 public:
  INLINE Strand(const View& view, const Strip<T>& strip)
      : strip_(strip),
        start_(view.at<T>(strip.image, strip.channel) + strip.element),
        step_(strip.across_channels ? view.n : kLanes<T>) {}

  INLINE Vec<T> operator[](int i) const {
    __builtin_prefetch(start_ + (i + kStripPixels) * step_, 0, 2);
    return load(start_ + i * step_, strip_.lanes(i));
  }
  INLINE void set(int i, Vec<T> values) const {
    store(start_ + i * step_, values, strip_.lanes(i));
  }

 private:
  const Strip<T>& strip_;
  T* const start_;
  const int64_t step_;
};

template <typename T>
class Task {
 public:
  using Scalar = Acc<T>;
  using V = Vec<T>;
  static constexpr int L = kLanes<T>;

  Task(const Problem& p, const Plan& plan, int64_t index)
      : p_(p),
        plan_(plan),
        part_(index % plan.parts),
        first_channel_(index / plan.parts * plan.channels),
        channels_(std::min(plan.channels, p.channels - first_channel_)),
        coefficients_(ceil_div(channels_, L)) {}

  // Fills `sums` for the group's channels.
  void reduce(Sums* sums) {
    struct Lanes {
      double first[L], second[L], pivot[L];
    };
    std::vector<Lanes> totals(coefficients_.size());
    for_each_lane([&](int channel, int entry, int lane) {
      totals[entry].pivot[lane] = Channel<T>::pivot(p_, channel);
    });
    if (p_.backward) set_coefficients([&](int channel) { return Channel<T>(p_, channel).saved(); });

    for_each_strip([&](const Strip<T>& strip) {
      Lanes& total = totals[strip.entry];
      V first{}, second{};
      if (p_.backward) {
        for_each_gradient(strip, [&](int i, V centred, V g) {
          first += existing(strip, i, g), second += existing(strip, i, g * centred);
        });
        for (int l = 0; l < L; ++l) total.first[l] += first[l], total.second[l] += second[l];
        return;
      }
      const Strand<T> input(p_.input, strip);
      const V shift = strip.vectors > 3 ? median(input[0], input[1], input[2]) : input[0];
      V count{};
      for (int i = 0; i < strip.vectors; ++i) {
        const V distance = existing(strip, i, input[i] - shift);
        first += distance, second += distance * distance, count += existing(strip, i, V{} + 1);
      }
      for (int l = 0; l < L; ++l) {
        add_about_pivot<double>(total.first[l], total.second[l], total.pivot[l], count[l], shift[l],
                                first[l], second[l]);
      }
    });
    std::fill_n(sums, channels_, Sums{});
    for_each_lane([&](int channel, int entry, int lane) {
      sums[channel - first_channel_] += {totals[entry].first[lane], totals[entry].second[lane]};
    });
  }

  void apply(const Coefficients<Scalar>* all) {
    set_coefficients([&](int channel) { return all[channel]; });
    for_each_strip(
        [&](const Strip<T>& strip) { p_.backward ? apply_backward(strip) : apply_forward(strip); });
  }

  int first_channel() const { return first_channel_; }
  int channels() const { return channels_; }
  int part() const { return part_; }

 private:
  // A shift for the sums that one outlier cannot spoil.
  INLINE static V median(V a, V b, V c) {
    const V low = a < b ? a : b, high = a < b ? b : a;
    return c < low ? low : c > high ? high : c;
  }

  INLINE static V existing(const Strip<T>& strip, int i, V values) {
    return strip.lanes(i) == L ? values : select_by_bits((1u << strip.lanes(i)) - 1, values, V{});
  }

  template <typename Body>
  void for_each_lane(Body body) const {
    for (int i = 0; i < (plan_.channels_last ? channels_ : L); ++i) {
      body(first_channel_ + (plan_.channels_last ? i : 0), i / L, i % L);
    }
  }

  template <typename Of>
  void set_coefficients(Of of) {
    for_each_lane([&](int channel, int entry, int lane) {
      const Coefficients<Scalar> from = of(channel);
      Coefficients<V>& to = coefficients_[entry];
      to.mean[lane] = from.mean, to.scale[lane] = from.scale, to.bias[lane] = from.bias;
      to.slope[lane] = from.slope, to.offset[lane] = from.offset;
    });
  }

  template <typename Body>
  INLINE void for_each_strip(Body body) const {
    const int64_t pitch = 8 * p_.mask_pitch();
    if (plan_.channels_last) {
      const Share<int64_t> pixels(p_.batch, plan_.parts, part_);
      for (int64_t pixel = pixels.begin; pixel < pixels.end; pixel += kStripPixels) {
        const int count = std::min<int64_t>(kStripPixels, pixels.end - pixel);
        for (int i = 0; i < channels_; i += L) {
          const int channel = first_channel_ + i;
          body(Strip<T>{i / L, channel, pixel, 0, count, std::min(L, channels_ - i),
                        pixel * pitch + channel, pitch, true});
        }
      }
      return;
    }
    const int64_t per_plane = ceil_div(p_.plane, kStripElements);
    const Share<int64_t> strips(p_.batch * per_plane, plan_.parts, part_);
    for (int64_t index = strips.begin; index < strips.end; ++index) {
      const int64_t image = index / per_plane, element = index % per_plane * kStripElements;
      const int length = std::min<int64_t>(kStripElements, p_.plane - element);
      body(Strip<T>{0, first_channel_, image, element, ceil_div(length, L), (length - 1) % L + 1,
                    (image * p_.channels + first_channel_) * pitch + element, L, false});
    }
  }

  // A vector's bits lie within one byte, or are two whole bytes. Bytes are filled from the low end.
  INLINE void write_mask(const Strip<T>& strip, int i, unsigned bits) const {
    const int64_t bit = strip.bit + i * strip.bit_step;
    uint8_t* byte = p_.mask + (bit >> 3);
    byte[0] = L < 8 && bit & 7 ? byte[0] | bits << (bit & 7) : bits;
    if (L > 8 && strip.lanes(i) > 8) byte[1] = bits >> 8;
  }

  INLINE unsigned read_mask(const Strip<T>& strip, int i) const {
    const int64_t bit = strip.bit + i * strip.bit_step;
    const uint8_t* byte = p_.mask + (bit >> 3);
    return L > 8 ? byte[0] | byte[1] << 8 : byte[0] >> (bit & 7);
  }

  INLINE void apply_forward(const Strip<T>& strip) const {
    const Strand<T> input(p_.input, strip), residual(p_.residual, strip), output(p_.output, strip);
    const Coefficients<V> c = coefficients_[strip.entry];
    for (int i = 0; i < strip.vectors; ++i) {
      V z[] = {(input[i] - c.mean) * c.scale + c.bias};
      if (p_.residual) z[0] += residual[i];
      if (p_.mask) write_mask(strip, i, lane_bits(passes_gradient(p_.activation, z[0])));
      activate<Scalar>(p_.activation, z);
      output.set(i, z[0]);
    }
  }

  // Calls `body` with the input less its mean, and the gradient before the activation.
  template <typename Body>
  INLINE void for_each_gradient(const Strip<T>& strip, Body body) const {
    const Strand<T> input(p_.input, strip), residual(p_.residual, strip);
    const Strand<T> grad_output(p_.grad_output, strip);
    const Coefficients<V> c = coefficients_[strip.entry];
    for (int i = 0; i < strip.vectors; ++i) {
      const V centred = input[i] - c.mean;
      V g[] = {grad_output[i]};
      if (p_.mask) {
        g[0] = select_by_bits(read_mask(strip, i), g[0],
                              blocked_gradient<Scalar>(p_.activation, g[0]));
      } else {
        V z[] = {centred * c.scale + c.bias};
        if (p_.residual) z[0] += residual[i];
        activate_backward<Scalar>(p_.activation, z, g);
      }
      body(i, centred, g[0]);
    }
  }

  INLINE void apply_backward(const Strip<T>& strip) const {
    const Strand<T> grad_input(p_.grad_input, strip), grad_residual(p_.grad_residual, strip);
    const Coefficients<V> c = coefficients_[strip.entry];
    for_each_gradient(strip, [&](int i, V centred, V g) {
      if (p_.grad_residual) grad_residual.set(i, g);
      const V direct = g * c.scale + c.offset;
      if (p_.grad_input) grad_input.set(i, p_.training ? centred * c.slope + direct : direct);
    });
  }

  const Problem p_;  // a copy, which no store through the mask can be thought to change
  const Plan& plan_;
  const int part_, first_channel_, channels_;
  std::vector<Coefficients<V>> coefficients_;
};

template <typename T>
void normalize(const Problem& p, const Plan& plan) {
  using Work = Task<T>;
  std::vector<Coefficients<Acc<T>>> coefficients(p.channels);
  const auto finish = [&](int index, Sums sums) {
    const Channel<T> channel(p, index);
    coefficients[index] = p.backward
                              ? channel.finish_backward(p, sums, true)
                              : channel.finish_forward(p, sums, Channel<T>::pivot(p, index), true);
  };
  const auto for_each_task = [&](auto body) {
    parallel_for(int64_t(plan.groups) * plan.parts, 2.0 * p.count() * p.channels,
                 [&](int64_t begin, int64_t end) {
                   for (int64_t index = begin; index < end; ++index) body(Work(p, plan, index));
                 });
  };

  // A task that has whole channels applies them at once, while they are in its cache.
  if (plan.parts == 1) {
    return for_each_task([&](Work task) {
      std::vector<Sums> sums(task.channels());
      if (p.reduces()) task.reduce(sums.data());
      for (int i = 0; i < task.channels(); ++i) finish(task.first_channel() + i, sums[i]);
      if (p.applies()) task.apply(coefficients.data());
    });
  }
  const auto partial = [&](int64_t part, int channel) {
    return p.workspace + part * p.channels + channel;
  };
  if (p.reduces()) {
    for_each_task([&](Work task) { task.reduce(partial(task.part(), task.first_channel())); });
  }
  for (int channel = 0; channel < p.channels; ++channel) {
    Sums sums{};
    for (int part = 0; part < plan.parts && p.reduces(); ++part) sums += *partial(part, channel);
    finish(channel, sums);
  }
  if (p.applies()) for_each_task([&](Work task) { task.apply(coefficients.data()); });
}

}  // namespace

void run(const Problem& p, const Plan& plan, const Device&) {
  dispatch_dtype(p.dtype, [&]<typename T>(T) { normalize<T>(p, plan); });
  if (p.cumulative) ++*p.counter;
}

}  // namespace torch_ext::batch_norm
