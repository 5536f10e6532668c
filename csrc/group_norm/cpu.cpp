#include "common/passes/cpu.h"

#include "group_norm/arithmetic.h"

namespace torch_ext::group_norm {
namespace {

template <Pass kPass, typename T>
struct CpuWork : Work<kPass, T, false> {
  explicit CpuWork(const Problem&) {}

  static Channel<Vec<T>> read_channel(const Problem& p, int image, int first) {
    constexpr int kFields = sizeof(Channel<Acc<T>>) / sizeof(Acc<T>);
    std::array<Vec<T>, kFields> fields{};
    for (int lane = 0; lane < std::min(kLanes<T>, p.channels - first); ++lane) {
      const auto own =
          std::bit_cast<std::array<Acc<T>, kFields>>(CpuWork::one_channel(p, image, first + lane));
      for (int f = 0; f < kFields; ++f) fields[f][lane] = own[f];
    }
    return std::bit_cast<Channel<Vec<T>>>(fields);
  }
};

}  // namespace

void run_pass(Pass pass, const Problem& p, const Device& device) {
  dispatch_pass(pass, p.dtype, [&]<typename Own, typename T>(Own, T) {
    passes::run<CpuWork<Own::value, T>>(p, device);
  });
}

void finish_groups(const Problem& p, const Device&) {
  const double work = 32.0 * p.batch * p.channels * p.tiling.parts;
  dispatch_dtype(p.dtype, [&]<typename T>(T) {
    parallel_for(p.group_count(), work, [&](int64_t begin, int64_t end) {
      for (int64_t group = begin; group < end; ++group)
        finish_group<T>(p, group, passes::OneThread{});
    });
  });
}

}  // namespace torch_ext::group_norm
