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

template <typename Work, typename Problem>
class Worker {
 public:
  using T = Work::Input;
  using V = Vec<T>;
  using Scalar = Acc<T>;
  using Channel = Work::template Channel<V>;
  static constexpr int L = kLanes<T>, kSums = Work::kSums, kWrites = Work::kWrites;
  using Sums = std::array<V, kSums>;

  explicit Worker(const Problem& p) : p_(p), work_(p), layers_(ceil_div(p.channels, L)) {}

  void run_task(int image, int group, int part) {
    const int first = group * p_.tiling.width, end = std::min(first + p_.tiling.width, p_.channels);
    for (int c = first; c < end; c += L) layers_[c / L] = work_.read_channel(p_, image, c);
    const Share<int> pixels(p_.plane, p_.tiling.parts, part);
    const int64_t start = int64_t(image) * p_.channels * p_.plane;
    if (p_.channels_last) return walk_pixels(image, part, start, pixels);
    for (int c = first; c < end; ++c) walk_plane(image, c, part, start, pixels);
  }

 private:
  // Vectors that are taken together, so that the choice of activation is made once for them.
  static constexpr int kRun = 4;

  void walk_pixels(int image, int part, int64_t start, Share<int> pixels) {
    sums_.assign(layers_.size(), Sums{});
    const auto take_pixels = [&]<int kCount>(int64_t pixel) {
      for_each_vector<T>(p_.channels, [&](int c, auto lanes) __attribute__((always_inline)) {
        take<kCount>(start + pixel * p_.channels + c, p_.channels, lanes, layers_[c / L],
                     sums_[c / L]);
      });
    };
    int pixel = pixels.begin;
    for (; pixel + kRun <= pixels.end; pixel += kRun) take_pixels.template operator()<kRun>(pixel);
    for (; pixel < pixels.end; ++pixel) take_pixels.template operator()<1>(pixel);
    for (int s = 0; s < std::min(kSums, p_.sum_count); ++s) {
      for (int c = 0; c < p_.channels; c += L) {
        store(p_.template sums_at<Scalar>(image, part, s) + c, sums_[c / L][s], p_.channels - c);
      }
    }
  }

  void walk_plane(int image, int c, int part, int64_t start, Share<int> pixels) {
    auto fields = std::bit_cast<std::array<V, sizeof(Channel) / sizeof(V)>>(layers_[c / L]);
    for (V& field : fields) field = splat<V>(field[c % L]);
    const auto channel = std::bit_cast<Channel>(fields);
    Sums sums{};
    int64_t offset = start + int64_t(c) * p_.plane + pixels.begin;
    const int64_t end = offset + pixels.size();
    for (; offset + kRun * L <= end; offset += kRun * L) take<kRun>(offset, L, L, channel, sums);
    for_each_vector<T>(end - offset, [&](int i, auto lanes) __attribute__((always_inline)) {
      take<1>(offset + i, 0, lanes, channel, sums);
    });
    for (int s = 0; s < std::min(kSums, p_.sum_count); ++s) {
      p_.template sums_at<Scalar>(image, part, s)[c] = lane_sum(sums[s]);
    }
  }

  template <int kCount>
  INLINE void take(int64_t offset, int64_t step, int lanes, const Channel& channel,
                   Sums& sums) const {
    const T* const input = static_cast<const T*>(p_.input) + offset;
    const auto* const given = static_cast<const Work::Other*>(p_.other);
    V x[kCount], other[kCount], results[kWrites + kSums][kCount];
    UNROLL for (int i = 0; i < kCount; ++i) {
      x[i] = load(input + i * step, lanes);
      other[i] = Work::kReadsOther && given ? load(given + offset + i * step, lanes) : V{};
    }
    Work::process(p_, {channel}, x, other, results);
    UNROLL for (int s = 0; s < kSums; ++s) {
      V total = results[kWrites + s][0];
      UNROLL for (int i = 1; i < kCount; ++i) total += results[kWrites + s][i];
      sums[s] += lanes == L ? total : select_by_bits((1u << lanes) - 1, total, V{});
    }
    if (!kWrites || !p_.result) return;
    auto* const result = static_cast<Work::Result*>(p_.result) + offset;
    UNROLL for (int i = 0; i < kCount; ++i) store(result + i * step, results[0][i], lanes);
  }

  const Problem& p_;
  const Work work_;
  std::vector<Channel> layers_;  // a vector of channels each
  std::vector<Sums> sums_;
};

template <typename Work, typename Problem>
void run(const Problem& p, const Device&) {
  const int parts = p.tiling.parts, groups = p.tiling.groups;
  const double work = 4.0 * p.batch * p.channels * p.plane;
  parallel_for(int64_t(p.batch) * groups * parts, work, [&](int64_t begin, int64_t end) {
    Worker<Work, Problem> worker(p);
    for (int64_t task = begin; task < end; ++task) {
      worker.run_task(task / parts / groups, task / parts % groups, task % parts);
    }
  });
}

}  // namespace torch_ext::passes
