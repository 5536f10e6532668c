// Staging for channels-first tensors. Rows of 7 or 14 elements are not aligned, so a tile moves as
// runs of flat memory, 16 bytes at a time, and walkers mask the padding as they read.
#pragma once

#include "common/cuda/ptx.cuh"
#include "depthwise/nchw/tiling.h"

namespace torch_ext::depthwise {

// A block keeps its channels, and so its weights, through a share of the tiles.
struct NchwBlock {
  int first_channel, channels, split;
  Share<int> tiles;

  DEVICE NchwBlock(const Problem& p, const NchwPlan& plan)
      : first_channel(blockIdx.x % plan.channel_groups * plan.channels),
        channels(min(plan.channels, p.channels - first_channel)),
        split(blockIdx.x / plan.channel_groups),
        tiles(plan.planes.tiles, plan.splits, split) {}
};

struct NchwTile {
  int first_image, first_position;

  DEVICE NchwTile(const NchwTiling& tiling, int index)
      : first_image(index / tiling.row_tiles * tiling.images),
        first_position(index % tiling.row_tiles * tiling.bands * tiling.rows) {}

  DEVICE void advance(const NchwTiling& tiling) {
    first_position += tiling.bands * tiling.rows;
    if (first_position < tiling.row_tiles * tiling.bands * tiling.rows) return;
    first_position = 0, first_image += tiling.images;
  }
};

// What one walker owns in every tile of its block. Strips of one image lie side by side, then
// images, then bands.
struct WalkerPlace {
  static constexpr int kIdle = 1 << 29;  // an image past any batch's end

  int channel, strip, image, first_position;

  DEVICE WalkerPlace(const NchwTiling& tiling, const NchwBlock& block, int channel, int index)
      : channel(channel), strip(index % tiling.strips) {
    const int band = index / tiling.strips / tiling.images;
    const bool works = band < tiling.bands && channel < block.channels;
    image = pinned(works ? index / tiling.strips % tiling.images : kIdle);
    first_position = pinned(band * tiling.rows);
  }
};

// A walker's way down a staged plane. Rows and columns in the padding can be read, and hold
// whatever lies there.
template <typename T>
struct Column {
  T* at;  // the current row, at the walker's first column
  int row, width;
  int height;  // 0 for an idle walker

  DEVICE bool is_inside() const { return unsigned(row) < unsigned(height); }
  DEVICE uint32_t mask() const { return ((row - height) & ~row) >> 31; }  // all ones if inside
  DEVICE void advance() { at += width, ++row; }
};

// One tensor's part in a block's tiles. In shared memory a run starts at the tile's top row, even
// if that is padding, and keeps the misalignment that it has in global memory.
template <typename T>
class Runs {
 public:
  DEVICE Runs(const Problem& p, const View& view, const NchwPlan& plan, const Placement& at,
              int pitch, const NchwBlock& block, char* shared)
      : p_(p),
        view_(view),
        tiling_(plan.planes),
        at_(at),
        channels_(block.channels),
        pitch_(pitch),
        global_(view.at<T>(0, 0) + int64_t(block.first_channel) * (at.height * at.width)),
        shared_(shared) {}

  DEVICE char* end() const { return shared_ + tiling_.images * pitch_; }

  DEVICE void load(const NchwTile& tile) const {
    const Run run = run_of_crew(tile);
    int byte = (run.begin & ~15) + 16 * crew_member();
#pragma unroll 2
    for (; byte + 16 <= run.end; byte += 16 << tiling_.crew_bits) {
      copy_async<16>(run.shared + byte, run.global + byte, true);
    }
    if (byte < run.end) {
      copy_async_prefix(run.shared + byte, run.global + byte, run.end - byte, view_.end);
    }
  }

  DEVICE void store(const NchwTile& tile) const {
    const Run run = run_of_crew(tile);
    const int whole_begin = min((run.begin + 15) & ~15, run.end);
    const int whole_end = max(run.end & ~15, whole_begin), crew = 1 << tiling_.crew_bits;
#pragma unroll 2
    for (int byte = whole_begin + 16 * crew_member(); byte < whole_end; byte += 16 * crew) {
      Pack<float, 4>::load(run.shared + byte).store(run.global + byte);
    }
    const int head = whole_begin - run.begin, ragged = head + run.end - whole_end;
#pragma unroll 1
    for (int i = crew_member() * sizeof(T); i < ragged; i += crew * sizeof(T)) {
      const int byte = i < head ? run.begin + i : whole_end + i - head;
      Pack<T, 1>::load(run.shared + byte).store(run.global + byte);
    }
  }

  // Where in shared memory a walker starts, misalignment aside. It is the same in every tile.
  DEVICE int start_of(const WalkerPlace& place, int first_column) const {
    const int row = place.channel * at_.height + at_.scale * place.first_position;
    const int offset = (row * at_.width + first_column) * int(sizeof(T));
    return pinned(place.image == WalkerPlace::kIdle ? 0 : place.image * pitch_ + offset);
  }

  DEVICE Column<T> column(const NchwTile& tile, const WalkerPlace& place, int start) const {
    const bool works = tile.first_image + place.image < p_.batch;
    return {reinterpret_cast<T*>(shared_ + start + misalignment(top_of(tile, place.image))),
            top_row(tile) + at_.scale * place.first_position, at_.width, works ? at_.height : 0};
  }

 private:
  // Bytes [begin, end) from a 16-byte boundary in both memories.
  struct Run {
    char *global, *shared;
    int begin, end;
  };

  DEVICE static int misalignment(const T* address) {
    return reinterpret_cast<uintptr_t>(address) % 16;
  }

  DEVICE int top_row(const NchwTile& tile) const {
    return at_.scale * tile.first_position - at_.lead_h;
  }

  DEVICE T* top_of(const NchwTile& tile, int image) const {
    return global_ + (tile.first_image + image) * int64_t(int(view_.n)) + top_row(tile) * at_.width;
  }

  // A crew is the threads that move one run.
  DEVICE int crew_member() const { return threadIdx.x & ((1 << tiling_.crew_bits) - 1); }

  DEVICE Run run_of_crew(const NchwTile& tile) const {
    const int image = threadIdx.x >> tiling_.crew_bits, top = top_row(tile);
    const int first = max(-top, 0), row_bytes = at_.width * sizeof(T);
    const int last = min(at_.scale * tiling_.bands * tiling_.rows + at_.halo, at_.height - top);
    const bool exists =
        image < tiling_.images && tile.first_image + image < p_.batch && first < last;
    T* address = top_of(tile, image);
    const int skew = misalignment(address);
    return {reinterpret_cast<char*>(address) - skew, shared_ + image * pitch_,
            skew + first * row_bytes,
            exists ? skew + ((channels_ - 1) * at_.height + last) * row_bytes : 0};
  }

  const Problem& p_;
  const View& view_;
  const NchwTiling& tiling_;
  const Placement& at_;
  const int channels_, pitch_;
  T* const global_;
  char* const shared_;
};

// A block's passage through its tiles. Shared memory holds the filters and one tile of the target,
// the source and, for the weight gradient, the input. A second stage would cost more in resident
// blocks than it gains.
template <typename T, bool kBackward>
class NchwStream {
 public:
  const NchwBlock block;
  char* const buffers;
  const Runs<T> target, source, input;

  DEVICE NchwStream(const Problem& p, const NchwPlan& plan)
      : block(p, plan),
        buffers(shared_memory() + filter_bytes(plan.channels, p.h.filter)),
        target(p, kBackward ? p.grad_input : p.output, plan, plan.target, plan.planes.target_pitch,
               block, buffers),
        source(p, kBackward ? p.grad_output : p.input, plan, plan.source, plan.planes.source_pitch,
               block, target.end()),
        input(p, p.input, plan, plan.target, plan.planes.target_pitch, block, source.end()),
        p_(p),
        plan_(plan) {}

  // Calls `prepare()` while the first tile is on its way, then `walk(tile)` for each tile.
  template <typename Prepare, typename Walk>
  DEVICE void run(Prepare prepare, Walk walk) const {
    const auto load = [&](const NchwTile& tile) {
      source.load(tile);
      if (kBackward && p_.grad_weight) input.load(tile);
      commit_copies();
    };
    NchwTile next(plan_.planes, block.tiles.begin);
    await_previous_kernel();
    load(next);
    prepare();
#pragma unroll 1
    for (int left = block.tiles.size(); left > 0; --left) {
      const NchwTile tile = next;
      await_copies<0>();
      __syncthreads();
      walk(tile);
      __syncthreads();
      next.advance(plan_.planes);
      if (left > 1) load(next);
      if (!kBackward || p_.grad_input) target.store(tile);
    }
  }

 private:
  const Problem& p_;
  const NchwPlan& plan_;
};

}  // namespace torch_ext::depthwise
