// Reads and checks the tensors of each parameter. This is part of op.cpp.
#pragma once

#include <algorithm>
#include <array>
#include <numeric>

#include "adamw/problem.h"
#include "common/host/python.h"
#include "common/host/tensor.h"

namespace torch_ext::adamw {

using torch::headeronly::ScalarType;

constexpr const char* kOp = "adamw";
constexpr int kStep = kRoles;  // the counter, which is read like a role
constexpr const char* kNames[] = {"param",          "grad",     "exp_avg", "exp_avg_sq",
                                  "max_exp_avg_sq", "residual", "step"};

// A `Tensor[]` argument. As a vector of Tensors it would cost one more allocation for each.
class TensorList {
 public:
  TensorList(StableListHandle list) {
    size_t size = 0;
    torch_list_size(list, &size);
    handles.resize(size);
    for (size_t i = 0; i < size; ++i) {
      StableIValue item{};
      torch_list_get_item(list, i, &item);
      handles[i] = torch::stable::detail::to<AtenTensorHandle>(item);
    }
    torch_delete_list(list);
  }
  TensorList(const TensorList&) = delete;

  // Letting go of a tensor that Python holds takes the GIL. It is cheaper to take it once for all.
  ~TensorList() {
    const bool locks = !handles.empty() && Py_IsInitialized && Py_IsInitialized();
    const int state = locks ? PyGILState_Ensure() : 0;
    std::ranges::for_each(handles, aoti_torch_delete_tensor_object);
    if (locks) PyGILState_Release(state);
  }

  std::vector<AtenTensorHandle> handles;
};

// One tensor of a list. A step reads hundreds of these and that is most of its host time, so unlike
// an Argument it allocates nothing. It becomes an Argument only to look closer.
struct Member : Extents {
  AtenTensorHandle handle = nullptr;
  int role = 0;
  size_t position = 0;
  char* data = nullptr;
  int32_t dtype_code = 0, device_type = 0, device_index = 0;

  Member() = default;
  Member(AtenTensorHandle handle, int role, size_t position)
      : handle(handle), role(role), position(position) {
    int64_t dim, *sizes_at, *strides_at;
    if (aoti_torch_get_dim(handle, &dim) || aoti_torch_get_sizes(handle, &sizes_at) ||
        aoti_torch_get_strides(handle, &strides_at) || aoti_torch_get_dtype(handle, &dtype_code) ||
        aoti_torch_get_device_type(handle, &device_type) ||
        aoti_torch_get_device_index(handle, &device_index) ||
        aoti_torch_get_data_ptr(handle, reinterpret_cast<void**>(&data))) {
      fail(kOp, "expected ", name(), " to be a strided tensor with memory, got another kind");
    }
    sizes = {sizes_at, size_t(dim)}, strides = {strides_at, size_t(dim)};
  }

  std::string name() const {
    const std::string owner = "parameter " + std::to_string(position);
    return role == kParam ? owner : kNames[role] + (" of " + owner);
  }

  Tensor tensor() const {
    AtenTensorHandle another = nullptr;
    aoti_torch_new_tensor_handle(handle, &another);
    return Tensor(another);
  }

  template <typename Body>
  void inspect(const Member& other, Body body) const {
    const std::string own_name = name(), other_name = other.name();
    body(Argument(kOp, own_name.c_str(), tensor()),
         Argument(kOp, other_name.c_str(), other.tensor()));
  }

  bool is_beside(const Member& other) const {
    return device_type == other.device_type && device_index == other.device_index;
  }

  DType dtype() const {
    static const std::array codes{aoti_torch_dtype_float16(), aoti_torch_dtype_bfloat16(),
                                  aoti_torch_dtype_float32(), aoti_torch_dtype_float64()};
    const auto found = std::ranges::find(codes, dtype_code);
    if (found == codes.end()) inspect(*this, [](auto&& self, auto&&) { self.dtype(); });
    return DType(found - codes.begin());
  }
};

inline std::unique_ptr<Strides> read_strides(const Member (&members)[kRoles]) {
  const Member& param = members[kParam];
  std::vector<int> order;
  for (size_t d = 0; d < param.sizes.size(); ++d) {
    if (param.sizes[d] > 1) order.push_back(d);
  }
  if (order.size() > Strides::kMostDimensions) {
    fail(kOp, "expected ", param.name(), " to be laid out like its gradient and state or to have ",
         "at most ", Strides::kMostDimensions, " dimensions, got ", order.size());
  }
  std::ranges::sort(order, {}, [&](int d) { return param.strides[d]; });
  auto strides = std::make_unique<Strides>();
  for (int d : order) {
    for (const Member& member : members) {
      if (member.handle) strides->of[member.role][strides->dimensions] = member.strides[d];
    }
    strides->sizes[strides->dimensions++] = param.sizes[d];
  }
  return strides;
}

// The bytes that each tensor spans. Threads would race on any that two of them share.
class Footprints {
 public:
  explicit Footprints(size_t parameters) { all_.reserve(parameters * (kRoles + 1)); }

  void add(const Member& member, int64_t bytes) {
    if (!member.data) {
      fail(kOp, "expected ", member.name(), " to have memory, got a tensor without");
    }
    all_.push_back(
        {member.data, member.data + bytes, member.handle, member.role, int(member.position)});
  }

  void expect_separate() {
    // From step to step the tensors seldom move, and then the last order holds.
    thread_local std::vector<int> order;
    const auto begin_of = [&](int index) { return all_[index].begin; };
    const auto rank_of = [&](int index) { return std::pair(begin_of(index), index); };
    if (order.size() != all_.size()) {
      order.resize(all_.size());
      std::iota(order.begin(), order.end(), 0);
    }
    if (!std::ranges::is_sorted(order, {}, rank_of)) std::ranges::sort(order, {}, rank_of);
    for (auto first = order.begin(); first != order.end(); ++first) {
      const Footprint* const a = &all_[*first];
      for (auto next = first + 1; next != order.end() && begin_of(*next) < a->end; ++next) {
        const Footprint* const b = &all_[*next];
        if (a->role == kGrad && b->role == kGrad) continue;
        const auto [written, other] = a->role == kGrad ? std::pair(b, a) : std::pair(a, b);
        written->member().inspect(other->member(), [](const Argument& one, const Argument& two) {
          torch_ext::expect_separate({&one}, {&two});
        });
      }
    }
  }

 private:
  struct Footprint {
    const char *begin, *end;
    AtenTensorHandle handle;
    int role, position;

    Member member() const { return Member(handle, role, position); }
  };
  std::vector<Footprint> all_;
};

inline Parameter read_parameter(const Member (&members)[kRoles], const Member& step,
                                const Member& first, Footprints& footprints) {
  const Member &param = members[kParam], &exp_avg = members[kExpAvg];
  Parameter parameter{.arrays = {.count = param.numel()},
                      .dtype = param.dtype(),
                      .state_dtype = exp_avg.dtype(),
                      .step = reinterpret_cast<float*>(step.data)};
  if ((parameter.dtype == DType::float64) != (parameter.state_dtype == DType::float64)) {
    fail(kOp, "expected ", exp_avg.name(), " to be float64 only if the parameter is, got ",
         parameter.state_dtype, " beside ", parameter.dtype);
  }
  if (step.dtype() != DType::float32 || step.numel() != 1 || !step.is_beside(first)) {
    step.inspect(first, [](const Argument& one, const Argument& other) {
      one.expect_device_of(other).expect_dtype(ScalarType::Float).expect_sizes({});
    });
  }
  footprints.add(step, sizeof(float));

  const bool is_dense = param.is_dense();
  bool is_flat = true;
  for (const Member& member : members) {
    if (!member.handle) continue;
    const bool is_moment = member.role >= kExpAvg && member.role <= kMaxExpAvgSq;
    const Member& model = is_moment ? exp_avg : param;
    if (!member.is_beside(first)) {
      member.inspect(first, [](auto&& one, auto&& other) { one.expect_device_of(other); });
    }
    if (member.dtype_code != model.dtype_code) {
      member.inspect(model, [](auto&& one, auto&& other) { one.expect_like(other); });
    }
    if (!std::ranges::equal(member.sizes, param.sizes)) {
      member.inspect(param, [](auto&& one, auto&& other) { one.expect_sizes(other.sizes); });
    }
    if (parameter.arrays.count == 0) continue;
    if (!is_dense || !member.has_strides_of(param)) {
      is_flat = false;
      if (member.role != kGrad) {
        member.inspect(param, [](const Argument& one, auto&&) { expect_separate({&one}, {}); });
      }
    }
    parameter.arrays.of[member.role] = member.data;
    footprints.add(member,
                   member.span() * size_of(is_moment ? parameter.state_dtype : parameter.dtype));
  }
  if (!is_flat) parameter.strides = read_strides(members);
  return parameter;
}

}  // namespace torch_ext::adamw
