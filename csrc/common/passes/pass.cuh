// A pass on a GPU.
//
// A block takes one part of some columns of one image. A thread keeps to one column, so that its
// channels' numbers stay in registers, and takes every `rows`-th item of the part. Threads lie
// along memory: across the columns if channels are last, and else along each.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"

#include "common/mixed_dtypes.h"
#include "common/passes/images.h"

namespace torch_ext::passes {

// A team for the work between two passes.
template <typename Scalar>
struct Block {
  const int member = threadIdx.x, size = blockDim.x;

  DEVICE Scalar sum(Scalar value) const {
    __shared__ Scalar of_warps[kWarp];
    value = warp_sum(value);
    __syncthreads();
    if (member % kWarp == 0) of_warps[member / kWarp] = value;
    __syncthreads();
    return warp_sum(member % kWarp < size / kWarp ? of_warps[member % kWarp] : 0);
  }
};

template <typename Work>
using ScalarOf = Acc<typename Work::Input>;

// Shared memory holds first the block's channels, and later its threads' sums. Both are tables of
// [field][entry].
template <typename Work>
constexpr int kChannelFields =
    sizeof(typename Work::template Channel<ScalarOf<Work>>) / sizeof(ScalarOf<Work>);

// A pass that follows another over the same images goes backwards, and so starts on what is still
// in L2. Those images are older than the kernel before it, so it need not wait to load them.
enum class Turn { first, second };

template <typename Work, int V, bool kChannelsLast, Turn kTurn, typename Problem>
DEVICE void take_part(const Problem& p, int image, int group, int part) {
  using Scalar = ScalarOf<Work>;
  using Channel = Work::template Channel<Scalar>;
  using Input = Work::Input;
  using Other = Work::Other;
  using Result = Work::Result;
  constexpr int kChannels = kChannelsLast ? V : 1, kSums = Work::kSums, kWrites = Work::kWrites;
  constexpr int kFields = kChannelFields<Work>, kRun = kChannels < 4 ? kChannels : 4;
  // Where the sums need the registers, fewer items are in flight, and each is taken in halves.
  constexpr bool kIsTight = kSums * kChannels > 32;
  constexpr int kLoadsInFlight = kIsTight ? 3 : Work::kLoadsInFlight;
  constexpr int kPiece = kIsTight ? V / 2 : V;
  constexpr int kPieceChannels = kChannelsLast ? kPiece : 1;
  const Tiling& t = p.tiling;
  const int column = kChannelsLast ? threadIdx.x % t.width : threadIdx.x / t.rows;
  const int row = kChannelsLast ? threadIdx.x / t.width : threadIdx.x % t.rows;
  const int block_channels = t.width * kChannels, first = group * block_channels;
  const int live_channels = min(block_channels, p.channels - first);
  Scalar* const table = reinterpret_cast<Scalar*>(shared_memory());

  const Share<int> items(kChannelsLast ? p.plane : p.plane / V, t.parts, part);
  const int end = column * kChannels < live_channels ? items.end : 0;
  const int step = kChannelsLast ? p.channels : V;
  const int64_t start = int64_t(image) * p.channels * p.plane +
                        int64_t(first + column * kChannels) * (kChannelsLast ? 1 : p.plane);
  const auto offset_of = [&](int item) {
    return start + int64_t(kTurn == Turn::first ? item : items.begin + items.end - 1 - item) * step;
  };
  Pack<Input, V> inputs[kLoadsInFlight];
  Pack<Other, V> others[kLoadsInFlight] = {};
  const auto load = [&](int slot, int item) {
    if (item >= end) return;
    inputs[slot] = Pack<Input, V>::load(static_cast<const Input*>(p.input) + offset_of(item));
    if (Work::kReadsOther && p.other) {
      others[slot] = Pack<Other, V>::load(static_cast<const Other*>(p.other) + offset_of(item));
    }
  };
  if (kTurn == Turn::first) await_previous_kernel();
  UNROLL for (int slot = 0; slot < kLoadsInFlight; ++slot) {
    load(slot, items.begin + row + slot * t.rows);
  }
  if (kTurn == Turn::second) await_previous_kernel();

  for (int i = threadIdx.x; i < live_channels; i += blockDim.x) {
    const Channel channel = Work::read_channel(p, image, first + i);
    Scalar fields[kFields];
    memcpy(fields, &channel, sizeof channel);
    UNROLL for (int f = 0; f < kFields; ++f) table[f * block_channels + i] = fields[f];
  }
  __syncthreads();
  Scalar columns[kFields][kChannels];
  UNROLL for (int f = 0; f < kFields; ++f) {
    UNROLL for (int i = 0; i < kChannels; i += kRun) {
      Pack<Scalar, kRun>::load(table + f * block_channels + column * kChannels + i)
          .to(columns[f] + i);
    }
  }
  Channel channels[kChannels / kPieceChannels][kPieceChannels];
  UNROLL for (int i = 0; i < kChannels; ++i) {
    Scalar fields[kFields];
    UNROLL for (int f = 0; f < kFields; ++f) fields[f] = columns[f][i];
    memcpy(&channels[i / kPieceChannels][i % kPieceChannels], fields, sizeof fields);
  }

  Scalar sums[kSums ? kSums : 1][kChannels] = {};
#pragma unroll 1
  for (int next = items.begin + row; next < end; next += kLoadsInFlight * t.rows) {
    UNROLL for (int slot = 0; slot < kLoadsInFlight; ++slot) {
      const int item = next + slot * t.rows;
      if (item >= end) break;
      Scalar x[V / kPiece][kPiece], other[V / kPiece][kPiece], results[kWrites + kSums][kPiece];
      inputs[slot].to(x[0]), others[slot].to(other[0]);
      UNROLL for (int piece = 0; piece < V / kPiece; ++piece) {
        Work::process(p, channels[piece], x[piece], other[piece], results);
        UNROLL for (int s = 0; s < kSums; ++s) {
          UNROLL for (int i = 0; i < kPiece; ++i) {
            sums[s][(piece * kPiece + i) % kChannels] += results[kWrites + s][i];
          }
        }
      }
      if constexpr (kWrites) {
        if (kSums == 0 || p.result) {
          Pack<Result, V>::from(results[0]).store(static_cast<Result*>(p.result) + offset_of(item));
        }
      }
      load(slot, item + kLoadsInFlight * t.rows);
    }
  }
  if constexpr (kSums > 0) {
    const int entries = p.sum_count * block_channels;
    __syncthreads();
    UNROLL for (int s = 0; s < kSums; ++s) {
      if (s >= p.sum_count) break;
      Scalar* const parked = table + row * entries + s * block_channels + column * kChannels;
      UNROLL for (int i = 0; i < kChannels; i += kRun) {
        Pack<Scalar, kRun>::from(sums[s] + i).store(parked + i);
      }
    }
    __syncthreads();
    for (int entry = threadIdx.x; entry < entries; entry += blockDim.x) {
      const int s = small_quotient(entry, block_channels), i = entry - s * block_channels;
      Scalar total = 0;
      for (int r = 0; r < t.rows; ++r) total += table[r * entries + entry];
      if (i < live_channels) p.template sums_at<Scalar>(image, part, s)[first + i] = total;
    }
  }
}

template <typename Work, int V, bool kChannelsLast, Turn kTurn, typename Problem>
__global__ void __launch_bounds__(kMostThreads, sizeof(ScalarOf<Work>) < 8 ? 2 : 1)
    pass(const __grid_constant__ Problem p) {
  const Tiling& t = p.tiling;
  const unsigned block = kTurn == Turn::first ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
  take_part<Work, V, kChannelsLast, kTurn>(p, block / t.groups / t.parts, block % t.groups,
                                           block / t.groups % t.parts);
}

template <typename Work>
Grid grid_of(const Images& p) {
  const Tiling& t = p.tiling;
  const int fields = std::max(kChannelFields<Work>, Work::kSums ? t.rows * p.sum_count : 0);
  const int shared_bytes =
      fields * t.width * (p.channels_last ? t.vector : 1) * sizeof(ScalarOf<Work>);
  return {int64_t(p.batch) * t.parts * t.groups, t.width * t.rows, shared_bytes, true};
}

// Images of mixed types are channels-last.
template <typename Work, Turn kTurn = Turn::first, typename Problem>
void run(const Problem& p, const Device& device) {
  using Input = Work::Input;
  constexpr int kWide = kVectorOf<Input, typename Work::Other, typename Work::Result>;
  constexpr bool kIsMixed =
      !std::is_same_v<Input, typename Work::Other> || !std::is_same_v<Input, typename Work::Result>;
  const Grid grid = grid_of<Work>(p);
  dispatch_value<kIsMixed, true>(p.channels_last, [&]<typename Last>(Last) {
    p.tiling.vector > 1 ? launch<pass<Work, kWide, Last::value, kTurn, Problem>>(device, grid, p)
                        : launch<pass<Work, 1, Last::value, kTurn, Problem>>(device, grid, p);
  });
}

}  // namespace torch_ext::passes
