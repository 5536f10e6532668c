// The CPU kernels.
//
// A task is one part of one group of channels, and walks it in strips of adjacent elements: the
// group's channels of one pixel, or a stretch of one plane with the same channel in every lane.
// Each step of the arithmetic is one tight loop over a strip, so that no option is tested per
// vector. Sums are kept in the accumulator type for a short while, and then added up in double.
#include <span>
#include <vector>

#include "batch_norm/plan.h"
#include "common/parallel.h"
#include "common/simd.h"

#include "batch_norm/channel.h"

namespace torch_ext::batch_norm {
namespace {

constexpr int kPixelsPerFlush = 256;

struct Strip {
  int64_t image, element, bit;
  int length;
};

// All channels' coefficients, a vector of channels to an entry.
template <typename T>
class Table {
 public:
  static constexpr int L = kLanes<T>;

  explicit Table(int channels) : entries_(ceil_div(channels, L)) {}

  void set(int channel, const Coefficients<Acc<T>>& from) {
    Coefficients<Vec<T>>& to = entries_[channel / L];
    // Other threads may be setting the other lanes, so each store must be of one scalar.
    const auto put = [&](Vec<T>& lanes, Acc<T> value) {
      reinterpret_cast<Acc<T>*>(&lanes)[channel % L] = value;
    };
    put(to.mean, from.mean), put(to.scale, from.scale), put(to.bias, from.bias);
    put(to.slope, from.slope), put(to.offset, from.offset);
  }

  const Coefficients<Vec<T>>* from(int channel) const { return &entries_[channel / L]; }

  Coefficients<Vec<T>> in_every_lane(int channel) const {
    const auto pick = [&](const Vec<T>& values) { return splat<Vec<T>>(values[channel % L]); };
    const Coefficients<Vec<T>>& c = *from(channel);
    return {pick(c.mean), pick(c.scale), pick(c.bias), pick(c.slope), pick(c.offset)};
  }

 private:
  std::vector<Coefficients<Vec<T>>> entries_;
};

template <typename T, bool kChannelsLast>
class Task {
 public:
  using Scalar = Acc<T>;
  using V = Vec<T>;
  static constexpr int L = kLanes<T>, kMostVectors = kStripElements / L;

  const int part, first_channel, channels;

  Task(const Problem& p, const Plan& plan, const Table<T>& table, int64_t index)
      : part(index % plan.parts),
        first_channel(index / plan.parts * plan.channels),
        channels(std::min(plan.channels, p.channels - first_channel)),
        p_(p),
        parts_(plan.parts),
        table_(table) {}

  // Fills `sums` for the group's channels.
  void reduce(Sums* sums) const {
    std::fill_n(sums, channels, Sums{});
    if (p_.backward) return sum_gradients(sums);
    kChannelsLast ? measure_pixels(sums) : measure_planes(*sums);
  }

  void apply() const {
    const auto c = coefficients();
    if (p_.backward) return for_each_strip([&](const Strip& strip) { apply_backward(strip, c); });
    for_each_strip([&](const Strip& strip) { apply_forward(strip, c); });
  }

 private:
  // A function from a strip's vector to its coefficients.
  auto coefficients() const {
    if constexpr (kChannelsLast) {
      return [entries = table_.from(first_channel)](int i) -> auto& { return entries[i]; };
    } else {
      return [same = table_.in_every_lane(first_channel)](int) -> auto& { return same; };
    }
  }

  template <typename Body>
  INLINE void for_each_strip(Body body) const {
    const int64_t pitch = 8 * p_.mask_pitch(), per_plane = ceil_div(p_.plane, kStripElements);
    const Share<int64_t> strips(p_.batch * per_plane, parts_, part);
    for (int64_t i = strips.begin; i < strips.end; ++i) {
      const int64_t image = kChannelsLast ? i : i / per_plane;
      const int64_t element = kChannelsLast ? 0 : i % per_plane * kStripElements;
      body(kChannelsLast
               ? Strip{image, 0, image * pitch + first_channel, channels}
               : Strip{image, element, (image * p_.channels + first_channel) * pitch + element,
                       int(std::min<int64_t>(kStripElements, p_.plane - element))});
    }
  }

  // Calls `body(i, vector)` for a strip of a tensor. `filler` stands in for lanes past its end.
  template <typename Body>
  INLINE void read(const View& view, const Strip& strip, Body body, V filler = V{}) const {
    const T* start = view.at<T>(strip.image, first_channel) + strip.element;
    const int whole = strip.length / L, rest = strip.length % L;
    // The hardware cannot foresee the jump from one plane to the next.
    const T* ahead = start + (kChannelsLast ? 4 : 1) * view.n;
    for (int i = 0; i < whole; ++i) {
      __builtin_prefetch(ahead + i * L);
      body(i, load(start + i * L));
    }
    if (rest) body(whole, select_by_bits((1u << rest) - 1, load(start + whole * L, rest), filler));
  }

  template <typename Value>
  INLINE void write(const View& view, const Strip& strip, Value value) const {
    T* start = view.at<T>(strip.image, first_channel) + strip.element;
    const int whole = strip.length / L, rest = strip.length % L;
    for (int i = 0; i < whole; ++i) store(start + i * L, value(i));
    if (rest) store(start + whole * L, value(whole), rest);
  }

  // Welford's update, which loses nothing to a large mean or to an outlier.
  void measure_pixels(Sums* sums) const {
    V mean[kMostVectors] = {}, squares[kMostVectors] = {};
    int count = 0;
    const auto flush = [&] {
      for (int c = 0; c < channels && count > 0; ++c) {
        add_about_pivot<double>(sums[c].first, sums[c].second, pivot(c), count, mean[c / L][c % L],
                                0, squares[c / L][c % L]);
      }
      std::fill_n(mean, kMostVectors, V{}), std::fill_n(squares, kMostVectors, V{}), count = 0;
    };
    for_each_strip([&](const Strip& strip) {
      const Scalar share = Scalar(1) / ++count;
      read(p_.input, strip, [&](int i, V x) {
        const V distance = x - mean[i];
        mean[i] += distance * share;
        squares[i] += distance * (x - mean[i]);
      });
      if (count == kPixelsPerFlush) flush();
    });
    flush();
  }

  // Sums about the median of three of a strip's values, which one outlier cannot spoil.
  void measure_planes(Sums& sums) const {
    for_each_strip([&](const Strip& strip) {
      const T* x = p_.input.at<T>(strip.image, first_channel) + strip.element;
      const Scalar a = load_one(x), b = load_one(x + strip.length / 2),
                   c = load_one(x + strip.length - 1);
      const Scalar shift = std::max(std::min(a, b), std::min(std::max(a, b), c));
      V sum{}, squares{};
      const auto add = [&](int, V x) { sum += x - shift, squares += (x - shift) * (x - shift); };
      read(p_.input, strip, add, splat<V>(shift));
      add_about_pivot<double>(sums.first, sums.second, pivot(0), strip.length, shift, lane_sum(sum),
                              lane_sum(squares));
    });
  }

  Scalar pivot(int channel) const {
    return table_.from(first_channel + channel)->mean[(first_channel + channel) % L];
  }

  void sum_gradients(Sums* sums) const {
    const auto c = coefficients();
    // A plane's vectors are all of one channel, and share their sums.
    constexpr int kSums = kChannelsLast ? kMostVectors : 1;
    V first[kSums] = {}, second[kSums] = {}, centred[kMostVectors], g[kMostVectors];
    int count = 0;
    const auto flush = [&] {
      for (int i = 0; i < channels && kChannelsLast; ++i) {
        sums[i] += {first[i / L][i % L], second[i / L][i % L]};
      }
      if (!kChannelsLast) *sums += {lane_sum(first[0]), lane_sum(second[0])};
      std::fill_n(first, kSums, V{}), std::fill_n(second, kSums, V{}), count = 0;
    };
    for_each_strip([&](const Strip& strip) {
      const int vectors = read_gradient(strip, c, centred, g);
      for (int i = 0; i < vectors; ++i) {
        first[i % kSums] += g[i], second[i % kSums] += g[i] * centred[i];
      }
      count += kChannelsLast ? 1 : vectors;
      if (count >= kPixelsPerFlush) flush();
    });
    flush();
  }

  template <typename Of>
  INLINE void apply_forward(const Strip& strip, const Of& c) const {
    V z[kMostVectors];
    const int vectors = ceil_div(strip.length, L);
    read(p_.input, strip, [&](int i, V x) { z[i] = (x - c(i).mean) * c(i).scale + c(i).bias; });
    if (p_.residual) read(p_.residual, strip, [&](int i, V residual) { z[i] += residual; });
    if (p_.mask) {
      uint8_t bits[kStripElements / 8] = {};
      for (int i = 0; i < vectors; ++i) {
        const unsigned lanes = lane_bits(passes_gradient(p_.activation, z[i]));
        bits[i * L / 8] |= lanes << i * L % 8;
        if (L > 8) bits[i * L / 8 + 1] = lanes >> 8;
      }
      std::copy_n(bits, ceil_div(strip.length, 8), p_.mask + strip.bit / 8);
    }
    activate<Scalar>(p_.activation, std::span(z, vectors));
    write(p_.output, strip, [&](int i) { return z[i]; });
  }

  // Gives the input less its mean, and the gradient before the activation.
  template <typename Of>
  INLINE int read_gradient(const Strip& strip, const Of& c, V* centred, V* g) const {
    const size_t vectors = ceil_div(strip.length, L);
    V z[kMostVectors];
    read(p_.input, strip, [&](int i, V x) {
      centred[i] = x - c(i).mean;
      z[i] = centred[i] * c(i).scale + c(i).bias;
    });
    read(p_.grad_output, strip, [&](int i, V gradient) { g[i] = gradient; });
    if (p_.residual) {
      read(p_.residual, strip, [&, gated = p_.gated](int i, V r) { z[i] = gated ? r : z[i] + r; });
    }
    if (p_.mask) {
      const uint8_t* bits = p_.mask + strip.bit / 8;
      for (size_t i = 0; i < vectors; ++i) {
        const unsigned lanes =
            L > 8 ? bits[2 * i] | bits[2 * i + 1] << 8 : bits[i * L / 8] >> i * L % 8;
        const bool leaks = p_.activation.kind == Activation::leaky_relu;
        g[i] = select_by_bits(lanes, g[i], leaks ? g[i] * p_.activation.slope<Scalar>() : Vec<T>{});
      }
    } else {
      activate_backward<Scalar>(p_.activation, std::span(z, vectors), std::span(g, vectors));
    }
    return vectors;
  }

  template <typename Of>
  INLINE void apply_backward(const Strip& strip, const Of& c) const {
    V centred[kMostVectors], g[kMostVectors];
    read_gradient(strip, c, centred, g);
    if (p_.grad_residual) write(p_.grad_residual, strip, [&](int i) { return g[i]; });
    if (!p_.grad_input) return;
    write(p_.grad_input, strip, [&, training = p_.training](int i) {
      const V direct = g[i] * c(i).scale + c(i).offset;
      return training ? centred[i] * c(i).slope + direct : direct;
    });
  }

  const Problem& p_;
  const int parts_;
  const Table<T>& table_;
};

template <typename T, bool kChannelsLast>
void normalize(const Problem& p, const Plan& plan) {
  using Work = Task<T, kChannelsLast>;

  // For the first pass, the table holds the saved statistics or, as the mean, the pivot.
  Table<T> table(p.channels);
  std::vector<Channel<T>> channels;
  channels.reserve(p.channels);
  for (int i = 0; i < p.channels; ++i) {
    const Channel<T>& channel = channels.emplace_back(p, i);
    table.set(i, p.backward ? channel.saved(p) : Coefficients<Acc<T>>{channel.pivot(p)});
  }
  const auto finish = [&](int i, Sums sums) {
    table.set(i, p.backward ? channels[i].finish_backward(p, sums, true)
                            : channels[i].finish_forward(p, sums, true));
  };
  const auto for_each_task = [&](const std::function<void(const Work&)>& body) {
    parallel_for(int64_t(plan.groups) * plan.parts, 2.0 * p.count() * p.channels,
                 [&](int64_t begin, int64_t end) {
                   for (int64_t i = begin; i < end; ++i) body(Work(p, plan, table, i));
                 });
  };

  // A task that has whole channels applies them at once, while they are in its cache.
  if (plan.parts == 1) {
    return for_each_task([&](const Work& task) {
      Sums sums[kChannelsLast ? kStripElements : 1] = {};
      if (p.reduces()) task.reduce(sums);
      for (int i = 0; i < task.channels; ++i) finish(task.first_channel + i, sums[i]);
      if (p.applies()) task.apply();
    });
  }
  const auto partial = [&](int64_t part, int channel) {
    return p.workspace + part * p.channels + channel;
  };
  std::vector<Sums> totals(p.channels);
  if (p.reduces()) {
    for_each_task([&](const Work& task) { task.reduce(partial(task.part, task.first_channel)); });
    for (int part = 0; part < plan.parts; ++part) {
      for (int i = 0; i < p.channels; ++i) totals[i] += *partial(part, i);
    }
  }
  for (int i = 0; i < p.channels; ++i) finish(i, totals[i]);
  if (p.applies()) for_each_task([&](const Work& task) { task.apply(); });
}

}  // namespace

void run(const Problem& p, const Plan& plan, const Device&) {
  dispatch_dtype(p.dtype, [&]<typename T>(T) {
    plan.channels_last ? normalize<T, true>(p, plan) : normalize<T, false>(p, plan);
  });
  if (p.cumulative) ++*p.counter;
}

}  // namespace torch_ext::batch_norm
