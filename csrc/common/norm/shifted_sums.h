// Sums from which a mean and a variance follow, however far the mean is from zero.
#pragma once

#include "common/base.h"

namespace torch_ext {

// Of `count` values less `pivot`, and of the squares of those. With no count, two plain sums.
template <typename Value>
struct alignas(sizeof(Value) < 16 ? 16 : sizeof(Value)) ShiftedSums {
  Value count, pivot, sum, sum_sq;

  HOST_DEVICE ShiftedSums about(Value other_pivot) const {
    const Value distance = count == 0 ? Value{} : pivot - other_pivot;
    return {count, other_pivot, sum + count * distance,
            sum_sq + distance * (2 * sum + count * distance)};
  }

  HOST_DEVICE void operator+=(const ShiftedSums& other) {
    pivot = count == 0 ? other.pivot : pivot;
    const ShiftedSums moved = other.about(pivot);
    count += moved.count, sum += moved.sum, sum_sq += moved.sum_sq;
  }
};

}  // namespace torch_ext
