// The passes of a thin 1x1 convolution that read its narrow side.
//
// A warp keeps to one slab of the wide side, with its weights and its norm in registers, and takes
// tiles of 16 pixels in turn. Each thread copies its own wide packs ahead of time, and the block
// copies the narrow rows that its warps share. A narrow result is a sum over the slabs, which meet
// in shared memory one tile later.
#include "common/cuda/launch.cuh"
#include "common/cuda/pipeline.cuh"
#include "pointwise/thin/weights.cuh"

#include "common/norm/moments.h"
#include "common/norm/prologue.cuh"

namespace torch_ext::pointwise::thin {
namespace {

// The norm of a thread's channels, and its sums.
template <typename T, Pass kPass>
class WideSide {
 public:
  using Values = float[2][kChunk];

  DEVICE WideSide(const Problem& p, int first_channel) : p_(p) {
    const int channel = first_channel + threadIdx.x % kWarp;
    const bool finishes = kPass == Pass::narrow_gradient || kPass == Pass::wide_gradient;
    Coefficients<float> own{};
    if (kPass != Pass::widen && channel < p.wide) {
      own = read_coefficients<T>(p.norms.before, finishes ? p.norms.moments : nullptr, p.wide,
                                 channel);
    }
    // As in NormFinish.
    if (kPass == Pass::narrow_gradient) own.offset = fmaf(-own.mean, own.slope, own.offset);
    UNROLL for (int i = 0; i < kChunk; ++i) {
      const auto of = [&](float value) {
        return __shfl_sync(kAllLanes, value, threadIdx.x % 4 * kChunk + i);
      };
      norm_[i] = {{of(own.mean), of(own.scale), of(own.bias)}, of(own.slope), of(own.offset)};
    }
  }

  // From the wide packs that were read, and the product with the narrow side, to the packs that the
  // pass stores or multiplies. `pixels` of the tile exist.
  DEVICE void process(Chunk<T> (&packs)[2], Values& product, int pixels) {
    if constexpr (kPass == Pass::widen) {
      UNROLL for (int h = 0; h < 2; ++h) packs[h] = Chunk<T>::from(product[h]);
      add_outputs(packs, pixels);
    } else if constexpr (kPass == Pass::narrow_gradient) {
      if (!p_.norms.before) return;
      UNROLL for (int h = 0; h < 2; ++h) {
        float g[kChunk], y[kChunk];
        packs[h].to(g), Chunk<T>::from(product[h]).to(y);
        UNROLL for (int i = 0; i < kChunk; ++i) g[i] =
            fmaf(g[i], norm_[i].scale, fmaf(y[i], norm_[i].slope, norm_[i].offset));
        packs[h] = Chunk<T>::from(g);
      }
    } else {
      with_known_kind(p_.norms.input_activation, [&]<Activation::Kind kKind>(Activation known) {
        UNROLL for (int h = 0; h < 2; ++h) through_activation<kKind>(known, packs[h], product[h]);
      });
    }
  }

  DEVICE void write_sums(ShiftedSums<double>* slab, int channels) const {
    const int first = threadIdx.x % 4 * kChunk;
    UNROLL for (int i = 0; i < kChunk; ++i) {
      const float sum = warp_sum(sum_[i], 4), sum_sq = warp_sum(sum_sq_[i], 4);
      if (threadIdx.x % kWarp / 4 == i && first < channels) {
        slab[first + i] = {double(count_), pivot_[i], sum, sum_sq};
      }
    }
  }

 private:
  // The pivots are the warp's first pixel.
  DEVICE void add_outputs(const Chunk<T> (&packs)[2], int pixels) {
    Values y;
    packs[0].to(y[0]), packs[1].to(y[1]);
    if (count_ == 0) {
      UNROLL for (int i = 0; i < kChunk; ++i) {
        pivot_[i] = __shfl_sync(kAllLanes, y[0][i], threadIdx.x % 4);
      }
    }
    count_ += pixels;
    UNROLL for (int h = 0; h < 2; ++h) {
      if (8 * h + threadIdx.x % kWarp / 4 >= pixels) continue;
      UNROLL for (int i = 0; i < kChunk; ++i) {
        const float distance = y[h][i] - pivot_[i];
        sum_[i] += distance, sum_sq_[i] = fmaf(distance, distance, sum_sq_[i]);
      }
    }
  }

  // `g` is the gradient of the activation's result. Beyond the last pixel it is zero.
  template <Activation::Kind kKind>
  DEVICE void through_activation(const Activation& activation, Chunk<T>& pack, float (&g)[kChunk]) {
    float x[kChunk], z[kChunk];
    pack.to(x);
    UNROLL for (int i = 0; i < kChunk; ++i) z[i] = norm_[i].normalize(x[i]);
    activate_backward<float, kIsCoarse<T>>(activation, z, g);
    if constexpr (kPass == Pass::wide_gradient) {
      UNROLL for (int i = 0; i < kChunk; ++i) g[i] = norm_[i].input_gradient(g[i], x[i]);
      pack = Chunk<T>::from(g);
    } else {
      pack = activated<T, kKind>(activation, z);
    }
    if constexpr (kPass == Pass::sum_gradients) {
      UNROLL for (int i = 0; i < kChunk; ++i) {
        sum_[i] += g[i], sum_sq_[i] = fmaf(g[i], x[i] - norm_[i].mean, sum_sq_[i]);
      }
    }
  }

  const Problem& p_;
  Coefficients<float> norm_[kChunk];
  float pivot_[kChunk] = {}, sum_[kChunk] = {}, sum_sq_[kChunk] = {};
  int count_ = 0;
};

template <typename T, int kDepth, Pass kPass>
__global__ void __maxnreg__(registers_of(kPass, kDepth))
    convolve(const __grid_constant__ Problem p, const Tiling tiling) {
  constexpr Traits kTraits = traits_of(kPass);
  constexpr int kPitch = pitch_of(kDepth), kStages = stages_of(kDepth);
  constexpr int kShares = kDepth / 8 * kWarp;  // of a warp's tile, of four channels each
  const int warp = warp_index(), slab_index = warp % tiling.slabs, group = warp / tiling.slabs;
  const int g = threadIdx.x % kWarp / 4, first_channel = slab_index * kSlab;
  const int channel = first_channel + threadIdx.x % 4 * kChunk;
  const int block_pixels = tiling.groups * kTilePixels, jump = gridDim.x * block_pixels;
  const int first_pixel = blockIdx.x * block_pixels;
  const int rounds = ceil_div(p.pixels - first_pixel, jump);
  const int own_pixel = group * kTilePixels + g;
  const bool adds = kPass == Pass::narrow_gradient && p.addend;
  char* const scratch = shared_memory() + kStages * tiling.stage_bytes;

  int next_pixel = first_pixel;
  const auto load = [&](char* stage) {
    const int pixels = p.pixels - next_pixel;
    UNROLL for (int h = 0; h < 2 * kTraits.reads_wide; ++h) {
      const int row = own_pixel + 8 * h;
      copy_async<16>(
          stage + (h * blockDim.x + threadIdx.x) * 16,
          stepped(static_cast<const T*>(p.wide_source) + channel, 2 * p.wide, next_pixel + row),
          row < pixels && channel < p.wide);
    }
#pragma unroll 1
    for (int i = threadIdx.x; i < block_pixels * kDepth / kChunk; i += blockDim.x) {
      const int row = unsigned(i) / (kDepth / kChunk),
                column = unsigned(i) % (kDepth / kChunk) * kChunk;
      const auto copy = [&](const void* tensor, int place) {
        copy_async<16>(
            stage + place + row * kPitch + 2 * column,
            stepped(static_cast<const T*>(tensor) + column, 2 * p.narrow, next_pixel + row),
            row < pixels && column < p.narrow);
      };
      copy(p.narrow_source, tiling.wide_bytes);
      if (adds) copy(p.addend, tiling.wide_bytes + tiling.narrow_bytes);
    }
    next_pixel += jump;
  };

  // The group's warps share out the adding up of a tile's narrow result.
  const auto shares_of = [&](int round, int of_warp) {
    return reinterpret_cast<Pack<float, 4>*>(scratch) +
           (round % 2 * tiling.warps() + of_warp) * kShares;
  };
  const auto write_narrow = [&](int round) {
    const int pixel = first_pixel + round * jump + own_pixel;
#pragma unroll 1
    for (int piece = slab_index; piece < kDepth / 8; piece += tiling.slabs) {
      const Pack<float, 4>* share =
          shares_of(round, group * tiling.slabs) + piece * kWarp + threadIdx.x % kWarp;
      float sums[4] = {};
      UNROLL for (int s = 0; s < kMostWarps; ++s) {
        if (s >= tiling.slabs) break;
        const Pack<float, 4> one = share[s * kShares];
        UNROLL for (int i = 0; i < 4; ++i) sums[i] += one.items[i];
      }
      const int row = pixel + piece % 2 * 8, column = piece / 2 * 16 + threadIdx.x % 4 * 4;
      if (row < p.pixels && column < p.narrow) {
        Pack<T, 4>::from(sums).store(
            stepped(static_cast<T*>(p.target) + column, 2 * p.narrow, row));
      }
    }
  };

  Pipeline<kStages> pipeline(shared_memory(), tiling.stage_bytes, rounds);
  await_previous_kernel();
  pipeline.start(load);
  char* const table = scratch + first_channel * kPitch;
  SlabWeights<T, kDepth>::stage(p, first_channel, group, tiling.groups, table);
  WideSide<T, kPass> wide_side(p, first_channel);
  __syncthreads();
  const SlabWeights<T, kDepth> weights(table);
  SlabGradient<T, kDepth> gradient;

#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    const char* const stage = pipeline.next(load);
    const char* const narrow_rows = stage + tiling.wide_bytes + group * kTilePixels * kPitch;
    const int pixel = first_pixel + round * jump + group * kTilePixels;
    Chunk<T> packs[2];
    float product[2][kChunk];
    UNROLL for (int h = 0; h < 2 * kTraits.reads_wide; ++h) {
      packs[h] = Chunk<T>::load(stage + (h * blockDim.x + threadIdx.x) * 16);
    }
    weights.widen(narrow_rows, product);
    wide_side.process(packs, product, min(max(p.pixels - pixel, 0), kTilePixels));

    const bool leaves_unfinished = kPass == Pass::sum_gradients && !p.finishes;
    UNROLL for (int h = 0; h < 2 && (kTraits.writes_wide || leaves_unfinished); ++h) {
      const int row = pixel + 8 * h + g;
      if (row < p.pixels && channel < p.wide) {
        store_chunk(stepped(static_cast<T*>(p.target) + channel, 2 * p.wide, row),
                    kTraits.writes_wide ? packs[h] : Chunk<T>::from(product[h]));
      }
    }
    if (kTraits.sums_for_weight) {
      // What the norm makes of a missing pixel may be infinite, which a zero would not cancel.
      UNROLL for (int h = 0; h < 2 && p.pixels - pixel < kTilePixels; ++h) {
        if (pixel + 8 * h + g >= p.pixels) packs[h] = {};
      }
      uint32_t transposed[2][4];
      UNROLL for (int i = 0; i < 8; ++i) {
        transposed[i / 4][i % 4] = transpose_matrix(packs[i / 2 % 2].items[i / 4 * 2 + i % 2]);
      }
      gradient.add(transposed, narrow_rows + own_row<kDepth>());
    }
    if (kTraits.writes_narrow) {
      weights.narrow_into(packs, shares_of(round, warp));
      // The last warp has the least of the adding up to do.
      if (adds && slab_index == tiling.slabs - 1) {
        weights.add_rows(narrow_rows + tiling.narrow_bytes, shares_of(round, warp));
      }
      if (round > 0) write_narrow(round - 1);
    }
  }
  if (kTraits.writes_narrow) {
    __syncthreads();
    write_narrow(rounds - 1);
  }

  const int64_t entry = int64_t(blockIdx.x * tiling.groups + group) * p.wide + first_channel;
  if (kTraits.sums_for_norm) wide_side.write_sums(p.norms.partials + entry, p.wide - first_channel);
  UNROLL for (int word = 0; word < 4 && kTraits.sums_for_weight; ++word) {
    const int own = channel_of(word, g);
    if (first_channel + own < p.wide)
      gradient.write(word, p.partial_weights.data + (entry + own) * kDepth);
  }
}

template <Pass kPass>
void run_pass(const Problem& p, const Device& device) {
  static constexpr Traits kTraits = traits_of(kPass);
  const Tiling tiling = make_tiling(p, kPass, device.limits);
  const Grid grid{tiling.blocks, tiling.warps() * kWarp, tiling.shared_bytes, true};
  dispatch_dtype<2, 2>(p.dtype, [&]<typename T>(T) {
    constexpr int kDeepest = kPass == Pass::widen ? kMostWidened : kMostNarrow;
    dispatch_value<16, 32, kMostNarrow, kDeepest>(p.depth(), [&]<typename Depth>(Depth) {
      launch<convolve<T, Depth::value, kPass>>(device, grid, p, tiling);
    });
  });
  if (kTraits.sums_for_norm) {
    const double backward_count = p.backward ? p.pixels : 0;
    finish_moments({p.norms.partials, p.norms.moments, tiling.partials(), p.wide, backward_count},
                   device);
  }
  if (kTraits.sums_for_weight) add_partial_weights(p.partial_weights, p.grad_filter, device);
}

}  // namespace

void run(const Problem& p, const Device& device) {
  if (!p.backward) return (p.widens ? run_pass<Pass::widen> : run_narrowing_forward)(p, device);
  if (p.widens) return run_pass<Pass::narrow_gradient>(p, device);
  run_pass<Pass::sum_gradients>(p, device);
  if (p.finishes) run_pass<Pass::wide_gradient>(p, device);
}

}  // namespace torch_ext::pointwise::thin
