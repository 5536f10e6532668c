// Which kernel runs a problem, and how it is tiled. A plan follows from the shape, the strides,
// the dtype and the device, never from timing.
#pragma once

#include <any>
#include <concepts>
#include <string>

#include "common/device.h"
#include "common/divisor.h"
#include "common/host/json.h"
#include "depthwise/problem.h"

namespace torch_ext::depthwise {

// Each but the CPU's is named for its folder and file. fma computes on CUDA cores, and mma on
// tensor cores.
enum class Kernel : int {
  cpu,
  direct_generic,
  nhwc_fma,
  nhwc_mma,
  nchw_fma,
  nchw_mma,
  conv1d_fma,
  conv1d_mma,
  direct_stride1,
  toeplitz_mma,
  direct_square,
  nhwc_small_map_mma,
  conv1d_causal,
  conv1d_stretch,
  conv1d_stream,
  conv1d_mosaic_mma,
  direct_walk
};

// What the plans of all families have. Each family's tiling.h adds its own part.
struct Schedule {
  Kernel kernel{};
  int threads = 0, stages = 0, stage_bytes = 0, shared_bytes = 0;
  int channels = 0, channel_groups = 0;  // a block's channels, and the blocks that cover them all
  int splits = 0;                        // shares into which the batch's rows are cut
  int64_t blocks = 0;
  int partials = 0;
  bool is_clustered = false;   // the splits are one cluster, which adds up its own partial sums
  bool is_transposed = false;  // the kernel is shown the problem with rows and columns swapped

  Problem as_shown(Problem problem) const;
  void describe(JsonObject&) const {}
};

// Holds any family's plan without knowing its type, so that no family depends on another's.
class Plan : public Schedule {
 public:
  int64_t workspace_bytes = 0;

  Plan() = default;  // which says that a family has no kernel for the problem

  template <std::derived_from<Schedule> Own>
  explicit Plan(const Own& own)
      : Schedule(own),
        own_(own),
        describe_([](const Plan& plan, JsonObject& json) { plan.as<Own>().describe(json); }) {}

  explicit operator bool() const { return own_.has_value(); }

  template <typename Own>
  const Own& as() const {
    return std::any_cast<const Own&>(own_);
  }

  const char* name() const;
  std::string to_json() const;

  // Whether backward takes the gradient of the activation's output, and not of its input.
  bool recomputes() const {
    return kernel == Kernel::conv1d_fma || kernel == Kernel::conv1d_causal;
  }
  bool hosts_norms_of(const Problem& p) const;

  // One at a time from global memory, which suits any strides but is slower than staging chunks.
  bool loads_elements() const;

 private:
  std::any own_;
  void (*describe_)(const Plan&, JsonObject&) = nullptr;
};

// A `choice` above 0 asks for a runner-up of the cost model, where the kernel has any.
Plan make_plan(const Problem& problem, const DeviceLimits& limits, int64_t choice = 0);

// Each family's planner, in its folder's plan.cpp.
using Planner = Plan(const Problem& problem, const DeviceLimits& limits, int64_t choice);
Planner plan_small_problem, plan_small_map, plan_nhwc, plan_nchw, plan_direct_square, plan_causal,
    plan_conv1d, plan_conv1d_stretch, plan_conv1d_mosaic, plan_conv1d_stream, plan_direct_walk,
    plan_tiny_planes, plan_toeplitz, plan_stride1, plan_generic, plan_cpu;

constexpr int64_t kWorkspaceBudget = 15'000'000;
int64_t partial_bytes(const Problem& problem);
int64_t most_splits(int64_t bytes_per_split);

// The filters and biases of a block's channels, as fp32, at the start of shared memory.
HOST_DEVICE constexpr int filter_bytes(int channels, int filter) {
  return round_up(channels * (filter * filter + 1) * 4, 128);
}

// Of the filters whose kernels on CUDA cores can apply the norm before them.
constexpr int kWidestNormed = 5;

// Defined by each library for its own device.
void run(const Problem& problem, const Plan& plan, const Device& device);

}  // namespace torch_ext::depthwise
