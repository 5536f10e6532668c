// Remembers plans, so that a search over tilings costs host time once per shape.
#pragma once

#include <array>
#include <cstdint>
#include <map>

namespace torch_ext {

// `key` must hold everything that `make` reads. Each call site has its own table on each thread.
template <size_t kWords, typename Make>
auto memoize(const std::array<int64_t, kWords>& key, Make make) {
  constexpr size_t kMostEntries = 4096;
  thread_local std::map<std::array<int64_t, kWords>, decltype(make())> table;
  if (const auto found = table.find(key); found != table.end()) return found->second;
  if (table.size() == kMostEntries) table.clear();
  return table[key] = make();
}

}  // namespace torch_ext
