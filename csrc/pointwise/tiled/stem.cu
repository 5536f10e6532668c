// Rounds and pads a network's input, in place of autocast's copy. A thread writes a few chunks.
#include "common/cuda/launch.cuh"
#include "pointwise/slab.cuh"
#include "pointwise/tiled/stem.h"

namespace torch_ext::pointwise::tiled {
namespace {

constexpr int kThreads = 256, kChunksEach = 2;

template <typename T, typename Source, int kStored>
__global__ void __launch_bounds__(kThreads) pad(const __grid_constant__ Stem p) {
  const int first = blockIdx.x * kThreads * kChunksEach + threadIdx.x;
  Source values[kChunksEach][kChunk] = {};
  await_previous_kernel();
  UNROLL for (int k = 0; k < kChunksEach; ++k) {
    const int index = min(first + k * kThreads, p.chunks - 1);
    const int line = p.row_chunks.quotient(index), image = p.rows.quotient(line);
    const int row = line - image * p.rows.value - p.padding;
    const int left = (index - line * p.row_chunks.value) * (kChunk / kStored) - p.padding;
    const Source* const start = p.image.at<Source>(image, 0, row, left);
    UNROLL for (int i = 0; i < kChunk; ++i) {
      const int column = i / kStored, channel = i % kStored;
      if (unsigned(row) < p.height && unsigned(left + column) < p.width && channel < p.channels) {
        values[k][i] = start[column * p.image.w + channel * p.image.c];
      }
    }
  }
  UNROLL for (int k = 0; k < kChunksEach; ++k) {
    float wide[kChunk];
    UNROLL for (int i = 0; i < kChunk; ++i) wide[i] = widen(values[k][i]);
    const int index = first + k * kThreads;
    if (index < p.chunks)
      store_chunk(static_cast<Chunk<T>*>(p.result) + index, Chunk<T>::from(wide));
  }
}

}  // namespace

void pad_image(const Stem& p, const Device& device) {
  const Grid grid{ceil_div(p.chunks, kThreads * kChunksEach), kThreads, 0, true};
  dispatch_dtype<2, 2>(p.dtype, [&]<typename T>(T) {
    dispatch_value<4, 8>(p.stored_channels, [&]<typename Stored>(Stored) {
      p.image.dtype == p.dtype ? launch<pad<T, T, Stored::value>>(device, grid, p)
                               : launch<pad<T, float, Stored::value>>(device, grid, p);
    });
  });
}

}  // namespace torch_ext::pointwise::tiled
