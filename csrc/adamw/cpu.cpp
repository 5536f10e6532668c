// AdamW on the CPU. The parameters are cut into tasks of equal length, and all threads share them.
#include <algorithm>
#include <numeric>

#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"

#include "adamw/update.h"

namespace torch_ext::adamw {
namespace {

constexpr int64_t kTaskElements = 8192;

// Elements that are evenly spaced in each of a parameter's tensors.
struct Run {
  int64_t index, count;
  int64_t offsets[kRoles], strides[kRoles];
};

class Tasks {
 public:
  explicit Tasks(const Problem& p) : parameters_(p.parameters) {
    for (const Parameter& parameter : parameters_) {
      firsts_.push_back(count);
      count += ceil_div(parameter.arrays.count, kTaskElements);
      elements_ += parameter.arrays.count;
    }
  }

  // Calls `body(task, parameter's position, run)` for every run, those of a task in order.
  template <typename Body>
  void for_each_run(double work_an_element, Body body) const {
    parallel_for(count, work_an_element * elements_, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const size_t owner = std::ranges::upper_bound(firsts_, task) - firsts_.begin() - 1;
        const Parameter& parameter = parameters_[owner];
        int64_t index = (task - firsts_[owner]) * kTaskElements;
        const int64_t last = std::min(index + kTaskElements, parameter.arrays.count);
        while (index < last) {
          const Run run = run_at(parameter.strides.get(), index, last);
          body(task, owner, run);
          index += run.count;
        }
      }
    });
  }

  int64_t count = 0;

 private:
  static Run run_at(const Strides* strides, int64_t index, int64_t last) {
    Run run{index, last - index};
    for (int role = 0; role < kRoles; ++role) {
      run.offsets[role] = index;
      run.strides[role] = strides ? strides->of[role][0] : 1;
    }
    if (strides) {
      strides->locate(index, run.offsets);
      run.count = std::min(run.count, strides->sizes[0] - index % strides->sizes[0]);
    }
    return run;
  }

  const std::vector<Parameter>& parameters_;
  std::vector<int64_t> firsts_;
  int64_t elements_ = 0;
};

template <typename T>
double sum_squares(const Arrays& arrays, const Run& run) {
  constexpr int kChains = 4, kStep = kChains * kLanes<T>;
  const T* const grad = static_cast<const T*>(arrays.of[kGrad]) + run.offsets[kGrad];
  const int64_t stride = run.strides[kGrad];
  Vec<T> sums[kChains] = {};
  int64_t i = 0;
  for (; stride == 1 && i + kStep <= run.count; i += kStep) {
    UNROLL for (int chain = 0; chain < kChains; ++chain) {
      const Vec<T> values = load(grad + i + chain * kLanes<T>);
      sums[chain] += values * values;
    }
  }
  for (; i < run.count; i += kLanes<T>) {
    const Vec<T> values = load(grad + i * stride, run.count - i, stride);
    sums[0] += values * values;
  }
  return lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// The arguments are copies, so that no store can be thought to change them. kPlain leaves amsgrad
// and compensation out of the loop.
template <typename T, typename S, bool kPlain>
__attribute__((flatten)) void update_run(const Coefficients<Acc<T>> c, Arrays arrays, const Run run,
                                         bool is_flat) {
  constexpr int kPrefetchElements = 256;
  if (kPlain) arrays.of[kMaxExpAvgSq] = arrays.of[kResidual] = nullptr;
  Words index{};
  for (int lane = 0; lane < kLanes<float>; ++lane) index[lane] = run.index + lane;
  const auto update_vector = [&](int64_t i, int64_t count, auto stride_of) {
    const auto address = [&]<typename E>(Role role, E) {
      return static_cast<E*>(arrays.of[role]) + run.offsets[role] + i * stride_of(role);
    };
    Vec<T> x[kRoles] = {};
    for_each_role<T, S>(arrays, [&](Role role, auto element) {
      __builtin_prefetch(address(role, element) + kPrefetchElements);
      x[role] = load(address(role, element), count, stride_of(role));
    });
    if (!kPlain && c.dithers) {
      update<T, S, true>(c, arrays, x, index + uint32_t(i));
    } else {
      update<T, S, false>(c, arrays, x, index);
    }
    for_each_role<T, S>(arrays, [&](Role role, auto element) {
      if (role != kGrad) store(address(role, element), x[role], count, stride_of(role));
    });
  };
  int64_t i = 0;
  for (; is_flat && i + kLanes<T> <= run.count; i += kLanes<T>) {
    update_vector(i, kLanes<T>, [](Role) { return 1; });
  }
  for (; i < run.count; i += kLanes<T>) {
    update_vector(i, run.count - i, [&](Role role) { return run.strides[role]; });
  }
}

void measure(const Problem& p, const Tasks& tasks) {
  std::vector<double> squares(tasks.count);
  tasks.for_each_run(0.5, [&](int64_t task, size_t owner, const Run& run) {
    const Parameter& parameter = p.parameters[owner];
    dispatch_dtype(parameter.dtype,
                   [&]<typename T>(T) { squares[task] += sum_squares<T>(parameter.arrays, run); });
  });
  write_norm(p.scaling, std::accumulate(squares.begin(), squares.end(), 0.0));
}

void update_all(const Problem& p, const Tasks& tasks) {
  std::vector<AnyCoefficients> coefficients;
  coefficients.reserve(p.parameters.size());
  for (const Parameter& each : p.parameters) {
    coefficients.emplace_back(each.dtype, *each.hyperparameters, p.scaling, each.step, each.seed);
  }
  tasks.for_each_run(4, [&](int64_t, size_t owner, const Run& run) {
    const Parameter& parameter = p.parameters[owner];
    dispatch_dtypes(parameter.dtype, parameter.state_dtype, [&]<typename T, typename S>(T, S) {
      const Coefficients<Acc<T>>& c = coefficients[owner].as<T>();
      const bool is_plain = !c.dithers && !parameter.arrays.of[kMaxExpAvgSq];
      const auto update = is_plain ? update_run<T, S, true> : update_run<T, S, false>;
      if (!c.skips) update(c, parameter.arrays, run, !parameter.strides);
    });
  });
}

}  // namespace

void run(const Problem& p, const Device&) {
  const Tasks tasks(p);
  if (p.measures) measure(p, tasks);
  if (p.updates) update_all(p, tasks);
}

}  // namespace torch_ext::adamw
