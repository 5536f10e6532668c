// Adds up, in order, the parts of parameters' gradients that blocks or tasks have summed.
#pragma once

#include "common/device.h"
#include "common/view.h"

namespace torch_ext {

// `count` rows in the accumulator's type. Nothing is done if the total is absent.
struct PartialSums {
  const void* first = nullptr;
  int64_t count = 0, pitch = 0;
  View total;
  int width = 1;  // its length, as a multiple of the task's
};

struct PartialSumsTask {
  static constexpr int kVectors = 3;

  DType dtype;  // of the op's input
  int length;
  PartialSums vectors[kVectors];
};

// Defined by each library for its own device.
void add_partial_sums(const PartialSumsTask& task, const Device& device);

}  // namespace torch_ext
