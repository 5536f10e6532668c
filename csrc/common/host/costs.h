// The constants of the cost models, which benchmarks/refit.py changes at run time.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

namespace torch_ext {

class Cost {
 public:
  const char* const model;
  const char* const name;
  double value;

  Cost(const char* model, const char* name, double value) : model(model), name(name), value(value) {
    all().push_back(this);
  }

  operator double() const { return value; }

  static std::vector<Cost*>& all() {
    static std::vector<Cost*> costs;
    return costs;
  }
};

#define TORCH_EXT_COST(model, name, value) Cost name(model, #name, value)

// Each library has its own.
struct Refitting {
  std::atomic<int64_t> revision = 0;   // of the costs and the next, which outdates remembered plans
  std::atomic<int64_t> runner_up = 0;  // that searches take in place of the cheapest
  std::atomic<uint64_t> picks = 0;     // a hash of the plans that they have taken
};

inline Refitting refitting;

}  // namespace torch_ext
