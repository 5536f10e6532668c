// The CPU kernels.
//
// A task is one part of one group of channels, and walks it in strips of adjacent elements: the
// group's channels of one pixel, a few narrow pixels, or a stretch of one plane with the same
// channel in every lane.
// No option is tested per vector: the common cases have one loop over a strip, and the others a
// loop for each step of the arithmetic. Sums are kept in the accumulator type for a short while,
// and then added up in double.
#include <span>
#include <vector>

#include "batch_norm/plan.h"
#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"

#include "batch_norm/channel.h"

namespace torch_ext::batch_norm {
namespace {

constexpr int kPixelsPerFlush = 256;
constexpr int kChannelWork = 400;  // between the passes, in operations on an element

struct Strip {
  int64_t image, element, bit;
  int length;
};

// The strips that a task walks. They are worked out once for all groups, as the divisions would
// outlast a small plane's arithmetic.
struct Part {
  int index;
  int64_t strips, image, element;  // how many, and where the first starts

  Part(const Problem& p, const Plan& plan, int index) : index(index) {
    const int64_t per_plane = ceil_div(p.plane, kStripElements);
    const Share<int64_t> share(ceil_div(p.batch, plan.pixels) * per_plane, plan.parts, index);
    strips = share.size();
    image = share.begin / per_plane * plan.pixels;
    element = share.begin % per_plane * kStripElements;
  }
};

// All channels' coefficients, a vector of channels to an entry, once for each pixel of a strip.
template <typename T>
class Table {
 public:
  static constexpr int L = kLanes<T>;

  Table(int channels, int pixels)
      : channels_(channels), size_(channels * pixels), entries_(ceil_div(size_, L)) {}

  void set(int channel, const Coefficients<Acc<T>>& from) {
    for (int i = channel; i < size_; i += channels_) {
      Coefficients<Vec<T>>& to = entries_[i / L];
      // Other threads may be setting the other lanes, so each store must be of one scalar.
      const auto put = [&](Vec<T>& lanes, Acc<T> value) {
        reinterpret_cast<Acc<T>*>(&lanes)[i % L] = value;
      };
      put(to.mean, from.mean), put(to.scale, from.scale), put(to.bias, from.bias);
      put(to.slope, from.slope), put(to.offset, from.offset);
    }
  }

  const Coefficients<Vec<T>>* from(int channel) const { return &entries_[channel / L]; }

  Coefficients<Vec<T>> in_every_lane(int channel) const {
    const auto pick = [&](const Vec<T>& values) { return splat<Vec<T>>(values[channel % L]); };
    const Coefficients<Vec<T>>& c = *from(channel);
    return {pick(c.mean), pick(c.scale), pick(c.bias), pick(c.slope), pick(c.offset)};
  }

 private:
  const int channels_, size_;
  std::vector<Coefficients<Vec<T>>> entries_;
};

template <typename T, bool kChannelsLast>
class Task {
 public:
  using Scalar = Acc<T>;
  using V = Vec<T>;
  static constexpr int L = kLanes<T>, kMostVectors = kStripElements / L;

  const int part, first_channel, channels;

  Task(const Problem& p, const Plan& plan, const Table<T>& table, int group, const Part& own)
      : part(own.index),
        first_channel(group * plan.channels),
        channels(std::min(plan.channels, p.channels - first_channel)),
        p_(p),
        own_(own),
        pixels_(plan.pixels),
        table_(table) {}

  // Fills `sums` for the group's channels.
  [[gnu::flatten]] void reduce(Sums* sums) const {
    std::fill_n(sums, channels, Sums{});
    if (p_.backward) return sum_gradients(sums);
    kChannelsLast ? measure_pixels(sums) : measure_planes(*sums);
  }

  [[gnu::flatten]] void apply() const {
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
    const int64_t pitch = 8 * p_.mask_pitch();
    int64_t image = own_.image, element = own_.element;
    for (int64_t left = own_.strips; left > 0; --left) {
      if constexpr (kChannelsLast) {
        const int length = std::min<int64_t>(pixels_, p_.batch - image) * channels;
        body(Strip{image, 0, image * pitch + first_channel, length});
        image += pixels_;
      } else {
        body(Strip{image, element, (image * p_.channels + first_channel) * pitch + element,
                   int(std::min<int64_t>(kStripElements, p_.plane - element))});
        if ((element += kStripElements) >= p_.plane) element = 0, ++image;
      }
    }
  }

  // Calls `body(channel, vector, lane)` for the elements of a strip of pixels.
  template <typename Body>
  INLINE void for_each_lane(int length, Body body) const {
    for (int first = 0; first < length; first += channels) {
      for (int c = 0; c < channels; ++c) body(c, (first + c) / L, (first + c) % L);
    }
  }

  INLINE T* start_of(const View& view, const Strip& strip) const {
    return view.at<T>(strip.image, first_channel) + strip.element;
  }

  // A function from the arguments that for_each_vector gives to that vector of a tensor's strip.
  INLINE auto reader(const View& view, const Strip& strip) const {
    // The hardware cannot foresee the jump from one plane to the next.
    const int64_t ahead = (kChannelsLast ? 4 * pixels_ : 1) * view.n;
    return [start = start_of(view, strip), ahead](int first, auto lanes) {
      __builtin_prefetch(start + ahead + first);
      return load(start + first, lanes);
    };
  }

  // Calls `body(i, vector)` for a strip of a tensor. `filler` stands in for lanes past its end.
  template <typename Body>
  INLINE void read(const View& view, const Strip& strip, Body body, V filler = V{}) const {
    for_each_vector<T>(strip.length, [&, x = reader(view, strip)](int first, auto lanes) {
      body(first / L, lanes < L ? select_by_bits((1u << lanes) - 1, x(first, lanes), filler)
                                : x(first, lanes));
    });
  }

  template <typename Value>
  INLINE void write(const View& view, const Strip& strip, Value value) const {
    for_each_vector<T>(strip.length, [&, start = start_of(view, strip)](int first, auto lanes) {
      store(start + first, value(first / L), lanes);
    });
  }

  // Welford's update, which loses nothing to a large mean or to an outlier.
  void measure_pixels(Sums* sums) const {
    V mean[kMostVectors] = {}, squares[kMostVectors] = {};
    int count = 0, length = 0;
    const auto flush = [&] {
      if (count == 0) return;
      for_each_lane(length, [&](int c, int i, int lane) {
        sums[c] +=
            sums_about<Scalar>(pivot(c), {Scalar(count), mean[i][lane], 0, squares[i][lane]});
      });
      std::fill_n(mean, kMostVectors, V{}), std::fill_n(squares, kMostVectors, V{}), count = 0;
    };
    for_each_strip([&](const Strip& strip) {
      if (strip.length != length) flush(), length = strip.length;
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

  // Sums about the median of three of a strip's values, which one outlier cannot spoil. Short
  // strips share one such pivot until they add up to a long one.
  void measure_planes(Sums& sums) const {
    V sum{}, squares{};
    Scalar shift = 0;
    int count = 0;
    const auto flush = [&] {
      sums +=
          sums_about<Scalar>(pivot(0), {Scalar(count), shift, lane_sum(sum), lane_sum(squares)});
      sum = squares = V{}, count = 0;
    };
    for_each_strip([&](const Strip& strip) {
      if (count + strip.length > kStripElements) flush();
      if (count == 0) {
        const T* x = start_of(p_.input, strip);
        const Scalar a = load_one(x), b = load_one(x + strip.length / 2),
                     c = load_one(x + strip.length - 1);
        shift = std::max(std::min(a, b), std::min(std::max(a, b), c));
      }
      const auto add = [&](int, V x) { sum += x - shift, squares += (x - shift) * (x - shift); };
      read(p_.input, strip, add, splat<V>(shift));
      count += strip.length;
    });
    flush();
  }

  Scalar pivot(int channel) const {
    return table_.from(first_channel + channel)->mean[(first_channel + channel) % L];
  }

  void sum_gradients(Sums* sums) const {
    const auto c = coefficients();
    // A plane's vectors are all of one channel, and share their sums.
    constexpr int kSums = kChannelsLast ? kMostVectors : 1;
    V first[kSums] = {}, second[kSums] = {};
    int count = 0;
    const auto flush = [&] {
      if constexpr (kChannelsLast) {
        for_each_lane(pixels_ * channels, [&](int c, int i, int lane) {
          sums[c] += {first[i][lane], second[i][lane]};
        });
      } else {
        *sums += {lane_sum(first[0]), lane_sum(second[0])};
      }
      std::fill_n(first, kSums, V{}), std::fill_n(second, kSums, V{}), count = 0;
    };
    for_each_strip([&](const Strip& strip) {
      for_each_gradient(strip, c, [&](int element, auto, V centred, V g) {
        first[element / L % kSums] += g, second[element / L % kSums] += g * centred;
      });
      count += kChannelsLast ? 1 : ceil_div(strip.length, L);
      if (count >= kPixelsPerFlush) flush();
    });
    flush();
  }

  // Calls `body(kind)` with a constant, if the activation is too cheap for a loop of its own.
  template <typename Body>
  INLINE bool with_cheap_activation(Body body) const {
    const Activation::Kind kind = p_.activation.kind;
    if (p_.activation && (!Activation::clamps(kind) || p_.residual || p_.mask)) return false;
    dispatch_value<Activation::none, Activation::relu, Activation::relu6>(kind, body);
    return true;
  }

  template <typename Of>
  INLINE void apply_forward(const Strip& strip, const Of& c) const {
    const auto in_one_loop = [&](auto kind) {
      T* const output = start_of(p_.output, strip);
      for_each_vector<T>(strip.length, [&, x = reader(p_.input, strip)](int first, auto lanes) {
        V z[] = {c(first / L).normalize(x(first, lanes))};
        activate<Scalar>(Activation{Activation::Kind(kind())}, z);
        store(output + first, z[0], lanes);
      });
    };
    if (!p_.residual && with_cheap_activation(in_one_loop)) return;
    V z[kMostVectors];
    const int vectors = ceil_div(strip.length, L);
    read(p_.input, strip, [&](int i, V x) { z[i] = c(i).normalize(x); });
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

  // Calls `body(first, lanes, the input less its mean, the gradient before the activation)`.
  template <typename Of, typename Body>
  INLINE void for_each_gradient(const Strip& strip, const Of& c, Body body) const {
    const auto x = reader(p_.input, strip), incoming = reader(p_.grad_output, strip);
    const auto in_one_loop = [&](auto kind) {
      for_each_vector<T>(strip.length, [&](int first, auto lanes) {
        const V input = x(first, lanes), z[] = {c(first / L).normalize(input)};
        V g[] = {incoming(first, lanes)};
        activate_backward<Scalar>(Activation{Activation::Kind(kind())}, z, g);
        body(first, lanes, input - c(first / L).mean, g[0]);
      });
    };
    if (with_cheap_activation(in_one_loop)) return;
    V gradients[kMostVectors];
    undo_activation(strip, c, gradients);
    for_each_vector<T>(strip.length, [&](int first, auto lanes) {
      body(first, lanes, x(first, lanes) - c(first / L).mean, gradients[first / L]);
    });
  }

  template <typename Of>
  [[gnu::noinline]] void undo_activation(const Strip& strip, const Of& c, V* g) const {
    const size_t vectors = ceil_div(strip.length, L);
    V z[kMostVectors];
    read(p_.grad_output, strip, [&](int i, V gradient) { g[i] = gradient; });
    if (!p_.mask) read(p_.input, strip, [&](int i, V x) { z[i] = c(i).normalize(x); });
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
  }

  template <typename Of>
  INLINE void apply_backward(const Strip& strip, const Of& c) const {
    T* const of_residual = p_.grad_residual ? start_of(p_.grad_residual, strip) : nullptr;
    T* const of_input = p_.grad_input ? start_of(p_.grad_input, strip) : nullptr;
    for_each_gradient(strip, c, [&, training = p_.training](int first, auto lanes, V centred, V g) {
      const Coefficients<V>& own = c(first / L);
      const V direct = g * own.scale + own.offset;
      if (of_residual) store(of_residual + first, g, lanes);
      if (of_input) {
        store(of_input + first, training ? centred * own.slope + direct : direct, lanes);
      }
    });
  }

  const Problem& p_;
  const Part& own_;
  const int pixels_;
  const Table<T>& table_;
};

template <typename T, bool kChannelsLast>
void normalize(const Problem& p, const Plan& plan) {
  using Work = Task<T, kChannelsLast>;

  // For the first pass, the table holds the saved statistics or, as the mean, the pivot.
  Table<T> table(p.channels, plan.pixels);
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
  std::vector<Part> parts;
  for (int i = 0; i < plan.parts; ++i) parts.emplace_back(p, plan, i);
  const double work = (2.0 * p.count() + kChannelWork) * p.channels;
  const auto for_each_task = [&](const std::function<void(const Work&)>& body) {
    parallel_for(int64_t(plan.groups) * plan.parts, work, [&](int64_t begin, int64_t end) {
      int group = begin / plan.parts, part = begin % plan.parts;
      for (int64_t i = begin; i < end; ++i) {
        body(Work(p, plan, table, group, parts[part]));
        if (++part == plan.parts) part = 0, ++group;
      }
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
