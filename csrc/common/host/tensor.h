// The bridge from LibTorch's stable ABI to kernels: checks, views and allocation. Only op*.cpp
// files include it. They are compiled into every library, for the CPU and for CUDA.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <ostream>
#include <vector>

#include "common/device.h"
#include "common/host/extents.h"
#include "common/host/last_kernel.h"
#include "common/view.h"

// The CPU library, which is always loaded and loaded first, declares the schemas.
#ifdef USE_CUDA
#define TORCH_EXT_KERNELS(library) STABLE_TORCH_LIBRARY_IMPL(torch_ext, CUDA, library)
#else
#define TORCH_EXT_KERNELS(library) STABLE_TORCH_LIBRARY_IMPL(torch_ext, CPU, library)
#endif

namespace torch_ext {

using Tensor = torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Ints = std::vector<int64_t>;

// Prints as a Python list in messages.
struct Listed {
  const Ints& values;
  friend std::ostream& operator<<(std::ostream& stream, const Listed& list);
};

std::ostream& operator<<(std::ostream& stream, DType dtype);

// A tensor argument with its description read once, and the checks that name it in errors.
class Argument {
 public:
  Argument(const char* op, const char* name, const Tensor& tensor);
  Argument(const char* op, const char* name, const OptionalTensor& tensor);

  // False for an optional argument that was not given, which passes every check.
  explicit operator bool() const { return handle_ != nullptr; }

  // Fails unless the elements are of one of the four floating-point types.
  DType dtype() const;
  torch::headeronly::ScalarType scalar_type() const { return scalar_type_; }
  int64_t dim() const { return sizes.size(); }
  Extents extents() const { return {sizes, strides}; }
  int64_t numel() const { return extents().numel(); }

  const Argument& expect_sizes(const Ints& expected) const;
  const Argument& expect_device_of(const Argument& other) const;
  const Argument& expect_dtype(torch::headeronly::ScalarType expected) const;
  const Argument& expect_accumulator_of(DType dtype) const;
  // The same device and dtype as `other`.
  const Argument& expect_like(const Argument& other) const;
  // As expect_like, but fp32 may accompany a 16-bit `other`.
  const Argument& expect_parameter_of(const Argument& other) const;
  const Argument& expect_contiguous() const;
  // Dense in this format, and aligned to 16 bytes.
  const Argument& expect_packed(bool channels_last = false) const;
  // One aligned run of at least `bytes` bytes.
  const Argument& expect_workspace(int64_t bytes) const;

  // Both err on the side of reporting an overlap.
  bool may_overlap_itself() const;
  bool may_overlap(const Argument& other) const;

  // Absent if `next` is the very same elements, which a kernel may then update in place.
  Argument unless_updated_as(const Argument& next) const;

  bool is_on_host() const;
  bool is_packed(bool channels_last) const;
  bool is_dense() const { return extents().is_dense(); }
  // Whether dimension 1 varies faster in memory than the dimensions after it.
  bool is_channels_last() const;

  // Just past the last element.
  const void* end() const;

  // Dimensions in order as n, c, h, w; missing ones get stride 0.
  View view() const;

  // For a tensor of one element. On the host it is read now, and on a GPU when the kernel runs.
  Number number_beside(const Argument& other) const;

  // For a norm's epsilon, as a tensor of one element.
  double epsilon_on_host() const;

  // A new tensor on the same device.
  Tensor allocate(const Ints& sizes, const Ints& strides, DType dtype) const;
  Tensor allocate_like() const;
  Tensor allocate_bytes(int64_t bytes) const;
  // For a result that Python allocated. The functions above do this themselves.
  void prefer_huge_pages() const;

  const char* op;
  const char* name;
  Ints sizes, strides;
  void* data = nullptr;
  int32_t device_type = 0, device_index = 0;

 private:
  Tensor allocate(const Ints& sizes, const Ints& strides, int32_t dtype_code) const;
  std::string device_name() const;

  AtenTensorHandle handle_ = nullptr;
  torch::headeronly::ScalarType scalar_type_{};
  int64_t element_bytes_ = 0;
};

// No element of `written` shares memory with another, or with one of `read`.
void expect_separate(std::initializer_list<const Argument*> written,
                     std::initializer_list<const Argument*> read);

Ints dense_strides(const Ints& sizes, bool channels_last = false);

// The image itself if it is dense in this format and aligned to 16 bytes, or else such a copy.
Tensor in_format(const Argument& image, const Tensor& tensor, bool channels_last);

// Makes an argument's device the current one while it lives.
class DeviceScope : public Device {
 public:
  explicit DeviceScope(const Argument& argument);

 private:
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
};

}  // namespace torch_ext
