// Cubic filters of 3 or 5 taps a side, at stride 1 or 2.
//
// A thread has a small tile of one channel, and walks it through the depth. It holds the filter in
// registers, and a ring of the target planes that are under way. Each source that it loads goes
// into all of those, so the work is nearly all multiply-adds, and L1 serves what tiles share.
// Neighbouring threads lie along memory: across channels if those are last, and else along a row.
//
// Backward, the weight's gradient is the same products with the input in the filter's place.
#include "common/cuda/launch.cuh"

#include "depthwise3d/patch.cuh"
#include "depthwise3d/plan.h"

namespace torch_ext::depthwise3d {
namespace {

template <typename T, Tile kTile>
class Walker {
  static constexpr int K = kTile.filter, S = kTile.depth_stride;
  static constexpr bool kBackward = kTile.is_backward(), kWrites = kTile.writes(),
                        kCorrelates = kTile.correlates();
  static constexpr int kRows = kTile.rows().targets, kColumns = kTile.columns().targets;
  static constexpr int kSourceRows = kTile.rows().sources();
  static constexpr int kSourceColumns = kTile.columns().sources();

  // A step takes in so many source planes, and finishes so many of the ring's.
  static constexpr int kTaken = kBackward ? 1 : S, kFinished = kBackward ? S : 1;
  static constexpr int kRing = kBackward ? K : (K - 1) / S + 1;

  using Ring = float[kRing][kRows][kColumns];
  using Own = Patch<T, kTile.order, kRows, kColumns>;
  using Window = Patch<T, kTile.order, kSourceRows, kSourceColumns, K / 2>;

 public:
  float weights[K][K][K], bias = 0;
  float weight_sums[K][K][K] = {}, bias_sum = 0;

  DEVICE void run(const Problem& p, const Walk& walk, int channel, int64_t item) {
    constexpr Span kDown = kTile.rows(), kAcross = kTile.columns();
    const int across = walk.digits[0].take_digit(item), down = walk.digits[1].take_digit(item);
    const int begin = walk.digits[2].take_digit(item) * walk.segment;
    const unsigned planes = min(walk.segment, p.targets.depth - begin);
    const int row = kDown.first_target(down, p.h.pad),
              column = kAcross.first_target(across, p.w.pad);
    const int source_row = kDown.first_source(down, p.h.pad),
              source_column = kAcross.first_source(across, p.w.pad);
    Own own(p.targets, row, column);
    Window window(p.sources, source_row, source_column);
    const int64_t origin = p.targets.offset(item, channel, begin, row, column);
    const T* const corner = static_cast<const T*>(p.source) +
                            p.sources.offset(item, channel, 0, source_row, source_column);

    // Only steps that have a source are taken. `oldest` counts the ring's from the segment's start.
    const int pad = p.d.pad, last = begin + planes - 1;
    int step = kBackward ? ceil_div(max(begin + pad - K + 1, 0), S) : max(begin, pad / S);
    const int last_step = kBackward ? min((last + pad) / S, p.sources.depth - 1)
                                    : min(last + kRing - 1, (p.sources.depth - 1 + pad) / S);
    int oldest = (kBackward ? step * S - pad : step - kRing + 1) - begin;
    int plane = kBackward ? step : step * S - pad;

    // Elements outside the image are never loaded, and stay zero.
    typename Window::Row sources[kSourceRows] = {};
    typename Own::Row coming[kFinished][kRows] = {};
    const auto source_plane = [&](int index) {
      return corner + min(max(index, 0), p.sources.depth - 1) * p.sources.d;
    };
    const auto load_inputs = [&](int index, typename Own::Row(&rows)[kRows]) {
      const T* const from = static_cast<const T*>(p.input) + origin + index * p.targets.d;
      if (!p.input || index >= planes) return void(memset(rows, 0, sizeof rows));
      UNROLL for (int r = 0; r < kRows; ++r) own.load(from, r, rows[r]);
    };
    const auto store = [&](int index, const float (&values)[kRows][kColumns]) {
      if (!kWrites || !p.target || index >= planes) return;
      T* const to = static_cast<T*>(p.target) + origin + index * p.targets.d;
      UNROLL for (int r = 0; r < kRows; ++r) own.store(to, r, values[r]);
    };

    // Between steps, the planes under way lie at the rings' ends.
    Ring sums, inputs;
    UNROLL for (int r = 0; r < kSourceRows; ++r) window.load(source_plane(plane), r, sources[r]);
    UNROLL for (int age = kFinished; age < kRing; ++age) {
      typename Own::Row rows[kRows] = {};
      if (kCorrelates) load_inputs(oldest + age - kFinished, rows);
      for_each_target([&](int r, int c) {
        sums[age][r][c] = bias, inputs[age][r][c] = Own::value(rows[r], c);
      });
    }
    UNROLL for (int i = 0; i < kFinished * kCorrelates; ++i) {
      load_inputs(oldest + kRing - kFinished + i, coming[i]);
    }

#pragma unroll 1
    for (; step <= last_step; ++step, oldest += kFinished) {
      own.keep_packed(), window.keep_packed();
      for_each_target([&](int r, int c) {
        UNROLL for (int age = 0; age < kRing; ++age) {
          if (const int older = age + kFinished; older < kRing) {
            sums[age][r][c] = sums[older][r][c], inputs[age][r][c] = inputs[older][r][c];
          } else {
            sums[age][r][c] = bias, inputs[age][r][c] = Own::value(coming[older - kRing][r], c);
            if (kCorrelates && sizeof(T) == 2) settle(inputs[age][r][c]);
          }
        }
      });
      UNROLL for (int i = 0; i < kFinished * kCorrelates; ++i) {
        load_inputs(oldest + kRing + i, coming[i]);
      }

      // A source counts for the bias where its filter's centre falls.
      float centres = 0;
      UNROLL for (int taken = 0; taken < kTaken; ++taken, ++plane) {
        const bool exists = kTaken == 1 || unsigned(plane) < p.sources.depth;
        const T* const next = source_plane(plane + 1);
        UNROLL for (int r = 0; r < kSourceRows; ++r) {
          float values[kSourceColumns];
          UNROLL for (int c = 0; c < kSourceColumns; ++c) {
            values[c] = exists ? Window::value(sources[r], c) : 0;
            if (sizeof(T) == 2) settle(values[c]);  // or the load would need a second register
          }
          window.load(next, r, sources[r]);
          multiply(taken, r, values, sums, inputs, centres);
        }
      }
      if (kCorrelates && oldest + K / 2 < planes) bias_sum += centres;
      UNROLL for (int age = 0; age < kFinished; ++age) store(oldest + age, sums[age]);
    }

    // The rest have all their sources. A stride can leave planes after them that have none.
    UNROLL for (int age = kFinished; age < kRing; ++age, ++oldest) store(oldest, sums[age]);
    for_each_target([&](int r, int c) { sums[0][r][c] = bias; });
    for (; kFinished > 1 && oldest < int(planes); ++oldest) store(oldest, sums[0]);
  }

 private:
  template <typename Body>
  DEVICE static void for_each_target(Body body) {
    UNROLL for (int r = 0; r < kRows; ++r) { UNROLL for (int c = 0; c < kColumns; ++c) body(r, c); }
  }

  // Adds one row of sources to all that it reaches. Every index here is a constant.
  DEVICE void multiply(int taken, int row, const float (&values)[kSourceColumns], Ring& sums,
                       const Ring& inputs, float& centres) {
    constexpr Span kDown = kTile.rows(), kAcross = kTile.columns();
    UNROLL for (int column = 0; column < kSourceColumns; ++column) {
      UNROLL for (int age = 0; age < kRing; ++age) {
        for_each_target([&](int r, int c) {
          const unsigned z = kBackward ? age : (kRing - 1 - age) * S + taken;
          const unsigned y = kDown.tap(r, row), x = kAcross.tap(c, column);
          if (z >= K || y >= K || x >= K) return;
          if (kWrites) sums[age][r][c] += values[column] * weights[z][y][x];
          if (!kCorrelates) return;
          weight_sums[z][y][x] += values[column] * inputs[age][r][c];
          if (z == K / 2 && y == K / 2 && x == K / 2) centres += values[column];
        });
      }
    }
  }
};

// Shared memory holds first the block's filters, and later its threads' sums.
constexpr int kSumPitch = kWalkThreads + 1;

// nvcc takes no struct as a kernel's template argument.
template <int kFilter, int kDepthStride, int kStride, Job kJob, Order kOrder>
struct Fixed {
  static constexpr Tile kTile{kFilter, kDepthStride, kStride, kJob, kOrder};
};

template <typename T, typename Shape>
__global__ void __launch_bounds__(kWalkThreads, Shape::kTile.resident_blocks())
    walk_volumes(const __grid_constant__ Problem p, const __grid_constant__ Walk walk) {
  constexpr Tile kTile = Shape::kTile;
  constexpr int K = kTile.filter, kTaps = kTile.taps();
  const int first = blockIdx.x % walk.groups * walk.width, slot = blockIdx.x / walk.groups;
  const int width = min(walk.width, p.channels - first);
  const int own = kTile.is_last() ? threadIdx.x % walk.width : threadIdx.x / walk.members;
  const int member = kTile.is_last() ? threadIdx.x / walk.width : threadIdx.x % walk.members;
  const bool is_live = own < width && member < walk.members;
  float* const table = reinterpret_cast<float*>(shared_memory());
  await_previous_kernel();

  Walker<T, kTile> walker;
  if constexpr (kTile.writes()) {
#pragma unroll 8
    for (int i = threadIdx.x; i < width * kTaps; i += kWalkThreads) {
      table[i] = rounded<T>(load_parameter<T>(p.weight, first * kTaps + i));
    }
    if (!p.backward && is_live) {
      walker.bias = rounded<T>(load_parameter<T>(p.bias, (first + own) * p.bias.n));
    }
    __syncthreads();
    UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      walker.weights[tap / K / K][tap / K % K][tap % K] = table[is_live * own * kTaps + tap];
    }
  }
#pragma unroll 1
  for (int64_t item = slot * walk.members + member; is_live && item < walk.items;
       item += walk.slots * walk.members) {
    walker.run(p, walk, first + own, item);
  }

  if (!kTile.correlates() || !p.input) return;
  __syncthreads();
  if (is_live) {
    float* const parked = table + own * walk.members + member;
    UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      parked[tap * kSumPitch] = walker.weight_sums[tap / K / K][tap / K % K][tap % K];
    }
    parked[kTaps * kSumPitch] = walker.bias_sum;
  }
  __syncthreads();
  for (int entry = threadIdx.x; entry < width * (kTaps + 1); entry += kWalkThreads) {
    const int channel = entry / (kTaps + 1), tap = entry % (kTaps + 1);
    const float* const parked = table + tap * kSumPitch + channel * walk.members;
    float total = 0;
    for (int i = 0; i < walk.members; ++i) total += parked[i];
    p.partial<float>(slot, first + channel, tap) = total;
  }
}

template <typename T, int kDepthStride, int kStride, Order kOrder>
void launch_if_planned(const Problem& p, const Walk& walk, const Device& device) {
  const auto offer = [&]<int kFilter, Job kJob>() {
    using Shape = Fixed<kFilter, kDepthStride, kStride, kJob, kOrder>;
    const Tile& tile = walk.tile;
    if (tile != Shape::kTile) return;
    const int floats = tile.correlates() ? (tile.taps() + 1) * kSumPitch : walk.width * tile.taps();
    const Grid grid{int64_t(walk.groups) * walk.slots, kWalkThreads, floats * int(sizeof(float)),
                    true};
    launch<walk_volumes<T, Shape>>(device, grid, p, walk);
  };
  offer.template operator()<3, Job::output>();
  offer.template operator()<3, Job::both_gradients>();
  offer.template operator()<5, Job::output>();
  offer.template operator()<5, Job::input_gradient>();
  offer.template operator()<5, Job::weight_gradient>();
}

}  // namespace

void launch_walk(const Problem& p, const Walk& walk, const Device& device) {
  dispatch_dtype<2, 4>(p.dtype, [&]<typename T>(T) {
    dispatch_value<false, true>(p.channels_last, [&]<typename Last>(Last) {
      constexpr Order kOrder = Last::value ? Order::channels : Order::columns;
      launch_if_planned<T, 1, 1, kOrder>(p, walk, device);
      launch_if_planned<T, 1, 2, kOrder>(p, walk, device);
      launch_if_planned<T, 2, 2, kOrder>(p, walk, device);
    });
    if constexpr (sizeof(T) == 2) launch_if_planned<T, 1, 1, Order::pairs>(p, walk, device);
  });
}

}  // namespace torch_ext::depthwise3d
