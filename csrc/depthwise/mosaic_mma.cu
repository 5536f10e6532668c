// Channels-last on tensor cores.
//
// A block streams down a tile of the mosaic 128 columns wide and 16 channels deep, four rows a
// stage. Each round has two phases. First all warps transpose the stage that has arrived into one
// plane a channel, and transpose the previous results back out to global memory. Then each warp
// walks the planes of its own channels.
#include "common/launch.cuh"
#include "depthwise/kernels.h"
#include "depthwise/mosaic.cuh"
#include "depthwise/walk_mma.cuh"

namespace torch_ext::depthwise {
namespace {

using Tile = MosaicMma;

// [pixel][channel] to [channel][pixel], 16 pixels to a warp at a time. Half the rows of a matrix
// come from the other 8 channels, which keeps its reads in different banks.
template <int kPixels, int kPitch, int kWarps>
DEVICE void split_channels(const char* pixels, char* planes) {
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, g = lane / 4, t = lane % 4;
  const int matrix = lane / 8, row = lane % 8;
  pixels += (16 * warp + matrix / 2 * 8 + row) * Tile::kPixelBytes + (row / 4 ^ matrix % 2) * 16;
  planes += g * kPitch + 32 * warp + 4 * t;
  UNROLL for (int first = 0; first < kPixels; first += 16 * kWarps) {
    if (first + 16 * kWarps > kPixels && first + 16 * warp >= kPixels) break;
    uint32_t pairs[4];
    load_matrices<true>(pairs, pixels + first * Tile::kPixelBytes);
    UNROLL for (int m = 0; m < 4; ++m) {
      char* to = planes + (t / 2 ^ m % 2) * 8 * kPitch + 2 * first + m / 2 * 16;
      *reinterpret_cast<uint32_t*>(to) = pairs[m];
    }
  }
}

DEVICE int result_plane(int channel) {
  return channel * Tile::kResultPitch + channel / 8 * Tile::kResultSkew;
}

// Moves result planes to global memory. A thread writes 8 channels of a fixed column; eight warps
// cover a row.
template <typename T, int kWarps>
class RowWriter {
 public:
  DEVICE RowWriter(const Problem& p, const View& target, const Plan& plan, const MosaicBlock& block,
                   const char* planes, int lead_in)
      : cursor_(target, plan, plan.target, block),
        aligned_(plan.mosaic.aligned),
        rows_(block.rows.size()),
        row_(-lead_in) {
    const int lane = threadIdx.x % kWarp, first_column = threadIdx.x / kWarp % 8 * 16;
    const int channel = lane % 2 * 8, column = first_column + lane % 4 / 2 * 8 + lane / 4;
    const int offset = column_offset(target, plan, plan.target, block, column);
    words_ = offset < 0 ? 0 : (p.channels - block.first_channel - channel) / 2;
    offset_ = offset + channel;

    // Rows 2t and 2t + 1 of matrix m are word m of what the lanes with that t write.
    const int m = lane / 8, t = lane % 8 / 2;
    planes_ = planes + result_plane(t % 2 * 8 + 2 * m + lane % 2) + 2 * (first_column + t / 2 * 8);
  }

  DEVICE void write_stage() {
    UNROLL for (int i = 0; i < Tile::kRows; ++i, ++row_) {
      if (unsigned(row_) >= rows_) continue;
      if (cursor_.is_inside() && i % (kWarps / 8) == threadIdx.x / (8 * kWarp)) {
        Pack<T, 8> pack;
        load_matrices<true>(pack.items, planes_ + 2 * i * Tile::kColumns);
        T* to = cursor_.start() + offset_;
        if (aligned_) {
          if (words_ > 0) pack.store(to);
        } else {
          UNROLL for (int word = 0; word < 4; ++word) {
            if (word < words_) reinterpret_cast<uint32_t*>(to)[word] = pack.items[word];
          }
        }
      }
      cursor_.advance();
    }
  }

 private:
  RowCursor<T> cursor_;
  const bool aligned_;
  const unsigned rows_;
  int row_, words_, offset_;
  const char* planes_;
};

template <typename T, bool kBackward>
DEVICE void mend_block(const Problem& p, const Plan& plan, const MosaicBlock& block) {
  const Placement& at = plan.target;
  for (int position = block.rows.begin; position < block.rows.end; ++position) {
    const MosaicIndex row(position, plan.mosaic.period_h);
    if (!row.is_inside(plan.mosaic.down, at.height)) continue;
    for (int i = threadIdx.x; i < Tile::kColumns * Tile::kChannels; i += blockDim.x) {
      const MosaicIndex column = column_of(plan, at, block, i / Tile::kChannels);
      const int channel = block.first_channel + i % Tile::kChannels;
      if (channel >= p.channels || !column.is_inside(plan.mosaic.across, at.width)) continue;
      mend_target<T, kBackward>(p, row.image * plan.mosaic.across + column.image, channel,
                                row.index, column.index);
    }
  }
}

template <typename T, int K, bool kBackward>
__global__ void __launch_bounds__(Tile::warps(kBackward) * kWarp, Tile::blocks(kBackward))
    mosaic_mma(const __grid_constant__ Problem p, const __grid_constant__ Plan plan) {
  constexpr int kWarps = Tile::warps(kBackward), kOwnChannels = Tile::kChannels / kWarps;
  const int lane = threadIdx.x % kWarp, own_channel = threadIdx.x / kWarp * kOwnChannels;
  const MosaicBlock block(plan, Tile::kColumns);
  const int rows = block.rows.size(), rounds = ceil_div(rows + K - 1, Tile::kRows);
  const View& source_view = kBackward ? p.grad_output : p.input;
  const View& target_view = kBackward ? p.grad_input : p.output;
  const bool convolves = !kBackward || target_view;
  const bool correlates = kBackward && p.needs_parameter_gradients();

  char* const source_planes = shared_memory() + filter_bytes(Tile::kChannels, K);
  char* const result_planes = source_planes + Tile::kChannels * Tile::kSourcePitch;
  char* const input_planes = result_planes + result_plane(Tile::kChannels);
  char* const stages = source_planes + Tile::planar_bytes(kBackward);

  constexpr int kChunks = ceil_div(Tile::kSourceColumns * Tile::kPixelBytes / 16, kWarps * kWarp);
  RowLoader<T, Tile::kChannels, kChunks> source(p, source_view, plan, plan.source, block,
                                                Tile::kSourceColumns);
  RowLoader<T, Tile::kChannels, 1> input(p, p.input, plan, plan.target, block, Tile::kColumns);
  int loaded = 0;
  Pipeline ring(stages, plan.stage_bytes, plan.stages, plan.stages, rounds, [&](char* stage) {
    UNROLL for (int i = 0; i < Tile::kRows; ++i, ++loaded) {
      source.load_next(stage + i * source.row_bytes(), loaded < rows + K - 1);
      if (correlates) {
        input.load_next(stage + Tile::kSourceBytes + i * input.row_bytes(), loaded < rows);
      }
    }
  });

  RowWriter<T, kWarps> writer(p, target_view, plan, block, result_planes, K - 1);
  const float* filters =
      stage_filters<T, K>(p, block.first_channel, Tile::kChannels, shared_memory());
  BandConvolution<T, K> convolutions[kOwnChannels];
  UNROLL for (int c = 0; c < kOwnChannels; ++c) {
    convolutions[c].load_filter(filters + (own_channel + c) * (K * K + 1), kBackward, 0);
  }
  BandCorrelation<T, K> correlation;
  FiniteWatch watch;

  // A strip's window is its own 8 columns and the next strip's. Lanes give the rows of the four
  // quarters, in the order of an A operand or of its transpose.
  const int quarter = lane / 8;
  const char* window = source_planes + own_channel * Tile::kSourcePitch;
  const char* window_transposed = window + 16 * (lane % 8 + quarter / 2 * 8 + quarter % 2);
  window += 16 * (lane % 16 + quarter / 2);
  const char* own_inputs = input_planes + own_channel * Tile::kInputPitch + 16 * lane;

#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    const char* stage = ring.next();
    split_channels<Tile::kRows * Tile::kSourceColumns, Tile::kSourcePitch, kWarps>(stage, source_planes);
    if (correlates) {
      split_channels<Tile::kRows * Tile::kColumns, Tile::kInputPitch, kWarps>(
          stage + Tile::kSourceBytes, input_planes);
    }
    if (convolves && round > 0) writer.write_stage();
    __syncthreads();
    ring.refill();

    UNROLL for (int c = 0; c < kOwnChannels && convolves; ++c) {
      uint32_t sources[Tile::kRows][4];
      float results[Tile::kRows * 4];
      UNROLL for (int i = 0; i < Tile::kRows; ++i) {
        load_matrices<false>(sources[i],
                             window + c * Tile::kSourcePitch + 2 * i * Tile::kSourceColumns);
      }
      UNROLL for (int i = 0; i < Tile::kRows; ++i) {
        auto& result = reinterpret_cast<float(&)[4]>(results[4 * i]);
        convolutions[c].step(sources[i], result);
        watch.see(result);
      }
      if (!kBackward && p.activation) activate<float>(p.activation, results);
      auto* pairs = reinterpret_cast<uint32_t*>(result_planes + result_plane(own_channel + c));
      UNROLL for (int i = 0; i < 2 * Tile::kRows; ++i) {
        pairs[i * kWarp + lane] = narrow_pair<T>(results[2 * i], results[2 * i + 1]);
      }
    }

    UNROLL for (int i = 0; i < Tile::kRows && correlates; i += 2) {
      uint32_t inputs[4], grad_output[4];  // two rows of inputs at once
      load_matrices<true>(inputs, own_inputs + 2 * i * Tile::kColumns);
      UNROLL for (int j = 0; j < 2; ++j) {
        load_matrices<true>(grad_output, window_transposed + 2 * (i + j) * Tile::kSourceColumns);
        const unsigned own_row = round * Tile::kRows + i + j - K / 2;
        correlation.step(grad_output, inputs[2 * j], inputs[2 * j + 1], own_row < rows);
      }
    }
  }

  if (correlates) {
    admit_next_kernel();
    const int channel = block.first_channel + own_channel;
    if (channel < p.channels) {
      correlation.write_partial(p.partial_sums<float>(block.partial, channel), 0);
    }
  }
  if (!convolves) return;
  __syncthreads();
  writer.write_stage();
  if (watch.tripped_in_block()) mend_block<T, kBackward>(p, plan, block);
}

}  // namespace

void run_mosaic_mma(const Problem& p, const Plan& plan, const Device& device) {
  const Grid grid{plan.blocks, plan.threads, plan.shared_bytes};
  dispatch_dtype<2, 2>(p.dtype, [&]<typename T>(T) {
    dispatch_value<5, 7>(p.h.filter, [&]<typename K>(K) {
      if (p.backward) return launch<mosaic_mma<T, K::value, true>>(device, grid, p, plan);
      launch<mosaic_mma<T, K::value, false>>(device, grid, p, plan);
    });
  });
}

}  // namespace torch_ext::depthwise
