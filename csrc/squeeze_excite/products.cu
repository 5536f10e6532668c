// The small products between the passes.
//
// A cluster takes a few images, which share each weight that it loads. Its threads are spread over
// a product's outputs, a few lanes to each, and meet at a barrier between products. A second kernel
// sums over the images for the parameters' gradients.
#include <bit>

#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"

#include "squeeze_excite/arithmetic.h"

namespace torch_ext::squeeze_excite {
namespace {

constexpr int kThreads = 512, kImages = 4;

template <typename T>
class Cluster {
 public:
  using Scalar = Acc<T>;

  DEVICE Cluster(const Problem& p, int blocks)
      : p_(p),
        blocks_(blocks),
        first_image_(blockIdx.x / blocks * kImages),
        images_(min(kImages, p.batch - first_image_)),
        thread_(blockIdx.x % blocks * kThreads + threadIdx.x),
        threads_(blocks * kThreads) {}

  template <typename Body>
  DEVICE void for_each_channel(Body body) const {
    for (int i = thread_; i < images_ * p_.channels; i += threads_) {
      body(first_image_ + i / p_.channels, i % p_.channels);
    }
  }

  DEVICE Scalar total(int image, int sum, int channel) const {
    Scalar total = 0;
    in_batches<4>(
        0, p_.tiling.parts, 1,
        [&](int part) { return p_.sums_at<Scalar>(image, part, sum)[channel]; },
        [&](Scalar one) { total += one; });
    return total;
  }

  // Calls `use(image, output, sum)` with each sum over k of weight(output, k) * vector(image)[k].
  // The vectors are what the cluster has just written.
  template <typename VectorOf, typename Use>
  DEVICE void product(const View& weight, bool transposes, int outputs, int depth,
                      VectorOf vector_of, Use use) const {
    constexpr int kBatch = 8;
    const int64_t output_stride = transposes ? weight.c : weight.n,
                  depth_stride = transposes ? weight.n : weight.c;
    int lanes = kWarp;
    while (lanes > kImages && (int64_t(lanes) * outputs > threads_ || lanes > depth)) lanes /= 2;
    const int lane = thread_ % lanes;
    const Scalar* vectors[kImages];
    UNROLL for (int i = 0; i < kImages; ++i) {
      vectors[i] = vector_of(first_image_ + min(i, images_ - 1));
    }
    sync_cluster(blocks_);

    for (int first = 0; first < outputs; first += threads_ / lanes) {
      const int output = first + thread_ / lanes;
      Scalar sums[kImages] = {};
      for (int start = lane; start < (output < outputs ? depth : 0); start += kBatch * lanes) {
        RawParameter<T> weights[kBatch];
        Scalar values[kBatch][kImages];
        UNROLL for (int b = 0; b < kBatch; ++b) {
          const int k = start + b * lanes;
          weights[b].load(weight, output * output_stride + k * depth_stride, k < depth);
          UNROLL for (int i = 0; i < kImages; ++i) values[b][i] = k < depth ? vectors[i][k] : 0;
        }
        UNROLL for (int b = 0; b < kBatch; ++b) {
          UNROLL for (int i = 0; i < kImages; ++i) sums[i] +=
              weights[b].value(weight) * values[b][i];
        }
      }
      Scalar own = 0;
      UNROLL for (int i = 0; i < kImages; ++i) {
        const Scalar sum = warp_sum(sums[i], 1, lanes);
        if (lane == i) own = sum;
      }
      if (output < outputs && lane < images_) use(first_image_ + lane, output, own);
    }
  }

 private:
  const Problem& p_;
  const int blocks_, first_image_, images_, thread_, threads_;
};

template <typename T>
__global__ void __launch_bounds__(kThreads) excite(const __grid_constant__ Problem p, int blocks) {
  using Scalar = Acc<T>;
  const Cluster<T> cluster(p, blocks);
  const auto saved = [&](int image) { return p.vectors<Scalar>(p.saved, image); };
  await_previous_kernel();
  cluster.for_each_channel([&](int image, int channel) {
    saved(image).means[channel] = cluster.total(image, 0, channel) / p.plane;
  });
  cluster.product(
      p.reduce_weight, false, p.hidden, p.channels, [&](int image) { return saved(image).means; },
      [&](int image, int unit, Scalar sum) {
        Scalar value[] = {sum + load_parameter<T>(p.reduce_bias, unit * p.reduce_bias.n)};
        saved(image).hidden[unit] = value[0];
        activate<Scalar>(p.hidden_activation, value);
        saved(image).activated[unit] = value[0];
      });
  cluster.product(
      p.expand_weight, false, p.channels, p.hidden,
      [&](int image) { return saved(image).activated; },
      [&](int image, int channel, Scalar sum) {
        const Scalar bias = load_parameter<T>(p.expand_bias, channel * p.expand_bias.n);
        saved(image).logits[channel] = sum + bias;
      });
}

// Leaves each image's share of the norm's two sums in the place of its first part's.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    excite_backward(const __grid_constant__ Problem p, int blocks) {
  using Scalar = Acc<T>;
  const Cluster<T> cluster(p, blocks);
  const auto saved = [&](int image) { return p.vectors<Scalar>(p.saved, image); };
  const auto gradients = [&](int image) { return p.vectors<Scalar>(p.gradients, image); };
  await_previous_kernel();
  cluster.for_each_channel([&](int image, int channel) {
    const Scalar slope = gate_slope<Scalar>(p, saved(image).logits[channel]);
    gradients(image).logits[channel] = cluster.total(image, kGTimesA, channel) * slope;
  });
  cluster.product(
      p.expand_weight, true, p.hidden, p.channels,
      [&](int image) { return gradients(image).logits; },
      [&](int image, int unit, Scalar sum) {
        Scalar input[] = {saved(image).hidden[unit]}, gradient[] = {sum};
        activate_backward<Scalar>(p.hidden_activation, input, gradient);
        gradients(image).hidden[unit] = gradient[0];
      });
  cluster.product(
      p.reduce_weight, true, p.channels, p.hidden,
      [&](int image) { return gradients(image).hidden; },
      [&](int image, int index, Scalar sum) {
        Channel<Scalar> channel{};
        channel.grad_mean = gradients(image).means[index] = sum / p.plane;
        if (!p.norms.before) return;
        Scalar totals[kBackwardSums] = {};
        for (int part = 0; part < p.tiling.parts; ++part) {
          UNROLL for (int s = kGTimesS; s < kBackwardSums; ++s) {
            totals[s] += p.sums_at<Scalar>(image, part, s)[index];
          }
        }
        channel.gate = gate_of<Scalar>(p, saved(image).logits[index]);
        p.sums_at<Scalar>(image, 0, kS)[index] = channel.norm_sum(totals[kGTimesS], totals[kS]);
        p.sums_at<Scalar>(image, 0, kSXc)[index] =
            channel.norm_sum(totals[kGTimesSXc], totals[kSXc]);
      });
}

constexpr int kUnits = 4, kSumWarps = 8, kTerms = 2 * kUnits;

// A block takes a warp's width of channels, and its warps share out the images. It sums for both
// weights of kUnits hidden units; or, in the grid's last row, for the biases and the norm.
template <typename T>
__global__ void __launch_bounds__(kSumWarps* kWarp)
    sum_over_images(const __grid_constant__ Problem p, int columns) {
  using Scalar = Acc<T>;
  __shared__ Scalar parked[kSumWarps][kTerms][kWarp];
  static_assert(kTerms == kSumWarps, "a warp finishes one term");
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int index = blockIdx.x % columns * kWarp + lane, first_unit = blockIdx.x / columns * kUnits;
  const int channel = min(index, p.channels - 1);
  const bool takes_weights = first_unit < p.hidden;
  await_previous_kernel();

  Scalar sums[kTerms] = {};
  const auto for_each_image = [&](auto body) {
#pragma unroll 4
    for (int image = warp; image < p.batch; image += kSumWarps) {
      body(image, p.vectors<Scalar>(p.saved, image), p.vectors<Scalar>(p.gradients, image));
    }
  };
  if (takes_weights) {
    for_each_image([&](int, Vectors<Scalar> saved, Vectors<Scalar> gradients) {
      UNROLL for (int u = 0; u < kUnits; ++u) {
        const int unit = min(first_unit + u, p.hidden - 1);
        sums[u] += gradients.hidden[unit] * saved.means[channel];
        sums[kUnits + u] += gradients.logits[channel] * saved.activated[unit];
      }
    });
  } else {
    for_each_image([&](int image, Vectors<Scalar>, Vectors<Scalar> gradients) {
      sums[0] += gradients.hidden[min(index, p.hidden - 1)], sums[1] += gradients.logits[channel];
      UNROLL for (int s = 0; s < 2; ++s) {
        sums[2 + s] += p.norms.before ? p.sums_at<Scalar>(image, 0, kS + s)[channel] : 0;
      }
    });
  }
  UNROLL for (int term = 0; term < kTerms; ++term) parked[warp][term][lane] = sums[term];
  __syncthreads();
  Scalar total = 0;
  UNROLL for (int w = 0; w < kSumWarps; ++w) total += parked[w][warp][lane];

  const auto write = [&](const View& view, int row, int rows, int column, int columns) {
    if (!view || row >= rows || column >= columns) return;
    store_parameter<T>(view, view.offset(row, column, 0, 0), total);
  };
  const int unit = first_unit + warp % kUnits;
  if (takes_weights) {
    warp < kUnits ? write(p.grad_reduce_weight, unit, p.hidden, index, p.channels)
                  : write(p.grad_expand_weight, index, p.channels, unit, p.hidden);
  } else if (warp < 2) {
    warp == 0 ? write(p.grad_reduce_bias, index, p.hidden, 0, 1)
              : write(p.grad_expand_bias, index, p.channels, 0, 1);
  } else if (warp < 4 && p.norms.before && index < p.channels) {
    p.norms.moments[(warp - 1) * int64_t(p.channels) + index] = total;
    if (warp == 2) p.norms.moments[index] = double(p.batch) * p.plane;
  }
}

}  // namespace

void run_products(const Problem& p, const Device& device) {
  constexpr int kWeightsInBlock = 4096;
  const auto wanted = ceil_div(uint64_t(p.channels) * p.hidden, kWeightsInBlock);
  const int blocks = std::min<uint64_t>(std::bit_floor(wanted), device.limits.largest_cluster);
  const Grid grid{int64_t(ceil_div(p.batch, kImages)) * blocks, kThreads, 0, true, blocks};
  dispatch_dtype(p.dtype, [&]<typename T>(T) {
    if (!p.backward) return launch<excite<T>>(device, grid, p, blocks);
    launch<excite_backward<T>>(device, grid, p, blocks);
    const int64_t columns = ceil_div(std::max(p.channels, p.hidden), kWarp);
    const Grid sums{columns * (ceil_div(p.hidden, kUnits) + 1), kSumWarps * kWarp, 0, true};
    launch<sum_over_images<T>>(device, sums, p, int(columns));
  });
}

}  // namespace torch_ext::squeeze_excite
