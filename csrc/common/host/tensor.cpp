#include "common/host/tensor.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cmath>

namespace torch_ext {
namespace {

using torch::headeronly::ScalarType;

void check_call(AOTITorchError status, const char* op, const char* what) {
  if (status != AOTI_TORCH_SUCCESS) fail(op, "PyTorch could not ", what);
}

std::string name_of(ScalarType type) {
  switch (type) {
    case ScalarType::Half: return "float16";
    case ScalarType::BFloat16: return "bfloat16";
    case ScalarType::Float: return "float32";
    case ScalarType::Double: return "float64";
    case ScalarType::Long: return "int64";
    case ScalarType::Int: return "int32";
    case ScalarType::Byte: return "uint8";
    default: return torch::headeronly::toString(type);
  }
}

ScalarType scalar_type_of(DType dtype) {
  constexpr ScalarType kTypes[] = {ScalarType::Half, ScalarType::BFloat16, ScalarType::Float,
                                   ScalarType::Double};
  return kTypes[int(dtype)];
}

// A large CPU tensor is fresh memory, and faulting it in 4 KB at a time can take longer than the
// kernel that fills it.
void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const auto start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = round_up(start, kHugePage),
                  last = (start + bytes) / kHugePage * kHugePage;
  if (first + kHugePage < last) {
    madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
  }
#endif
}

// Dimensions of more than one element, fastest first.
std::vector<int> by_stride(const Argument& tensor) {
  std::vector<int> order;
  for (int d = 0; d < tensor.dim(); ++d) {
    if (tensor.sizes[d] > 1) order.push_back(d);
  }
  std::sort(order.begin(), order.end(),
            [&](int a, int b) { return tensor.strides[a] < tensor.strides[b]; });
  return order;
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Listed& list) {
  stream << '[';
  for (size_t i = 0; i < list.values.size(); ++i) stream << (i ? ", " : "") << list.values[i];
  return stream << ']';
}

std::ostream& operator<<(std::ostream& stream, DType dtype) {
  return stream << name_of(scalar_type_of(dtype));
}

Argument::Argument(const char* op, const char* name, const Tensor& tensor) : op(op), name(name) {
  if (!tensor.defined()) fail(op, "expected ", name, " to be a tensor, got None");
  handle_ = tensor.get();
  sizes = tensor.sizes().vec();
  strides = tensor.strides().vec();
  data = tensor.data_ptr();
  scalar_type_ = tensor.scalar_type();
  element_bytes_ = tensor.element_size();
  check_call(aoti_torch_get_device_type(handle_, &device_type), op, "name a tensor's device");
  device_index = tensor.get_device_index();
  if (!data && numel() > 0) fail(op, "expected ", name, " to have memory, got a tensor without");
}

Argument::Argument(const char* op, const char* name, const OptionalTensor& tensor)
    : op(op), name(name) {
  if (tensor) *this = Argument(op, name, *tensor);
}

DType Argument::dtype() const {
  switch (scalar_type_) {
    case ScalarType::Half: return DType::float16;
    case ScalarType::BFloat16: return DType::bfloat16;
    case ScalarType::Float: return DType::float32;
    case ScalarType::Double: return DType::float64;
    default:
      fail(op, "expected ", name, " to be float16, bfloat16, float32 or float64, got ",
           name_of(scalar_type_));
  }
}

std::string Argument::device_name() const {
  if (is_on_host()) return "cpu";
  if (device_type == aoti_torch_device_type_cuda()) return "cuda:" + std::to_string(device_index);
  return "another kind of device";
}

const Argument& Argument::expect_sizes(const Ints& expected) const {
  if (*this && sizes != expected) {
    fail(op, "expected ", name, " of shape ", Listed{expected}, ", got ", Listed{sizes});
  }
  return *this;
}

const Argument& Argument::expect_device_of(const Argument& other) const {
  if (*this && (device_type != other.device_type || device_index != other.device_index)) {
    fail(op, "expected ", name, " on ", other.device_name(), " like ", other.name, ", got ",
         device_name());
  }
  return *this;
}

const Argument& Argument::expect_dtype(ScalarType expected) const {
  if (*this && scalar_type_ != expected) {
    fail(op, "expected ", name, " to be ", name_of(expected), ", got ", name_of(scalar_type_));
  }
  return *this;
}

const Argument& Argument::expect_accumulator_of(DType dtype) const {
  return expect_dtype(scalar_type_of(accumulator_of(dtype)));
}

const Argument& Argument::expect_like(const Argument& other) const {
  if (*this && scalar_type_ != other.scalar_type_) {
    fail(op, "expected ", name, " to be ", name_of(other.scalar_type_), " like ", other.name,
         ", got ", name_of(scalar_type_));
  }
  return expect_device_of(other);
}

const Argument& Argument::expect_parameter_of(const Argument& other) const {
  const bool is_master_copy = scalar_type_ == ScalarType::Float && other.element_bytes_ == 2;
  return is_master_copy ? expect_device_of(other) : expect_like(other);
}

const Argument& Argument::expect_contiguous() const {
  const Ints expected = dense_strides(sizes);
  for (int d = 0; d < dim(); ++d) {
    if (sizes[d] > 1 && strides[d] != expected[d]) {
      fail(op, "expected ", name, " to be contiguous, got strides ", Listed{strides});
    }
  }
  return *this;
}

bool Argument::is_packed(bool channels_last) const {
  const Ints expected = dense_strides(sizes, channels_last);
  return is_aligned(data, 16) && extents().has_strides_of({sizes, expected});
}

const Argument& Argument::expect_packed(bool channels_last) const {
  if (*this && !is_packed(channels_last)) {
    fail(op, "expected ", name, " to have strides ", Listed{dense_strides(sizes, channels_last)},
         " and an address aligned to 16 bytes, got ", Listed{strides}, " at ", data);
  }
  return *this;
}

double Argument::epsilon_on_host() const {
  if (!is_on_host()) fail(op, "expected ", name, " on the host, got one on ", device_name());
  const double value = number_beside(*this).value;
  if (!(value >= 0)) fail(op, "expected ", name, " of 0 or more, got ", value);
  return value;
}

const Argument& Argument::expect_workspace(int64_t bytes) const {
  expect_dtype(ScalarType::Byte);
  if (numel() < bytes || !is_dense() || !is_aligned(data, 16)) {
    fail(op, "expected ", name, " to be ", bytes, " or more contiguous bytes aligned to 16, got ",
         "shape ", Listed{sizes}, " with strides ", Listed{strides}, " at ", data);
  }
  return *this;
}

void expect_separate(std::initializer_list<const Argument*> written,
                     std::initializer_list<const Argument*> read) {
  for (const Argument* out : written) {
    if (out->may_overlap_itself()) {
      fail(out->op, "expected ", out->name, " not to overlap itself, got shape ",
           Listed{out->sizes}, " with strides ", Listed{out->strides});
    }
    for (const auto& others : {read, written}) {
      for (const Argument* other : others) {
        if (other == out || !out->may_overlap(*other)) continue;
        fail(out->op, "expected ", out->name, " to have memory of its own, got memory that ",
             "overlaps ", other->name);
      }
    }
  }
}

bool Argument::may_overlap_itself() const {
  if (numel() == 0) return false;
  int64_t reach = 0;
  for (int d : by_stride(*this)) {
    if (strides[d] <= reach) return true;
    reach += (sizes[d] - 1) * strides[d];
  }
  return false;
}

// Two slices of one buffer can interleave without touching. Addresses are therefore also compared
// modulo each stride, which folds away the dimensions whose strides are multiples of it.
bool Argument::may_overlap(const Argument& other) const {
  if (!*this || !other || numel() == 0 || other.numel() == 0) return false;
  const auto span = [](const Argument& tensor, int64_t modulus) {
    int64_t bytes = tensor.element_bytes_;
    for (int d = 0; d < tensor.dim(); ++d) {
      const int64_t step = tensor.strides[d] * tensor.element_bytes_;
      if (modulus == 0 || step % modulus != 0) bytes += (tensor.sizes[d] - 1) * step;
    }
    return bytes;
  };
  const int64_t distance = intptr_t(other.data) - intptr_t(data);
  if (distance >= span(*this, 0) || -distance >= span(other, 0)) return false;
  for (int d : by_stride(*this)) {
    const int64_t modulus = strides[d] * element_bytes_;
    const int64_t start = (distance % modulus + modulus) % modulus;
    if (start >= span(*this, modulus) && start + span(other, modulus) <= modulus) return false;
  }
  return true;
}

Argument Argument::unless_updated_as(const Argument& next) const {
  const bool is_same = *this && next && data == next.data && scalar_type_ == next.scalar_type_ &&
                       sizes == next.sizes && extents().has_strides_of(next.extents());
  return is_same ? Argument(op, name, std::nullopt) : *this;
}

bool Argument::is_on_host() const { return device_type == aoti_torch_device_type_cpu(); }

// Strides of size-1 dimensions are ignored: they mean nothing, and tracing does not keep them.
// is_channels_last in torch_ext/_ops/layout.py is the same rule for fake tensors.
bool Argument::is_channels_last() const {
  if (dim() < 3 || sizes[1] <= 1 || numel() == 0) return false;
  for (int d = dim() - 1; d > 1; --d) {
    if (sizes[d] > 1) return 0 < strides[1] && strides[1] < strides[d];
  }
  return false;
}

const void* Argument::end() const {
  return static_cast<const char*>(data) + extents().span() * element_bytes_;
}

View Argument::view() const {
  if (!*this) return {};
  const auto stride = [&](int d) { return d < dim() ? strides[d] : 0; };
  return {data, dtype(), stride(0), stride(1), stride(2), stride(3), end()};
}

Number Argument::number_beside(const Argument& other) const {
  if (numel() != 1) fail(op, "expected ", name, " to hold one number, got shape ", Listed{sizes});
  if (!is_on_host()) return {0, expect_device_of(other).data, dtype()};
  if (dtype() == DType::float32) return {*static_cast<const float*>(data)};
  if (dtype() == DType::float64) return {*static_cast<const double*>(data)};
  const uint32_t bits = *static_cast<const uint16_t*>(data);
  if (dtype() == DType::bfloat16) return {std::bit_cast<float>(bits << 16)};
  const float magnitude = std::bit_cast<float>((bits & 0x7fff) << 13) * 0x1p112f;
  const float value = magnitude < 0x1p16f ? magnitude : bits & 0x3ff ? NAN : INFINITY;
  return {bits >> 15 ? -value : value};
}

// The stable ABI drops the allocator's exception. Python restores its type from this message.
Tensor Argument::allocate(const Ints& sizes, const Ints& strides, int32_t dtype_code) const {
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype_code, device_type,
                               device_index, &handle) != AOTI_TORCH_SUCCESS) {
    fail(op, "out of memory on ", device_name(), " for a tensor of shape ", Listed{sizes});
  }
  Tensor tensor(handle);
  if (is_on_host()) advise_huge_pages(tensor.data_ptr(), tensor.numel() * tensor.element_size());
  return tensor;
}

Tensor Argument::allocate(const Ints& sizes, const Ints& strides, DType dtype) const {
  const int32_t codes[] = {aoti_torch_dtype_float16(), aoti_torch_dtype_bfloat16(),
                           aoti_torch_dtype_float32(), aoti_torch_dtype_float64()};
  return allocate(sizes, strides, codes[int(dtype)]);
}

Tensor Argument::allocate_like() const {
  return allocate(sizes, is_dense() ? strides : dense_strides(sizes), dtype());
}

Tensor Argument::allocate_bytes(int64_t bytes) const {
  return allocate({bytes}, {1}, aoti_torch_dtype_uint8());
}

void Argument::prefer_huge_pages() const {
  if (is_on_host()) advise_huge_pages(data, numel() * element_bytes_);
}

Ints dense_strides(const Ints& sizes, bool channels_last) {
  Ints strides(sizes.size());
  uint64_t stride = 1;  // may wrap for absurd sizes, which the allocation then refuses
  const auto place = [&](int d) {
    strides[d] = stride;
    stride *= std::max<int64_t>(sizes[d], 1);
  };
  if (channels_last) place(1);
  for (int d = int(sizes.size()) - 1; d >= 0; --d) {
    if (!channels_last || d != 1) place(d);
  }
  return strides;
}

Tensor in_format(const Argument& image, const Tensor& tensor, bool channels_last) {
  if (image.is_packed(channels_last)) return tensor;
  Tensor copy =
      image.allocate(image.sizes, dense_strides(image.sizes, channels_last), image.dtype());
  return torch::stable::copy_(copy, tensor);
}

DeviceScope::DeviceScope([[maybe_unused]] const Argument& argument) {
#ifdef USE_CUDA
  if (argument.device_type != aoti_torch_device_type_cuda()) {
    fail(argument.op, "expected ", argument.name, " on a GPU like the other arguments, got cpu");
  }
  index = argument.device_index;
  guard_.emplace(index);
  limits = cuda_limits(index);
  check_call(aoti_torch_get_current_cuda_stream(index, &stream), argument.op, "find the stream");
#endif
}

}  // namespace torch_ext
