// The passes over the images on the CPU. A task takes one part of one image's pixels. Vectors lie
// along memory: across channels if those are last, and else along a plane.
#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"

#include "squeeze_excite/arithmetic.h"

namespace torch_ext::squeeze_excite {
namespace {

// Vectors that are taken together, so that the choice of activation is made once for them.
constexpr int kRun = 4;

// Without kIsNormed, the norm's arithmetic and its sums are compiled away.
template <typename T, Pass kPass, bool kIsNormed>
class Worker {
 public:
  using V = Vec<T>;
  using Scalar = Acc<T>;
  static constexpr int L = kLanes<T>, kSums = kIsNormed ? sums_of(kPass) : 1;
  using Sums = std::array<V, kSums>;

  explicit Worker(const Problem& p) : p_(p), layers_(ceil_div(p.channels, L)) {
    const double* const moments =
        kPass == Pass::gradient && p.norm_trains ? p.norms.moments : nullptr;
    for (int c = 0; kIsNormed && c < p.channels; ++c) {
      const auto one = read_coefficients<T>(p.norms.before, moments, p.channels, c);
      Channel<V>& layer = layers_[c / L];
      layer.mean[c % L] = one.mean, layer.scale[c % L] = one.scale, layer.bias[c % L] = one.bias;
      layer.slope[c % L] = one.slope, layer.offset[c % L] = one.offset;
    }
  }

  void run_task(int image, int part) {
    for (int c = 0; !is_summing(kPass) && c < p_.channels; c += L) {
      const V logits = load(p_.vectors<Scalar>(p_.saved, image).logits + c, p_.channels - c);
      layers_[c / L].gate = gate_of<Scalar>(p_, logits);
      if (kPass != Pass::gradient) continue;
      layers_[c / L].grad_mean =
          load(p_.vectors<Scalar>(p_.gradients, image).means + c, p_.channels - c);
    }
    const Share<int> pixels(p_.plane, p_.tiling.parts, part);
    const int64_t start = int64_t(image) * p_.channels * p_.plane;
    p_.channels_last ? walk_pixels(image, part, start, pixels)
                     : walk_planes(image, part, start, pixels);
  }

 private:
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
    for (int s = 0; is_summing(kPass) && s < kSums; ++s) {
      for (int c = 0; c < p_.channels; c += L) {
        store(p_.sums_at<Scalar>(image, part, s) + c, sums_[c / L][s], p_.channels - c);
      }
    }
  }

  void walk_planes(int image, int part, int64_t start, Share<int> pixels) {
    for (int c = 0; c < p_.channels; ++c) {
      const Channel<V>& layer = layers_[c / L];
      const auto own = [&](V lanes) { return splat<V>(lanes[c % L]); };
      const Channel<V> channel{{{own(layer.mean), own(layer.scale), own(layer.bias)},
                                own(layer.slope),
                                own(layer.offset)},
                               own(layer.gate),
                               own(layer.grad_mean)};
      Sums sums{};
      int64_t offset = start + int64_t(c) * p_.plane + pixels.begin;
      const int64_t end = offset + pixels.size();
      for (; offset + kRun * L <= end; offset += kRun * L) take<kRun>(offset, L, L, channel, sums);
      for_each_vector<T>(end - offset, [&](int i, auto lanes) __attribute__((always_inline)) {
        take<1>(offset + i, 0, lanes, channel, sums);
      });
      for (int s = 0; is_summing(kPass) && s < kSums; ++s) {
        p_.sums_at<Scalar>(image, part, s)[c] = lane_sum(sums[s]);
      }
    }
  }

  template <int kCount>
  INLINE void take(int64_t offset, int64_t step, int lanes, const Channel<V>& channel,
                   Sums& sums) const {
    const T* const input = static_cast<const T*>(p_.input) + offset;
    const T* const given = static_cast<const T*>(p_.other);
    V x[kCount], other[kCount], results[sums_of(kPass)][kCount];
    UNROLL for (int i = 0; i < kCount; ++i) {
      x[i] = load(input + i * step, lanes);
      other[i] = kPass != Pass::pool && given ? load(given + offset + i * step, lanes) : V{};
    }
    process<kPass, Scalar, false, kIsNormed>(p_, {channel}, x, other, results);
    if constexpr (is_summing(kPass)) {
      UNROLL for (int s = 0; s < kSums; ++s) {
        UNROLL for (int i = 1; i < kCount; ++i) results[s][0] += results[s][i];
        sums[s] +=
            lanes == L ? results[s][0] : select_by_bits((1u << lanes) - 1, results[s][0], V{});
      }
    } else {
      T* const result = static_cast<T*>(p_.result) + offset;
      UNROLL for (int i = 0; i < kCount; ++i) store(result + i * step, results[0][i], lanes);
    }
  }

  const Problem& p_;
  std::vector<Channel<V>> layers_;  // a vector of channels each
  std::vector<Sums> sums_;
};

}  // namespace

template <Pass kPass>
void run_pass(const Problem& p, const Device&) {
  const int parts = p.tiling.parts;
  const double work = 4.0 * p.batch * p.channels * p.plane;
  dispatch_dtype(p.dtype, [&]<typename T>(T) {
    parallel_for(int64_t(p.batch) * parts, work, [&](int64_t begin, int64_t end) {
      const auto work_with = [&](auto worker) {
        for (int64_t task = begin; task < end; ++task) worker.run_task(task / parts, task % parts);
      };
      p.norms.before ? work_with(Worker<T, kPass, true>(p)) : work_with(Worker<T, kPass, false>(p));
    });
  });
}

template void run_pass<Pass::pool>(const Problem&, const Device&);
template void run_pass<Pass::scale>(const Problem&, const Device&);
template void run_pass<Pass::sum_gradients>(const Problem&, const Device&);
template void run_pass<Pass::gradient>(const Problem&, const Device&);

}  // namespace torch_ext::squeeze_excite
