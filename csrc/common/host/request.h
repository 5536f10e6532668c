// Ops that write into their caller's memory come in pairs. `name` runs, in the caller's workspace
// if there is one. `name_plan` takes the same tensors, makes the same checks and describes what
// would run, without touching any of them but single numbers on the host.
#pragma once

#include "common/host/tensor.h"

namespace torch_ext {

struct Request {
  OptionalTensor workspace;
  int64_t choice = 0;  // of the plan: 0 is the cost model's first, and too high is its last

  // Only for planning: the numbers of DeviceLimits, or none for the tensors' device.
  std::optional<Ints> limits;

  bool only_plans() const { return limits.has_value(); }
  DeviceLimits limits_of(const Device& device) const;

  // The caller's workspace, checked against `operands`, or else a new one that the request keeps.
  void* scratch(int64_t bytes, std::initializer_list<const Argument*> operands) const;

  mutable OptionalTensor allocated;
};

void define_with_plan(torch::stable::detail::StableLibrary& library, const std::string& name,
                      const std::string& arguments);

template <auto kServe>
struct WithPlan;

// `kServe` returns the plan as JSON if that is all that was asked for.
template <typename... Arguments, std::string (*kServe)(const Request&, Arguments...)>
struct WithPlan<kServe> {
  static void run(Arguments... arguments, OptionalTensor workspace, int64_t choice) {
    kServe({std::move(workspace), choice}, std::move(arguments)...);
  }

  static std::string plan(Arguments... arguments, Ints limits, int64_t choice) {
    return kServe({std::nullopt, choice, std::move(limits)}, std::move(arguments)...);
  }

  static void implement(torch::stable::detail::StableLibrary& library, const std::string& name) {
    library.impl(name.c_str(), TORCH_BOX(&run));
    library.impl((name + "_plan").c_str(), TORCH_BOX(&plan));
  }
};

}  // namespace torch_ext
