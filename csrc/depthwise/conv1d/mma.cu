// Lines on tensor cores, for the longer 16-bit filters.
//
// A warp reads its tile as matrices whose row m starts at element 8m, so rows overlap. Times the
// filter written as a Toeplitz matrix, 16 rows give 128 consecutive results. The matrix also makes
// up for the tile's skew, which the plan keeps the same in all of a warp's tiles. For the weight
// gradient the rows of the output gradient, transposed, are multiplied by those of the input.
#include "common/cuda/launch.cuh"
#include "depthwise/conv1d/diagonals.cuh"
#include "depthwise/conv1d/staging.cuh"
#include "depthwise/kernels.h"

namespace torch_ext::depthwise {
namespace {

constexpr int kStretch = 128, kStretches = 4;

// Four matrices that cover 16 rows of 16 elements from `first`, down and then across.
template <bool kTransposed>
DEVICE void load_rows(uint32_t (&matrices)[4], const char* buffer, int first) {
  load_matrices<kTransposed>(matrices,
                             buffer + 2 * first + 16 * (threadIdx.x % 16 + threadIdx.x / 16 % 2));
}

template <typename T, int kRoom>
class Band {
 public:
  DEVICE void build(const float* filter, int taps, bool reversed, int skew) {
    const auto entry = [&](int source) {
      const unsigned tap = source + 2 * (threadIdx.x % 4) - threadIdx.x % kWarp / 4 - skew;
      return tap < taps ? filter[reversed ? taps - 1 - tap : tap] : 0.f;
    };
    UNROLL for (int b = 0; b < 2 * kSteps; ++b) {
      blocks_[b / 2][b % 2] = narrow_pair<T>(entry(8 * b), entry(8 * b + 1));
    }
  }

  // Convolves a staged tile and writes it. Zero times infinity is NaN, so its zeros can spoil
  // results whose windows are finite: any NaN is then computed again by the direct formula.
  template <bool kBackward>
  DEVICE void apply(const Problem& p, const char* sources, float bias, const Span<T, kRoom>& target,
                    char* scratch, int image, int channel) const {
    float results[4 * kStretches], probe = 0;
    UNROLL for (int stretch = 0; stretch < kStretches; ++stretch) {
      float sums[4] = {bias, bias, bias, bias};
      UNROLL for (int step = 0; step < kSteps; ++step) {
        uint32_t rows[4];
        load_rows<false>(rows, sources, kStretch * stretch + 16 * step);
        mma<T>(sums, rows, blocks_[step], sums);
      }
      probe = fmaf(sums[0] + sums[2], 0, probe);
      UNROLL for (int i = 0; i < 4; ++i) results[4 * stretch + i] = sums[i];
    }
    if (!kBackward && p.activation) activate<float>(p.activation, results);
    target.write(scratch, results,
                 [](int i) { return i / 2 * 64 + 2 * (threadIdx.x % kWarp) + i % 2; });
    if (!__any_sync(kAllLanes, isnan(probe))) return;
    __syncwarp();
    const int end = min(target.first + target.count, target.length);
    for (int x = target.first + threadIdx.x % kWarp; x < end; x += kWarp) {
      mend_target<T, kBackward>(p, image, channel, 0, x);
    }
  }

 private:
  static constexpr int kSteps = ceil_div(kRoom + 14, 16);
  uint32_t blocks_[kSteps][2];
};

template <typename T, int kRoom>
__global__ void __launch_bounds__(kLineThreads, 5)
    conv1d_mma_forward(const __grid_constant__ Problem p, const __grid_constant__ Conv1dPlan plan) {
  const LineTiles<T, kRoom, false> tiles(p, plan);
  if (tiles.channel >= p.channels) return;
  const float bias = bias_at<T>(p, tiles.channel);
  const auto inputs = [&](int image, int first) {
    return Span<T, kRoom>(p.input, image, tiles.channel, first - p.w.pad,
                          plan.lines.length + p.w.filter - 1, p.w.input);
  };
  Band<T, kRoom> band;
  bool is_built = false;
  const auto fetch = [&](int image, int first, char* stage) { inputs(image, first).fetch(stage); };
  tiles.for_each(fetch, [&](int image, int first, char* stage) {
    const Span<T, kRoom> x = inputs(image, first);
    if (!is_built) band.build(tiles.filter, p.w.filter, false, x.skew()), is_built = true;
    x.fetched(stage);
    __syncwarp();
    const Span<T, kRoom> y(p.output, image, tiles.channel, first, plan.lines.length, p.w.output);
    band.template apply<false>(p, stage, bias, y, tiles.results, image, tiles.channel);
  });
}

// A tile owns some inputs, and the outputs whose last taps read them. The output gradient is staged
// from kLead elements earlier, so that no tap's diagonal is below the first.
template <typename T, int kRoom>
__global__ void __launch_bounds__(kLineThreads, kRoom > kMostLineTaps ? 4 : 5)
    conv1d_mma_backward(const __grid_constant__ Problem p,
                        const __grid_constant__ Conv1dPlan plan) {
  constexpr int kLead = 8, kHalves = ceil_div(kLead + kRoom + 14, 16);
  const LineTiles<T, kRoom, true> tiles(p, plan);
  if (tiles.channel >= p.channels) return;
  const int halo = p.w.filter - 1, lane = threadIdx.x % kWarp, length = plan.lines.length;
  const auto gradients = [&](int image, int first) {
    return Span<T, kRoom>(p.grad_output, image, tiles.channel, first + p.w.pad - halo - kLead,
                          kLead + length + halo, p.w.output);
  };
  const auto inputs = [&](int image, int first) {
    return Span<T, kRoom>(p.input, image, tiles.channel, first, length, p.w.input);
  };

  Band<T, kRoom> band;
  bool is_built = false;
  float products[kHalves][4] = {}, bias_sum = 0;
  const auto fetch = [&](int image, int first, char* stage) {
    gradients(image, first).fetch(stage);
    if (p.grad_weight) inputs(image, first).fetch(stage + tiles.kBytes);
  };
  tiles.for_each(fetch, [&](int image, int first, char* stage) {
    const Span<T, kRoom> dy = gradients(image, first);
    if (!is_built) band.build(tiles.filter, p.w.filter, true, dy.skew()), is_built = true;
    const T* const owned = dy.fetched(stage) + kLead;
    if (lane < inputs(image, first).skew()) reinterpret_cast<T*>(stage + tiles.kBytes)[lane] = T{};
    __syncwarp();
    UNROLL for (int stretch = 0; stretch < kStretches; ++stretch) {
      if (!p.grad_weight) break;
      uint32_t x[4], rows[4];
      load_rows<true>(x, stage + tiles.kBytes, kStretch * stretch);
      UNROLL for (int half = 0; half < kHalves; ++half) {
        load_rows<true>(rows, stage, kStretch * stretch + 16 * half);
        mma<T>(products[half], {rows[0], rows[2], rows[1], rows[3]}, {x[0], x[1]}, products[half]);
      }
    }
    UNROLL for (int i = 0; i < kStretches * kStretch; i += kWarp) {
      if (p.grad_bias && i + lane < length) bias_sum += widen(owned[i + lane]);
    }
    if (!p.grad_input) return;
    const Span<T, kRoom> dx(p.grad_input, image, tiles.channel, first, length, p.w.input);
    band.template apply<true>(p, stage + kLead * sizeof(T), 0, dx, tiles.results, image,
                              tiles.channel);
  });

  if (!p.needs_parameter_gradients()) return;
  float* const parked = reinterpret_cast<float*>(tiles.results);  // and on into the idle ring
  write_diagonals<kRoom>(products, kLead + gradients(0, 0).skew() - inputs(0, 0).skew(), p.w.filter,
                         bias_sum, parked, p.partial_sums<float>(tiles.split, tiles.channel));
}

}  // namespace

void run_conv1d_mma(const Problem& p, const Plan& chosen, const Device& device) {
  const auto& plan = chosen.as<Conv1dPlan>();
  static_assert(kLongestMmaTile + 8 == kStretches * kStretch);
  const Grid grid{plan.blocks, plan.threads, plan.shared_bytes};
  dispatch_dtype<2, 2>(p.dtype, [&]<typename T>(T) {
    dispatch_value<kMostLineTaps, 64, kMostLongTaps>(
        line_room(p.w.filter), [&]<typename Room>(Room) {
          if (p.backward) return launch<conv1d_mma_backward<T, Room::value>>(device, grid, p, plan);
          launch<conv1d_mma_forward<T, Room::value>>(device, grid, p, plan);
        });
  });
}

}  // namespace torch_ext::depthwise
