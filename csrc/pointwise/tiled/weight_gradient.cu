// The weight's gradient: a sum over all pixels, of which a block takes a share.
//
// A warp keeps to one slab of the input and kDepth channels of the output's gradient, and takes 32
// pixels a round. Each warp copies its own pixels of the input, and normalises them in registers.
// The block copies the gradient's rows, which its warps share; a thread finishes what it copied of
// those before the others see it.
#include "common/cuda/launch.cuh"
#include "common/cuda/pipeline.cuh"
#include "common/norm/finish.cuh"
#include "common/norm/prologue.cuh"
#include "pointwise/tiled/chunks.cuh"

namespace torch_ext::pointwise::tiled {
namespace {

// One thread's column of chunks in the gradient's rows. Beyond the last pixel they are zero.
template <typename T, int kDepth, Access kAccess>
class GradientColumn {
 public:
  DEVICE GradientColumn(const Problem& p, const GradientPlan& plan, int first_channel)
      : p_(p),
        plan_(plan),
        row_(pinned(int(threadIdx.x / kChunks))),
        channel_(pinned(int(threadIdx.x % kChunks * kChunk))),
        first_channel_(first_channel) {}

  DEVICE void fetch(const void* tensor, int first_pixel, char* rows) const {
    const int channels = p_.output.run, count = channels - first_channel_ - channel_;
    const T* const start = element_at<T>(tensor, first_channel_ + channel_);
    for_each_row(first_pixel, rows, [&](int pixel, char* chunk) {
      fetch_chunk<kAccess>(chunk, stepped(start, channels * sizeof(T), pixel),
                           pixel < p_.pixels.count ? count : 0);
    });
  }

  DEVICE void finish(const float* table, int first_pixel, char* rows) const {
    const NormFinish<T, kChunk> finish(table + channel_, kDepth);
    for_each_row(first_pixel, rows, [&](int pixel, char* chunk) {
      const Chunk<T> result =
          finish(Chunk<T>::load(chunk), Chunk<T>::load(chunk + plan_.output_bytes));
      if (pixel < p_.pixels.count) result.store(chunk);
    });
  }

 private:
  static constexpr int kChunks = std::bit_ceil(unsigned(kDepth / kChunk)),
                       kAtOnce = kThreads / kChunks;

  template <typename Body>
  DEVICE void for_each_row(int first_pixel, char* rows, Body body) const {
    if (kChunks * kChunk > kDepth && channel_ >= kDepth) return;
    UNROLL for (int row = 0; row < kWarps * kWarpPixels; row += kAtOnce) {
      if (row % kWarpPixels == 0 && row / kWarpPixels == plan_.groups) break;
      body(first_pixel + row_ + row, rows + (row_ + row) * pitch_of(kDepth) + 2 * channel_);
    }
  }

  const Problem& p_;
  const GradientPlan& plan_;
  const int row_, channel_, first_channel_;
};

// The norm before the convolution. Transposed, a lane has four channels of its slab.
template <typename T>
class SlabNorm {
 public:
  DEVICE SlabNorm(const Problem& p, int first_channel) {
    const int channel = first_channel + threadIdx.x % kWarp;
    Affine<float> own{};
    if (p.norms.before && channel < p.input.run) own = read_norm<T>(p.norms.before, channel);
    UNROLL for (int i = 0; i < 4; ++i) {
      const auto of = [&](float value) {
        return __shfl_sync(kAllLanes, value, 8 * i + lane_pixel());
      };
      norms_[i] = {of(own.mean), of(own.scale), of(own.bias)};
    }
  }

  DEVICE void apply(const Activation& activation, Fragments& x) const {
    with_known_kind(activation, [&]<Activation::Kind kKind>(const Activation& known) {
      UNROLL for (int i = 0; i < 4; ++i) {
        uint32_t (&words)[4] = x[i / 2][i % 2];
        float z[8];
        UNROLL for (int word = 0; word < 4; ++word) widen_pair<T>(words[word], z + 2 * word);
        UNROLL for (int e = 0; e < 8; ++e) z[e] = norms_[i % 2 * 2 + e / 2 % 2].normalize(z[e]);
        memcpy(words, activated<T, kKind>(known, z).items, sizeof words);
      }
    });
  }

 private:
  Affine<float> norms_[4];
};

template <typename T, int kDepth, Access kAccess>
__global__ void __maxnreg__(GradientPlan::registers(kDepth))
    correlate(const __grid_constant__ Problem p, const __grid_constant__ GradientPlan plan,
              const PartialWeights partials) {
  constexpr bool kIsStem = kAccess == Access::runs;
  constexpr int kGates = kWarps * kWarpBytes;
  const int warp = warp_index(), slab = warp % plan.slabs, group = warp / plan.slabs;
  const int tiles = plan.depth_tiles * plan.slab_tiles, split = blockIdx.x / tiles;
  const int first_input = (blockIdx.x % tiles / plan.depth_tiles * plan.slabs + slab) * kSlab;
  const int first_output = blockIdx.x % plan.depth_tiles * kDepth;
  const int block_pixels = plan.groups * kWarpPixels, jump = plan.splits * block_pixels;
  const int own_pixel = pinned(group * kWarpPixels + lane_pixel());
  const int own = pinned(warp * kWarpBytes + place_of(lane_pixel(), lane_chunk()));
  const Piece found = piece_of<kAccess>(p.input, first_input / kChunk + lane_chunk());
  const Piece piece{pinned(found.offset), pinned(found.count)};
  const GradientColumn<T, kDepth, kIsStem ? Access::chunks : kAccess> column(p, plan, first_output);
  float* const table = reinterpret_cast<float*>(shared_memory());
  char* const ring = shared_memory() + norm_bytes(kDepth);

  int next_pixel = split * block_pixels;
  const auto load = [&](char* stage) {
    int rows[kRows];
    find_rows<kAccess>(p, p.input, next_pixel + own_pixel, rows);
    fetch_rows<T, kAccess>(stage + own, p.input.data, rows, piece);
    if (!kIsStem && p.gate)
      fetch_gates<T, kAccess>(p, stage + own + kGates, next_pixel + own_pixel, piece);
    stage += plan.input_bytes;
    column.fetch(p.output.data, next_pixel, stage);
    if (p.norms.unfinished)
      column.fetch(p.norms.unfinished.input, next_pixel, stage + plan.output_bytes);
    next_pixel += jump;
  };

  Pipeline<GradientPlan::kStages> pipeline(ring, plan.stage_bytes,
                                           ceil_div(p.pixels.count - next_pixel, jump));
  await_previous_kernel();
  pipeline.start(load);
  const SlabNorm<T> norm(p, first_input);
  NormFinish<T, 1>::stage(p.norms.unfinished, p.output.run, first_output, kDepth, table);
  __syncthreads();
  const FragmentReader<true> reader(warp * kWarpBytes);
  const int own_rows =
      pinned(plan.input_bytes + group * kWarpPixels * pitch_of(kDepth) + own_row<kDepth>());
  SlabGradient<T, kDepth> gradient;

#pragma unroll 1
  for (int pixel = split * block_pixels; pixel < p.pixels.count; pixel += jump) {
    const char* const stage = pipeline.next(load, [&](char* fresh) {
      if (p.norms.unfinished) column.finish(table, pixel, fresh + plan.input_bytes);
    });
    Fragments x;
    reader.read(stage, x);
    if (!kIsStem && p.norms.before) norm.apply(p.norms.input_activation, x);
    if (!kIsStem && p.gate) reader.scale<T>(stage + kGates, x);
    UNROLL for (int tile = 0; tile < 2; ++tile) {
      gradient.add(x[tile], stage + own_rows + tile * kTilePixels * pitch_of(kDepth));
    }
  }

  admit_next_kernel();
  char* const parked = ring + slab * gradient.kParkedBytes;
#pragma unroll 1
  for (int other = 1; other < plan.groups; ++other) {
    __syncthreads();
    if (group == other) gradient.park(parked);
    __syncthreads();
    if (group == 0) gradient.add_parked(parked);
  }
  const int64_t first_row = int64_t(split) * partials.rows + first_input + lane_pixel();
  UNROLL for (int word = 0; word < 4 && group == 0; ++word) {
    gradient.write(word, partials.data + (first_row + 8 * word) * partials.columns + first_output);
  }
}

}  // namespace

void run_gradient(const Problem& p, const GradientPlan& plan, float* workspace,
                  const Device& device) {
  const PartialWeights partials = plan.partials(workspace);
  const Grid grid{int64_t(plan.slab_tiles) * plan.depth_tiles * plan.splits, kThreads,
                  plan.shared_bytes, true};
  dispatch_dtype<2, 2>(p.dtype, [&]<typename T>(T) {
    dispatch_sizes(p.access, plan.depth / kSlab, [&]<Access kAccess, int kSlabs>() {
      launch<correlate<T, kSlabs * kSlab, kAccess>>(device, grid, p, plan, partials);
    });
  });
  add_partial_weights(partials, p.grad_filter, device);
}

}  // namespace torch_ext::pointwise::tiled
