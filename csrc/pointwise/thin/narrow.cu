// The forward of a convolution that narrows, which applies the norm before it.
//
// A warp takes tiles of 32 pixels in turn, and all their slabs, so warps never meet. A thread loads
// its own chunks one slab ahead, and L2 fetches the rest of their lines. Whole tiles fetched ahead
// would not all fit there. The weights wait in shared memory as fragments.
#include "common/cuda/launch.cuh"
#include "common/norm/prologue.cuh"
#include "pointwise/slab.cuh"
#include "pointwise/thin/problem.h"

namespace torch_ext::pointwise::thin {
namespace {

constexpr int kThreads = 256, kBlocks = 2, kPixels = 32, kRows = kPixels / 8, kLineBytes = 128;

// As [slab][8 outputs][lane]. Of each 16 outputs, a lane's results are four adjacent ones.
template <typename T, int kDepth>
DEVICE void stage_weights(const Problem& p, Chunk<T>* fragments) {
#pragma unroll 2
  for (int index = threadIdx.x; index < p.slabs() * kDepth / 8 * kWarp; index += kThreads) {
    const int octet = index / kWarp % (kDepth / 8), g = lane_pixel();
    const int output = octet / 2 * 16 + g / 2 * 4 + octet % 2 * 2 + g % 2;
    const int first = index / (kDepth / 8 * kWarp) * kSlab + lane_chunk() * kChunk;
    RawParameter<T> raw[kChunk];
    UNROLL for (int i = 0; i < kChunk; ++i) {
      raw[i].load(p.weight, p.weight.offset(first + i, output, 0, 0),
                  first < p.wide && output < p.narrow);
    }
    float values[kChunk];
    UNROLL for (int i = 0; i < kChunk; ++i) values[i] = raw[i].value(p.weight);
    fragments[index] = Chunk<T>::from(values);
  }
}

template <typename T, int kDepth>
__global__ void __launch_bounds__(kThreads, kBlocks)
    narrow_pixels(const __grid_constant__ Problem p) {
  const int lane = threadIdx.x % kWarp, slabs = p.slabs(), row_bytes = p.wide * sizeof(T);
  const int jump = gridDim.x * kThreads;
  const auto* const input = static_cast<const char*>(p.wide_source);
  float* const table = reinterpret_cast<float*>(shared_memory());
  auto* const fragments = reinterpret_cast<Chunk<T>*>(shared_memory() + norm_bytes(slabs * kSlab));

  // Beyond the last pixel, it loads that one again.
  Chunk<T> next[kRows];
  const auto load = [&](int pixel, int slab) {
    const int channel = slab * kSlab + lane_chunk() * kChunk;
    UNROLL for (int i = 0; i < kRows; ++i) {
      const int row = min(pixel + 8 * i + lane_pixel(), p.pixels - 1);
      const char* const source = stepped(input + channel * sizeof(T), row_bytes, row);
      next[i] = channel < p.wide ? load_with_line<Chunk<T>>(source) : Chunk<T>{};
    }
  };

  int pixel = (warp_index() * gridDim.x + blockIdx.x) * kPixels;
  await_previous_kernel();
  // The first tile is on its way while the weights are staged.
  const int first_bytes = min(max(p.pixels - pixel, 0), kPixels) * row_bytes;
#pragma unroll 1
  for (int place = lane * kLineBytes; place < first_bytes; place += kWarp * kLineBytes) {
    prefetch_to_l2(stepped(input + place, row_bytes, pixel));
  }
  stage_weights<T, kDepth>(p, fragments);
  NormPrologue<T, 1>::stage(p.norms.before, p.wide, 0, slabs * kSlab, table);
  load(pixel, 0);
  __syncthreads();

  with_known_kind(p.norms.input_activation, [&]<Activation::Kind kKind>(Activation known) {
#pragma unroll 1
    for (; pixel < p.pixels; pixel += jump) {
      float sums[kRows / 2][kDepth / 8][4] = {};
#pragma unroll 1
      for (int slab = 0; slab < slabs; ++slab) {
        const NormPrologue<T, kChunk> norm(table + slab * kSlab + lane_chunk() * kChunk,
                                           slabs * kSlab);
        Chunk<T> x[kRows];
        UNROLL for (int i = 0; i < kRows; ++i) x[i] = next[i];
        const bool is_last = slab + 1 == slabs;
        load(is_last ? pixel + jump : pixel, is_last ? 0 : slab + 1);
        UNROLL for (Chunk<T>& chunk : x) chunk = norm.template applied<kKind>(known, chunk);
        UNROLL for (int octet = 0; octet < kDepth / 8; ++octet) {
          const Chunk<T> b = fragments[(slab * kDepth / 8 + octet) * kWarp + lane];
          UNROLL for (int i = 0; i < 4; ++i) {
            const int word = i / 2 * 2, row = i % 2 * 2;
            mma<T>(sums[i % 2][octet],
                   {x[row].items[word], x[row + 1].items[word], x[row].items[word + 1],
                    x[row + 1].items[word + 1]},
                   {b.items[word], b.items[word + 1]}, sums[i % 2][octet]);
          }
        }
      }
      UNROLL for (int i = 0; i < kRows * kDepth / 16; ++i) {
        const int row = i % kRows, step = i / kRows, column = 16 * step + 4 * lane_chunk();
        const float *low = sums[row / 2][2 * step] + row % 2 * 2,
                    *high = sums[row / 2][2 * step + 1] + row % 2 * 2;
        const int own = pixel + 8 * row + lane_pixel();
        if (own >= p.pixels || column >= p.narrow) continue;
        Pack<T, 4>{{narrow_pair<T>(low[0], low[1]), narrow_pair<T>(high[0], high[1])}}.store(
            stepped(static_cast<T*>(p.target) + column, p.narrow * sizeof(T), own));
      }
    }
  });
}

}  // namespace

void run_narrowing_forward(const Problem& p, const Device& device) {
  const int shared_bytes = norm_bytes(p.slabs() * kSlab) + p.slabs() * kSlab * p.depth() * 2;
  const int blocks = std::min(device.limits.resident_blocks(shared_bytes, kBlocks),
                              ceil_div(p.pixels, kThreads / 2));
  dispatch_dtype<2, 2>(p.dtype, [&]<typename T>(T) {
    dispatch_value<16, 32, kMostNarrow>(p.depth(), [&]<typename Depth>(Depth) {
      launch<narrow_pixels<T, Depth::value>>(device, {blocks, kThreads, shared_bytes, true}, p);
    });
  });
}

}  // namespace torch_ext::pointwise::thin
