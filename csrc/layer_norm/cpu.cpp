// A task takes some rows. Vectors lie along memory: along a row if that is contiguous, and else
// across a tile of neighbouring rows.
#include <vector>

#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"

#include "common/mixed_dtypes.h"
#include "layer_norm/arithmetic.h"

namespace torch_ext::layer_norm {
namespace {

#define ALWAYS __attribute__((always_inline))

template <typename In, typename Out>
class Worker {
 public:
  using V = Vec<In>;
  using Scalar = Acc<In>;
  static constexpr int L = kLanes<In>, kTileVectors = 16;

  explicit Worker(const Problem& p)
      : p_(p),
        inverse_width_(Scalar(1) / p.width),
        means_(static_cast<Scalar*>(p.means)),
        invstds_(static_cast<Scalar*>(p.invstds)),
        weights_(widened(p.weight, 1)),
        biases_(widened(p.bias, 0)) {}

  void run_task(int task) {
    if (p_.backward) of_columns_.assign(2 * weights_.size(), 0);
    const int64_t unit = p_.inner == 1 ? 1 : L;
    const Share<int64_t> share(ceil_div(p_.row_count(), unit), p_.plan.blocks, task);
    const int64_t end = std::min(share.end * unit, p_.row_count());
    for (int64_t row = share.begin * unit, count = 1; row < end; row += count) {
      if (p_.inner == 1) {
        p_.backward ? backward_row(row) : forward_row(row);
        continue;
      }
      count = std::min({end - row, p_.inner - row % p_.inner, int64_t{kTileVectors * L}});
      const int64_t start = row + row / p_.inner * p_.inner * (p_.width - 1);
      p_.backward ? backward_tile(row, start, count) : forward_tile(row, start, count);
    }
    for (int i = 0; p_.backward && i < 2; ++i) {
      std::copy_n(&of_columns_[i * weights_.size()], p_.width,
                  static_cast<Scalar*>(p_.partials) + (2 * task + i) * int64_t(p_.width));
    }
  }

 private:
  std::vector<Scalar> widened(const View& parameter, Scalar absent) const {
    std::vector<Scalar> values(round_up(p_.width, L), absent);
    for (int c = 0; parameter && c < p_.width; c += L) {
      store(&values[c], load_parameters<In>(parameter, c, p_.width - c, 1));
    }
    return values;
  }

  static INLINE V only(int lanes, V values) {
    return lanes == L ? values : select_by_bits((1u << lanes) - 1, values, V{});
  }

  // Two sums over a row. They move to double before rounding can add up, however wide it is.
  template <typename Terms>
  INLINE std::pair<Scalar, Scalar> sum_row(Terms terms) const {
    constexpr int kStretch = 64 * L;
    double totals[2] = {};
    for (int first = 0; first < p_.width; first += kStretch) {
      V a{}, b{};
      for_each_vector<In>(std::min(kStretch, p_.width - first),
                          [&](int c, auto lanes) ALWAYS { terms(first + c, lanes, a, b); });
      totals[0] += lane_sum(a), totals[1] += lane_sum(b);
    }
    return {totals[0], totals[1]};
  }

  void forward_row(int64_t row) const {
    const In* const x = static_cast<const In*>(p_.input) + row * p_.width;
    Out* const y = static_cast<Out*>(p_.result) + row * p_.width;
    const auto values = [&](int c, int lanes, V& sum, V&) ALWAYS { sum += load(x + c, lanes); };
    const Scalar mean = p_.centres ? sum_row(values).first * inverse_width_ : 0;
    const auto [sum, squares] = sum_row([&](int c, int lanes, V& sum, V& squares) ALWAYS {
      const V distance = only(lanes, load(x + c, lanes) - mean);
      sum += distance, squares += distance * distance;
    });
    const Spread<Scalar> spread(p_, sum, squares, inverse_width_);
    const Scalar invstd = 1 / std::sqrt(spread.variance);
    means_[row] = mean + spread.correction, invstds_[row] = invstd;
    for_each_vector<In>(p_.width, [&](int c, auto lanes) ALWAYS {
      const V z = (load(x + c, lanes) - mean - spread.correction) * invstd;
      store(y + c, z * load(&weights_[c]) + load(&biases_[c]), lanes);
    });
  }

  void backward_row(int64_t row) {
    const In* const x = static_cast<const In*>(p_.input) + row * p_.width;
    const Out* const gradient = static_cast<const Out*>(p_.gradient) + row * p_.width;
    const Scalar mean = p_.centres ? means_[row] : 0, invstd = invstds_[row];
    const Scalar* const weights = weights_.data();
    Scalar *const grad_weight = of_columns_.data(), *const grad_bias =
                                                        grad_weight + weights_.size();
    const auto [sum_h, sum_hz] = sum_row([&](int c, int lanes, V& sum_h, V& sum_hz) ALWAYS {
      const V g = load(gradient + c, lanes), gz = g * ((load(x + c, lanes) - mean) * invstd);
      store(grad_weight + c, load(grad_weight + c) + gz),
          store(grad_bias + c, load(grad_bias + c) + g);
      sum_h += g * load(weights + c), sum_hz += gz * load(weights + c);
    });
    if (!p_.result) return;
    const auto of_row = RowGradient<V>::from(p_, splat<V>(invstd), splat<V>(sum_h),
                                             splat<V>(sum_hz), inverse_width_);
    In* const result = static_cast<In*>(p_.result) + row * p_.width;
    for_each_vector<In>(p_.width, [&](int c, auto lanes) ALWAYS {
      const V z = (load(x + c, lanes) - mean) * invstd;
      store(result + c, of_row(load(gradient + c, lanes) * load(weights + c), z), lanes);
    });
  }

  // Calls `body(vector of the tile, offset, lanes)` across one column of `count` rows.
  template <typename Body>
  INLINE void across(int64_t start, int column, int count, Body body) const {
    for_each_vector<In>(count, [&](int i, auto lanes)
                                   ALWAYS { body(i / L, start + column * p_.inner + i, lanes); });
  }

  void forward_tile(int64_t row, int64_t start, int count) const {
    const In* const x = static_cast<const In*>(p_.input);
    V means[kTileVectors] = {}, sums[kTileVectors] = {}, squares[kTileVectors] = {};
    for (int c = 0; p_.centres && c < p_.width; ++c) {
      across(start, c, count,
             [&](int v, int64_t at, int lanes) ALWAYS { means[v] += load(x + at, lanes); });
    }
    for (V& mean : means) mean *= inverse_width_;
    for (int c = 0; c < p_.width; ++c) {
      across(start, c, count, [&](int v, int64_t at, int lanes) ALWAYS {
        const V distance = load(x + at, lanes) - means[v];
        sums[v] += distance, squares[v] += distance * distance;
      });
    }
    V invstds[kTileVectors];
    for (int v = 0; v * L < count; ++v) {
      const Spread<V> spread(p_, sums[v], squares[v], inverse_width_);
      means[v] += spread.correction, invstds[v] = 1 / square_root(spread.variance);
      store(means_ + row + v * L, means[v], count - v * L);
      store(invstds_ + row + v * L, invstds[v], count - v * L);
    }
    for (int c = 0; c < p_.width; ++c) {
      across(start, c, count,
             [&, weight = weights_[c], bias = biases_[c]](int v, int64_t at, int lanes) ALWAYS {
               const V z = (load(x + at, lanes) - means[v]) * invstds[v];
               store(static_cast<Out*>(p_.result) + at, z * weight + bias, lanes);
             });
    }
  }

  void backward_tile(int64_t row, int64_t start, int count) {
    const In* const x = static_cast<const In*>(p_.input);
    const Out* const gradient = static_cast<const Out*>(p_.gradient);
    V means[kTileVectors], invstds[kTileVectors], sum_h[kTileVectors] = {},
                                                  sum_hz[kTileVectors] = {};
    for (int v = 0; v * L < count; ++v) {
      means[v] = p_.centres ? load(means_ + row + v * L, count - v * L) : V{};
      invstds[v] = load(invstds_ + row + v * L, count - v * L);
    }
    for (int c = 0; c < p_.width; ++c) {
      V grad_weight{}, grad_bias{};
      across(start, c, count, [&](int v, int64_t at, int lanes) ALWAYS {
        const V g = load(gradient + at, lanes),
                gz = g * ((load(x + at, lanes) - means[v]) * invstds[v]);
        grad_weight += gz, grad_bias += g;
        sum_h[v] += g * weights_[c], sum_hz[v] += gz * weights_[c];
      });
      of_columns_[c] += lane_sum(grad_weight),
          of_columns_[weights_.size() + c] += lane_sum(grad_bias);
    }
    RowGradient<V> rows[kTileVectors];
    for (int v = 0; v * L < count; ++v) {
      rows[v] = RowGradient<V>::from(p_, invstds[v], sum_h[v], sum_hz[v], inverse_width_);
    }
    for (int c = 0; p_.result && c < p_.width; ++c) {
      across(start, c, count, [&, weight = weights_[c]](int v, int64_t at, int lanes) ALWAYS {
        const V z = (load(x + at, lanes) - means[v]) * invstds[v];
        store(static_cast<In*>(p_.result) + at, rows[v](load(gradient + at, lanes) * weight, z),
              lanes);
      });
    }
  }

  const Problem& p_;
  const Scalar inverse_width_;
  Scalar *const means_, *const invstds_;
  const std::vector<Scalar> weights_, biases_;
  std::vector<Scalar> of_columns_;  // the weight's gradient, and then the bias's
};

}  // namespace

void run(const Problem& p, const Device&) {
  dispatch_mix(p.input_dtype, p.output_dtype, [&]<typename In, typename Out>(In, Out) {
    parallel_for(p.plan.blocks, 4.0 * p.row_count() * p.width, [&](int64_t begin, int64_t end) {
      Worker<In, Out> worker(p);
      for (int64_t task = begin; task < end; ++task) worker.run_task(task);
    });
  });
}

}  // namespace torch_ext::layer_norm
