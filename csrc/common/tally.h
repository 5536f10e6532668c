// Sums from which a mean and a variance follow, however far the mean is from zero.
#pragma once

#include "common/base.h"

namespace torch_ext {

// Of `count` values less `pivot`, and of the squares of those. With no count, two plain sums.
template <typename Value>
struct alignas(sizeof(Value) < 16 ? 16 : sizeof(Value)) Tally {
  Value count, pivot, first, second;

  HOST_DEVICE Tally about(Value other_pivot) const {
    const Value distance = count == 0 ? Value{} : pivot - other_pivot;
    return {count, other_pivot, first + count * distance,
            second + distance * (2 * first + count * distance)};
  }

  HOST_DEVICE void operator+=(const Tally& other) {
    pivot = count == 0 ? other.pivot : pivot;
    const Tally moved = other.about(pivot);
    count += moved.count, first += moved.first, second += moved.second;
  }
};

}  // namespace torch_ext
