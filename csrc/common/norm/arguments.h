// Checks the tensors of a norm that an op hosts. For op*.cpp files.
#pragma once

#include "common/host/tensor.h"
#include "common/norm/hosted.h"

namespace torch_ext {

// `statistics` is batch norm's: the mean and the inverse deviation, as two rows. Without it, the
// norm is absent. `image` is any of the op's, for its dtype and device.
inline Norm measured_norm(const Argument& image, int64_t channels, const OptionalTensor& statistics,
                          const OptionalTensor& weight, const OptionalTensor& bias) {
  using torch::headeronly::ScalarType;
  if (!statistics) return {};
  const Argument rows(image.op, "statistics", statistics);
  rows.expect_device_of(image).expect_sizes({2, channels});
  rows.expect_dtype(image.dtype() == DType::float64 ? ScalarType::Double : ScalarType::Float);
  const auto vector = [&](const char* name, const OptionalTensor& tensor) {
    return Argument(image.op, name, tensor)
        .expect_parameter_of(image)
        .expect_sizes({channels})
        .view();
  };
  return {rows.view().row(0), rows.view().row(1), vector("the norm's weight", weight),
          vector("the norm's bias", bias)};
}

// For a norm to import. Empty rather than None when it is not wanted, which suits the compiler.
inline Tensor allocate_moments(const Argument& image, int64_t channels, bool is_wanted) {
  const Ints sizes{is_wanted, 3, channels};
  return image.allocate(sizes, dense_strides(sizes), DType::float64);
}

}  // namespace torch_ext
