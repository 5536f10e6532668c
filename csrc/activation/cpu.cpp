#include "activation/problem.h"
#include "common/parallel.h"
#include "common/simd.h"

#include "common/activation.h"

namespace torch_ext::activation {

void run(const Problem& p, const Device&) {
  dispatch_dtype(p.dtype, [&]<typename T>(T) {
    parallel_for(ceil_div(p.count, kLanes<T>), 4.0 * p.count, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin * kLanes<T>; i < end * kLanes<T>; i += kLanes<T>) {
        Vec<T> input[] = {load(static_cast<const T*>(p.input) + i, p.count - i)};
        if (!p.gradient) {
          activate<Acc<T>>(p.activation, input);
          store(static_cast<T*>(p.result) + i, input[0], p.count - i);
          continue;
        }
        Vec<T> gradient[] = {load(static_cast<const T*>(p.gradient) + i, p.count - i)};
        activate_backward<Acc<T>>(p.activation, input, gradient);
        store(static_cast<T*>(p.result) + i, gradient[0], p.count - i);
      }
    });
  });
}

}  // namespace torch_ext::activation
