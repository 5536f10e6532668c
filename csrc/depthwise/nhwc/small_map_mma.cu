// Channels-last maps of up to 16x16, on tensor cores.
//
// A block holds 16 channels of whole images: 16 images that are one strip wide, or 8 that are two.
// So there is no halo to fetch and no padding to walk over. A thread fetches 8 channels of one row
// of a strip, and transposes them in place. A warp then walks down one channel and overwrites it
// with the results, which leave the way they came.
//
// With kNormed, a warp applies the norm before as it reads its channel, and sums for a norm. A
// thread finishes the next norm's gradient in what it fetched.
#include "common/cuda/launch.cuh"
#include "common/norm/finish.cuh"
#include "depthwise/kernels.h"
#include "depthwise/nhwc/chunks.cuh"
#include "depthwise/nhwc/warp_norms.cuh"
#include "depthwise/walk/mma.cuh"

namespace torch_ext::depthwise {
namespace {

using Tile = SmallMapMma;

// A row in shared memory is 8 splits: of a pixel each when fetched, and of a channel each when
// transposed. A split has a chunk for each strip and each octet of channels.
constexpr int kSlotBytes = Tile::kRowBytes / 8;

// The swizzle spreads eight strips of one octet over all banks.
DEVICE int chunk_offset(int strip, int octet) { return 32 * strip + 16 * (octet ^ strip / 4 % 2); }

template <typename T>
DEVICE void read_transposed(const char* splits, Pack<T, 8> (&result)[8]) {
  Pack<T, 8> chunks[8];
  UNROLL for (int i = 0; i < 8; ++i) chunks[i] = Pack<T, 8>::load(splits + i * kSlotBytes);
  UNROLL for (int i = 0; i < 8; ++i) {
    UNROLL for (int j = 0; j < 4; ++j) {
      result[i].items[j] = __byte_perm(chunks[2 * j].items[i / 2], chunks[2 * j + 1].items[i / 2],
                                       i % 2 ? 0x7632 : 0x5410);
    }
  }
}

// Neighbouring blocks take neighbouring channels, so that they share cache lines.
struct Block {
  int partial, first_image, first_channel;

  DEVICE explicit Block(const NhwcPlan& plan)
      : partial(blockIdx.x / plan.channel_groups),
        first_image(partial * plan.images),
        first_channel((blockIdx.x - partial * plan.channel_groups) * Tile::kChannels) {}
};

// A thread's strip and octet, in the rows that its warp moves. Of images two strips wide, the left
// halves are the first 8 strips.
template <typename T>
class Mover {
 public:
  DEVICE Mover(const Problem& p, const NhwcPlan& plan, const Block& block) : p_(p), plan_(plan) {
    const int strip = threadIdx.x % kWarp / 2, octet = threadIdx.x % 2;
    const int in_block = strip & (plan.images - 1);
    image_ = block.first_image + in_block, left_ = strip - in_block;
    channel_ = block.first_channel + 8 * octet;
    columns_ = image_ < p.batch && channel_ < p.channels ? p.w.input - left_ : 0;
    own_ = chunk_offset(strip, octet);
  }

  // What is not there reads as zero.
  DEVICE void fetch(const View& view, char* rows) const {
    for_each_row(rows, [&](int row, char* splits) {
      for_each_pixel(view, row, [&]<typename Aligned>(Aligned, int i, const T* pixel) {
        load_chunk<Aligned::value, true>(p_, splits + i * kSlotBytes, pixel, channel_,
                                         i < columns_);
      });
    });
    commit_copies();
  }

  DEVICE void finish(const float* table, char* rows) const {
    const NormFinish<T, 8> finish(table + threadIdx.x % 2 * 8, Tile::kChannels);
    for_each_row(rows, [&](int row, char* splits) {
      Pack<T, 8> inputs[8] = {};
      for_each_pixel(p_.grad_output, row, [&](auto, int i, const T* pixel) {
        if (i < columns_) inputs[i] = Pack<T, 8>::load(beside_gradient(p_, pixel));
      });
      UNROLL for (int i = 0; i < 8; ++i) {
        char* const chunk = splits + i * kSlotBytes;
        if (i < columns_) finish(Pack<T, 8>::load(chunk), inputs[i]).store(chunk);
      }
    });
  }

  DEVICE void transpose(char* rows) const {
    for_each_row(rows, [&](int, char* splits) {
      Pack<T, 8> chunks[8];
      read_transposed(splits, chunks);
      UNROLL for (int i = 0; i < 8; ++i) chunks[i].store(splits + i * kSlotBytes);
    });
  }

  DEVICE void write(const View& view, char* rows) const {
    for_each_row(rows, [&](int row, char* splits) {
      Pack<T, 8> chunks[8];
      read_transposed(splits, chunks);
      for_each_pixel(view, row, [&]<typename Aligned>(Aligned, int i, T* pixel) {
        if (i < columns_) write_chunk<Aligned::value>(p_, pixel, channel_, chunks[i]);
      });
    });
  }

 private:
  static constexpr int kWarps = Tile::kThreads / kWarp;

  template <typename Body>
  DEVICE void for_each_row(char* rows, Body body) const {
#pragma unroll 1
    for (int row = warp_index(); row < p_.h.input; row += kWarps) {
      body(row, rows + row * Tile::kRowBytes + own_);
    }
  }

  // The plan has made sure that a row's length in bytes fits 32 bits.
  template <typename Body>
  DEVICE void for_each_pixel(const View& view, int row, Body body) const {
    T* const first = view.at<T>(image_, channel_, row, left_);
    with_alignment(plan_, [&](auto aligned) {
      UNROLL for (int i = 0; i < 8; ++i) body(aligned, i, stepped(first, view.w * sizeof(T), i));
    });
  }

  const Problem& p_;
  const NhwcPlan& plan_;
  int image_, channel_, left_, columns_, own_;
};

// One channel's filter, spread over a warp: lane 8 * r + s has column s of rows r and r + 4.
// Shared memory has no room for it, if two blocks of backward are to fit a multiprocessor.
template <typename T, int K, bool kBackward>
class WarpFilter {
 public:
  // Only starts the loads.
  DEVICE WarpFilter(const Problem& p, int channel) : channel_(min(channel, p.channels - 1)) {
    const int lane = threadIdx.x % kWarp, s = lane % 8;
    const auto turned = [](int tap) { return kBackward ? K - 1 - tap : tap; };
    UNROLL for (int i = 0; i < kHalves; ++i) {
      const int r = lane / 8 + 4 * i;
      raw_taps_[i].load(p.weight, p.weight.offset(channel_, 0, turned(r), turned(s)),
                        r < K && s < K);
    }
    if (!kBackward) raw_bias_.load(p.bias, channel_ * p.bias.n);
  }

  // Pairs each tap with the next, and folds in the norm after the convolution if there is one.
  DEVICE void prepare(const Problem& p) {
    Affine<float> norm{0, 1, 0};
    if (!kBackward && p.norms.after) norm = read_norm<T>(p.norms.after, channel_);
    UNROLL for (int i = 0; i < kHalves; ++i) {
      const float tap = rounded<T>(raw_taps_[i].value(p.weight)) * norm.scale;
      pairs_[i] = narrow_pair<T>(tap, __shfl_sync(kAllLanes, tap, threadIdx.x + 1, 8));
    }
    bias_ = kBackward ? 0 : norm.normalize(rounded<T>(raw_bias_.value(p.bias)));
  }

  // A window wraps around, so each of a lane's two taps belongs to one half of the band.
  DEVICE ToeplitzConvolution<T, K> convolution() const {
    const int lane = threadIdx.x % kWarp, tap = 2 * (lane % 4) - lane / 4 + K / 2;
    const uint32_t own = (tap & 8 ? 0 : 0xffff) | (tap + 1 & 8 ? 0 : 0xffff0000);
    uint32_t bands[K][2];
    UNROLL for (int r = 0; r < K; ++r) {
      const uint32_t pair = __shfl_sync(kAllLanes, pairs_[r / 4], r % 4 * 8 + (tap & 7));
      bands[r][0] = pinned(pair & own), bands[r][1] = pinned(pair & ~own);
    }
    return {bands, bias_};
  }

 private:
  static constexpr int kHalves = ceil_div(K, 4);
  int channel_;
  RawParameter<T> raw_taps_[kHalves], raw_bias_;
  uint32_t pairs_[kHalves];
  float bias_;
};

// A strip's window is its own 8 columns, the 4 after them, and then the 4 before. Those come from
// the image's other strip, if it has one.
class Neighbours {
 public:
  // `is_early` says whether the lane holds one of a strip's first 4 columns.
  DEVICE Neighbours(const NhwcPlan& plan, bool is_early)
      : after_(pinned(plan.images < kMmaStrips && is_early ? ~0u : 0)),
        before_(pinned(plan.images < kMmaStrips && !is_early ? ~0u : 0)) {}

  DEVICE uint32_t of_left(uint32_t right) const { return right & after_; }
  DEVICE uint32_t of_right(uint32_t left) const { return left & before_; }

 private:
  const uint32_t after_, before_;
};

// Whether an element of a row is not padding.
DEVICE bool is_present(const Problem& p, const NhwcPlan& plan, int strip, int column) {
  const int in_block = strip & (plan.images - 1);
  return Block(plan).first_image + in_block < p.batch && strip - in_block + column < p.w.input;
}

template <typename T, int K, bool kBackward, bool kNormed, Activation::Kind kKind>
DEVICE void convolve(const Problem& p, const NhwcPlan& plan, ToeplitzConvolution<T, K> convolution,
                     char* split, int octet, FiniteWatch& watch, WarpNorms<T>& norms) {
  const int lane = threadIdx.x % kWarp, height = p.h.input;
  const Neighbours neighbours(plan, lane % 4 < 2);
  char* words = split + pinned(chunk_offset(lane / 4, octet) + lane % 4 * 4);
  RowWords masks;
  UNROLL for (int i = 0; i < 2; ++i) {
    const int strip = 8 * i + lane / 4, column = lane % 4 * 2;
    masks[i] = mask_of(is_present(p, plan, strip, column), is_present(p, plan, strip, column + 1));
  }
  const auto read = [&](const char* place, RowWords& row) {
    UNROLL for (int i = 0; i < 2; ++i) row[i] =
        *reinterpret_cast<const uint32_t*>(place + i * kSlotBytes / 2);
  };
  float sums[4];
  const auto step = [&] {
    RowWords row;
    read(words, row);
    if (kNormed && !kBackward && p.norms.before) norms.template apply<kKind>(row, masks);
    const auto [left, right] = row;
    convolution.step({left, right, neighbours.of_left(right), neighbours.of_right(left)}, sums);
    words += Tile::kRowBytes;
  };
  UNROLL for (int row = 0; row < K / 2; ++row) step();

  const auto finish_walk = [&](auto activates) {
    const auto store = [&] {
      char* const result = words - (K / 2 + 1) * Tile::kRowBytes;
      const bool measures = kNormed && p.norms.moments;
      if (!kNormed) watch.see(sums);
      if (activates) activate<float>(p.activation, sums);
      if (measures && kBackward) {
        RowWords input;
        read(result - height * Tile::kRowBytes, input);
        norms.template add_gradients<kKind>(input, masks, sums);
      }
      const auto row = Pack<T, 4>::from(sums);
      if (measures && !kBackward) norms.add_outputs(row.items, masks);
      UNROLL for (int i = 0; i < 2; ++i) *
          reinterpret_cast<uint32_t*>(result + i * kSlotBytes / 2) = row.items[i];
    };
#pragma unroll(activates ? 1 : 2)
    for (int row = K / 2; row < height; ++row) step(), store();
#pragma unroll(activates || kNormed ? 1 : K / 2)
    for (int row = 0; row < K / 2; ++row) {
      convolution.step_over_zeros(sums), words += Tile::kRowBytes, store();
    }
  };
  if (!kNormed && !kBackward && p.activation) return finish_walk(std::true_type{});
  finish_walk(std::false_type{});
}

// One load takes a row of the output gradient, and the row of the input half a filter further down.
// The input lies just before the gradient, so rows beyond either can be read, and dropped.
template <typename T, int K, bool kNormed, Activation::Kind kKind>
DEVICE void correlate(const Problem& p, const NhwcPlan& plan, const char* split, int octet,
                      float* partial, const WarpNorms<T>& norms) {
  const int lane = threadIdx.x % kWarp, height = p.h.input;
  const Neighbours neighbours(plan, lane / 4 < 4);
  const int first_row = lane < 16 ? -(K / 2) : -height;
  const char* strip = split + pinned(chunk_offset(lane % 16, octet) + first_row * Tile::kRowBytes);
  ToeplitzCorrelation<T, K> correlation(kMmaStrips);
  uint32_t m[4];
  RowWords masks;
  UNROLL for (int i = 0; i < 2; ++i) {
    const int first = 8 * i + lane % 4 * 2;
    masks[i] =
        mask_of(is_present(p, plan, first, lane / 4), is_present(p, plan, first + 1, lane / 4));
  }
  const auto load = [&] { load_matrices<true>(m, strip), strip += Tile::kRowBytes; };
  const auto load_input = [&] {
    load();
    if (kNormed && p.norms.before)
      norms.template apply<kKind>(reinterpret_cast<RowWords&>(m[2]), masks);
  };
  const auto step = [&](uint32_t input_low, uint32_t input_high) {
    correlation.step({m[0], neighbours.of_left(m[1]), m[1], neighbours.of_right(m[0])}, input_low,
                     input_high, bool(p.grad_bias));
  };
  UNROLL for (int row = 0; row < K / 2; ++row) load_input(), correlation.take_input(m[2], m[3]);
#pragma unroll 2
  for (int row = K / 2; row < height; ++row) load_input(), step(m[2], m[3]);
  UNROLL for (int row = 0; row < K / 2; ++row) load(), step(0, 0);
  correlation.write_partial(partial, -(K / 2));
}

// Out of line, or what it keeps in registers would be spilled on the usual path too.
template <typename T, bool kBackward>
__device__ __noinline__ void mend_block(const Problem& p, const NhwcPlan& plan) {
  const Block block(plan);
  const int pixels = p.h.input * p.w.input, images = min(plan.images, p.batch - block.first_image);
  const int channel = block.first_channel + threadIdx.x % Tile::kChannels;
  __syncthreads();
  if (channel >= p.channels) return;
#pragma unroll 1
  for (int i = threadIdx.x / Tile::kChannels; i < images * pixels;
       i += Tile::kThreads / Tile::kChannels) {
    mend_target<T, kBackward>(p, block.first_image + i / pixels, channel, i % pixels / p.w.input,
                              i % p.w.input);
  }
}

template <typename T, int K, bool kBackward, bool kNormed>
__global__ void __launch_bounds__(Tile::kThreads, kBackward&& kNormed ? 2 : 3)
    nhwc_small_map_mma(const __grid_constant__ Problem p, const __grid_constant__ NhwcPlan plan) {
  const int warp = warp_index();
  const Block block(plan);
  const Mover<T> mover(p, plan, block);
  const bool convolves = !kBackward || p.grad_input;
  const bool correlates = kBackward && p.needs_parameter_gradients();
  char* const input = shared_memory();
  const bool stages_input = kNormed ? Tile::stages_input(p) : correlates;
  char* const source = input + stages_input * p.h.input * Tile::kRowBytes;

  await_previous_kernel();
  WarpFilter<T, K, kBackward> filter(p, block.first_channel + warp);
  WarpFilter<T, K, kBackward> next_filter(p, block.first_channel + 8 + warp);
  mover.fetch(kBackward ? p.grad_output : p.input, source);
  if (stages_input) mover.fetch(p.input, input);
  filter.prepare(p), next_filter.prepare(p);
  stages_input ? await_copies<1>() : await_copies<0>();
  if (kNormed && kBackward && p.norms.unfinished) {
    float* const table = reinterpret_cast<float*>(source + p.h.input * Tile::kRowBytes);
    NormFinish<T, 1>::stage(p.norms.unfinished, p.channels, block.first_channel, Tile::kChannels,
                            table);
    __syncthreads();
    mover.finish(table, source);
  }
  mover.transpose(source);
  await_copies<0>();
  if (stages_input) mover.transpose(input);
  __syncthreads();

  FiniteWatch watch;
  char* const split = source + warp * kSlotBytes;
#pragma unroll 1
  for (int octet = 0; octet < 2; ++octet, filter = next_filter) {
    const int channel = block.first_channel + 8 * octet + warp;
    if (channel >= p.channels) break;
    WarpNorms<T> norms(p, channel, kNormed);
    const auto walk = [&]<Activation::Kind kKind>(Activation) {
      if (correlates) {
        correlate<T, K, kNormed, kKind>(p, plan, split, octet,
                                        p.partial_sums<float>(block.partial, channel), norms);
        __syncwarp();
      }
      if (convolves)
        convolve<T, K, kBackward, kNormed, kKind>(p, plan, filter.convolution(), split, octet,
                                                  watch, norms);
    };
    with_known_kind(kNormed ? p.norms.input_activation : Activation{}, walk);
    if (kNormed && p.norms.moments) norms.write(block.partial);
  }
  if (correlates) admit_next_kernel();
  if (!convolves) return;
  const bool needs_mending = watch.tripped_in_block();
  mover.write(kBackward ? p.grad_input : p.output, source);
  if (!kNormed && needs_mending) mend_block<T, kBackward>(p, plan);
}

}  // namespace

void run_nhwc_small_map_mma(const Problem& p, const Plan& chosen, const Device& device) {
  const auto& plan = chosen.as<NhwcPlan>();
  const Grid grid{plan.blocks, plan.threads, plan.shared_bytes, true};
  dispatch_dtype<2, 2>(p.dtype, [&]<typename T>(T) {
    dispatch_value<5, 7>(p.h.filter, [&]<typename K>(K) {
      dispatch_value<false, true>(p.is_normed(), [&]<typename Normed>(Normed) {
        constexpr bool kNormed = Normed::value;
        p.backward ? launch<nhwc_small_map_mma<T, K::value, true, kNormed>>(device, grid, p, plan)
                   : launch<nhwc_small_map_mma<T, K::value, false, kNormed>>(device, grid, p, plan);
      });
    });
  });
}

}  // namespace torch_ext::depthwise
