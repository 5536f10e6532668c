// Runs tasks on PyTorch's CPU threads, so that kernels need no torch header.
#pragma once

#include <cstdint>
#include <functional>

namespace torch_ext {

// Calls `body(begin, end)` on disjoint ranges that cover [0, tasks). `work` estimates the element
// operations in all: little work stays on the calling thread.
void parallel_for(int64_t tasks, double work, const std::function<void(int64_t, int64_t)>& body);

}  // namespace torch_ext
