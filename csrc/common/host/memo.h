// Remembers plans, so that a search over tilings costs host time once per shape.
#pragma once

#include <cstddef>
#include <map>

#include "common/host/costs.h"

namespace torch_ext {

// A search sees its key and the costs, and nothing else. Each has its own table on each thread.
template <auto kSearch, typename Key>
auto memoized(const Key& key) {
  constexpr size_t kMostEntries = 4096;
  thread_local std::map<Key, decltype(kSearch(key))> table;
  thread_local int64_t revision = 0;
  if (revision != refitting.revision) table.clear(), revision = refitting.revision;
  if (const auto found = table.find(key); found != table.end()) return found->second;
  if (table.size() == kMostEntries) table.clear();
  return table[key] = kSearch(key);
}

}  // namespace torch_ext
