// Lets tests reach, with small tensors on any GPU, what otherwise takes large ones or a shared GPU.
#pragma once

#include <atomic>
#include <cstdint>

namespace torch_ext {

enum class Switch : int64_t { no_small_kernels = 1, no_cooperative_launch = 2 };

inline std::atomic<int64_t> switches = 0;  // each library has its own

inline bool is_on(Switch one) { return switches.load(std::memory_order_relaxed) & int64_t(one); }

}  // namespace torch_ext
