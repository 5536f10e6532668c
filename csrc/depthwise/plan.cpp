#include "depthwise/plan.h"

#include <climits>

namespace torch_ext::depthwise {
namespace {

struct KernelFacts {
  const char* name;
  bool loads_elements = false;
};

// In the order of Kernel.
constexpr KernelFacts kKernels[] = {
    {"cpu"},
    {"direct_generic", true},
    {"nhwc_fma"},
    {"nhwc_mma"},
    {"nchw_fma"},
    {"nchw_mma"},
    {"conv1d_fma"},
    {"conv1d_mma"},
    {"direct_stride1", true},
    {"toeplitz_mma"},
    {"direct_square", true},
    {"nhwc_small_map_mma"},
    {"conv1d_causal"},
    {"conv1d_stretch"},
    {"conv1d_stream", true},
    {"conv1d_mosaic_mma"},
    {"direct_walk", true},
};

struct Family {
  Planner* plan;
  bool ranks_tilings;  // or else it has one plan, and leaves the runners-up to later families
};

// In order of preference.
constexpr Family kGpuFamilies[] = {
    {plan_small_problem, false},  // whose time is mostly set-up
    {plan_small_map, false},      // channels-last 5x5 and 7x7 on maps of up to 16x16
    {plan_nhwc, true},            // 3x3, 5x5 and 7x7 at stride 1 or 2
    {plan_nchw, true},            // likewise
    {plan_direct_walk, true},     // likewise, where channels-last pixels are off the 4-byte grid
    {plan_direct_square, true},   // such filters in any other layout
    {plan_causal, false},         // causal filters of up to four taps
    {plan_conv1d, true},          // contiguous sequences at stride 1
    {plan_conv1d_stretch, true},  // short or dilated ones
    {plan_conv1d_mosaic, true},   // channels-last sequences at stride 1, on tensor cores
    {plan_conv1d_stream, true},   // the others
    {plan_tiny_planes, false},    // channels-first planes that would leave most of a tile empty
    {plan_toeplitz, true},        // large 16-bit filters at stride 1
    {plan_stride1, true},         // any other at stride 1
    {plan_generic, true}};

Plan plan_gpu(const Problem& p, const DeviceLimits& limits, int64_t choice) {
  for (const Family& family : kGpuFamilies) {
    Plan plan = family.plan(p, limits, choice);
    if (plan && plan.hosts_norms_of(p) && (family.ranks_tilings || choice-- <= 0)) return plan;
  }
  return plan_generic(p, limits, choice);  // which its caller will refuse
}

}  // namespace

int64_t partial_bytes(const Problem& p) {
  const int64_t moments = p.norms.moments ? p.channels * sizeof(ShiftedSums<double>) : 0;
  if (!p.needs_parameter_gradients()) return moments;
  return moments + int64_t(p.out_channels()) * (p.taps() + 1) * size_of(accumulator_of(p.dtype));
}

int64_t most_splits(int64_t bytes_per_split) {
  return bytes_per_split == 0 ? INT_MAX : std::max<int64_t>(kWorkspaceBudget / bytes_per_split, 1);
}

Plan make_plan(const Problem& p, const DeviceLimits& limits, int64_t choice) {
  Plan plan = limits.is_gpu() ? plan_gpu(p, limits, choice) : plan_cpu(p, limits, choice);
  plan.workspace_bytes = plan.partials * partial_bytes(p);
  return plan;
}

Problem Schedule::as_shown(Problem p) const {
  if (!is_transposed) return p;
  std::swap(p.h, p.w);
  for (View* view :
       {&p.input, &p.output, &p.grad_output, &p.grad_input, &p.weight, &p.grad_weight}) {
    std::swap(view->h, view->w);
  }
  return p;
}

bool Plan::hosts_norms_of(const Problem& p) const {
  if (!p.is_normed() || kernel == Kernel::cpu) return true;
  const HostedNorms& norms = p.norms;
  if (kernel == Kernel::nhwc_mma || kernel == Kernel::nhwc_small_map_mma) {
    // They take batch statistics only, and read the next norm's input in whole chunks.
    return !norms.after && !norms.before.spread_is_variance && !p.activation && p.channels % 8 == 0;
  }
  const bool only_applies = !norms.moments && !norms.unfinished;
  return p.h.filter <= kWidestNormed &&
         (kernel == Kernel::nhwc_fma || (kernel == Kernel::direct_square && only_applies));
}

bool Plan::loads_elements() const { return kKernels[int(kernel)].loads_elements; }

const char* Plan::name() const { return kKernels[int(kernel)].name; }

std::string Plan::to_json() const {
  JsonObject json(name());
  json.add("channels", channels);
  describe_(*this, json);
  json.add("slots", splits);
  if (kernel != Kernel::cpu) {
    json.add("blocks", blocks).add("warps", ceil_div(threads, 32)).add("stages", stages);
    json.add("shared_bytes", shared_bytes);
  }
  return json.add("workspace_bytes", workspace_bytes).str();
}

}  // namespace torch_ext::depthwise
