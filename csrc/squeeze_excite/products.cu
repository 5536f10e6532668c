// The small products between the passes.
//
// A cluster takes kImages images, which share each weight that it loads, and its blocks share out a
// product's outputs. A block stages the images' vectors in shared memory. A warp takes a tile of
// outputs, with eight lanes along the depth, and warps that have no tile split the depth further.
// A second kernel sums over the images for the parameters' gradients.
#include <bit>

#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"
#include "common/host/switches.h"

#include "squeeze_excite/arithmetic.h"

namespace torch_ext::squeeze_excite {
namespace {

constexpr int kThreads = 512, kWarps = kThreads / kWarp, kImages = 8;
constexpr int kDepthLanes = kImages, kOwnOutputs = 2, kTile = kWarp / kDepthLanes * kOwnOutputs;
constexpr int kMostTiles = 32;  // at once, in a block

// Without clusters, each of a call's two products is a launch.
struct Schedule {
  int blocks;  // for kImages images
  bool runs_first, runs_second;
};

template <typename Scalar>
struct Staging {
  static constexpr int kRun = 16 / sizeof(Scalar), kDepth = sizeof(Scalar) == 4 ? 1280 : 512;

  Pack<Scalar, kRun> vectors[kImages / kRun][kDepth];
  Scalar sums[kMostTiles][kImages][kTile];  // for each tile and split
};

// Adds up across the depth lanes. Each is left with one image's sums, at the front.
template <int kImagesLeft = kImages, typename Scalar>
DEVICE void fold_lanes(Scalar (&sums)[kImages][kOwnOutputs]) {
  constexpr int kHalf = kImagesLeft / 2;
  const bool is_upper = threadIdx.x & kHalf;
  UNROLL for (int i = 0; i < kHalf; ++i) {
    UNROLL for (int o = 0; o < kOwnOutputs; ++o) {
      const Scalar lower = sums[i][o], upper = sums[kHalf + i][o];
      sums[i][o] =
          (is_upper ? upper : lower) + __shfl_xor_sync(kAllLanes, is_upper ? lower : upper, kHalf);
    }
  }
  if constexpr (kHalf > 1) fold_lanes<kHalf>(sums);
}

template <typename T>
class Block {
 public:
  using Scalar = Acc<T>;
  using Values = Scalar[kImages];

  DEVICE Block(const Problem& p, int blocks, Staging<Scalar>& staging)
      : p_(p), staging_(staging), blocks_(blocks), first_image_(blockIdx.x / blocks * kImages) {}

  // Beyond the batch, its last image stands in.
  DEVICE int image(int i) const { return min(first_image_ + i, p_.batch - 1); }

  DEVICE void add_parts(int sum, int channel, Values& totals) const {
#pragma unroll 4
    for (int part = 0; part < p_.tiling.parts; ++part) {
      UNROLL for (int i = 0; i < kImages; ++i) {
        totals[i] += p_.sums_at<Scalar>(image(i), part, sum)[channel];
      }
    }
  }

  // Calls `use(image, output, sum)` with each sum over k of weight(output, k) * vector(image)[k].
  // `read(k, values, keeps)` gives element k of the vectors, and one of its calls `keeps` it.
  template <typename Read, typename Use>
  DEVICE void product(View weight, bool transposes, int outputs, int depth, Read read, Use use) {
    if (transposes) weight = {weight.data, weight.dtype, weight.c, weight.n};
    const Share<int> own(ceil_div(outputs, kTile), blocks_, blockIdx.x % blocks_);
    for (int first_tile = own.begin; first_tile < own.end; first_tile += kMostTiles) {
      const int tiles = min(kMostTiles, own.end - first_tile), splits = max(kWarps / tiles, 1);
      for (int start = 0; start < depth; start += Staging<Scalar>::kDepth) {
        const int length = min(Staging<Scalar>::kDepth, depth - start);
        stage(length, [&](int k, Values& values) { read(start + k, values, first_tile == 0); });
        for (int slot = warp_index(); slot < tiles * splits; slot += kWarps) {
          const Piece piece{
              (first_tile + slot % tiles) * kTile, outputs, start, length, slot / tiles, splits};
          weight.dtype == DType::float32 ? multiply<Scalar>(weight, piece, slot)
                                         : multiply<T>(weight, piece, slot);
        }
      }
      __syncthreads();
      const int images = min(kImages, p_.batch - first_image_), width = tiles * kTile;
      for (int entry = threadIdx.x; entry < images * width; entry += kThreads) {
        const int i = small_quotient(entry, width), place = entry - i * width;
        Scalar sum = 0;
        for (int slot = place / kTile; slot < tiles * splits; slot += tiles) {
          sum += staging_.sums[slot][i][place % kTile];
        }
        const int output = first_tile * kTile + place;
        if (output < outputs) use(first_image_ + i, output, sum);
      }
    }
  }

 private:
  static constexpr int kRun = Staging<Scalar>::kRun;

  // A warp's: one split of a tile's product with what is staged.
  struct Piece {
    int first_output, outputs, start, length, split, splits;
  };

  template <typename Read>
  DEVICE void stage(int length, Read read) {
    __syncthreads();
    for (int k = threadIdx.x; k < length; k += kThreads) {
      Values values = {};
      read(k, values);
      UNROLL for (int i = 0; i < kImages; i += kRun) {
        staging_.vectors[i / kRun][k] = Pack<Scalar, kRun>::from(values + i);
      }
    }
    __syncthreads();
  }

  template <typename Weight>
  DEVICE void multiply(const View& weight, const Piece& piece, int slot) {
    struct Weights {
      Weight of[kOwnOutputs];
    };
    const int lane = threadIdx.x % kDepthLanes,
              place = threadIdx.x % kWarp / kDepthLanes * kOwnOutputs;
    const Weight* rows[kOwnOutputs];
    UNROLL for (int o = 0; o < kOwnOutputs; ++o) {
      rows[o] =
          weight.at<Weight>(min(piece.first_output + place + o, piece.outputs - 1), piece.start);
    }
    Scalar sums[kImages][kOwnOutputs] = {};
    const int step = piece.splits * kDepthLanes;
    int k = piece.split * kDepthLanes + lane;
    in_batches<8>(
        k, piece.length, step,
        [&](int column) { return Weights{rows[0][column * weight.c], rows[1][column * weight.c]}; },
        [&](const Weights& weights) {
          if (k >= piece.length) return;
          Values values;
          UNROLL for (int i = 0; i < kImages; i += kRun) {
            Pack<Scalar, kRun>::load(&staging_.vectors[i / kRun][k]).to(values + i);
          }
          UNROLL for (int i = 0; i < kImages; ++i) {
            UNROLL for (int o = 0; o < kOwnOutputs; ++o) sums[i][o] +=
                widen(weights.of[o]) * values[i];
          }
          k += step;
        });
    fold_lanes(sums);
    UNROLL for (int o = 0; o < kOwnOutputs; ++o) {
      Scalar& total = staging_.sums[slot][lane][place + o];
      total = piece.start ? total + sums[0][o] : sums[0][o];
    }
  }

  const Problem& p_;
  Staging<Scalar>& staging_;
  const int blocks_, first_image_;
};

template <typename T>
__global__ void __launch_bounds__(kThreads, sizeof(T) < 8 ? 2 : 1)
    excite(const __grid_constant__ Problem p, const Schedule schedule) {
  using Scalar = Acc<T>;
  __shared__ Staging<Scalar> staging;
  Block<T> block(p, schedule.blocks, staging);
  const auto saved = [&](int image) { return p.vectors<Scalar>(p.saved, image); };
  await_previous_kernel();
  if (schedule.runs_first) {
    block.product(
        p.reduce_weight, false, p.hidden, p.channels,
        [&](int channel, auto& means, bool keeps) {
          block.add_parts(0, channel, means);
          UNROLL for (int i = 0; i < kImages; ++i) {
            means[i] *= Scalar(1) / p.plane;
            if (keeps) saved(block.image(i)).means[channel] = means[i];
          }
        },
        [&](int image, int unit, Scalar sum) {
          Scalar value[] = {sum + load_parameter<T>(p.reduce_bias, unit * p.reduce_bias.n)};
          saved(image).hidden[unit] = value[0];
          activate<Scalar>(p.hidden_activation, value);
          saved(image).activated[unit] = value[0];
        });
  }
  if (!schedule.runs_second) return;
  if (schedule.runs_first) sync_cluster(schedule.blocks);
  block.product(
      p.expand_weight, false, p.channels, p.hidden,
      [&](int unit, auto& values, bool) {
        UNROLL for (int i = 0; i < kImages; ++i) values[i] = saved(block.image(i)).activated[unit];
      },
      [&](int image, int channel, Scalar sum) {
        const Scalar bias = load_parameter<T>(p.expand_bias, channel * p.expand_bias.n);
        saved(image).logits[channel] = sum + bias;
        if (!p.gates) return;
        static_cast<T*>(p.gates)[int64_t(image) * p.channels + channel] =
            narrow<T>(gate_of<Scalar>(p, sum + bias));
      });
}

// Leaves each image's share of the norm's two sums in the place of its first part's.
template <typename T>
__global__ void __launch_bounds__(kThreads, sizeof(T) < 8 ? 2 : 1)
    excite_backward(const __grid_constant__ Problem p, const Schedule schedule) {
  using Scalar = Acc<T>;
  __shared__ Staging<Scalar> staging;
  Block<T> block(p, schedule.blocks, staging);
  const auto saved = [&](int image) { return p.vectors<Scalar>(p.saved, image); };
  const auto gradients = [&](int image) { return p.vectors<Scalar>(p.gradients, image); };
  await_previous_kernel();
  if (schedule.runs_first) {
    block.product(
        p.expand_weight, true, p.hidden, p.channels,
        [&](int channel, auto& values, bool keeps) {
          Scalar logits[kImages];
          UNROLL for (int i = 0; i < kImages; ++i) logits[i] =
              saved(block.image(i)).logits[channel];
          block.add_parts(kGTimesA, channel, values);
          UNROLL for (int i = 0; i < kImages; ++i) {
            values[i] *= gate_slope<Scalar>(p, logits[i]);
            if (keeps) gradients(block.image(i)).logits[channel] = values[i];
          }
        },
        [&](int image, int unit, Scalar sum) {
          Scalar input[] = {saved(image).hidden[unit]}, gradient[] = {sum};
          activate_backward<Scalar>(p.hidden_activation, input, gradient);
          gradients(image).hidden[unit] = gradient[0];
        });
  }
  if (!schedule.runs_second) return;
  if (schedule.runs_first) sync_cluster(schedule.blocks);
  block.product(
      p.reduce_weight, true, p.channels, p.hidden,
      [&](int unit, auto& values, bool) {
        UNROLL for (int i = 0; i < kImages; ++i) values[i] = gradients(block.image(i)).hidden[unit];
      },
      [&](int image, int index, Scalar sum) {
        Channel<Scalar> channel{};
        channel.grad_mean = gradients(image).means[index] = sum / p.plane;
        if (!p.norms.before) return;
        const Scalar logit = saved(image).logits[index];
        Scalar totals[kBackwardSums] = {};
        for (int part = 0; part < p.tiling.parts; ++part) {
          UNROLL for (int s = kGTimesS; s < kBackwardSums; ++s) {
            totals[s] += p.sums_at<Scalar>(image, part, s)[index];
          }
        }
        channel.gate = gate_of<Scalar>(p, logit);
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
#pragma unroll 8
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
  constexpr int kWeightsInBlock = 2048;
  const auto wanted = ceil_div(uint64_t(p.channels) * p.hidden, kWeightsInBlock);
  const int blocks = std::min<uint64_t>(std::bit_floor(wanted), kLargestCluster);
  const bool is_cluster =
      blocks <= device.limits.largest_cluster && !is_on(Switch::no_cooperative_launch);
  const Grid grid{int64_t(ceil_div(p.batch, kImages)) * blocks, kThreads, 0, true,
                  is_cluster ? blocks : 1};
  dispatch_dtype(p.dtype, [&]<typename T>(T) {
    const auto start = p.backward ? launch<excite_backward<T>, Problem, Schedule>
                                  : launch<excite<T>, Problem, Schedule>;
    start(device, grid, p, {blocks, true, is_cluster});
    if (!is_cluster) start(device, grid, p, {blocks, false, true});
    if (!p.backward) return;
    const int64_t columns = ceil_div(std::max(p.channels, p.hidden), kWarp);
    const Grid sums{columns * (ceil_div(p.hidden, kUnits) + 1), kSumWarps * kWarp, 0, true};
    launch<sum_over_images<T>>(device, sums, p, int(columns));
  });
}

}  // namespace torch_ext::squeeze_excite
