// Channels-last on tensor cores.
//
// A block of 16 warps streams down a tile of the mosaic, 128 columns wide and 16 channels deep,
// four rows a round. Each warp has two jobs. As a mover it owns 32 columns of one of the four rows:
// it fetches them, transposes them into one plane a channel, and takes the results back out. As a
// walker it owns one channel, and overwrites its plane with the results. The two jobs work on
// alternate sets of planes, so a round needs one barrier.
//
// With kNormed, a walker applies the norm before to its plane, and sums for a norm. A mover
// finishes the next norm's gradient.
#include "common/cuda/launch.cuh"
#include "common/norm/finish.cuh"
#include "depthwise/kernels.h"
#include "depthwise/nhwc/mosaic.cuh"
#include "depthwise/nhwc/warp_norms.cuh"
#include "depthwise/walk/mma.cuh"

namespace torch_ext::depthwise {
namespace {

using Tile = NhwcMma;

constexpr int kRowBytes = 2 * Tile::kSourceColumns;
constexpr int kPatchColumns = 32, kPatchBytes = kPatchColumns * Tile::kChannels * 2;

// Where a pixel lies in a set of planes. The swizzle spreads the channels that move together over
// the banks.
DEVICE int plane_offset(int channel, int row, int column) {
  const int swizzle = channel % 2 * 64 + channel / 8 * 32;
  return (channel * Tile::kRows + row) * kRowBytes + (2 * column ^ swizzle);
}

DEVICE int patch_column() { return threadIdx.x / kWarp % 4 * kPatchColumns; }

// A lane's two chunks of its warp's patch of one tensor: 8 channels of two pixels 16 columns apart.
template <typename T>
class Patch {
 public:
  // `pixel` is the lane's first, and `columns` how many of the tile's columns are wanted.
  DEVICE Patch(const Problem& p, const View& view, const NhwcPlan& plan, const Placement& at,
               const MosaicBlock& block, int pixel, int columns)
      : p_(p), view_(view), plan_(plan), at_(at), block_(block) {
    UNROLL for (int i = 0; i < 2; ++i) {
      const int column = patch_column() + pixel + 16 * i;
      const MosaicIndex place = column_of(plan, at, block, column);
      const int offset = offset_in_row(p, view, plan, at, place, channel());
      const bool ends_early = (plan.mosaic.down - 1) * plan.mosaic.across + place.image >= p.batch;
      offsets_[i] = pinned(column < columns ? offset | ends_early : -1);
    }
  }

  // Starts fetching row `count` of the block, or zeros from row `limit` on.
  DEVICE void fetch(int count, int limit, char* to) const {
    const MosaicIndex row = row_of(plan_, at_, block_, count);
    const bool inside = count < limit && row.is_inside(plan_.mosaic.down, at_.height);
    const T* start = row_start<T>(view_, plan_, row);
    with_alignment(plan_, [&]<typename Aligned>(Aligned) {
      UNROLL for (int i = 0; i < 2; ++i) {
        load_chunk<Aligned::value, true>(p_, to + i * kPatchBytes / 2, start + offset(i), channel(),
                                         inside && exists(i, row));
      }
    });
  }

  // For a row of the output's gradient: has L2 fetch the next norm's input.
  DEVICE void prefetch_twin(int count, int limit) const {
    for_each_chunk(count, limit,
                   [&](int, const T* from) { prefetch_to_l2(beside_gradient(p_, from)); });
  }

  // And then finishes that norm's gradient in the chunks that were fetched to `own`.
  DEVICE void finish(int count, int limit, const float* table, char* own) const {
    Pack<T, 8> inputs[2] = {};
    for_each_chunk(count, limit, [&](int i, const T* from) {
      inputs[i] = Pack<T, 8>::load(beside_gradient(p_, from));
    });
    const NormFinish<T, 8> finish(table + threadIdx.x % 2 * 8, Tile::kChannels);
    for_each_chunk(count, limit, [&](int i, const T*) {
      char* const chunk = own + i * kPatchBytes / 2;
      finish(Pack<T, 8>::load(chunk), inputs[i]).store(chunk);
    });
  }

  // `from` is the lane's row for the transposing load that gives it its first chunk.
  DEVICE void write(int count, const char* planes, int from) const {
    const MosaicIndex row = row_of(plan_, at_, block_, count);
    if (unsigned(count) >= block_.rows.size() || !row.is_inside(plan_.mosaic.down, at_.height)) {
      return;
    }
    T* start = row_start<T>(view_, plan_, row);
    Pack<T, 8> chunks[2];
    UNROLL for (int i = 0; i < 2; ++i) {
      load_matrices<true>(chunks[i].items, planes + (from ^ 32 * i));
    }
    with_alignment(plan_, [&]<typename Aligned>(Aligned) {
      UNROLL for (int i = 0; i < 2; ++i) {
        if (exists(i, row))
          write_chunk<Aligned::value>(p_, start + offset(i), channel(), chunks[i]);
      }
    });
  }

 private:
  template <typename Body>
  DEVICE void for_each_chunk(int count, int limit, Body body) const {
    const MosaicIndex row = row_of(plan_, at_, block_, count);
    const bool inside = count < limit && row.is_inside(plan_.mosaic.down, at_.height);
    UNROLL for (int i = 0; i < 2; ++i) {
      if (inside && exists(i, row)) body(i, row_start<T>(view_, plan_, row) + offset(i));
    }
  }

  // Offsets are even. The lowest bit marks a column that the mosaic's last row of images lacks.
  DEVICE int offset(int i) const { return offsets_[i] & ~1; }
  DEVICE bool exists(int i, const MosaicIndex& row) const {
    return !(offsets_[i] & (INT_MIN | (row.image == plan_.mosaic.down - 1)));
  }
  DEVICE int channel() const { return block_.first_channel + threadIdx.x % 2 * 8; }

  const Problem& p_;
  const View& view_;
  const NhwcPlan& plan_;
  const Placement& at_;
  const MosaicBlock block_;
  int offsets_[2];
};

// Turns a fetched patch, in which lane l's chunks lie at 16 * l and 512 bytes further, into planes.
// Matrix rows are picked so that a lane receives 8 adjacent columns of one channel, and so that no
// two rows of a matrix share banks: the far 16 columns are taken from the other 8 channels, and odd
// groups of 8 columns with their pairs swapped.
class Transposer {
 public:
  DEVICE explicit Transposer(int patch_row) {
    const int lane = threadIdx.x % kWarp, m = lane / 8, r = lane % 8, g = lane / 4, t = lane % 4;
    from_ = pinned((8 * (r / 2) + 2 * (m ^ r / 2 % 2) + r % 2) * 32 + r / 4 * 16);
    to_ = pinned(plane_offset(g + t / 2 * 8, patch_row, patch_column() + 8 * t));
  }

  DEVICE void operator()(const char* patch, char* planes) const {
    const bool swapped = threadIdx.x % 2;
    UNROLL for (int half = 0; half < 2; ++half) {
      uint32_t m[4];
      load_matrices<true>(m, patch + (from_ ^ 16 * half));
      const Pack<Half, 8> columns{{swapped ? m[1] : m[0], swapped ? m[0] : m[1],
                                   swapped ? m[3] : m[2], swapped ? m[2] : m[3]}};
      columns.store(planes + (to_ ^ half * plane_offset(8, 0, 0)));
    }
  }

 private:
  int from_, to_;
};

// Which of a walker's elements exist in one tensor. A lane has a pair of columns in each half of a
// row.
class PlaneMasks {
 public:
  DEVICE PlaneMasks(const Problem& p, const NhwcPlan& plan, const Placement& at,
                    const MosaicBlock& block, int columns)
      : plan_(plan), at_(at), block_(block) {
    UNROLL for (int i = 0; i < 4; ++i) {
      const int column = i / 2 * Tile::kSourceColumns / 2 + 2 * (threadIdx.x % kWarp) + i % 2;
      const MosaicIndex place = column_of(plan, at, block, column);
      const bool exists = column < columns && place.is_inside(plan.mosaic.across, at.width);
      const bool ends_early = (plan.mosaic.down - 1) * plan.mosaic.across + place.image >= p.batch;
      usual_[i / 2] |= exists ? 0xffffu << i % 2 * 16 : 0;
      last_[i / 2] |= exists && !ends_early ? 0xffffu << i % 2 * 16 : 0;
    }
  }

  // Of a round's rows from `first` on, of which the block has `limit`. A lane looks up each.
  DEVICE void of_rows(int first, int limit, RowWords (&masks)[Tile::kRows]) const {
    const int count = first + threadIdx.x % kWarp;
    const MosaicIndex row = row_of(plan_, at_, block_, count);
    const bool inside = unsigned(count) < limit && row.is_inside(plan_.mosaic.down, at_.height);
    const unsigned insides = __ballot_sync(kAllLanes, inside);
    const unsigned lasts = __ballot_sync(kAllLanes, row.image == plan_.mosaic.down - 1);
    UNROLL for (int i = 0; i < 2 * Tile::kRows; ++i) {
      const uint32_t columns = lasts >> i / 2 & 1 ? last_[i % 2] : usual_[i % 2];
      masks[i / 2][i % 2] = insides >> i / 2 & 1 ? columns : 0;
    }
  }

 private:
  const NhwcPlan& plan_;
  const Placement& at_;
  const MosaicBlock block_;
  RowWords usual_ = {}, last_ = {};  // the latter in the mosaic's last row of images
};

template <typename T, bool kBackward>
DEVICE void mend_block(const Problem& p, const NhwcPlan& plan, const MosaicBlock& block) {
  const Placement& at = plan.target;
  for (int count = 0; count < block.rows.size(); ++count) {
    const MosaicIndex row = row_of(plan, at, block, count);
    if (!row.is_inside(plan.mosaic.down, at.height)) continue;
    for (int i = threadIdx.x; i < Tile::kColumns * Tile::kChannels; i += blockDim.x) {
      const MosaicIndex column = column_of(plan, at, block, i / Tile::kChannels);
      const int channel = block.first_channel + i % Tile::kChannels;
      if (channel >= p.channels || !column.is_inside(plan.mosaic.across, at.width)) continue;
      const int image = row.image * plan.mosaic.across + column.image;
      if (image < p.batch) mend_target<T, kBackward>(p, image, channel, row.index, column.index);
    }
  }
}

template <typename T, int K, bool kBackward, bool kNormed>
__global__ void __launch_bounds__(Tile::kThreads, 1)
    nhwc_mma(const __grid_constant__ Problem p, const __grid_constant__ NhwcPlan plan) {
  const int lane = threadIdx.x % kWarp, warp = warp_index(), patch_row = warp >> 2;
  const MosaicBlock block(plan, Tile::kColumns);
  const int rows = block.rows.size(), rounds = ceil_div(rows + K - 1, Tile::kRows);
  const bool convolves = !kBackward || p.grad_input;
  const bool correlates = kBackward && p.needs_parameter_gradients();
  const bool normalizes = kNormed && p.norms.before,
             finishes = kNormed && kBackward && p.norms.unfinished;
  const bool stages_input = correlates || (kBackward && normalizes);

  // Shared memory: two sets of planes, then the stages of fetched patches. In backward, each holds
  // the output gradient and then the input. The next norm's table comes last.
  constexpr int kSetBytes = Tile::set_bytes(kBackward);
  char* const patches = shared_memory() + 2 * kSetBytes + warp * kPatchBytes;
  float* const table = reinterpret_cast<float*>(shared_memory() + (2 + plan.stages) * kSetBytes);

  const Patch<T> source(p, kBackward ? p.grad_output : p.input, plan, plan.source, block, lane / 2,
                        Tile::kSourceColumns);
  const Patch<T> input(p, p.input, plan, plan.target, block, lane / 2, Tile::kColumns);
  const auto fetch = [&](int round, int stage) {
    const int count = round * Tile::kRows + patch_row;
    char* to = patches + stage * kSetBytes + 16 * lane;
    if (round < rounds) {
      source.fetch(count, rows + K - 1, to);
      if (stages_input) input.fetch(count, rows, to + Tile::kTensorBytes);
      if (finishes) source.prefetch_twin(count, rows + K - 1);
    }
    commit_copies();
  };
  await_previous_kernel();
#pragma unroll 1
  for (int stage = 0; stage < plan.stages; ++stage) fetch(stage, stage);

  // Rows 2t and 2t + 1 of matrix m become word m of the lanes with that t.
  const Patch<T> target(p, kBackward ? p.grad_input : p.output, plan, plan.target, block,
                        lane % 4 / 2 * 8 + lane / 4, Tile::kColumns);
  const int results = pinned(plane_offset(lane / 2 % 2 * 8 + lane / 8 * 2 + lane % 2, patch_row,
                                          patch_column() + lane / 4 % 2 * 8));
  const Transposer transpose(patch_row);
  int stage = 0;
  const auto move = [&](int round) {
    char* planes = shared_memory() + (round & 1) * kSetBytes;
    if (convolves) target.write((round - 2) * Tile::kRows + patch_row - (K - 1), planes, results);
    if (round >= rounds) return;
    plan.stages == 1 ? await_copies<0>() : await_copies<Tile::kMostStages - 1>();
    char* const patch = patches + stage * kSetBytes;
    if (finishes)
      source.finish(round * Tile::kRows + patch_row, rows + K - 1, table, patch + 16 * lane);
    __syncwarp();
    transpose(patch, planes);
    if (stages_input) transpose(patch + Tile::kTensorBytes, planes + Tile::kTensorBytes);
    __syncwarp();
    fetch(round + plan.stages, stage);
    if (++stage == plan.stages) stage = 0;
  };

  ToeplitzConvolution<T, K> convolution;
  ToeplitzCorrelation<T, K> correlation(kMmaStrips - 1);
  FiniteWatch watch;
  if (finishes)
    NormFinish<T, 1>::stage(p.norms.unfinished, p.channels, block.first_channel, Tile::kChannels,
                            table);
  const float* filters =
      stage_filters<T, K>(p, block.first_channel, Tile::kChannels, shared_memory() + kSetBytes);
  convolution.load_filter(filters + warp * (K * K + 1), kBackward, 0);

  // A strip's window is its own 8 columns and the next strip's, so the last strip gives no results.
  // Lanes name the rows of the four quarters of an A operand, or of its transpose.
  const auto strip_offset = [&](int strip) {
    return plane_offset(warp, 0, strip % kMmaStrips * 8);
  };
  const int window = pinned(strip_offset(lane % 16 + lane / 16));
  const int window_transposed = pinned(strip_offset(lane % 8 + lane / 16 * 8 + lane / 8 % 2));
  const int own_strips = pinned(strip_offset(lane) + lane / 16 * kRowBytes);
  const int own_pair = pinned(plane_offset(warp, 0, 2 * lane));
  const auto own_word = [&](char* planes, int i) -> uint32_t& {
    return *reinterpret_cast<uint32_t*>(planes + own_pair + i * kRowBytes / 2);
  };

  // Results lag K - 1 rows behind, and backward needs their inputs as they were.
  WarpNorms<T> norms(p, block.first_channel + warp, kNormed);
  const PlaneMasks source_masks(p, plan, plan.source, block, Tile::kSourceColumns);
  const PlaneMasks target_masks(p, plan, plan.target, block, Tile::kColumns);
  RowWords raw[K - 1 + Tile::kRows] = {};
  const auto normalize = [&](int round, char* planes) {
    RowWords words[Tile::kRows], masks[Tile::kRows];
    UNROLL for (int i = 0; i < 2 * (K - 1); ++i) raw[i / 2][i % 2] =
        raw[i / 2 + Tile::kRows][i % 2];
    UNROLL for (int i = 0; i < 2 * Tile::kRows; ++i) {
      raw[K - 1 + i / 2][i % 2] = words[i / 2][i % 2] = own_word(planes, i);
    }
    kBackward ? target_masks.of_rows(round * Tile::kRows, rows, masks)
              : source_masks.of_rows(round * Tile::kRows, rows + K - 1, masks);
    with_known_kind(p.norms.input_activation, [&]<Activation::Kind kKind>(Activation) {
      UNROLL for (int i = 0; i < Tile::kRows; ++i) norms.template apply<kKind>(words[i], masks[i]);
    });
    UNROLL for (int i = 0; i < 2 * Tile::kRows; ++i) own_word(planes, i) = words[i / 2][i % 2];
    __syncwarp();
  };

  const auto walk = [&](int round) {
    char* planes = shared_memory() + (round & 1) * kSetBytes;
    if (normalizes) normalize(round, planes + kBackward * Tile::kTensorBytes);
    UNROLL for (int i = 0; i < Tile::kRows && correlates; i += 2) {
      uint32_t inputs[4], grad_output[4];  // two rows of inputs at once
      load_matrices<true>(inputs, planes + Tile::kTensorBytes + own_strips + i * kRowBytes);
      UNROLL for (int j = 0; j < 2; ++j) {
        load_matrices<true>(grad_output, planes + window_transposed + (i + j) * kRowBytes);
        const unsigned own_row = round * Tile::kRows + i + j - K / 2;
        correlation.step(grad_output, inputs[2 * j], inputs[2 * j + 1],
                         p.grad_bias && own_row < rows);
      }
    }
    if (!convolves) return;
    float sums[Tile::kRows * 4];
    UNROLL for (int i = 0; i < Tile::kRows; ++i) {
      uint32_t row[4];
      load_matrices<false>(row, planes + window + i * kRowBytes);
      auto& result = reinterpret_cast<float (&)[4]>(sums[4 * i]);
      convolution.step(row, result);
      if (!kNormed) watch.see(result);
    }
    if (!kNormed && !kBackward && p.activation) activate<float>(p.activation, sums);
    const bool measures = kNormed && p.norms.moments;
    RowWords masks[Tile::kRows];
    if (measures) target_masks.of_rows(round * Tile::kRows - (K - 1), rows, masks);
    if (measures && kBackward) {
      with_known_kind(p.norms.input_activation, [&]<Activation::Kind kKind>(Activation) {
        UNROLL for (int i = 0; i < Tile::kRows; ++i) {
          norms.template add_gradients<kKind>(raw[i], masks[i],
                                              reinterpret_cast<float (&)[4]>(sums[4 * i]));
        }
      });
    }
    __syncwarp();
    UNROLL for (int i = 0; i < Tile::kRows; ++i) {
      const auto row = Pack<T, 4>::from(sums + 4 * i);
      own_word(planes, 2 * i) = row.items[0], own_word(planes, 2 * i + 1) = row.items[1];
      if (measures && !kBackward) norms.add_outputs(row.items, masks[i]);
    }
  };

  // Half the warps move first and half walk first, which keeps both kinds of unit busy.
#pragma unroll 1
  for (int turn = 0; turn < 2 * (rounds + 2); ++turn) {
    const int round = turn / 2;
    if ((turn + patch_row) & 1) {
      move(round);
    } else if (unsigned(round - 1) < rounds) {
      walk(round - 1);
    }
    if (turn % 2) __syncthreads();
  }

  if (correlates) {
    admit_next_kernel();
    if (const int channel = block.first_channel + warp; channel < p.channels) {
      correlation.write_partial(p.partial_sums<float>(block.partial, channel), 0);
    }
  }
  if (kNormed && p.norms.moments) norms.write(block.partial);
  if (!kNormed && watch.tripped_in_block()) mend_block<T, kBackward>(p, plan, block);
}

}  // namespace

void run_nhwc_mma(const Problem& p, const Plan& chosen, const Device& device) {
  const auto& plan = chosen.as<NhwcPlan>();
  const Grid grid{plan.blocks, plan.threads, plan.shared_bytes, true};
  dispatch_dtype<2, 2>(p.dtype, [&]<typename T>(T) {
    dispatch_value<5, 7>(p.h.filter, [&]<typename K>(K) {
      dispatch_value<false, true>(p.is_normed(), [&]<typename Normed>(Normed) {
        if (p.backward)
          return launch<nhwc_mma<T, K::value, true, Normed::value>>(device, grid, p, plan);
        launch<nhwc_mma<T, K::value, false, Normed::value>>(device, grid, p, plan);
      });
    });
  });
}

}  // namespace torch_ext::depthwise
