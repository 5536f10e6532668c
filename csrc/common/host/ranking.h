// Picks a plan from the candidates that a search comes across.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <vector>

#include "common/host/costs.h"

namespace torch_ext {

// Of candidates with the same `shape`, only the cheapest counts, so that the runners-up differ in
// ways that are worth timing.
template <typename Plan>
class Ranking {
 public:
  // `choice` is 0 for the cheapest, 1 for the next and so on.
  explicit Ranking(int64_t choice = 0)
      : kept_(std::clamp<int64_t>(std::max<int64_t>(choice, refitting.runner_up), 0, kLastChoice) +
              1) {}

  void consider(const Plan& plan, int64_t shape, double cost) {
    if (!best_.empty() && best_.size() == kept_ && !(cost < best_.back().cost)) return;
    if (const auto twin = std::ranges::find(best_, shape, &Entry::shape); twin != best_.end()) {
      if (!(cost < twin->cost)) return;
      best_.erase(twin);
    }
    best_.insert(std::ranges::upper_bound(best_, cost, {}, &Entry::cost), {plan, shape, cost});
    if (best_.size() > kept_) best_.pop_back();
  }

  // An empty plan if there was no candidate, and the dearest if there were too few.
  Plan chosen() const {
    Plan plan = best_.empty() ? Plan{} : best_.back().plan;
    __builtin_clear_padding(&plan);
    const std::string_view bytes(reinterpret_cast<const char*>(&plan), sizeof plan);
    refitting.picks += std::hash<std::string_view>()(bytes);
    return plan;
  }

 private:
  static constexpr int64_t kLastChoice = 63;

  struct Entry {
    Plan plan;
    int64_t shape;
    double cost;
  };

  const size_t kept_;
  std::vector<Entry> best_;
};

}  // namespace torch_ext
