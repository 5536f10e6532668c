#include "common/host/request.h"

namespace torch_ext {

DeviceLimits Request::limits_of(const Device& device) const {
  if (!limits || limits->empty()) return device.limits;
  const Ints& given = *limits;
  const auto is_sane = [](int64_t value) { return value > 0 && value < (1 << 20); };
  if (given.size() != 4 || !std::ranges::all_of(given, is_sane)) {
    fail("plan", "expected limits as [multiprocessors, shared bytes, capability, cluster], got ",
         Listed{given});
  }
  return {int(given[0]), int(given[1]), int(given[2]), std::min<int>(given[3], kLargestCluster)};
}

void* Request::scratch(int64_t bytes, std::initializer_list<const Argument*> operands) const {
  if (bytes == 0) return nullptr;
  const Argument& first = **operands.begin();
  if (!workspace) return allocated.emplace(first.allocate_bytes(bytes)).data_ptr();
  const Argument given(first.op, "workspace", workspace);
  expect_separate({&given.expect_device_of(first).expect_workspace(bytes)}, operands);
  return given.data;
}

void define_with_plan(torch::stable::detail::StableLibrary& library, const std::string& name,
                      const std::string& arguments) {
  library.def(
      (name + "(" + arguments + ", Tensor(z!)? workspace=None, int choice=0) -> ()").c_str());
  library.def((name + "_plan(" + arguments + ", int[] limits, int choice=0) -> str").c_str());
}

}  // namespace torch_ext
