// The small products on the CPU. A task takes a few images, which share each row of a weight; or,
// for the parameters' gradients, one such row.
#include <vector>

#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"

#include "squeeze_excite/arithmetic.h"

namespace torch_ext::squeeze_excite {
namespace {

constexpr int kImages = 4;

template <typename T>
class Products {
 public:
  using V = Vec<T>;
  using Scalar = Acc<T>;
  static constexpr int L = kLanes<T>;

  explicit Products(const Problem& p) : p_(p) {}

  void forward(int first, int end) const {
    for_each_vector_of(first, end, p_.channels, [&](int image, int c, int lanes) {
      store(saved(image).means + c, total(image, 0, c, lanes) / Scalar(p_.plane), lanes);
    });
    times_rows(p_.reduce_weight, p_.reduce_bias, p_.hidden, p_.channels, first, end,
               &Vectors<Scalar>::means, &Vectors<Scalar>::hidden);
    for_each_vector_of(first, end, p_.hidden, [&](int image, int unit, int lanes) {
      V values[] = {load(saved(image).hidden + unit, lanes)};
      activate<Scalar>(p_.hidden_activation, values);
      store(saved(image).activated + unit, values[0], lanes);
    });
    times_rows(p_.expand_weight, p_.expand_bias, p_.channels, p_.hidden, first, end,
               &Vectors<Scalar>::activated, &Vectors<Scalar>::logits);
  }

  // Leaves each image's share of the norm's two sums in the place of its first part's.
  void backward(int first, int end) const {
    for_each_vector_of(first, end, p_.channels, [&](int image, int c, int lanes) {
      const V slope = gate_slope<Scalar>(p_, load(saved(image).logits + c, lanes));
      store(gradients(image).logits + c, total(image, kGTimesA, c, lanes) * slope, lanes);
    });
    times_columns(p_.expand_weight, p_.channels, p_.hidden, first, end, &Vectors<Scalar>::logits,
                  &Vectors<Scalar>::hidden);
    for_each_vector_of(first, end, p_.hidden, [&](int image, int unit, int lanes) {
      V inputs[] = {load(saved(image).hidden + unit, lanes)};
      V values[] = {load(gradients(image).hidden + unit, lanes)};
      activate_backward<Scalar>(p_.hidden_activation, inputs, values);
      store(gradients(image).hidden + unit, values[0], lanes);
    });
    times_columns(p_.reduce_weight, p_.hidden, p_.channels, first, end, &Vectors<Scalar>::hidden,
                  &Vectors<Scalar>::means);
    for_each_vector_of(first, end, p_.channels, [&](int image, int c, int lanes) {
      Channel<V> channel{};
      channel.gate = gate_of<Scalar>(p_, load(saved(image).logits + c, lanes));
      channel.grad_mean = load(gradients(image).means + c, lanes) / Scalar(p_.plane);
      store(gradients(image).means + c, channel.grad_mean, lanes);
      for (int s = 0; p_.norms.before && s < 2; ++s) {
        const V sum =
            channel.norm_sum(total(image, kGTimesS + s, c, lanes), total(image, kS + s, c, lanes));
        store(p_.sums_at<Scalar>(image, 0, kS + s) + c, sum, lanes);
      }
    });
  }

  // One row of a weight's gradient, and its bias's.
  void sum_row(const View& weight, const View& bias, int row, int columns,
               Scalar* Vectors<Scalar>::* output, Scalar* Vectors<Scalar>::* input) const {
    for_each_vector<T>(columns, [&](int column, auto lanes) {
      V sum{};
      for (int image = 0; image < p_.batch; ++image) {
        sum += (gradients(image).*output)[row] * load(saved(image).*input + column, lanes);
      }
      store_parameters<T>(weight, weight.offset(row, column, 0, 0), sum, lanes, weight.c);
    });
    if (!bias) return;
    Scalar sum = 0;
    for (int image = 0; image < p_.batch; ++image) sum += (gradients(image).*output)[row];
    store_parameter<T>(bias, row * bias.n, sum);
  }

  void write_moments(int channel) const {
    p_.norms.moments[channel] = double(p_.batch) * p_.plane;
    for (int64_t s = 0; s < 2; ++s) {
      double sum = 0;
      for (int image = 0; image < p_.batch; ++image) {
        sum += p_.sums_at<Scalar>(image, 0, kS + s)[channel];
      }
      p_.norms.moments[(1 + s) * p_.channels + channel] = sum;
    }
  }

 private:
  using Field = Scalar* Vectors<Scalar>::*;

  Vectors<Scalar> saved(int image) const { return p_.vectors<Scalar>(p_.saved, image); }
  Vectors<Scalar> gradients(int image) const { return p_.vectors<Scalar>(p_.gradients, image); }

  template <typename Body>
  static void for_each_vector_of(int first, int end, int count, Body body) {
    for (int image = first; image < end; ++image) {
      for (int i = 0; i < count; i += L) body(image, i, std::min(L, count - i));
    }
  }

  V total(int image, int sum, int channel, int lanes) const {
    V total{};
    for (int part = 0; part < p_.tiling.parts; ++part) {
      total += load(p_.sums_at<Scalar>(image, part, sum) + channel, lanes);
    }
    return total;
  }

  static INLINE V weights_at(const View& weight, int row, int column, int lanes) {
    return load_parameters<T>(weight, weight.offset(row, column, 0, 0), lanes, weight.c);
  }

  void times_rows(const View& weight, const View& bias, int rows, int columns, int first, int end,
                  Field input, Field output) const {
    const Scalar* inputs[kImages];
    for (int i = 0; i < kImages; ++i) inputs[i] = saved(std::min(first + i, end - 1)).*input;
    for (int row = 0; row < rows; ++row) {
      V sums[kImages] = {};
      for_each_vector<T>(columns, [&](int column, auto lanes) {
        const V weights = weights_at(weight, row, column, lanes);
        UNROLL for (int i = 0; i < kImages; ++i) sums[i] +=
            weights * load(inputs[i] + column, lanes);
      });
      RawParameter<T> shift;
      shift.load(bias, row * bias.n);
      for (int image = first; image < end; ++image) {
        (saved(image).*output)[row] = lane_sum(sums[image - first]) + shift.value(bias);
      }
    }
  }

  void times_columns(const View& weight, int rows, int columns, int first, int end, Field input,
                     Field output) const {
    const Scalar* inputs[kImages];
    for (int i = 0; i < kImages; ++i) inputs[i] = gradients(std::min(first + i, end - 1)).*input;
    for_each_vector<T>(columns, [&](int column, auto lanes) {
      V sums[kImages] = {};
      for (int row = 0; row < rows; ++row) {
        const V weights = weights_at(weight, row, column, lanes);
        UNROLL for (int i = 0; i < kImages; ++i) sums[i] += weights * inputs[i][row];
      }
      for (int image = first; image < end; ++image) {
        store(gradients(image).*output + column, sums[image - first], lanes);
      }
    });
  }

  const Problem& p_;
};

}  // namespace

void run_products(const Problem& p, const Device&) {
  const double work = 0.5 * p.batch * p.channels * p.hidden;
  dispatch_dtype(p.dtype, [&]<typename T>(T) {
    using Own = Vectors<Acc<T>>;
    const Products<T> products(p);
    parallel_for(ceil_div(p.batch, kImages), work, [&](int64_t begin, int64_t end) {
      for (int first = begin * kImages; first < end * kImages; first += kImages) {
        const int last = std::min(first + kImages, p.batch);
        p.backward ? products.backward(first, last) : products.forward(first, last);
      }
    });
    if (!p.backward) return;
    parallel_for(p.hidden, work, [&](int64_t begin, int64_t end) {
      for (int unit = begin; unit < end; ++unit) {
        products.sum_row(p.grad_reduce_weight, p.grad_reduce_bias, unit, p.channels, &Own::hidden,
                         &Own::means);
      }
    });
    parallel_for(p.channels, work, [&](int64_t begin, int64_t end) {
      for (int channel = begin; channel < end; ++channel) {
        products.sum_row(p.grad_expand_weight, p.grad_expand_bias, channel, p.hidden, &Own::logits,
                         &Own::activated);
        if (p.norms.before) products.write_moments(channel);
      }
    });
  });
}

}  // namespace torch_ext::squeeze_excite
