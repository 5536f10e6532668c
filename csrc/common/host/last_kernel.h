// Lets `explain` name the kernel that really ran.
#pragma once

namespace torch_ext {

inline thread_local const char* last_kernel = "";  // each library has its own

}  // namespace torch_ext
