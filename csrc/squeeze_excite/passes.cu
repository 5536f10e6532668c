// The passes over the images.
//
// A block takes one part of some columns of one image. A thread keeps to one column, so that its
// channels' numbers stay in registers, and takes every `rows`-th item of the part. Threads lie
// along memory: across the columns if channels are last, and else along each.
#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"

#include "squeeze_excite/arithmetic.h"

namespace torch_ext::squeeze_excite {
namespace {

// Shared memory holds first the block's channels, and later its threads' sums. Both are tables of
// [field][entry].
template <typename Scalar>
constexpr int kChannelFields = sizeof(Channel<Scalar>) / sizeof(Scalar);

template <typename T, Pass kPass>
DEVICE Channel<Acc<T>> read_channel(const Problem& p, int image, int index) {
  using Scalar = Acc<T>;
  const double* const moments =
      kPass == Pass::gradient && p.norm_trains ? p.norms.moments : nullptr;
  Channel<Scalar> channel{};
  if (!is_summing(kPass)) channel.gate = p.vectors<Scalar>(p.saved, image).logits[index];
  if (kPass == Pass::gradient)
    channel.grad_mean = p.vectors<Scalar>(p.gradients, image).means[index];
  static_cast<Coefficients<Scalar>&>(channel) =
      read_coefficients<T>(p.norms.before, moments, p.channels, index);
  if (!is_summing(kPass)) channel.gate = gate_of<Scalar>(p, channel.gate);
  return channel;
}

template <typename T, int V, bool kChannelsLast, Pass kPass>
__global__ void __launch_bounds__(kMostPassThreads, sizeof(T) < 8 ? 2 : 1)
    pass(const __grid_constant__ Problem p) {
  using Scalar = Acc<T>;
  constexpr int kChannels = kChannelsLast ? V : 1, kSums = sums_of(kPass);
  constexpr int kFields = kChannelFields<Scalar>, kRun = kChannels < 4 ? kChannels : 4;
  // Where the sums need the registers, fewer items are in flight, and each is taken in halves.
  constexpr bool kIsTight = kSums * kChannels > 32;
  constexpr int kLoadsInFlight = kIsTight               ? 3
                                 : kPass == Pass::pool  ? 8
                                 : kPass == Pass::scale ? 6
                                                        : 4;
  constexpr int kPiece = kIsTight ? V / 2 : V;
  constexpr int kPieceChannels = kChannelsLast ? kPiece : 1;
  const Tiling& t = p.tiling;
  const int group = blockIdx.x % t.groups, part = blockIdx.x / t.groups % t.parts,
            image = blockIdx.x / t.groups / t.parts;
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
  const auto offset_of = [&](int item) { return start + int64_t(item) * step; };
  Pack<T, V> inputs[kLoadsInFlight], others[kLoadsInFlight] = {};
  const auto load = [&](int slot, int item) {
    if (item >= end) return;
    inputs[slot] = Pack<T, V>::load(static_cast<const T*>(p.input) + offset_of(item));
    if (kPass != Pass::pool && p.other) {
      others[slot] = Pack<T, V>::load(static_cast<const T*>(p.other) + offset_of(item));
    }
  };
  await_previous_kernel();
  UNROLL for (int slot = 0; slot < kLoadsInFlight; ++slot) {
    load(slot, items.begin + row + slot * t.rows);
  }

  for (int i = threadIdx.x; i < live_channels; i += blockDim.x) {
    const Channel<Scalar> channel = read_channel<T, kPass>(p, image, first + i);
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
  Channel<Scalar> channels[kChannels / kPieceChannels][kPieceChannels];
  UNROLL for (int i = 0; i < kChannels; ++i) {
    Scalar fields[kFields];
    UNROLL for (int f = 0; f < kFields; ++f) fields[f] = columns[f][i];
    memcpy(&channels[i / kPieceChannels][i % kPieceChannels], fields, sizeof fields);
  }

  Scalar sums[kSums][kChannels] = {};
#pragma unroll 1
  for (int next = items.begin + row; next < end; next += kLoadsInFlight * t.rows) {
    UNROLL for (int slot = 0; slot < kLoadsInFlight; ++slot) {
      const int item = next + slot * t.rows;
      if (item >= end) break;
      Scalar x[V / kPiece][kPiece], other[V / kPiece][kPiece], results[kSums][kPiece];
      inputs[slot].to(x[0]), others[slot].to(other[0]);
      UNROLL for (int piece = 0; piece < V / kPiece; ++piece) {
        process<kPass, Scalar, kIsCoarse<T>>(p, channels[piece], x[piece], other[piece], results);
        UNROLL for (int s = 0; s < kSums * is_summing(kPass); ++s) {
          UNROLL for (int i = 0; i < kPiece; ++i) {
            sums[s][(piece * kPiece + i) % kChannels] += results[s][i];
          }
        }
      }
      if constexpr (!is_summing(kPass)) {
        Pack<T, V>::from(results[0]).store(static_cast<T*>(p.result) + offset_of(item));
      }
      load(slot, item + kLoadsInFlight * t.rows);
    }
  }
  if constexpr (is_summing(kPass)) {
    const int entries = p.sum_count() * block_channels;
    __syncthreads();
    UNROLL for (int s = 0; s < kSums; ++s) {
      if (s >= p.sum_count()) break;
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
      if (i < live_channels) p.sums_at<Scalar>(image, part, s)[first + i] = total;
    }
  }
}

}  // namespace

template <Pass kPass>
void run_pass(const Problem& p, const Device& device) {
  const Tiling& t = p.tiling;
  dispatch_dtype(p.dtype, [&]<typename T>(T) {
    constexpr int kWide = sizeof(T) < 8 ? 16 / sizeof(T) : 1;
    const int fields =
        std::max(kChannelFields<Acc<T>>, is_summing(kPass) ? t.rows * p.sum_count() : 0);
    const int shared_bytes = fields * t.width * (p.channels_last ? t.vector : 1) * sizeof(Acc<T>);
    const Grid grid{int64_t(p.batch) * t.parts * t.groups, t.width * t.rows, shared_bytes, true};
    dispatch_value<false, true>(p.channels_last, [&]<typename Last>(Last) {
      t.vector > 1 ? launch<pass<T, kWide, Last::value, kPass>>(device, grid, p)
                   : launch<pass<T, 1, Last::value, kPass>>(device, grid, p);
    });
  });
}

template void run_pass<Pass::pool>(const Problem&, const Device&);
template void run_pass<Pass::scale>(const Problem&, const Device&);
template void run_pass<Pass::sum_gradients>(const Problem&, const Device&);
template void run_pass<Pass::gradient>(const Problem&, const Device&);

}  // namespace torch_ext::squeeze_excite
