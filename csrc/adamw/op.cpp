#include <cmath>

#include "adamw/members.h"
#include "common/host/json.h"
#include "common/host/request.h"

namespace torch_ext::adamw {
namespace {

using Tensors = std::vector<Tensor>;

// A group's entries in the op's `numbers` and `options`. _ops/adamw_step.py writes them.
struct GroupNumbers {
  double lr, beta1, beta2, eps, weight_decay;
};
struct GroupOptions {
  enum Compensation { none, stochastic, kahan };
  int64_t size, formula, compensation, amsgrad, maximize;
  int64_t lr, beta1, beta2;  // positions in `scalars`, or -1 for the number
};

template <typename Record, typename Word>
std::vector<Record> read_records(const char* name, const std::vector<Word>& words, size_t count) {
  if (words.size() * sizeof(Word) != count * sizeof(Record)) {
    fail(kOp, "expected ", count * sizeof(Record) / sizeof(Word), " ", name, ", got ",
         words.size());
  }
  std::vector<Record> records(count);
  std::copy_n(reinterpret_cast<const char*>(words.data()), count * sizeof(Record),
              reinterpret_cast<char*>(records.data()));
  return records;
}

Hyperparameters read_group(const GroupNumbers& numbers, const GroupOptions& options,
                           const Tensors& scalars, const Argument& beside) {
  const auto number = [&](const char* name, double value, int64_t position) {
    if (position >= int64_t(scalars.size())) {
      fail(kOp, "expected a tensor for ", name, ", got none");
    }
    if (position < 0) return Number{value};
    return Argument(kOp, name, scalars[position]).number_beside(beside);
  };
  const auto bounded = [&](const char* name, double value, int64_t position, double bound) {
    const Number found = number(name, value, position);
    if (!(found.value >= 0 && found.value < bound)) {
      fail(kOp, "expected ", name, " in [0, ", bound, "), got ", found.value);
    }
    return found;
  };
  // A schedule that ends at zero may overshoot it, which stock lets pass.
  const auto scheduled = [&](const char* name, double value, int64_t position) {
    const Number found = number(name, value, position);
    if (!std::isfinite(found.value)) fail(kOp, "expected a finite ", name, ", got ", found.value);
    return found;
  };
  if (uint64_t(options.formula) > 2 || uint64_t(options.compensation) > 2) {
    fail(kOp, "expected a formula and a compensation from 0 to 2, got ", options.formula, " and ",
         options.compensation);
  }
  return {scheduled("lr", numbers.lr, options.lr),
          bounded("beta1", numbers.beta1, options.beta1, 1),
          bounded("beta2", numbers.beta2, options.beta2, 1),
          bounded("eps", numbers.eps, -1, INFINITY).value,
          scheduled("weight_decay", numbers.weight_decay, -1).value,
          Formula(options.formula),
          bool(options.maximize),
          options.compensation != GroupOptions::none};
}

// Hands out a list's entries to the parameters that need one.
template <typename Entry>
class Queue {
 public:
  Queue(const char* name, const std::vector<Entry>& entries) : name_(name), entries_(entries) {}

  const Entry& next(size_t position) {
    if (taken_ == entries_.size()) {
      fail(kOp, "expected ", name_, " for parameter ", position, ", got a list of only ", taken_);
    }
    return entries_[taken_++];
  }

  void expect_used_up() const {
    if (taken_ < entries_.size()) {
      fail(kOp, "expected a list of ", taken_, " for ", name_, ", got one of ", entries_.size());
    }
  }

 private:
  const char* name_;
  const std::vector<Entry>& entries_;
  size_t taken_ = 0;
};

// With neither `measures` nor `updates`, this only checks its arguments.
std::string step(const Request& request, StableListHandle params, StableListHandle grads,
                 StableListHandle exp_avgs, StableListHandle exp_avg_sqs,
                 StableListHandle max_exp_avg_sqs, StableListHandle residuals,
                 StableListHandle steps, Ints seed_list, Tensors scalars,
                 std::vector<double> number_list, Ints option_list, OptionalTensor grad_scale,
                 OptionalTensor found_inf, OptionalTensor grad_norm, double max_norm, bool measures,
                 bool updates) {
  const TensorList tensors[] = {params,          grads,     exp_avgs, exp_avg_sqs,
                                max_exp_avg_sqs, residuals, steps};
  if (tensors[kParam].handles.empty()) fail(kOp, "expected one parameter or more, got none");
  const size_t count = tensors[kParam].handles.size();
  const Member first(tensors[kParam].handles[0], kParam, 0);
  const Tensor first_tensor = first.tensor();
  const Argument beside(kOp, "parameter 0", first_tensor), norm(kOp, "grad_norm", grad_norm);
  Problem p{.measures = measures && norm, .updates = updates};
  if (grad_scale) {
    p.scaling.grad_scale = Argument(kOp, "grad_scale", *grad_scale).number_beside(beside);
  }
  if (found_inf) p.scaling.found_inf = Argument(kOp, "found_inf", *found_inf).number_beside(beside);
  if (norm) {
    if (!(max_norm >= 0)) fail(kOp, "expected max_grad_norm of 0 or more, got ", max_norm);
    if (norm.dtype() != DType::float64) norm.expect_dtype(ScalarType::Float);
    p.scaling.norm = norm.expect_device_of(beside).expect_sizes({}).data;
    p.scaling.norm_dtype = norm.dtype(), p.scaling.max_norm = max_norm;
  }

  const size_t groups = number_list.size() * sizeof(double) / sizeof(GroupNumbers);
  const auto numbers = read_records<GroupNumbers>("numbers", number_list, groups);
  const auto options = read_records<GroupOptions>("options", option_list, groups);
  std::vector<Hyperparameters> hyperparameters(groups);
  std::vector<Queue<AtenTensorHandle>> lists;
  for (int role = 0; role <= kStep; ++role) lists.emplace_back(kNames[role], tensors[role].handles);
  Queue seeds("seed", seed_list);
  Footprints footprints(count);
  p.parameters.reserve(count);
  for (size_t g = 0; g < groups; ++g) {
    hyperparameters[g] = read_group(numbers[g], options[g], scalars, beside);
    for (int64_t i = 0; i < options[g].size; ++i) {
      const size_t position = p.parameters.size();
      const auto next = [&](int role) {
        return Member(lists[role].next(position), role, position);
      };
      Member members[kRoles] = {next(kParam), next(kGrad), next(kExpAvg), next(kExpAvgSq)};
      if (options[g].amsgrad) members[kMaxExpAvgSq] = next(kMaxExpAvgSq);
      if (options[g].compensation == GroupOptions::kahan && size_of(members[kParam].dtype()) == 2) {
        members[kResidual] = next(kResidual);
      }
      p.parameters.push_back(read_parameter(members, next(kStep), first, footprints));
      p.parameters.back().hyperparameters = &hyperparameters[g];
      if (hyperparameters[g].dithers) p.parameters.back().seed = seeds.next(position);
    }
  }
  for (const auto& list : lists) list.expect_used_up();
  footprints.expect_separate();

  const DeviceScope device(beside);
  const int64_t bytes = workspace_bytes(p, request.limits_of(device));
  if (request.only_plans()) {
    return JsonObject("adamw").add("tensors", count).add("workspace_bytes", bytes).str();
  }
  if (!p.measures && !p.updates) return "";
  p.workspace = request.scratch(bytes, {&beside});
  run(p, device);
  return "";
}

}  // namespace

#ifndef USE_CUDA
STABLE_TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_with_plan(
      library, "_adamw_step",
      "Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] exp_avgs, "
      "Tensor(c!)[] exp_avg_sqs, Tensor(d!)[] max_exp_avg_sqs, Tensor(e!)[] residuals, "
      "Tensor(f!)[] steps, int[] seeds, Tensor[] scalars, float[] numbers, int[] options, "
      "Tensor? grad_scale, Tensor? found_inf, Tensor(g!)? grad_norm, float max_grad_norm, "
      "bool measures, bool updates");
}
#endif

TORCH_EXT_KERNELS(library) { WithPlan<&step>::implement(library, "_adamw_step"); }

}  // namespace torch_ext::adamw
