// How a pooling is done on a GPU. Most take one pass. Some first leave sums in the workspace.
#pragma once

#include <string>
#include <vector>

#include "avg_pool/volumes.h"
#include "common/device.h"
#include "common/divisor.h"

namespace torch_ext::avg_pool {

enum class Kernel {
  channels,
  planes,
  packs,
  reduce,
  scan,
  repeat,
  gather,
  gather_pixels,
  spread,
  stretches,
  segments
};

constexpr int kFewTaps = 3;         // a range up to this long stays in registers
constexpr int kLongestRun = 8;      // targets that share the middle of their ranges
constexpr int kPlanesTogether = 4;  // in one thread

// The windows along a row that Kernel::packs is built for: kernel, stride and padding.
constexpr int kPackWindows[][3] = {{2, 2, 0}, {3, 1, 1}, {3, 2, 1}, {4, 4, 0}, {5, 1, 2}};

// Of Kernel::stretches: the longest window along a line, and either way in a plane.
constexpr int kMostLineTaps = 8, kMostPlaneTaps = 5;

// Its thread's share of a row of the image. A strip of a plane has fewer, to suit short rows.
HOST_DEVICE constexpr int stretch_inputs(bool is_line, int stride) {
  return is_line ? 18 : stride > 1 ? 10 : 6;
}

constexpr int kOwnSegments = 2;  // of a thread of Kernel::segments

// A block's share of the targets, if its sources and its targets are each one stretch of memory:
// some whole planes, some whole rows of a plane, or a part of a line.
struct StretchTiling {
  int planes, rows, columns;
  int shift;               // by which the first thread's targets start before the row does
  Divisor across, strips;  // threads
  int target_offset;       // in shared memory
};

struct Pass {
  Problem problem;
  Kernel kernel{};
  int threads = 0, shared_bytes = 0;
  int64_t blocks = 0;

  // A work item's digits, fastest first; the image is what is left.
  int64_t items = 0;
  Divisor digits[3];

  int width = 1;        // channels or planes a thread; or the position in kPackWindows
  int rows = 1;         // targets a thread, down a column
  bool slides = false;  // ranges are short enough for registers, both ways
  int lanes = 0;        // threads on one target, or across the channels of one pixel
  int tile = 0;         // targets a block of Kernel::scan
  Divisor segment;      // sources that are totalled together
  View totals;          // of the segments down each column, if an earlier pass left them

  StretchTiling stretch{};

  std::optional<Depth> depth;  // for volumes, whose target plane is the digit after the others
  Divisor planes;
};

struct Plan {
  std::vector<Pass> passes;
  int64_t workspace_bytes = 0;
};

// The passes point into `workspace`, which may be null to learn its size. There are none on a CPU.
Plan make_plan(const Problem& problem, const DeviceLimits& limits, void* workspace);
// It has no pass unless one kernel can take all three axes.
Plan make_plan(const Volumes& volumes, const DeviceLimits& limits);
// The pass that stages dense planes or lines as stretches, if one suits. It takes a batch of them.
std::optional<Pass> plan_stretches(const Problem& problem, const DeviceLimits& limits);
const char* name_of(Kernel kernel);
std::string to_json(const Plan& plan);

// Defined by each library for its own device.
void run(const Problem& problem, const Plan& plan, const Device& device);

}  // namespace torch_ext::avg_pool
