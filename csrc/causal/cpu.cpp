#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"

#include "causal/definition.h"

namespace torch_ext::causal {

template <typename Body>
void for_each(const Box& box, const Body& body, const Device&) {
  constexpr double kWork = 32;
  const int outer = box.is_channels_last ? box.length : box.channels;
  const int inner = box.is_channels_last ? box.channels : box.length;
  parallel_for(int64_t(box.batch) * outer, kWork * box.volume(), [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      const int n = line / outer, i = line % outer;
      for (int j = 0; j < inner; ++j) {
        body(n, box.is_channels_last ? j : i, box.is_channels_last ? i : j);
      }
    }
  });
}

void run(const Problem& p, const Device& device) {
  run_general(p, device);
  if (p.grad_states) for_each_token<StateGradient>(p, p.width - 1, device);
}

}  // namespace torch_ext::causal
