// Pooling of dense rows of any length and alignment, at stride 1 or 2.
//
// A block copies its sources to shared memory as one stretch, and its targets back as another. In
// between, a thread works out a few adjacent targets of a line, or of each row of a strip.
#include "avg_pool/kernels.cuh"
#include "common/cuda/stretch.cuh"

namespace torch_ext::avg_pool {
namespace {

template <typename T>
class Tile {
 public:
  int planes, first_column;
  Range rows, columns, source_rows, source_columns;

  // Starts the copies.
  DEVICE explicit Tile(const Pass& pass) : pass_(pass) {
    const Problem& p = pass.problem;
    const StretchTiling& tiling = pass.stretch;
    const int band = pass.digits[0].quotient(blockIdx.x), group = pass.digits[1].quotient(band);
    const int top = (band - group * pass.digits[1].value) * tiling.rows;
    const int plane = group * tiling.planes;
    planes = min(tiling.planes, p.batch - plane);
    first_column = (blockIdx.x - band * pass.digits[0].value) * tiling.columns - tiling.shift;
    rows = {top, min(top + tiling.rows, p.h.targets)};
    columns = Range{first_column, first_column + tiling.columns}.within(0, p.w.targets);
    source_rows = sources_of(p.h, rows), source_columns = sources_of(p.w, columns);

    const auto place = [&](const View& view, int width, Range rows, Range columns, int& origin) {
      origin = rows.begin * width + columns.begin;
      const int end = (planes - 1) * int(view.n) + (rows.end - 1) * width + columns.end;
      return Stretch<T>{view.at<T>(plane, 0) + origin, end - origin};
    };
    const Stretch<T> source =
        place(p.source, p.w.sources, source_rows, source_columns, source_origin_);
    await_previous_kernel();
    source.fetch(shared_memory(), p.source);
    commit_copies();
    target_ = place(p.target, p.w.targets, rows, columns, target_origin_);
    source_origin_ -= source.skew(), target_origin_ -= target_.skew();
  }

  DEVICE static void await() { await_copies<0>(), __syncthreads(); }

  // Where these are, or would be, in the first row of one of the tile's planes.
  DEVICE const T* source(int plane, int column) const {
    return reinterpret_cast<const T*>(shared_memory()) +
           (plane * int(pass_.problem.source.n) + column - source_origin_);
  }
  DEVICE T* target(int plane, int column) const {
    return reinterpret_cast<T*>(shared_memory() + pass_.stretch.target_offset) +
           (plane * int(pass_.problem.target.n) + column - target_origin_);
  }

  template <int kCount>
  DEVICE static Present<kCount> within(Range range, int first) {
    return {range.begin - first, range.end - first};
  }

  DEVICE void store() const {
    __syncthreads();
    target_.store(shared_memory() + pass_.stretch.target_offset);
  }

 private:
  DEVICE static Range sources_of(const Axis& axis, Range targets) {
    return {axis.range(targets.begin).begin, axis.range(targets.end - 1).end};
  }

  const Pass& pass_;
  Stretch<T> target_;
  int source_origin_, target_origin_;
};

// One over the length of an output's window.
DEVICE float share_of(const Axis& axis, int output) {
  const int begin = output * axis.stride - axis.pad;
  const int count = min(begin + axis.kernel, axis.counted.end) - max(begin, axis.counted.begin);
  return reciprocal(float(max(count, 1)));
}

template <int kCount>
DEVICE void weigh(const Axis& w, int first_output, float (&values)[kCount]) {
  UNROLL for (int i = 0; i < kCount; ++i) values[i] *= share_of(w, first_output + i);
}

// At stride 1, backward is a pooling like forward, whose windows start this far before a target.
DEVICE int lead_of(const Problem& p, const Axis& axis) {
  return p.backward ? axis.kernel - 1 - axis.pad : axis.pad;
}

// A thread's columns. Its windows have kTaps, or in a line up to so many. kSpreads is backward at
// stride 2, where each source reaches the targets of its own and of later cells.
template <typename T, int kTaps, int kStride, bool kSpreads>
class Strip {
  static constexpr bool kIsLine = kTaps == kMostLineTaps;
  static constexpr int kInputs = stretch_inputs(kIsLine, kStride), kOutputs = kInputs / kStride;
  static constexpr int kDepth = ceil_div(kTaps, kStride);
  static constexpr int kSpan = kSpreads ? kOutputs + kDepth - 1 : kInputs + kTaps - kStride;

 public:
  static constexpr int kCount = kSpreads ? kInputs : kOutputs;

  DEVICE Strip(const Problem& p, const Tile<T>& tile, int plane, int column)
      : p_(p),
        rows_(tile.source_rows),
        column_(column),
        first_(kSpreads ? (column + p.w.pad) / kStride - (kDepth - 1)
                        : column * kStride - lead_of(p, p.w)),
        sources_(tile.source(plane, first_)),
        targets_(tile.target(plane, column)),
        is_read_(tile.template within<kSpan>(tile.source_columns, first_)),
        is_written_(tile.template within<kCount>(tile.columns, column)) {
    if (!kIsLine && (p.w.weighs_sources || p.w.weighs_targets)) {
      UNROLL for (float& share : shares_) share = 1;
      weigh(p.w, p.w.weighs_sources ? first_ : column_, shares_);
    }
  }

  DEVICE void pool_line() {
    float sums[kCount];
    sum_across(0, sums), store(0, sums);
  }

  // `sums[age]` has the rows of the latest age + 1 steps. They age for free, as each sum reads the
  // younger one.
  DEVICE void pool_down(Range targets) {
    constexpr int kTaken = kSpreads ? 1 : kStride, kGiven = kSpreads ? kStride : 1;  // rows a step
    const int lead = kSpreads ? p_.h.pad : 0;
    const int first = (targets.begin + lead) / kGiven, last = (targets.end - 1 + lead) / kGiven;
    float sums[kGiven][kDepth][kCount] = {}, row[kCount];
#pragma unroll 1
    for (int step = first - (kDepth - 1); step <= last; ++step) {
      UNROLL for (int j = 0; j < kStride; ++j) {
        if (j < kTaken) {
          sum_across(kSpreads ? step : kStride * (step + kDepth - 1) - lead_of(p_, p_.h) + j, row);
        }
        auto& own = sums[kSpreads ? j : 0];
        UNROLL for (int age = (kTaps - 1 - j) / kStride; age >= 0; --age) {
          UNROLL for (int i = 0; i < kCount; ++i) {
            own[age][i] = !kSpreads && j > 0 ? own[age][i] + row[i]
                          : age > 0          ? own[age - 1][i] + row[i]
                                             : row[i];
          }
        }
      }
      UNROLL for (int j = 0; j < kGiven; ++j) {
        const int target = step * kGiven + j - lead;
        if (target >= targets.begin && target < targets.end)
          store(target, sums[j][(kTaps - 1 - j) / kStride]);
      }
    }
  }

 private:
  // A strip of a plane has worked out its shares beforehand.
  template <int kValues>
  DEVICE void weigh_across(int first_output, float (&values)[kValues]) const {
    UNROLL for (int i = 0; i < kValues; ++i) {
      values[i] *= kIsLine ? share_of(p_.w, first_output + i) : shares_[i];
    }
  }

  DEVICE void sum_across(int row, float (&sums)[kCount]) {
    constexpr bool kMayBeBackward = kSpreads || kStride == 1;
    if (!kIsLine && (row < rows_.begin || row >= rows_.end)) {
      UNROLL for (float& sum : sums) sum = 0;
      return;
    }
    is_read_.read(sources_ + row * p_.w.sources, values_);
    if (kMayBeBackward && p_.w.weighs_sources) weigh_across(first_, values_);
    if (kMayBeBackward && !kIsLine && p_.h.weighs_sources) {
      UNROLL for (float& value : values_) value *= share_of(p_.h, row);
    }
    UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      if (kIsLine && tap >= kStride && tap >= p_.w.kernel) break;
      UNROLL for (int i = 0; i < kOutputs; ++i) {
        float& sum = sums[kSpreads ? i * kStride + tap % kStride : i];
        const float value = values_[kSpreads ? kDepth - 1 + i - tap / kStride : i * kStride + tap];
        sum = tap < (kSpreads ? kStride : 1) ? value : sum + value;
      }
    }
  }

  DEVICE void store(int row, const float (&sums)[kCount]) const {
    float scale = scale_, values[kCount];
    if (!kSpreads && !kIsLine && p_.h.weighs_targets) scale *= share_of(p_.h, row);
    UNROLL for (int i = 0; i < kCount; ++i) values[i] = sums[i] * scale;
    if constexpr (!kSpreads) {
      if (p_.w.weighs_targets) weigh_across(column_, values);
    }
    is_written_.write(targets_ + row * p_.w.targets, values);
  }

  const Problem& p_;
  const Range rows_;
  const int column_, first_;
  const T* const sources_;
  T* const targets_;
  const Present<kSpan> is_read_;
  const Present<kCount> is_written_;
  const float scale_ = p_.scale;
  float values_[kSpan] = {}, shares_[kSpan];
};

template <typename T, int kTaps, int kStride, bool kSpreads>
__global__ void stretches(const __grid_constant__ Pass pass) {
  constexpr bool kIsLine = kTaps == kMostLineTaps;
  using Own = Strip<T, kTaps, kStride, kSpreads>;
  const StretchTiling& tiling = pass.stretch;
  const Tile<T> tile(pass);
  tile.await();
#pragma unroll 1
  for (int item = threadIdx.x; item < tile.planes * tiling.strips.value * tiling.across.value;
       item += blockDim.x) {
    const int band = tiling.across.quotient(item);
    const int plane = kIsLine ? band : tiling.strips.quotient(band);
    const int column = tile.first_column + (item - band * tiling.across.value) * Own::kCount;
    Own strip(pass.problem, tile, plane, column);
    if constexpr (kIsLine) {
      strip.pool_line();
    } else {
      const int top = tile.rows.begin + (band - plane * tiling.strips.value) * pass.rows;
      strip.pool_down({top, min(top + pass.rows, tile.rows.end)});
      break;  // a block of planes has a thread for each item
    }
  }
  tile.store();
}

// Lines at stride 1, with windows no shorter than a segment. Each window of a thread's is a
// suffix of its segment, a core that they all share, and a prefix of what follows the core. The
// core comes from the totals of other threads. Nothing is subtracted.
template <typename T>
__global__ void segments(const __grid_constant__ Pass pass) {
  constexpr int R = stretch_columns(sizeof(T));
  const Problem& p = pass.problem;
  const StretchTiling& tiling = pass.stretch;
  const Tile<T> tile(pass);
  const int items = tile.planes * tiling.across.value, whole = p.w.kernel / R;
  const auto for_each_segment = [&](auto body) {
    UNROLL for (int own = 0; own < kOwnSegments; ++own) {
      const int item = threadIdx.x + own * blockDim.x, plane = tiling.across.quotient(item);
      const int column = tile.first_column + (item - plane * tiling.across.value) * R;
      if (item < items) body(own, item, plane, column);
    }
  };
  const auto read = [&](int plane, int from, float (&values)[R]) {
    tile.template within<R>(tile.source_columns, from).read(tile.source(plane, from), values);
    if (p.w.weighs_sources) weigh(p.w, from, values);
  };

  // Of each segment, and of its start, which ends a core. They lie just before the targets.
  auto* const totals = reinterpret_cast<float2*>(shared_memory() + tiling.target_offset) - items;
  const Present<R> ends_core(0, p.w.kernel - whole * R);
  const int lead = lead_of(p, p.w);
  float suffixes[kOwnSegments][R] = {};
  tile.await();
  for_each_segment([&](int own, int item, int plane, int column) {
    auto& sums = suffixes[own];
    read(plane, column - lead, sums);
    float start = 0;
    UNROLL for (int i = 0; i < R - 1; ++i) {
      if (ends_core[i]) start += sums[i];
    }
    UNROLL for (int i = R - 2; i >= 0; --i) sums[i] += sums[i + 1];
    totals[item] = {sums[0], start};
  });
  __syncthreads();
  for_each_segment([&](int own, int item, int plane, int column) {
    if (column >= tile.columns.end) return;
    auto& sums = suffixes[own];
    float tail[R] = {}, rest = totals[item + whole].y;
    read(plane, column - lead + p.w.kernel, tail);
#pragma unroll 1
    for (int i = 1; i < whole; ++i) rest += totals[item + i].x;
    UNROLL for (int i = 0; i < R; ++i) sums[i] = (sums[i] + rest) * float(p.scale), rest += tail[i];
    if (p.w.weighs_targets) weigh(p.w, column, sums);
    tile.template within<R>(tile.columns, column).write(tile.target(plane, column), sums);
  });
  tile.store();
}

}  // namespace

void launch_stretches(const Pass& pass, const Device& device) {
  const Problem& p = pass.problem;
  const int taps = p.is_line() ? kMostLineTaps : p.w.kernel;
  dispatch_dtype<2, 4>(p.source.dtype, [&]<typename T>(T) {
    if (pass.kernel == Kernel::segments) return launch_pass<segments<T>>(pass, device);
    dispatch_value<2, 3, 4, kMostPlaneTaps, kMostLineTaps>(taps, [&]<typename Taps>(Taps) {
      if (p.w.stride == 1) return launch_pass<stretches<T, Taps::value, 1, false>>(pass, device);
      if (p.backward) return launch_pass<stretches<T, Taps::value, 2, true>>(pass, device);
      launch_pass<stretches<T, Taps::value, 2, false>>(pass, device);
    });
  });
}

}  // namespace torch_ext::avg_pool
