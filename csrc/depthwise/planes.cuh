// Staging for channels-first tensors. Rows of 7 or 14 elements are not aligned, so a tile moves as
// runs of flat memory, 16 bytes at a time, and walkers mask the padding as they read.
#pragma once

#include "common/pipeline.cuh"
#include "depthwise/plan.h"

namespace torch_ext::depthwise {

// A block keeps its channels, and so its weights, through a share of the tiles.
struct PlanesBlock {
  int first_channel, channels, slot;
  Share<int> tiles;

  DEVICE PlanesBlock(const Problem& p, const Plan& plan)
      : first_channel(blockIdx.x % plan.channel_groups * plan.channels),
        channels(min(plan.channels, p.channels - first_channel)),
        slot(blockIdx.x / plan.channel_groups),
        tiles(plan.planes.tiles, plan.slots, slot) {}
};

struct PlanesTile {
  int first_image, first_position;

  DEVICE PlanesTile(const PlanesTiling& tiling, int index)
      : first_image(index / tiling.row_tiles * tiling.images),
        first_position(index % tiling.row_tiles * tiling.bands * tiling.rows) {}

  DEVICE void advance(const PlanesTiling& tiling) {
    first_position += tiling.bands * tiling.rows;
    if (first_position < tiling.row_tiles * tiling.bands * tiling.rows) return;
    first_position = 0, first_image += tiling.images;
  }
};

// What one walker owns in every tile of its block. Strips of one image lie side by side, then
// images, then bands.
struct WalkerPlace {
  int channel, strip, image, band;

  DEVICE WalkerPlace(const PlanesTiling& tiling, int channel, int index)
      : channel(channel),
        strip(index % tiling.strips),
        image(index / tiling.strips % tiling.images),
        band(index / tiling.strips / tiling.images) {}
};

// A walker's way down a staged plane.
template <typename T>
struct Column {
  T* at;      // the current row, at the walker's first column
  int row;    // counted from the first staged row
  int rows;   // that are staged; none for an idle walker
  int width;

  DEVICE bool is_inside() const { return unsigned(row) < unsigned(rows); }
  DEVICE void advance() { at += width, ++row; }
};

// One tensor's part in a block's tiles.
template <typename T>
class Runs {
 public:
  DEVICE Runs(const Problem& p, const View& view, const Plan& plan, const Placement& at, int pitch,
              const PlanesBlock& block)
      : p_(p), view_(view), tiling_(plan.planes), at_(at), block_(block), pitch_(pitch) {}

  DEVICE int bytes() const { return tiling_.images * pitch_; }

  DEVICE void load(const PlanesTile& tile, char* shared) const {
    const Crew crew(tiling_);
    const Run run = run_of(tile, crew.image);
    shared += crew.image * pitch_;
    for (int byte = crew.first_byte; byte < run.end; byte += crew.step) {
      if (byte + 16 <= run.end) {
        copy_async<16>(shared + byte, run.aligned + byte, true);
      } else {
        copy_async_prefix(shared + byte, run.aligned + byte, run.end - byte);
      }
    }
  }

  DEVICE void store(const PlanesTile& tile, const char* shared) const {
    const Crew crew(tiling_);
    const Run run = run_of(tile, crew.image);
    shared += crew.image * pitch_;
    const int whole_begin = min(round_up(run.begin, 16), run.end);
    const int whole_end = max(run.end / 16 * 16, whole_begin);
#pragma unroll 4
    for (int byte = whole_begin + crew.first_byte; byte < whole_end; byte += crew.step) {
      Pack<float, 4>::load(shared + byte).store(run.aligned + byte);
    }
    const int head = whole_begin - run.begin, ragged = head + run.end - whole_end;
    for (int i = crew.first_byte / 16 * sizeof(T); i < ragged; i += crew.step / 16 * sizeof(T)) {
      const int byte = i < head ? run.begin + i : whole_end + i - head;
      Pack<T, 1>::load(shared + byte).store(run.aligned + byte);
    }
  }

  // `first_column` may lie in the padding; so may the row where the walk starts.
  DEVICE Column<T> column(const PlanesTile& tile, char* shared, const WalkerPlace& place,
                          int first_column) const {
    const Run run = run_of(tile, place.image);
    const int row = at_.scale * (tile.first_position + place.band * tiling_.rows) - at_.lead_h -
                    run.first_row;
    const bool works = place.band < tiling_.bands && place.channel < block_.channels;
    T* start = reinterpret_cast<T*>(shared + place.image * pitch_ + run.begin);
    return {start + (place.channel * at_.height + row) * at_.width + first_column, row,
            works ? run.rows : 0, at_.width};
  }

 private:
  // Bytes [begin, end) from a 16-byte boundary.
  struct Run {
    char* aligned;
    int begin, end, first_row, rows;
  };

  // The threads that move one run.
  struct Crew {
    int image, first_byte, step;

    DEVICE explicit Crew(const PlanesTiling& tiling)
        : image(threadIdx.x >> tiling.crew_bits),
          first_byte((threadIdx.x - (image << tiling.crew_bits)) * 16),
          step(16 << tiling.crew_bits) {}
  };

  DEVICE Run run_of(const PlanesTile& tile, int image) const {
    const int top = at_.scale * tile.first_position - at_.lead_h;
    const int bottom = top + at_.scale * tiling_.bands * tiling_.rows + at_.halo;
    const int first_row = max(top, 0), rows = min(bottom, at_.height) - first_row;
    if (image >= tiling_.images || tile.first_image + image >= p_.batch || rows <= 0) return {};
    const int64_t plane = at_.height * at_.width;
    const auto address = reinterpret_cast<uintptr_t>(view_.at<T>(tile.first_image + image, 0) +
                                                     block_.first_channel * plane +
                                                     first_row * at_.width);
    const int begin = address % 16;
    const int elements = ((block_.channels - 1) * at_.height + rows) * at_.width;
    return {reinterpret_cast<char*>(address - begin), begin, begin + elements * int(sizeof(T)),
            first_row, rows};
  }

  const Problem& p_;
  const View& view_;
  const PlanesTiling& tiling_;
  const Placement& at_;
  const PlanesBlock block_;
  const int pitch_;
};

// A block's passage through its tiles. Shared memory holds the filters, the results of one tile
// and the stages of sources (with the inputs beside them, for the weight gradient).
template <typename T, bool kBackward>
class PlanesStream {
 public:
  const PlanesBlock block;
  const Runs<T> source, input, target;

  DEVICE PlanesStream(const Problem& p, const Plan& plan)
      : block(p, plan),
        source(p, kBackward ? p.grad_output : p.input, plan, plan.source, plan.planes.source_pitch,
               block),
        input(p, p.input, plan, plan.target, plan.planes.target_pitch, block),
        target(p, kBackward ? p.grad_input : p.output, plan, plan.target, plan.planes.target_pitch,
               block),
        p_(p),
        plan_(plan) {}

  DEVICE char* results() const {
    return shared_memory() + filter_bytes(plan_.channels, p_.h.filter);
  }

  // Calls `prepare()` while the first tiles are on their way, then `walk(tile, sources, inputs)`
  // for each tile, and writes out what that leaves in `results()`.
  template <typename Prepare, typename Walk>
  DEVICE void run(Prepare prepare, Walk walk) const {
    PlanesTile tile(plan_.planes, block.tiles.begin), ahead = tile;
    Pipeline ring(results() + target.bytes(), plan_.stage_bytes, plan_.stages, plan_.stages,
                  block.tiles.size(), [&](char* stage) {
                    source.load(ahead, stage);
                    if (kBackward && p_.grad_weight) input.load(ahead, stage + source.bytes());
                    ahead.advance(plan_.planes);
                  });
    prepare();
#pragma unroll 1
    for (int i = 0; i < block.tiles.size(); ++i, tile.advance(plan_.planes)) {
      char* stage = ring.next();
      walk(tile, stage, stage + source.bytes());
      __syncthreads();
      ring.refill();
      if (!kBackward || p_.grad_input) target.store(tile, results());
    }
  }

 private:
  const Problem& p_;
  const Plan& plan_;
};

}  // namespace torch_ext::depthwise
