// The passes over the images, which common/passes walks. A channels-first group is one stretch of
// memory. If it fits in cache, one task makes both passes over it.
#include "common/passes/cpu.h"

#include "group_norm/arithmetic.h"

namespace torch_ext::group_norm {
namespace {

template <Pass kPass, typename T, bool kActivates>
struct CpuWork : Work<kPass, T, false> {
  using V = Vec<T>;
  using Scalar = Acc<T>;
  static constexpr int kFields = sizeof(Channel<V>) / sizeof(V);

  explicit CpuWork(const Problem&) {}

  // Where the compiler sees that there is no activation, it keeps the values in registers.
  template <typename... Arrays>
  INLINE static void process(const Problem& p, const Channel<V> (&channel)[1], Arrays&... arrays) {
    Problem seen = p;
    if (!kActivates) seen.activation = {};
    Work<kPass, T, false>::process(seen, channel, arrays...);
  }

  static Channel<V> read_group(const Problem& p, int image, int first) {
    const auto own =
        std::bit_cast<std::array<Scalar, kFields>>(CpuWork::one_channel(p, image, first));
    return passes::in_every_lane<Channel<V>, V>([&](int f) { return own[f]; });
  }

  // One read serves all the lanes of a group, but for their parameters and pivots.
  static Channel<V> read_channel(const Problem& p, int image, int first) {
    const int lanes = std::min(kLanes<T>, p.channels - first);
    const int shared = kPass == Pass::measure ? 1 : p.group_size;
    std::array<V, kFields> fields{};
    for (int lane = 0; lane < lanes; lane += shared - (first + lane) % shared) {
      const auto own = std::bit_cast<decltype(fields)>(read_group(p, image, first + lane));
      UNROLL for (int f = 0; f < kFields; ++f) {
        fields[f] = select_by_bits(~0u << lane, own[f], fields[f]);
      }
    }
    auto channel = std::bit_cast<Channel<V>>(fields);
    const auto read = [&](const View& view, V& values) {
      if (view) values = load_parameters<T>(view, first * view.n, lanes, view.n);
    };
    read(p.weight, channel.weight), read(p.bias, channel.bias);
    return channel;
  }

  // The problem is a copy, which no store can alias.
  [[gnu::flatten]] static void walk_group(const Problem p, int image, int group) {
    const passes::Walker<CpuWork, Problem> walker(p);
    const int first = group * p.group_size;
    Channel<V> channel = read_group(p, image, first);
    for (int part = 0; part < p.tiling.parts; ++part) {
      const Share<int> pixels(p.plane, p.tiling.parts, part);
      for (int c = first; c < first + p.group_size; ++c) {
        channel.weight = splat<V>(parameter_at<T>(p.weight, c, 1));
        channel.bias = splat<V>(parameter_at<T>(p.bias, c, 0));
        walker.walk_plane(image, c, part, pixels, channel);
      }
    }
  }
};

// For the statistics a group is as good as one long plane, which spares small planes their set-up.
Problem with_groups_as_planes(Problem p) {
  p.channels = p.groups, p.plane *= p.group_size, p.group_size = 1;
  p.tiling = make_tiling(p, p.dtype, {});
  return p;
}

// Such a plane's pivot can be an outlier that its channels share, as at a corner. Sums about that
// would cancel, so they are then taken again about the mean.
template <typename T>
void measure_plane(const Problem& p, int image, int index) {
  using Scalar = Acc<T>;
  constexpr int kMostDeviations = 3;
  const passes::Walker<CpuWork<Pass::measure, T, false>, Problem> walker(p);
  double mean = pivot_of<T>(p, image, index), variance = 0;
  for (int round = 0; round < 2; ++round) {
    const Scalar centre = mean;
    double sums[kSums] = {};
    for (int part = 0; part < p.tiling.parts; ++part) {
      const Share<int> pixels(p.plane, p.tiling.parts, part);
      walker.walk_plane(image, index, part, pixels, Channel<Vec<T>>{splat<Vec<T>>(centre)});
      for (int s = 0; s < kSums; ++s) sums[s] += p.sums_at<Scalar>(image, part, s)[index];
    }
    const double shift = sums[kFirst] / p.plane;
    mean = centre + shift, variance = at_least(sums[kSecond] / p.plane - shift * shift, 0.0);
    if (shift * shift <= kMostDeviations * kMostDeviations * variance) break;
  }
  write_statistics<Scalar>(p, int64_t(image) * p.groups + index, mean, variance);
}

template <typename T, bool kActivates>
void join(const Problem& p) {
  const Problem planes = with_groups_as_planes(p);
  const double work = 8.0 * p.batch * p.channels * p.plane;
  parallel_for(p.group_count(), work, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int image = index / p.groups, group = index % p.groups;
      if (p.backward) {
        CpuWork<Pass::sum_gradients, T, kActivates>::walk_group(p, image, group);
        finish_group<T>(p, index, passes::OneThread{});
        CpuWork<Pass::gradient, T, kActivates>::walk_group(p, image, group);
      } else {
        measure_plane<T>(planes, image, group);
        CpuWork<Pass::apply, T, kActivates>::walk_group(p, image, group);
      }
    }
  });
}

}  // namespace

void run_pass(Pass pass, const Problem& p, const Device& device) {
  dispatch_pass(pass, p.dtype, [&]<typename Own, typename T>(Own, T) {
    dispatch_value<false, true>(bool(p.activation), [&]<typename Activates>(Activates) {
      if (p.is_joined) return join<T, Activates::value>(p);
      constexpr bool kActivates = Activates::value && Own::value != Pass::measure;
      passes::run<CpuWork<Own::value, T, kActivates>>(p, device);
    });
  });
}

void finish_groups(const Problem& p, const Device&) {
  const double work = 32.0 * p.batch * p.channels * p.tiling.parts;
  dispatch_dtype(p.dtype, [&]<typename T>(T) {
    parallel_for(p.group_count(), work, [&](int64_t begin, int64_t end) {
      for (int64_t group = begin; group < end; ++group)
        finish_group<T>(p, group, passes::OneThread{});
    });
  });
}

}  // namespace torch_ext::group_norm
