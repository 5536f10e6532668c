// The product with the weights, which gives the output or the input's gradient.
//
// A block keeps to a few slabs of the result's channels, and takes tiles of pixels in turn, 32 to a
// warp. A step is one slab of the source. Each warp copies its own pixels of it ahead of time, and
// changes them in registers on their way to the tensor cores. The block copies the step's weights,
// which a small kernel has rounded and put in the order of their fragments.
#include "common/cuda/launch.cuh"
#include "common/cuda/pipeline.cuh"
#include "common/norm/finish.cuh"
#include "pointwise/tiled/epilogue.cuh"

#include "common/norm/moments.h"

namespace torch_ext::pointwise::tiled {
namespace {

constexpr int kSlabBytes = ProductPlan::kSlabBytes, kSlabThreads = kSlabBytes / 16;

// A block packs one step of one column tile, as [slab][word][lane]. The table is put in the order
// in which lanes hold the source's channels.
template <typename T>
__global__ void pack_weights(const __grid_constant__ Problem p, const ProductPlan plan,
                             char* packed) {
  const int first_inner = blockIdx.x % plan.steps * kSlab;
  const int slab = blockIdx.x / plan.steps * plan.slabs + threadIdx.x / kSlabThreads;
  const int column = slab * kSlab + channel_of(threadIdx.x / kWarp % 4, lane_pixel());
  char* const own = packed + int64_t(blockIdx.x) * plan.step_bytes(plan.slabs);
  RawParameter<T> raw[kChunk];
  await_previous_kernel();
  admit_next_kernel();
  UNROLL for (int i = 0; i < kChunk; ++i) {
    const int inner = first_inner + channel_of(lane_chunk(), i);
    const int64_t offset =
        p.filter.offset(p.backward ? inner : column, p.backward ? column : inner);
    raw[i].load(p.filter.view, offset, offset >= 0);
  }
  __shared__ float table[3 * kSlab];
  if (p.backward) {
    NormFinish<T, 1>::stage(p.norms.unfinished, p.output.run, first_inner, kSlab, table);
  } else {
    NormPrologue<T, 1>::stage(p.norms.before, p.input.run, first_inner, kSlab, table);
  }
  float values[kChunk];
  UNROLL for (int i = 0; i < kChunk; ++i) values[i] = raw[i].value(p.filter.view);
  Chunk<T>::from(values).store(own + threadIdx.x * 16);
  __syncthreads();
  if (const int i = threadIdx.x; i < 3 * kSlab) {
    reinterpret_cast<float*>(own + plan.slabs * kSlabBytes)[i] =
        table[i / kSlab * kSlab + channel_of(i % kSlab / kChunk, i % kChunk)];
  }
}

// A warp's 32 pixels by kSlabs slabs.
template <typename T, int kSlabs>
class Accumulator {
 public:
  DEVICE void add(const Fragments& source, const char* own_weights) {
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      Chunk<T> b[4];
      UNROLL for (int word = 0; word < 4; ++word) {
        b[word] = Chunk<T>::load(own_weights + slab * kSlabBytes + word * kWarp * 16);
      }
      UNROLL for (int i = 0; i < 16; ++i) {
        const int half = i / 8, word = i / 2 % 4, tile = i % 2;
        float (&sums)[4] = sums_[slab][tile][word];
        mma<T>(sums, source[tile][half], {b[word].items[2 * half], b[word].items[2 * half + 1]},
               sums);
      }
    }
  }

  DEVICE void round_into(Chunk<T> (&results)[kSlabs][kRows]) const {
    UNROLL for (int i = 0; i < kSlabs * kRows * 4; ++i) {
      const int slab = i / 16, row = i / 4 % kRows, word = i % 4;
      const float* const pair = sums_[slab][row / 2][word] + row % 2 * 2;
      results[slab][row].items[word] = narrow_pair<T>(pair[0], pair[1]);
    }
  }

 private:
  float sums_[kSlabs][kRows / 2][4][4] = {};
};

// A lane's eight channels of one of its pixels.
template <typename T>
DEVICE Chunk<T> row_of(const Fragments& fragments, int row) {
  const auto& [low, high] = fragments[row / 2];
  return {{low[row % 2], low[2 + row % 2], high[row % 2], high[2 + row % 2]}};
}

// Replaces each by `change(row)`.
template <typename Change>
DEVICE void change_rows(Fragments& fragments, Change change) {
  UNROLL for (int row = 0; row < kRows; ++row) {
    const auto chunk = change(row);
    UNROLL for (int i = 0; i < 4; ++i) fragments[row / 2][i / 2][i % 2 * 2 + row % 2] =
        chunk.items[i];
  }
}

template <typename T, int kSlabs, Access kAccess, bool kBackward>
__global__ void __maxnreg__(ProductPlan::registers(kSlabs))
    multiply(const __grid_constant__ Problem p, const __grid_constant__ ProductPlan plan,
             const char* packed) {
  constexpr int kStepBytes = ProductPlan::step_bytes(kSlabs), kTwin = kWarps * kWarpBytes;
  constexpr bool kIsStem = kAccess == Access::runs;
  const Matrix& source = kBackward ? p.output : p.input;
  const void* const twin = kIsStem ? nullptr : kBackward ? p.norms.unfinished.input : p.gate;
  const int column_tile = blockIdx.x % plan.column_tiles, split = blockIdx.x / plan.column_tiles;
  const int jump = plan.splits * kThreads,
            first_pixel = split * kThreads + warp_index() * kWarpPixels;
  const int tiles = ceil_div(p.pixels.count - split * kThreads, jump);
  const int warps_place = kStepBytes + warp_index() * kWarpBytes, thread = pinned(int(threadIdx.x));
  const int own = pinned(warps_place + place_of(lane_pixel(), lane_chunk()));
  packed += int64_t(column_tile) * plan.steps * kStepBytes + thread * 16;

  int next_step = 0, next_pixel = first_pixel + lane_pixel() - jump, rows[kRows];
  const auto load = [&](char* stage) {
    if (next_step == 0) find_rows<kAccess>(p, source, next_pixel += jump, rows);
    const Piece piece = piece_of<kAccess>(source, 4 * next_step + thread % 4u);
    fetch_rows<T, kAccess>(stage + own, source.data, rows, piece);
    if (twin && kBackward) fetch_rows<T, kAccess>(stage + own + kTwin, twin, rows, piece);
    if (twin && !kBackward) fetch_gates<T, kAccess>(p, stage + own + kTwin, next_pixel, piece);
    const char* const weights = stepped(packed, kStepBytes, next_step);
    UNROLL for (int place = 0; place < kStepBytes; place += kThreads * 16) {
      if (place + kThreads * 16 <= kStepBytes || place + thread * 16 < kStepBytes) {
        copy_async<16>(stage + thread * 16 + place, weights + place, true);
      }
    }
    next_step = next_step + 1 == plan.steps ? 0 : next_step + 1;
  };

  Pipeline<ProductPlan::kStages> pipeline(shared_memory(), plan.stage_bytes, tiles * plan.steps);
  await_previous_kernel();
  pipeline.start(load);
  const FragmentReader<false> reader(warps_place);
  const auto epilogue = [&] {
    return Epilogue<T, kSlabs, kAccess, kBackward>(
        p, column_tile * kSlabs * kSlab, shared_memory() + plan.kStages * plan.stage_bytes);
  };
  epilogue().start();

#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    Accumulator<T, kSlabs> accumulator;
    epilogue().prefetch(first_pixel + tile * jump);
#pragma unroll 1
    for (int step = 0; step < plan.steps; ++step) {
      const char* const stage = pipeline.next(load);
      const float* const entry =
          reinterpret_cast<const float*>(stage + kSlabs * kSlabBytes) + thread % 4u * kChunk;
      Fragments x;
      reader.read(stage, x);
      if (!kBackward && !kIsStem && p.norms.before) {
        const NormPrologue<T, kChunk> norm(entry, kSlab);
        with_known_kind(p.norms.input_activation, [&]<Activation::Kind kKind>(Activation known) {
          change_rows(
              x, [&](int row) { return norm.template applied<kKind>(known, row_of<T>(x, row)); });
        });
      }
      if (!kBackward && twin) reader.scale<T>(stage + kTwin, x);
      if (kBackward && twin) {
        const NormFinish<T, kChunk> finish(entry, kSlab);
        Fragments y;
        reader.read(stage + kTwin, y);
        change_rows(x, [&](int row) { return finish(row_of<T>(x, row), row_of<T>(y, row)); });
      }
      accumulator.add(x, stage + thread % 32u * 16);
    }
    Chunk<T> results[kSlabs][kRows];
    accumulator.round_into(results);
    epilogue().finish(first_pixel + tile * jump, results);
  }
  admit_next_kernel();
  if (p.norms.moments) epilogue().write_totals(split);
}

}  // namespace

void run_product(const Problem& p, const ProductPlan& plan, char* packed, const Device& device) {
  const Grid packing{int64_t(plan.column_tiles) * plan.steps, plan.slabs * kSlabThreads, 0, true};
  const Grid grid{int64_t(plan.column_tiles) * plan.splits, kThreads, plan.shared_bytes, true};
  dispatch_dtype<2, 2>(p.dtype, [&]<typename T>(T) {
    launch<pack_weights<T>>(device, packing, p, plan, packed);
    dispatch_sizes(p.access, plan.slabs, [&]<Access kAccess, int kSlabs>() {
      if (!p.backward)
        return launch<multiply<T, kSlabs, kAccess, false>>(device, grid, p, plan, packed);
      if constexpr (kAccess != Access::runs)
        launch<multiply<T, kSlabs, kAccess, true>>(device, grid, p, plan, packed);
    });
  });
  if (!p.norms.moments) return;
  const double backward_count = p.backward ? p.pixels.count : 0;
  finish_moments({p.norms.partials, p.norms.moments, plan.splits, p.target().run, backward_count},
                 device);
}

}  // namespace torch_ext::pointwise::tiled
