// Checks the tensors of a norm that an op hosts. For op*.cpp files.
#pragma once

#include "common/host/tensor.h"
#include "common/norm/hosted.h"

namespace torch_ext {

// `image` is any of the op's, for its dtype and device.
inline View norm_vector(const Argument& image, int64_t channels, const char* name,
                        const OptionalTensor& tensor) {
  return Argument(image.op, name, tensor)
      .expect_parameter_of(image)
      .expect_sizes({channels})
      .view();
}

// `statistics` is batch norm's: the mean and the inverse deviation, as two rows. Without it, the
// norm is absent.
inline Norm measured_norm(const Argument& image, int64_t channels, const OptionalTensor& statistics,
                          const OptionalTensor& weight, const OptionalTensor& bias) {
  if (!statistics) return {};
  const Argument rows(image.op, "statistics", statistics);
  rows.expect_device_of(image).expect_sizes({2, channels});
  rows.expect_accumulator_of(image.dtype());
  return {rows.view().row(0), rows.view().row(1),
          norm_vector(image, channels, "the norm's weight", weight),
          norm_vector(image, channels, "the norm's bias", bias)};
}

inline Norm running_norm(const Argument& image, int64_t channels, const OptionalTensor& mean,
                         const OptionalTensor& variance, const OptionalTensor& weight,
                         const OptionalTensor& bias, double eps) {
  if (bool(mean) != bool(variance)) {
    fail(image.op, "expected both running_mean and running_var or neither, got one");
  }
  return {norm_vector(image, channels, "running_mean", mean),
          norm_vector(image, channels, "running_var", variance),
          norm_vector(image, channels, "the norm's weight", weight),
          norm_vector(image, channels, "the norm's bias", bias),
          eps,
          true};
}

inline double* given_moments(const Argument& image, int64_t channels,
                             const OptionalTensor& tensor) {
  const Argument moments(image.op, "moments", tensor);
  moments.expect_device_of(image).expect_dtype(torch::headeronly::ScalarType::Double);
  return static_cast<double*>(moments.expect_sizes({1, 3, channels}).expect_contiguous().data);
}

// It is absent if `input` is null.
inline UnfinishedNorm unfinished_norm(const Argument& image, int64_t channels, const void* input,
                                      const OptionalTensor& statistics,
                                      const OptionalTensor& weight, const OptionalTensor& moments) {
  if (!input) return {};
  if (!statistics || !moments || size_of(image.dtype()) != 2 || image.is_on_host()) {
    fail(image.op, "expected statistics, moments and 16-bit images on a GPU for a norm to finish, ",
         "got others");
  }
  return {measured_norm(image, channels, statistics, weight, std::nullopt),
          given_moments(image, channels, moments), input};
}

// For a norm to import. Empty rather than None when it is not wanted, which suits the compiler.
inline Tensor allocate_moments(const Argument& image, int64_t channels, bool is_wanted) {
  const Ints sizes{is_wanted, 3, channels};
  return image.allocate(sizes, dense_strides(sizes), DType::float64);
}

}  // namespace torch_ext
