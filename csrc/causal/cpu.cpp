// The definition's loops, with channels in the vector lanes.
#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"

#include "causal/definition.h"

namespace torch_ext::causal {
namespace {

template <typename Scalar>
struct Lanes {
  using Value = Vec<Scalar>;

  int first, count;

  Value read(const View& view, int64_t offset, int64_t stride) const {
    Value values{};
    dispatch_dtype(view.dtype, [&]<typename T>(T) {
      const T* const address = static_cast<const T*>(view.data) + offset;
      if constexpr (std::is_same_v<Acc<T>, Scalar>) {
        values = load(address, count, stride);
      } else {
        for (int i = 0; i < count; ++i) values[i] = load_one(address + i * stride);
      }
    });
    return values;
  }

  void write(const View& view, int64_t offset, int64_t stride, Value values) const {
    dispatch_dtype(view.dtype, [&]<typename T>(T) {
      T* const address = static_cast<T*>(view.data) + offset;
      if constexpr (std::is_same_v<Acc<T>, Scalar>) {
        store(address, values, count, stride);
      } else {
        for (int i = 0; i < count; ++i) store(address + i * stride, Vec<T>{Acc<T>(values[i])}, 1);
      }
    });
  }
};

// A task is a few tokens of the channels that share a line of the cache.
template <typename Scalar, typename Body>
void walk(const Box& box, const Body& body) {
  constexpr int kChannels = 32, kTokens = 32, kWork = 8;
  const int64_t groups = ceil_div(box.channels, kChannels), runs = ceil_div(box.length, kTokens);
  parallel_for(box.batch * groups * runs, kWork * box.volume(), [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int group = box.is_channels_last ? task % groups : task / runs % groups;
      const int run = box.is_channels_last ? task / groups % runs : task % runs;
      const int last = std::min((group + 1) * kChannels, box.channels);
      for (int c = group * kChannels; c < last; c += kLanes<Scalar>) {
        const Place<Lanes<Scalar>> at{task / (groups * runs),
                                      {c, std::min(last - c, kLanes<Scalar>)}};
        for (int i = run * kTokens; i < std::min((run + 1) * kTokens, box.length); ++i) body(at, i);
      }
    }
  });
}

}  // namespace

template <typename Body>
void for_each(const Box& box, const Body& body, const Device&) {
  if (box.volume()) box.is_double ? walk<double>(box, body) : walk<float>(box, body);
}

void run(const Problem& p, const Device& device) {
  run_general(p, device);
  if (p.grad_states) for_each(box_of(p, p.width - 1), StateGradient{p}, device);
}

}  // namespace torch_ext::causal
