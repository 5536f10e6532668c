#include "common/partial_sums.h"

#include "common/cpu/simd.h"

namespace torch_ext {

void add_partial_sums(const PartialSumsTask& task, const Device&) {
  dispatch_dtype(task.dtype, [&]<typename T>(T) {
    for (const auto& [first, count, pitch, result, width] : task.vectors) {
      for (int column = 0; result && column < task.length * width; column += kLanes<T>) {
        const int lanes = task.length * width - column;
        Vec<T> total{};
        for (int64_t row = 0; row < count; ++row) {
          total += load(static_cast<const Acc<T>*>(first) + row * pitch + column, lanes);
        }
        store_parameters<T>(result, column * result.n, total, lanes, result.n);
      }
    }
  });
}

}  // namespace torch_ext
