// Remembers plans, so that a search over tilings costs host time once per shape.
#pragma once

#include <cstddef>
#include <map>

namespace torch_ext {

// A search sees its key and nothing else, so what is remembered cannot go stale. Each search has
// its own table on each thread.
template <auto kSearch, typename Key>
auto memoized(const Key& key) {
  constexpr size_t kMostEntries = 4096;
  thread_local std::map<Key, decltype(kSearch(key))> table;
  if (const auto found = table.find(key); found != table.end()) return found->second;
  if (table.size() == kMostEntries) table.clear();
  return table[key] = kSearch(key);
}

}  // namespace torch_ext
