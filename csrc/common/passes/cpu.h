// A pass on the CPU. A task takes one part of one image's pixels, and unless channels are last,
// only a group of those. Vectors lie along memory: across channels if those are last, and else
// along a plane.
#pragma once

#include <array>
#include <bit>
#include <vector>

#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"

#include "common/passes/images.h"

namespace torch_ext::passes {

// A team for the work between two passes.
struct OneThread {
  static constexpr int member = 0, size = 1;

  static auto sum(auto value) { return value; }
};

// The channel that has `field(f)` in every lane of each field f.
template <typename Channel, typename V>
INLINE Channel in_every_lane(auto field) {
  std::array<V, sizeof(Channel) / sizeof(V)> fields;
  UNROLL for (size_t f = 0; f < fields.size(); ++f) fields[f] = splat<V>(field(f));
  return std::bit_cast<Channel>(fields);
}

template <typename Work, typename Problem>
class Walker {
 public:
  using T = Work::Input;
  using V = Vec<T>;
  using Scalar = Acc<T>;
  using Channel = Work::template Channel<V>;
  static constexpr int L = kLanes<T>, kSums = Work::kSums, kWrites = Work::kWrites;
  using Sums = std::array<V, kSums>;

  explicit Walker(const Problem& p)
      : p_(p),
        input_(static_cast<const T*>(p.input)),
        other_(static_cast<const Work::Other*>(p.other)),
        result_(static_cast<Work::Result*>(p.result)) {}

  // `layers` and `sums` have an entry for each vector of channels.
  [[gnu::flatten, gnu::noinline]] void walk_pixels(int image, int part, Share<int> pixels,
                                                   const Channel* layers, Sums* sums) const {
    const int channels = p_.channels;
    const int64_t start = int64_t(image) * channels * p_.plane;
    int64_t pixel = pixels.begin;
    for (; pixel + kRun <= pixels.end; pixel += kRun) {
      for_each_vector<T>(channels, [&](int c, auto lanes) __attribute__((always_inline)) {
        const int64_t offset = start + pixel * channels + c;
        prefetch(offset + int64_t(kRun) * channels, channels);
        take<kRun>(offset, channels, lanes, layers[c / L], sums[c / L]);
      });
    }
    for (; pixel < pixels.end; ++pixel) {
      for (int c = 0; c < channels; c += L) {
        const int lanes = std::min(L, channels - c);
        take<1>(start + pixel * channels + c, 0, lanes, layers[c / L], sums[c / L]);
      }
    }
    for (int s = 0; s < std::min(kSums, p_.sum_count); ++s) {
      for (int c = 0; c < channels; c += L) {
        store(p_.template sums_at<Scalar>(image, part, s) + c, sums[c / L][s], channels - c);
      }
    }
  }

  [[gnu::flatten, gnu::noinline]] void walk_planes(int image, int first, int count, int part,
                                                   Share<int> pixels, const Channel* layers) const {
    for (int c = 0; c < count; ++c) {
      const auto* const lanes = reinterpret_cast<const Scalar*>(&layers[c / L]);
      const auto field = [&](int f) { return lanes[f * L + c % L]; };
      walk_plane(image, first + c, part, pixels, in_every_lane<Channel, V>(field));
    }
  }

  INLINE void walk_plane(int image, int c, int part, Share<int> pixels, Channel channel) const {
    Sums sums{};
    int64_t offset = (int64_t(image) * p_.channels + c) * p_.plane + pixels.begin;
    const int64_t end = offset + pixels.size();
    for (; offset + kRun * L <= end; offset += kRun * L) {
      prefetch(offset + kLookAhead, L);
      take<kRun>(offset, L, L, channel, sums);
    }
    for (; offset < end; offset += L) {
      take<1>(offset, 0, std::min<int64_t>(L, end - offset), channel, sums);
    }
    UNROLL for (int s = 0; s < kSums; ++s) {
      if (s < p_.sum_count) p_.template sums_at<Scalar>(image, part, s)[c] = lane_sum(sums[s]);
    }
  }

 private:
  // Vectors that are taken together, so that the choice of activation is made once for them.
  static constexpr int kRun = 4;
  static constexpr int kLookAhead = 1024;  // elements, along a plane

  // The hardware's own prefetching stops at each page, and is slow to follow hops between pixels.
  INLINE void prefetch(int64_t offset, int64_t step) const {
    UNROLL for (int i = 0; i < kRun; ++i) {
      __builtin_prefetch(input_ + offset + i * step);
      if (Work::kReadsOther && other_) __builtin_prefetch(other_ + offset + i * step);
      if (kWrites && result_) __builtin_prefetch(result_ + offset + i * step, 1);
    }
  }

  template <int kCount>
  INLINE void take(int64_t offset, int64_t step, int lanes, const Channel& channel,
                   Sums& sums) const {
    V x[kCount], other[kCount], results[kWrites + kSums][kCount];
    UNROLL for (int i = 0; i < kCount; ++i) {
      x[i] = load(input_ + offset + i * step, lanes);
      other[i] = Work::kReadsOther && other_ ? load(other_ + offset + i * step, lanes) : V{};
    }
    Work::process(p_, {channel}, x, other, results);
    UNROLL for (int s = 0; s < kSums; ++s) {
      V total = results[kWrites + s][0];
      UNROLL for (int i = 1; i < kCount; ++i) total += results[kWrites + s][i];
      sums[s] += lanes == L ? total : select_by_bits((1u << lanes) - 1, total, V{});
    }
    if (!kWrites || !result_) return;
    UNROLL for (int i = 0; i < kCount; ++i) {
      store(result_ + offset + i * step, results[0][i], lanes);
    }
  }

  const Problem& p_;
  // Copies, since a store could alias the problem and have them read again.
  const T* const input_;
  const Work::Other* const other_;
  Work::Result* const result_;
};

template <typename Work, typename Problem>
void run(const Problem& p, const Device&) {
  using Own = Walker<Work, Problem>;
  constexpr int L = Own::L;
  const Tiling t = p.tiling;
  const double work = 4.0 * p.batch * p.channels * p.plane;
  parallel_for(int64_t(p.batch) * t.groups * t.parts, work, [&](int64_t begin, int64_t end) {
    const Work reader(p);
    const Own walker(p);
    std::vector<typename Own::Channel> layers(ceil_div(t.width, L));
    std::vector<typename Own::Sums> sums;
    for (int64_t task = begin; task < end; ++task) {
      const int image = task / t.parts / t.groups, part = task % t.parts;
      const int first = task / t.parts % t.groups * t.width;
      const int count = std::min(t.width, p.channels - first);
      if (task == begin || part == 0) {
        for (int c = 0; c < count; c += L) layers[c / L] = reader.read_channel(p, image, first + c);
      }
      const Share<int> pixels(p.plane, t.parts, part);
      if (p.channels_last) {
        sums.assign(layers.size(), {});
        walker.walk_pixels(image, part, pixels, layers.data(), sums.data());
      } else {
        walker.walk_planes(image, first, count, part, pixels, layers.data());
      }
    }
  });
}

}  // namespace torch_ext::passes
