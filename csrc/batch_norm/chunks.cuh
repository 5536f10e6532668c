// Which 16-byte chunks a thread owns, and the private ring in shared memory that they pass through.
#pragma once

#include "batch_norm/plan.h"
#include "common/cuda/ptx.cuh"

namespace torch_ext::batch_norm {

template <typename T>
constexpr int kWidth = kChunkBytes / sizeof(T);

// Elements [first, last) of a chunk exist; none do if first >= last. With kWhole, the common case,
// it is all or none, addresses are aligned and strides are small.
template <typename T, bool kWhole>
struct ChunkOf {
  unsigned image;
  int element;  // from the start of the thread's channel in that image
  int first, last;
  int64_t bit;    // of the mask
  bool has_bits;  // there, as even an empty chunk between two planes has

  DEVICE bool exists() const { return first < last; }
  DEVICE bool is_partial() const { return !kWhole && last - first < kWidth<T>; }
};

struct Gap {
  int64_t begin, end;
};

// In both layouts the parts of a group take turns, so that the grid sweeps memory in order.

// Channels-last, or other rows. A thread keeps one chunk's worth of columns, and the block walks
// down.
template <typename T, bool kWhole>
class PixelChunks {
 public:
  using Chunk = ChunkOf<T, kWhole>;
  static constexpr bool kAreWhole = kWhole;
  static constexpr int kChannels = kWidth<T>;

  const int lanes, members;  // threads across the group's columns, and threads on each column
  const int member, local_column, column;

  DEVICE PixelChunks(const Problem& p, const Plan& plan, int group, int part)
      : lanes(plan.columns / kChannels),
        members(plan.members),
        member(small_quotient(threadIdx.x, lanes)),
        local_column((threadIdx.x - member * lanes) * kChannels),
        column(group * plan.columns + local_column),
        p_(p),
        plan_(plan),
        first_(part * members),
        last_(pinned(member < members ? min(int(plan.rows.length) - column, kChannels) : 0)) {}

  DEVICE int64_t offset_in(const View&) const { return column; }

  // The group's channel that one of this thread's columns belongs to.
  DEVICE int local_channel(int i) const {
    const int own = local_column + i;
    if (plan_.rows.copies == 1) return own;
    if (plan_.rows.are_planes) return plan_.copies.quotient(own);
    return own - small_quotient(own, plan_.channels) * plan_.channels;
  }

  DEVICE int items() const {
    return plan_.step.quotient_up(max(int(plan_.rows.count) - first_, 0));
  }

  DEVICE Chunk operator[](int item) const {
    const int row = first_ + member + item * plan_.step.value;
    const int last = row < int(plan_.rows.count) ? last_ : 0;
    return {unsigned(row), 0, 0, last, int64_t(uint64_t(unsigned(row)) * mask_pitch()) + column,
            last > 0};
  }

  // The bytes of the mask that follow the group's chunks, and belong to none.
  DEVICE Gap gap_in_mask() const {
    const int64_t used = plan_.rows.count * (mask_pitch() / 8);
    return {used, column == 0 ? p_.mask_bytes() : used};
  }

 private:
  DEVICE unsigned mask_pitch() const { return (unsigned(plan_.rows.length) + 7) & ~7u; }  // bits

  const Problem& p_;
  const Plan& plan_;
  const int first_, last_;
};

// Channels-first. The block walks one channel's planes in chunks that are aligned in a dense
// tensor, so the first and last of a plane may be partly another's.
template <typename T, bool kWhole>
class PlaneChunks {
 public:
  using Chunk = ChunkOf<T, kWhole>;
  static constexpr bool kAreWhole = kWhole;
  static constexpr int kChannels = 1;

  const int channel;

  DEVICE PlaneChunks(const Problem& p, const Plan& plan, int group, int part)
      : channel(group),
        p_(p),
        per_plane_(plan.chunks_per_plane),
        step_(plan.step),
        first_(part * blockDim.x),
        end_(p.batch * per_plane_.value) {}

  DEVICE int64_t offset_in(const View& view) const { return channel * view.c; }
  DEVICE int local_channel(int) const { return 0; }
  DEVICE int items() const { return step_.quotient_up(max(end_ - first_, 0)); }

  DEVICE Chunk operator[](int item) const {
    const int index = first_ + threadIdx.x + item * step_.value, plane = p_.plane;
    const unsigned image = per_plane_.quotient(index);
    const int64_t bit = 8 * (channel * p_.batch * p_.mask_pitch()) + int64_t(index) * kWidth<T>;
    if (kWhole) {
      return {image, int(unsigned(index) * kWidth<T> - image * plane),
              0,     index < end_ ? kWidth<T> : 0,
              bit,   index < end_};
    }
    const int skew = (image * p_.channels + channel) * plane % kWidth<T>;
    const int element = (index - image * per_plane_.value) * kWidth<T> - skew;
    return {
        image, element,     max(-element, 0), index < end_ ? min(plane - element, kWidth<T>) : 0,
        bit,   index < end_};
  }

  DEVICE Gap gap_in_mask() const {
    const int64_t room = p_.batch * p_.mask_pitch();
    return {channel * room + ceil_div(int64_t(end_) * kWidth<T>, 8),
            channel + 1 == p_.channels ? p_.mask_bytes() : (channel + 1) * room};
  }

 private:
  const Problem& p_;
  const Divisor &per_plane_, &step_;
  const int first_, end_;
};

// One tensor's memory from a thread's first channel on.
template <typename T, bool kWhole>
class ChannelStream {
  using Chunk = ChunkOf<T, false>;

 public:
  template <typename Chunks>
  DEVICE ChannelStream(const View& view, const Chunks& chunks)
      : view_(view), start_(static_cast<T*>(view.data) + chunks.offset_in(view)) {
    if (kWhole) start_ = reinterpret_cast<T*>(pinned(reinterpret_cast<uint64_t>(start_)));
  }

  DEVICE void fetch(const ChunkOf<T, true>& chunk, char* slot) const {
    copy_async<16>(slot, address_of(chunk), chunk.exists());
  }

  DEVICE void store(const ChunkOf<T, true>& chunk, const Acc<T> (&values)[kWidth<T>]) const {
    const auto pack = Pack<T, kWidth<T>>::from(values);
    if (chunk.exists()) store_chunk(address_of(chunk), pack);
  }

  // Whatever does not exist is left as it was.
  DEVICE void fetch(const Chunk& chunk, char* slot) const {
    const T* from = address_of(chunk);
    if (misalignment(from) == 0 && chunk.last == kWidth<T>) return copy_async<16>(slot, from, true);
    if (!chunk.exists()) return;
    if (misalignment(from) == 0) {
      return copy_async_prefix(slot, from, chunk.last * sizeof(T), view_.end);
    }
    for_each_piece(
        from, chunk, [&](int byte) { copy_async<4>(slot + byte, bytes(from) + byte, true); },
        [&](int i) { reinterpret_cast<T*>(slot)[i] = from[i]; });
  }

  DEVICE void store(const Chunk& chunk, const Acc<T> (&values)[kWidth<T>]) const {
    T* to = address_of(chunk);
    const auto pack = Pack<T, kWidth<T>>::from(values);
    if (misalignment(to) == 0 && !chunk.is_partial()) return store_chunk(to, pack);
    if (!chunk.exists()) return;
    uint32_t words[4];
    memcpy(words, &pack, sizeof words);
    for_each_piece(
        to, chunk, [&](int byte) { reinterpret_cast<uint32_t*>(to)[byte / 4] = words[byte / 4]; },
        [&](int i) { reinterpret_cast<uint16_t*>(to)[i] = words[i / 2] >> i % 2 * 16; });
  }

 private:
  DEVICE static const char* bytes(const T* address) {
    return reinterpret_cast<const char*>(address);
  }
  DEVICE static int misalignment(const T* address) {
    return reinterpret_cast<uintptr_t>(address) % kChunkBytes;
  }

  DEVICE char* address_of(const ChunkOf<T, true>& chunk) const {
    return reinterpret_cast<char*>(start_ + unsigned(chunk.element)) +
           uint64_t(chunk.image) * unsigned(view_.n * sizeof(T));
  }

  DEVICE T* address_of(const Chunk& chunk) const {
    return start_ + chunk.image * view_.n + chunk.element;
  }

  // Covers a chunk that cannot move whole by 4-byte words, or failing that by elements.
  template <typename Word, typename Element>
  DEVICE static void for_each_piece(const T* address, const Chunk& chunk, Word word,
                                    Element element) {
    if (sizeof(T) > 2 || (misalignment(address) / 2 | chunk.first | chunk.last) % 2 == 0) {
      UNROLL for (int byte = 0; byte < kChunkBytes; byte += 4) {
        const int i = byte / sizeof(T);
        if (i >= chunk.first && i < chunk.last) word(byte);
      }
    } else {
      UNROLL for (int i = 0; i < kWidth<T>; ++i) {
        if (i >= chunk.first && i < chunk.last) element(i);
      }
    }
  }

  const View& view_;
  T* start_;
};

// A thread's slots are both a cache and a pipeline. The first pass walks up: its first items get a
// slot each and stay there, and the others stream through the last kInFlight slots. The second pass
// walks down, so it reads again first what is likeliest to be still in L2. No thread reads
// another's slots, so neither pass has a barrier. `fetch(item, slot)` starts an item's copies and
// `use(item, slot)` consumes them.
class Ring {
 public:
  DEVICE Ring(const Plan& plan, int items)
      : plan_(plan),
        items_(items),
        kept_(max(plan.slots - kInFlight, 0)),
        first_(pinned(plan.scratch_bytes + threadIdx.x * kChunkBytes)) {}

  template <typename Fetch>
  DEVICE void start_up(Fetch fetch) const {
#pragma unroll 1
    for (int item = 0; item < kInFlight; ++item) {
      if (item < items_) fetch(item, slot(item));
      commit_copies();
    }
  }

  template <typename Fetch, typename Use>
  DEVICE void walk_up(Fetch fetch, Use use) const {
    int used = 0, fetched = index_of(kInFlight);
#pragma unroll 1
    for (int item = 0; item < items_; ++item) {
      await_copies<kInFlight - 1>();
      use(item, slot(used));
      if (item + kInFlight < items_) fetch(item + kInFlight, slot(fetched));
      commit_copies();
      if (++used == kept_ + kInFlight) used = kept_;
      if (++fetched == kept_ + kInFlight) fetched = kept_;
    }
  }

  // Fetches, for the items that hold a slot between the passes, what the first has not left there.
  template <typename Fetch>
  DEVICE void start_down(Fetch fetch) const {
#pragma unroll 1
    for (int item = 0; item < min(kept_, items_ - kInFlight); ++item) fetch(item, slot(item));
#pragma unroll 1
    for (int item = items_ - 1; item >= items_ - kInFlight; --item) {
      if (item >= 0) fetch(item, slot(index_of(item)));
      commit_copies();
    }
  }

  template <typename Fetch, typename Use>
  DEVICE void walk_down(Fetch fetch, Use use) const {
    int index = index_of(items_ - 1);
#pragma unroll 1
    for (int item = items_ - 1; item >= 0; --item, --index) {
      await_copies<kInFlight - 1>();
      use(item, slot(index));
      if (item - kInFlight >= kept_) fetch(item - kInFlight, slot(index));
      commit_copies();
      if (index == kept_ && item > kept_) index += kInFlight;
    }
  }

 private:
  DEVICE char* slot(int index) const { return shared_memory() + first_ + index * plan_.slot_bytes; }
  DEVICE int index_of(int item) const {
    return item < kept_ ? item : kept_ + (item - kept_) % kInFlight;
  }

  const Plan& plan_;
  const int items_, kept_, first_;
};

}  // namespace torch_ext::batch_norm
