// What a thread owns in each row as it walks down an image: `kCount` targets. `fetch` starts the
// loads of a source row, `sum` adds them up across the row, and `store` writes a target row.
#pragma once

#include "avg_pool/kernels.cuh"

namespace torch_ext::avg_pool {

// One column of several channels. If kAdjacent they move as one pack, and neighbouring threads have
// neighbouring channels; otherwise each is in a plane of its own, and neighbouring threads have
// neighbouring columns. Ranges are at most kTaps long, or of any length if that is 0.
template <typename T, int kChannels, bool kAdjacent, int kTaps>
class Channels {
 public:
  using Real = Acc<T>;
  static constexpr bool kMayBeBackward = true;
  static constexpr int kCount = kChannels;
  static constexpr int kPacks = kAdjacent ? 1 : kCount, kWidth = kCount / kPacks;
  static constexpr int kRowsAtOnce = kTaps == 0 ? 1 : kTaps == 1 ? 4 : 2;

  struct Pixel {
    Pack<T, kWidth> packs[kPacks];
  };
  struct Row {
    Pixel pixels[kTaps ? kTaps : 1];
    const T* start;
  };

  DEVICE static int strip_of(const Item& item) { return item.digits[kAdjacent ? 2 : 1]; }

  DEVICE Channels(const Problem& p, const View& source, const Item& item) : p_(p), source_(source) {
    const int channel = item.digits[kAdjacent ? 0 : 2] * kCount;
    const int column = item.digits[kAdjacent ? 1 : 0];
    range_ = p.w.range(column);
    channels_ = p.channels - channel;
    first_ = source.at<T>(item.image, channel, 0, range_.begin);
    target_ = p.target.offset(item.image, channel, 0, column);
    scale_ = Real(p.scale) * p.w.target_weight<Real>(column);
    UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      weights_[tap] = p.w.source_weight<Real>(range_.begin + tap);
    }
  }

  DEVICE void move(int64_t source, int64_t target) { first_ += source, target_ += target; }

  DEVICE Row fetch(int row, bool exists, int64_t offset = 0) const {
    Row result{.start = first_ + row * source_.h + offset};
    UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      result.pixels[tap] = load(result.start + tap * source_.w, exists && tap < range_.size());
    }
    return result;
  }

  DEVICE void sum(const Row& row, Real (&sums)[kCount]) const {
    const auto add = [&](const Pixel& pixel, Real weight, bool is_first) {
      Real values[kCount];
      UNROLL for (int i = 0; i < kPacks; ++i) pixel.packs[i].to(values + i);
      UNROLL for (int i = 0; i < kCount; ++i) {
        sums[i] = is_first ? values[i] * weight : fma(values[i], weight, sums[i]);
      }
    };
    if constexpr (kTaps > 0) {
      UNROLL for (int tap = 0; tap < kTaps; ++tap) add(row.pixels[tap], weights_[tap], tap == 0);
    } else {
      constexpr int kTogether = 4;
      UNROLL for (Real& value : sums) value = 0;
#pragma unroll 1
      for (int first = 0; first < range_.size(); first += kTogether) {
        Pixel pixels[kTogether];
        UNROLL for (int i = 0; i < kTogether; ++i) {
          pixels[i] = load(row.start + (first + i) * source_.w, first + i < range_.size());
        }
        UNROLL for (int i = 0; i < kTogether; ++i) {
          add(pixels[i], p_.w.source_weight<Real>(range_.begin + first + i), false);
        }
      }
    }
  }

  template <bool kAnyDtype>
  DEVICE void store(int row, const Real (&sums)[kCount]) const {
    const Real scale = scale_ * p_.h.target_weight<Real>(row);
    UNROLL for (int i = 0; i < kPacks; ++i) {
      if (i > 0 && i >= channels_) break;
      Real values[kWidth];
      UNROLL for (int j = 0; j < kWidth; ++j) values[j] = sums[i + j] * scale;
      const int64_t offset = target_ + row * p_.target.h + i * p_.target.c;
      if constexpr (kAnyDtype) {
        store_any(p_.target, offset, values);
      } else {
        store_pack(static_cast<T*>(p_.target.data) + offset, values);
      }
    }
  }

 private:
  DEVICE Pixel load(const T* address, bool exists) const {
    Pixel pixel{};
    UNROLL for (int i = 0; i < kPacks; ++i) {
      if (exists && (i == 0 || i < channels_)) {
        pixel.packs[i] = Pack<T, kWidth>::load(address + i * source_.c);
      }
    }
    return pixel;
  }

  const Problem& p_;
  const View& source_;
  Range range_;
  int channels_;
  const T* first_;
  int64_t target_;
  Real scale_, weights_[kTaps ? kTaps : 1];
};

// 16 bytes of a row of the image, and the outputs that go with them. Knowing the window, a thread
// does the sums across the row in registers. It loads the few sources on either side one by one.
template <typename T, int kKernel, int kStride, int kPad, bool kBackward>
class Packs {
  static constexpr int kInputs = 16 / sizeof(T), kOutputs = kInputs / kStride;
  static constexpr int kOwn = kBackward ? kOutputs : kInputs;
  static constexpr int kBefore = kBackward ? (kKernel - 1 - kPad) / kStride : kPad;
  static constexpr int kAfter =
      kBackward ? (kPad + kStride - 1) / kStride : kKernel - kStride - kPad;
  static constexpr int kSources = kBefore + kOwn + kAfter;

 public:
  using Real = Acc<T>;
  static constexpr bool kMayBeBackward = kBackward;
  static constexpr int kCount = kBackward ? kInputs : kOutputs, kRowsAtOnce = 4;

  struct Row {
    Pack<T, kOwn> own;
    T sides[kBefore + kAfter + 1];
  };

  DEVICE static int strip_of(const Item& item) { return item.digits[1]; }

  DEVICE Packs(const Problem& p, const View& source, const Item& item)
      : p_(p),
        has_before_(item.digits[0] > 0),
        has_after_((item.digits[0] + 1) * kOwn < p.w.sources),
        source_(source.at<T>(item.image, item.digits[2]) + item.digits[0] * kOwn),
        target_(p.target.at<T>(item.image, item.digits[2]) + item.digits[0] * kCount) {
    const Real scale = p.scale;
    UNROLL for (Real& weight : weights_) weight = scale;
    if (p.w.weighs_sources || p.w.weighs_targets) {
      UNROLL for (int i = 0; i < kWeights; ++i) {
        const int output = item.digits[0] * kOutputs + i - (kBackward ? kBefore : 0);
        const Range window{output * kStride - kPad, output * kStride - kPad + kKernel};
        const int count = window.within(p.w.counted.begin, p.w.counted.end).size();
        weights_[i] *= reciprocal(Real(max(count, 1)));
      }
    }
  }

  DEVICE void move(int64_t source, int64_t target) { source_ += source, target_ += target; }

  DEVICE Row fetch(int row, bool exists, int64_t offset = 0) const {
    const T* const address = source_ + row * p_.source.h + offset;
    Row result{};
    if (exists) result.own = Pack<T, kOwn>::load(address);
    UNROLL for (int i = 0; i < kBefore; ++i) {
      if (exists && has_before_) result.sides[i] = address[i - kBefore];
    }
    UNROLL for (int i = 0; i < kAfter; ++i) {
      if (exists && has_after_) result.sides[kBefore + i] = address[kOwn + i];
    }
    return result;
  }

  DEVICE void sum(const Row& row, Real (&sums)[kCount]) const {
    Real values[kSources];
    row.own.to(values + kBefore);
    UNROLL for (int i = 0; i < kBefore + kAfter; ++i) {
      values[i < kBefore ? i : kOwn + i] = widen(row.sides[i]);
    }
    UNROLL for (int i = 0; i < kCount; ++i) {
      if constexpr (kBackward) {
        const int last = (i + kPad) / kStride + kBefore;
        sums[i] = values[last] * weights_[last];
        UNROLL for (int j = 0; j < last; ++j) {
          if ((j - kBefore) * kStride - kPad + kKernel > i) sums[i] += values[j] * weights_[j];
        }
      } else {
        sums[i] = values[i * kStride];
        UNROLL for (int tap = 1; tap < kKernel; ++tap) sums[i] += values[i * kStride + tap];
      }
    }
  }

  template <bool>
  DEVICE void store(int row, const Real (&sums)[kCount]) const {
    Real values[kCount];
    UNROLL for (int i = 0; i < kCount; ++i) {
      values[i] = kBackward ? sums[i] : sums[i] * weights_[i % kWeights];
    }
    if (!kBackward && p_.h.weighs_targets) {
      const Real share = p_.h.target_weight<Real>(row);
      UNROLL for (Real& value : values) value *= share;
    }
    store_pack(target_ + row * p_.target.h, values);
  }

 private:
  static constexpr int kWeights = kBackward ? kSources : kOutputs;

  const Problem& p_;
  const bool has_before_, has_after_;
  const T* source_;
  T* target_;
  Real weights_[kWeights];
};

// Either of those in one plane of a volume. A row is then its sum over up to kPlanes source planes.
template <typename Columns, int kPlanes>
class Deep {
 public:
  using Real = Columns::Real;
  static constexpr bool kMayBeBackward = Columns::kMayBeBackward;
  static constexpr int kCount = Columns::kCount;
  static constexpr int kRowsAtOnce = ceil_div(Columns::kRowsAtOnce, kPlanes);

  struct Row {
    typename Columns::Row of_planes[kPlanes];
  };

  DEVICE static int strip_of(const Item& item) { return Columns::strip_of(item); }

  DEVICE Deep(const Pass& pass, const Item& item)
      : columns_(pass.problem, pass.problem.source, item), stride_(pass.depth->source_stride) {
    const Axis& d = pass.depth->axis;
    const Range range = d.range(item.plane);
    planes_ = range.size();
    columns_.move(range.begin * stride_, item.plane * pass.depth->target_stride);
    UNROLL for (int i = 0; i < kPlanes; ++i) {
      weights_[i] = d.source_weight<Real>(range.begin + i) * d.target_weight<Real>(item.plane);
    }
  }

  DEVICE Row fetch(int row, bool exists) const {
    Row result;
    UNROLL for (int i = 0; i < kPlanes; ++i) {
      result.of_planes[i] = columns_.fetch(row, exists && i < planes_, i * stride_);
    }
    return result;
  }

  DEVICE void sum(const Row& row, Real (&sums)[kCount]) const {
    UNROLL for (int i = 0; i < kPlanes; ++i) {
      Real own[kCount];
      columns_.sum(row.of_planes[i], own);
      UNROLL for (int j = 0; j < kCount; ++j) {
        sums[j] = i == 0 ? own[j] * weights_[i] : fma(own[j], weights_[i], sums[j]);
      }
    }
  }

  template <bool kAnyDtype>
  DEVICE void store(int row, const Real (&sums)[kCount]) const {
    columns_.template store<kAnyDtype>(row, sums);
  }

 private:
  Columns columns_;
  const int64_t stride_;
  int planes_;
  Real weights_[kPlanes];
};

}  // namespace torch_ext::avg_pool
