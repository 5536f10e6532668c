// How the CPU cuts a problem into panels.
#pragma once

#include "depthwise/plan.h"

namespace torch_ext::depthwise {

struct CpuPlan : Schedule {
  int rows = 0, depth = 0;  // output rows and channels in a panel
  bool in_place = false;    // with no panels

  void describe(JsonObject& json) const { json.add("rows", rows); }
};

}  // namespace torch_ext::depthwise
