// Passes over a batch of images in which each image and channel has numbers of its own: to apply to
// its pixels, or to sum over them. This folder walks over the images, and knows no operator.
//
// An operator gives a `Work`, which has:
//   Input, Other, Result         the element types of the three images
//   kReadsOther, kWrites, kSums  what it reads besides the input, and what comes of each element
//   Channel<V>                   one channel's numbers, all of type V
//   read_channel                 fetches those: one channel on a GPU, and a vector of them on a CPU
//   process                      from elements to results: the one to write, and then those to sum
#pragma once

#include "common/device.h"
#include "common/dtype.h"

namespace torch_ext::passes {

// How a pass is cut up. A column is some adjacent channels, or one plane; its items are its pixels,
// or packs of them.
struct Tiling {
  int vector = 1;             // elements in an item
  int width = 1, rows = 1;    // of a block's threads: across columns, and along one
  int groups = 1, parts = 1;  // blocks, likewise
};

// They are dense, aligned and all in one format.
struct Images {
  bool channels_last;
  int batch, channels, plane;
  const void* input;
  const void* other;  // zeros if it is null
  void* result;       // may be null

  int sum_count;  // of the work's sums, how many are wanted
  void* sums;     // [image][part][sum][channel]
  Tiling tiling;

  template <typename Scalar>
  HOST_DEVICE Scalar* sums_at(int image, int part, int sum) const {
    const int64_t row = (int64_t(image) * tiling.parts + part) * sum_count + sum;
    return static_cast<Scalar*>(sums) + row * channels;
  }
};

constexpr int kMostThreads = 256;

// `widest` is the type of the widest elements.
Tiling make_tiling(const Images& images, DType widest, const DeviceLimits& limits);

}  // namespace torch_ext::passes
