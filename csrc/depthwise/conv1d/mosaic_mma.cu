// Sequences whose channels are adjacent, on tensor cores, for the longer 16-bit filters.
//
// The batch is laid end to end as one sequence, with zeros between its members. A block takes tiles
// of that in turn, for 32 channels, and a warp has four of them. It reads each as a matrix whose
// eight columns are segments of the tile, and multiplies the filter, as a Toeplitz matrix, by that.
// The weight gradient is a product over the segments, whose diagonals are the taps.
#include "common/cuda/launch.cuh"
#include "common/cuda/pipeline.cuh"
#include "depthwise/conv1d/diagonals.cuh"
#include "depthwise/conv1d/tiling.h"
#include "depthwise/definition.cuh"
#include "depthwise/kernels.h"

namespace torch_ext::depthwise {
namespace {

// A block of a matrix is 8x8, and takes one register of each lane.
constexpr int kOwn = 4, kBlocks = kMosaicSegment / 8, kHaloBlocks = kMostLineTaps / 8;
static_assert(kMosaicThreads / kWarp * kOwn == kMosaicChannels);
constexpr int kSteps = kHaloBlocks / 2 + 1;  // of 16 sources, for 16 targets

DEVICE int lane_row() { return threadIdx.x % kWarp / 4; }
DEVICE int lane_pair() { return threadIdx.x % 4 * 2; }

// Calls `use(offset in the tile, image, position, is there)` for each of this thread's chunks.
template <int kPositions, typename Use>
DEVICE void for_each_chunk(const Problem& p, const Conv1dMosaicPlan& plan, int first, int length,
                           Use use) {
  constexpr int kChunks = kMosaicChannels / 8, kAtOnce = kMosaicThreads / kChunks;
  UNROLL for (int pass = 0; pass < kPositions; pass += kAtOnce) {
    const int row = pass + threadIdx.x / kChunks;
    if (row >= kPositions) break;
    const int image = plan.period.quotient(first + row + plan.period.value) - 1;
    const int position = first + row - image * plan.period.value;
    use(mosaic_offset(row) + threadIdx.x % kChunks * 16, image, position,
        unsigned(image) < p.batch && position < length);
  }
}

// Of a lane, block b has two adjacent positions of its segment, for each of the warp's channels.
template <int kCount>
DEVICE void load_blocks(const char* tile, uint32_t (&blocks)[kOwn][kCount]) {
  const char* const own = tile + mosaic_offset(lane_row() * kMosaicSegment + lane_pair());
  UNROLL for (int b = 0; b < kCount; ++b) {
    using Channels = Pack<uint32_t, kOwn / 2>;
    const Channels low = Channels::load(own + mosaic_offset(8 * b));
    const Channels high = Channels::load(own + mosaic_offset(8 * b + 1));
    UNROLL for (int c = 0; c < kOwn; ++c) {
      blocks[c][b] = __byte_perm(low.items[c / 2], high.items[c / 2], c % 2 ? 0x7632 : 0x5410);
    }
  }
}

// One channel's filter in shared memory, as what a lane needs of its Toeplitz matrix: every two
// adjacent taps, with zeros on both sides.
template <typename T>
class Toeplitz {
 public:
  // By a warp, whose lanes each bring a tap.
  DEVICE void build(float own_tap, float bias) {
    const auto tap_at = [&](unsigned tap) {
      const float value = __shfl_sync(kAllLanes, own_tap, tap);
      return tap < kWarp ? value : 0;
    };
    UNROLL for (int first = 0; first < kPairs; first += kWarp) {
      const int i = first + threadIdx.x % kWarp;
      const uint32_t pair = narrow_pair<T>(tap_at(i - 8), tap_at(i - 7));
      if (i < kPairs) pairs_[i] = pair;
    }
    if (threadIdx.x % kWarp == 0) bias_ = bias;
  }

  // Gives 16 targets of each segment, whose sources begin with these blocks.
  DEVICE void apply(const uint32_t* sources, float (&sums)[4]) const {
    const auto diagonal = [&](int d) {
      return d >= 0 && d <= kHaloBlocks ? pairs_[8 * (d + 1) + lane_pair() - lane_row()] : 0;
    };
    UNROLL for (float& sum : sums) sum = bias_;
    UNROLL for (int d = 0; d < 2 * kSteps; d += 2) {
      mma<T>(sums, {diagonal(d), diagonal(d - 1), diagonal(d + 1), diagonal(d)},
             {sources[d], sources[d + 1]}, sums);
    }
  }

 private:
  static constexpr int kPairs = kMostLineTaps + 16;
  uint32_t pairs_[kPairs];
  float bias_;
};

// The sums for one channel's parameter gradients.
template <typename T>
class Correlation {
 public:
  DEVICE void add_bias(const uint32_t* gradients) {
    UNROLL for (int b = 0; b < kBlocks; ++b) {
      float pair[2];
      widen_pair<T>(gradients[b], pair);
      bias_ += pair[0] + pair[1];
    }
  }

  DEVICE void add_taps(const uint32_t* gradients, const uint32_t* inputs) {
    uint32_t dy[kBlocks + kHaloBlocks + 1] = {};
    UNROLL for (int b = 0; b < kBlocks + kHaloBlocks; ++b) dy[b] = transpose_matrix(gradients[b]);
    UNROLL for (int b = 0; b < kBlocks; b += 2) {
      const uint32_t x[] = {transpose_matrix(inputs[b]), transpose_matrix(inputs[b + 1])};
      UNROLL for (int step = 0; step < kSteps; ++step) {
        const uint32_t* const own = dy + b + 2 * step;
        mma<T>(products_[step], {own[0], own[1], own[1], own[2]}, x, products_[step]);
      }
    }
  }

  DEVICE void write(int taps, float* parked, float* partial) const {
    write_diagonals<kMostLineTaps>(products_, 0, taps, bias_, parked, partial);
  }

 private:
  float products_[kSteps][4] = {}, bias_ = 0;
};

// For a warp's channels. Backward's filters are reversed.
template <typename T, bool kBackward>
DEVICE void build_matrices(const Problem& p, int first_channel, Toeplitz<T>* matrices) {
  static_assert(kMostLineTaps == kWarp && sizeof *matrices * kMosaicChannels == kMosaicFilterBytes);
  const int lane = threadIdx.x % kWarp, tap = kBackward ? p.w.filter - 1 - lane : lane;
  RawParameter<T> taps[kOwn], biases[kOwn];
  UNROLL for (int c = 0; c < kOwn; ++c) {
    const int channel = min(first_channel + c, p.channels - 1);
    taps[c].load(p.weight, p.weight.offset(channel, 0, 0, tap), lane < p.w.filter);
    biases[c].load(p.bias, channel * p.bias.n, !kBackward);
  }
  UNROLL for (int c = 0; c < kOwn; ++c) {
    matrices[c].build(taps[c].value(p.weight), rounded<T>(biases[c].value(p.bias)));
  }
}

template <typename T, bool kBackward>
__global__ void __launch_bounds__(kMosaicThreads, kMosaicBlocks)
    conv1d_mosaic(const __grid_constant__ Problem p,
                  const __grid_constant__ Conv1dMosaicPlan plan) {
  constexpr int kSources = kMosaicTile + kMostLineTaps, kInputs = mosaic_offset(kSources);
  const Slide w(p.w, kBackward);
  const int split = blockIdx.x / plan.channel_groups, warp = threadIdx.x / kWarp;
  const int first_channel = (blockIdx.x - split * plan.channel_groups) * kMosaicChannels;
  const int channel = first_channel + threadIdx.x % (kMosaicChannels / 8) * 8;  // of its chunks
  const Share<int> tiles(plan.tiles, plan.splits, split);

  Pipeline<mosaic_stages(kBackward)> ring(shared_memory() + kMosaicFilterBytes, plan.stage_bytes,
                                          tiles.size());
  int loaded = tiles.begin * kMosaicTile;
  const auto fetch = [&](const View& view, char* tile) {
    return [&, tile](int offset, int image, int position, bool is_there) {
      copy_async<16, true>(tile + offset, view.at<T>(image, channel, 0, position),
                           is_there && channel < p.channels);
    };
  };
  const auto load = [&](char* stage) {
    for_each_chunk<kSources>(p, plan, loaded - w.lead, w.sources, fetch(p.source(), stage));
    if (kBackward && p.grad_weight) {
      for_each_chunk<kMosaicTile>(p, plan, loaded, w.targets, fetch(p.input, stage + kInputs));
    }
    loaded += kMosaicTile;
  };
  await_previous_kernel();
  ring.start(load);

  Toeplitz<T>* const matrices = reinterpret_cast<Toeplitz<T>*>(shared_memory()) + warp * kOwn;
  build_matrices<T, kBackward>(p, first_channel + warp * kOwn, matrices);
  Correlation<T> correlations[kOwn];
  float probe = 0;

#pragma unroll 1
  for (int tile = tiles.begin; tile < tiles.end; ++tile) {
    char* const stage = const_cast<char*>(ring.next(load));
    char* const own = stage + warp * kOwn * sizeof(T);
    uint32_t sources[kOwn][kBlocks + kHaloBlocks];
    load_blocks(own, sources);
    if (kBackward && p.grad_bias) {
      UNROLL for (int c = 0; c < kOwn; ++c) correlations[c].add_bias(sources[c]);
    }
    if (kBackward && p.grad_weight) {
      uint32_t inputs[kOwn][kBlocks];
      load_blocks(own + kInputs, inputs);
      UNROLL for (int c = 0; c < kOwn; ++c) correlations[c].add_taps(sources[c], inputs[c]);
    }
    if (!p.target()) continue;

    // The results take the place of the sources, which no other warp reads.
    __syncwarp();
    UNROLL for (int b = 0; b < kBlocks; b += 2) {
      float results[4 * kOwn];
      UNROLL for (int c = 0; c < kOwn; ++c) {
        float sums[4];
        matrices[c].apply(sources[c] + b, sums);
        probe = fmaf(sums[0] + sums[1], 0, probe);
        UNROLL for (int i = 0; i < 4; ++i) results[i * kOwn + c] = sums[i];
      }
      if (!kBackward && p.activation) activate<float>(p.activation, results);
      char* const first = own + mosaic_offset(lane_pair() * kMosaicSegment + lane_row());
      UNROLL for (int i = 0; i < 4; ++i) {
        Pack<T, kOwn>::from(results + i * kOwn)
            .store(first + mosaic_offset(i % 2 * kMosaicSegment + 8 * (b + i / 2)));
      }
    }
    __syncthreads();
    const auto store = [&](int offset, int image, int position, bool is_there) {
      const auto chunk = Pack<T, 8>::load(stage + offset);
      if (is_there && channel < p.channels) {
        store_chunk(p.target().at<T>(image, channel, 0, position), chunk);
      }
    };
    for_each_chunk<kMosaicTile>(p, plan, tile * kMosaicTile, w.targets, store);
  }

  admit_next_kernel();
  const bool is_spoilt = __syncthreads_or(isnan(probe));
  float* const parked = reinterpret_cast<float*>(shared_memory()) + warp * kSteps * 4 * kWarp;
  UNROLL for (int c = 0; c < kOwn; ++c) {
    const int own = first_channel + warp * kOwn + c;
    if (!kBackward || !p.needs_parameter_gradients() || own >= p.channels) break;
    correlations[c].write(p.w.filter, parked, p.partial_sums<float>(split, own));
  }

  // Zero times infinity is NaN, so the matrix's zeros can spoil results whose windows are finite.
  if (!is_spoilt || channel >= p.channels) return;
  const auto mend = [&](int, int image, int position, bool is_there) {
#pragma unroll 1
    for (int c = 0; c < 8 * is_there; ++c) {
      mend_target<T, kBackward>(p, image, channel + c, 0, position);
    }
  };
#pragma unroll 1
  for (int tile = tiles.begin; tile < tiles.end; ++tile) {
    for_each_chunk<kMosaicTile>(p, plan, tile * kMosaicTile, w.targets, mend);
  }
}

}  // namespace

void run_conv1d_mosaic_mma(const Problem& p, const Plan& chosen, const Device& device) {
  const auto& plan = chosen.as<Conv1dMosaicPlan>();
  const Grid grid{plan.blocks, plan.threads, plan.shared_bytes, true};
  dispatch_dtype<2, 2>(p.dtype, [&]<typename T>(T) {
    if (p.backward) return launch<conv1d_mosaic<T, true>>(device, grid, p, plan);
    launch<conv1d_mosaic<T, false>>(device, grid, p, plan);
  });
}

}  // namespace torch_ext::depthwise
