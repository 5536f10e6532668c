// The arithmetic of batch norm that the CPU and the GPU share. Include after numeric.cuh or simd.h.
#pragma once

#include "batch_norm/problem.h"
#include "common/activation.h"
#include "common/norm/affine.h"
#include "common/norm/shifted_sums.h"
#include "common/number.h"

namespace torch_ext::batch_norm {

// The same sums, taken about `pivot` instead of their own.
template <typename Value>
KERNEL_CODE Sums sums_about(double pivot, const ShiftedSums<Value>& sums) {
  const ShiftedSums<double> moved =
      ShiftedSums<double>{sums.count, sums.pivot, sums.sum, sums.sum_sq}.about(pivot);
  return {moved.sum, moved.sum_sq};
}

// Everything that happens once a channel, between the passes.
template <typename T>
class Channel {
 public:
  using Scalar = Acc<T>;

  // Only starts the loads: on a GPU they arrive together, behind the first pass.
  KERNEL_CODE Channel(const Problem& p, int index, bool is_wanted = true) : index_(index) {
    const auto fetch = [&](RawParameter<T>& raw, const View& view) {
      raw.load(view, index * view.n, is_wanted);
    };
    fetch(weight_, p.weight), fetch(bias_, p.bias);
    fetch(mean_, p.backward ? p.mean : p.running_mean);
    fetch(spread_, p.backward ? p.invstd : p.running_var);
    pivot_.load(p.input, index * p.input.c, is_wanted && !p.backward && p.count() > 0);
  }

  KERNEL_CODE Scalar pivot(const Problem& p) const { return pivot_.value(p.input); }

  // What backward's first pass needs to recompute the activation.
  KERNEL_CODE Coefficients<Scalar> saved(const Problem& p) const {
    return coefficients(p, mean_.value(p.mean), spread_.value(p.invstd));
  }

  // Of all the threads that finish one channel, exactly one `publishes` its results.
  KERNEL_CODE Coefficients<Scalar> finish_forward(const Problem& p, Sums sums,
                                                  bool publishes) const {
    Moments moments{1, mean_.value(p.running_mean), spread_.value(p.running_var)};
    if (p.imported) {
      moments = merge_ranks(p);
    } else if (p.training) {
      const double count = p.count(), shift = per_value(sums.first, count);
      const double squares = sums.second - sums.first * shift;
      moments = {count, pivot(p) + shift, squares < 0 ? 0 : squares};
    }
    const double variance = per_value(moments.second, moments.count);
    const Scalar mean = moments.first;
    const Scalar invstd =
        p.variance_is_invstd ? variance : inverse_root(Scalar(variance + read(p.eps)));
    if (publishes) {
      export_moments(p, moments);
      write(p.mean, mean), write(p.invstd, invstd);
      if (p.training) update_running_statistics(p, moments);
    }
    return coefficients(p, mean, invstd);
  }

  KERNEL_CODE Coefficients<Scalar> finish_backward(const Problem& p, Sums sums,
                                                   bool publishes) const {
    Moments moments{double(p.count()), sums.first, sums.second};
    if (p.imported) moments = imported(p, 0);
    const double invstd = spread_.value(p.invstd);
    if (publishes) {
      export_moments(p, moments);
      write(p.grad_weight, moments.second * invstd), write(p.grad_bias, moments.first);
    }
    Coefficients<Scalar> result = saved(p);
    if (p.training) {
      const double share = per_value(-result.scale, moments.count);
      result.slope = share * moments.second * invstd * invstd;
      result.offset = share * moments.first;
    }
    return result;
  }

 private:
  struct Moments {
    double count, first, second;
  };

  KERNEL_CODE static double per_value(double total, double count) {
    return count > 0 ? total * inverse_of_count(count) : 0;
  }

  KERNEL_CODE Coefficients<Scalar> coefficients(const Problem& p, Scalar mean,
                                                Scalar invstd) const {
    return {mean, p.weight ? invstd * weight_.value(p.weight) : invstd, bias_.value(p.bias), 0, 0};
  }

  KERNEL_CODE void write(const View& view, double value) const {
    if (view) store_parameter<T>(view, index_ * view.n, value);
  }

  KERNEL_CODE void export_moments(const Problem& p, const Moments& moments) const {
    if (!p.exported) return;
    double* entry = p.exported + index_;
    entry[0] = moments.count;
    entry[p.channels] = moments.first;
    entry[2 * int64_t(p.channels)] = moments.second;
  }

  KERNEL_CODE Moments imported(const Problem& p, int64_t rank) const {
    const double* entry = p.imported + 3 * rank * p.channels + index_;
    return {entry[0], entry[p.channels], entry[2 * int64_t(p.channels)]};
  }

  KERNEL_CODE Moments merge_ranks(const Problem& p) const {
    Moments all{};
    ROLLED_ON_GPU for (int rank = 0; rank < p.ranks; ++rank) {
      const Moments one = imported(p, rank);
      const double distance = one.first - all.first,
                   share = per_value(one.count, all.count + one.count);
      all = {all.count + one.count, all.first + distance * share,
             all.second + one.second + all.count * share * distance * distance};
    }
    return all;
  }

  // A cumulative counter is raised only once every channel has read it.
  KERNEL_CODE void update_running_statistics(const Problem& p, const Moments& moments) const {
    if (p.counter && !p.cumulative && index_ == 0) increment(p.counter);
    const double mean = mean_.value(p.running_mean), variance = spread_.value(p.running_var);
    if (moments.count < 2) return write(p.next_mean, mean), write(p.next_var, variance);
    const double momentum = p.cumulative ? per_value(1, *p.counter + 1) : read(p.momentum);
    write(p.next_mean, (1 - momentum) * mean + momentum * moments.first);
    write(p.next_var,
          (1 - momentum) * variance + momentum * per_value(moments.second, moments.count - 1));
  }

  int index_;
  RawParameter<T> weight_, bias_, pivot_;
  RawParameter<T> mean_, spread_;  // forward the running ones, and backward the saved ones
};

// Where a piecewise-linear activation has slope 1: the mask's bit. NaN counts as PyTorch counts it.
template <typename V>
KERNEL_CODE auto passes_gradient(const Activation& activation, V z) {
  const V zero{};
  if (activation.kind == Activation::leaky_relu) return z > zero;
  return activation.kind == Activation::relu6 ? !(z <= zero || z >= zero + 6) : !(z <= zero);
}

}  // namespace torch_ext::batch_norm
