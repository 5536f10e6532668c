// Which kernel runs a problem, and how it is tiled. A plan follows from the shape, the strides,
// the dtype and the device, never from timing.
#pragma once

#include <string>

#include "common/device.h"
#include "common/divisor.h"
#include "depthwise/problem.h"
#include "depthwise/tiles.h"

namespace torch_ext::depthwise {

// A mosaic is how channels-last tensors are staged and planes how channels-first ones are; fma
// computes on CUDA cores and mma on tensor cores. Those four take the common square filters, and
// the next four any other at stride 1. Points are for small problems and awkward layouts, and
// thumbnails for small channels-last maps.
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
  nhwc_small_map_mma
};

// How a kernel is shown the problem.
enum class Arrangement : int { as_given, transposed, images_as_rows };

// Tuned kernels walk down a grid of positions, one for each element of the coarser tensor. This
// says where a tensor lies on that grid: positions [a, b) touch its rows or columns
// [scale * a - lead, scale * b - lead + halo).
struct Placement {
  int height, width, scale, lead_h, lead_w, halo;
};

// The batch laid out as one large picture, `across` images wide and `down` high. Neighbours share
// their padding, so small images still fill wide tiles and a pipeline runs on from image to image.
struct MosaicTiling {
  int across, down;
  Divisor period_h, period_w;  // positions from one image to the next
  int strips, column_tiles;
  int rows;  // positions from top to bottom
};

// A tile is `images` runs of flat memory, each `bands * rows` positions high and a block's
// channels deep. A walker takes one strip of one band of one plane.
struct NchwTiling {
  int images, bands, rows, strips;
  int row_tiles, tiles;
  int source_pitch, target_pitch;  // shared bytes from one run to the next
  int crew_bits;                   // log2 of the threads that move one run
  bool paired;                     // every even column lies on a 4-byte boundary
};

struct Conv1dTiling {
  Divisor tiles;  // in a line
  int length;
};

// An item is one run of rows in one column. Runs start in each phase of the dilation.
struct Stride1Tiling {
  int width, lanes;  // adjacent channels in a thread, and threads across a block's channels
  int taps, tasks;   // filter rows that are taken together, and such pieces in the whole filter
  int items;
  Divisor columns, runs, phases, dilation;
};

// Pitches and planes are in elements.
struct ToeplitzTiling {
  int channels, rows, columns;
  int images;      // that are staged together, where a tile holds a whole one
  int row_groups;  // warps that share the gradient of one filter
  int source_pitch, source_plane, own_plane;
  int threads, shared_bytes, splits;
  Divisor across, tiles;  // in an image

  HOST_DEVICE int planes() const { return channels * images; }
};

// All the positions of a tensor's images.
struct PointGrid {
  int count;
  Divisor height, width;
};

struct Plan {
  Kernel kernel{};
  int threads = 0, stages = 0, stage_bytes = 0, shared_bytes = 0;
  int channels = 0, channel_groups = 0;  // a block's channels, and the blocks that cover them all
  int images = 0;                        // in a block of thumbnails
  int splits = 0;                        // shares into which the batch's rows are cut
  int64_t blocks = 0;
  int partials = 0;
  bool has_aligned_pixels = false;  // which move 16 bytes at a time, not only 4
  bool is_small = false;            // so that set-up is most of its time
  bool is_clustered = false;  // the splits are one cluster, which adds up its own partial sums
  int64_t workspace_bytes = 0;

  int cpu_rows = 0, cpu_depth = 0;  // output rows and channels in a panel
  bool cpu_in_place = false;        // with no panels
  Placement source{}, target{};
  MosaicTiling mosaic{};
  NchwTiling planes{};
  Conv1dTiling lines{};
  Stride1Tiling stride1{};
  ToeplitzTiling toeplitz[2]{};  // of the convolution, and of the parameter gradients
  PointGrid inputs{}, outputs{};
  Arrangement arrangement{};

  // Whether backward takes the gradient of the activation's output, and not of its input.
  bool recomputes() const { return kernel == Kernel::conv1d_fma; }

  // _kernel_abilities in torch_ext/_ops/chain.py foresees this.
  bool serves_norms_of(const Problem& p) const {
    if (!p.is_normed() || kernel == Kernel::cpu) return true;
    return p.h.filter <= kWidestNormed &&
           (kernel == Kernel::nhwc_fma || (kernel == Kernel::direct_square && !p.moments));
  }
};

// A `choice` above 0 asks for a runner-up of the cost model, where the kernel has any.
Plan make_plan(const Problem& problem, const DeviceLimits& limits, int64_t choice = 0);
std::string to_json(const Plan& plan);
Problem arranged(Problem problem, Arrangement arrangement);

// For the planners. A plan without stages says that a family has no kernel for the problem.
Plan plan_square(const Problem& problem, const DeviceLimits& limits, int64_t choice);
Plan plan_unit_stride(const Problem& problem, const DeviceLimits& limits);
Plan plan_direct_square(const Problem& problem, const DeviceLimits& limits);
bool suits_nhwc(const Problem& problem);

constexpr int64_t kWorkspaceBudget = 15'000'000;
int64_t partial_bytes(const Problem& problem);
int64_t most_splits(const Problem& problem, int partials_per_split);

// Defined by each library for its own device.
void run(const Problem& problem, const Plan& plan, const Device& device);

}  // namespace torch_ext::depthwise
