// Pooling by threads that each walk down a strip of one column; columns.cuh says what a column is.
// No thread shares anything with another, and the caches serve what their windows have in common.
// Nothing is ever subtracted, so an infinity or a huge value affects only the windows that hold it.
#include "avg_pool/columns.cuh"

namespace torch_ext::avg_pool {
namespace {

// Calls `use(row, sums)` for each source row of the range, with several rows under way.
template <int kAtOnce, typename Columns, typename Use>
DEVICE void for_each_row(const Columns& columns, Range rows, Use use) {
#pragma unroll 1
  for (int first = rows.begin; first < rows.end; first += kAtOnce) {
    typename Columns::Row fetched[kAtOnce];
    UNROLL for (int i = 0; i < kAtOnce; ++i) {
      fetched[i] = columns.fetch(first + i, first + i < rows.end);
    }
    UNROLL for (int i = 0; i < kAtOnce; ++i) {
      if (i > 0 && first + i >= rows.end) break;
      typename Columns::Real sums[Columns::kCount];
      columns.sum(fetched[i], sums);
      use(first + i, sums);
    }
  }
}

// For ranges of up to kDepth rows. The sums of the latest rows stay in registers, and a target is
// written as soon as its last row has come.
template <typename Columns, int kDepth>
__global__ void slide(const __grid_constant__ Pass pass) {
  using Real = typename Columns::Real;
  constexpr int V = Columns::kCount;
  if (thread_index() >= pass.items) return;
  constexpr bool kIsDeep = std::is_constructible_v<Columns, Pass, Item>;
  const Item item(pass, thread_index(), kIsDeep);
  const Columns columns = [&] {
    if constexpr (kIsDeep) {
      return Columns(pass, item);
    } else {
      return Columns(pass.problem, pass.problem.source, item);
    }
  }();
  const Axis& h = pass.problem.h;
  int target = Columns::strip_of(item) * pass.rows;
  const int last = min(target + pass.rows, h.targets) - 1;
  Range range = h.range(target);
  const Range rows{range.begin, h.range(last).end};
  await_previous_kernel();

  constexpr bool kMayBeEmpty = Columns::kMayBeBackward;
  Real latest[kDepth][V] = {};
  const auto write_targets_ending_by = [&](int end) {
#pragma unroll 1
    for (; target <= last && range.end <= end; range = h.range(++target)) {
      Real sums[V];
      UNROLL for (int i = 0; i < V; ++i) sums[i] = latest[0][i];
      if (kMayBeEmpty && range.size() == 0) {
        UNROLL for (Real& sum : sums) sum = 0;
      }
      UNROLL for (int age = 1; age < kDepth; ++age) {
        UNROLL for (int i = 0; i < V; ++i) {
          if (range.size() > age) sums[i] += latest[age][i];
        }
      }
      columns.template store<false>(target, sums);
    }
  };
  if (kMayBeEmpty && rows.size() == 0) write_targets_ending_by(rows.end);
  for_each_row<Columns::kRowsAtOnce>(columns, rows, [&](int row, const Real(&sums)[V]) {
    UNROLL for (int i = 0; i < V; ++i) {
      UNROLL for (int age = kDepth - 1; age > 0; --age) latest[age][i] = latest[age - 1][i];
      latest[0][i] = sums[i];
    }
    if (Columns::kMayBeBackward && h.weighs_sources) {
      const Real weight = h.source_weight<Real>(row);
      UNROLL for (Real& value : latest[0]) value *= weight;
    }
    write_targets_ending_by(row + 1);
  });
}

// For ranges of any length. Those of a run of up to kRun targets all hold one core, which is summed
// once. The heads before it are summed from the inside out, and so are the tails after it. A long
// core takes whole segments from their totals.
template <typename Columns, typename Totals, int kRun>
__global__ void in_runs(const __grid_constant__ Pass pass) {
  using Real = typename Columns::Real;
  constexpr int V = Columns::kCount;
  if (thread_index() >= pass.items) return;
  const Item item(pass, thread_index());
  const Columns columns(pass.problem, pass.problem.source, item);
  const Axis& h = pass.problem.h;
  const int first = Columns::strip_of(item) * pass.rows, count = min(pass.rows, h.targets - first);
  await_previous_kernel();

  Real running[V] = {};
  const auto add_row = [&](int row, const Real(&sums)[V]) {
    const Real weight = h.source_weight<Real>(row);
    UNROLL for (int i = 0; i < V; ++i) running[i] = fma(sums[i], weight, running[i]);
  };

  constexpr int kAtOnce = Columns::kRowsAtOnce * (kRun == 1 && Columns::kRowsAtOnce > 1 ? 2 : 1);
  const Range core{h.range(first + count - 1).begin, h.range(first).end};
  Range whole{core.end, core.end};
  if constexpr (!std::is_void_v<Totals>) {
    const Divisor& length = pass.segment;
    const Range segments{length.quotient_up(core.begin), length.quotient(core.end)};
    if (pass.totals && segments.size() > 0) {
      whole = {segments.begin * length.value, segments.end * length.value};
      for_each_row<4>(Totals(pass.problem, pass.totals, item), segments,
                      [&](int, const Real(&sums)[V]) {
                        UNROLL for (int i = 0; i < V; ++i) running[i] += sums[i];
                      });
    }
  }
#pragma unroll 1
  for (int side = 0; side < 2; ++side) {
    const Range rows = side == 0 ? Range{core.begin, whole.begin} : Range{whole.end, core.end};
    for_each_row<kAtOnce>(columns, rows, add_row);
  }

  // The loops over the run are not unrolled. Its sums move through the array like a stack.
  Real stack[kRun][V];
  int reached = core.begin;
#pragma unroll 1
  for (int r = count - 1; kRun > 1 && r > 0; --r) {
    UNROLL for (int i = 0; i < V; ++i) {
      UNROLL for (int depth = kRun - 1; depth > 1; --depth) stack[depth][i] = stack[depth - 1][i];
      stack[kRun > 1][i] = running[i];
    }
    const int begin = h.range(first + r - 1).begin;
    for_each_row<1>(columns, {begin, reached}, add_row);
    reached = begin;
  }
  columns.template store<true>(first, running);
  UNROLL for (Real& value : running) value = 0;
  reached = core.end;
#pragma unroll 1
  for (int r = 1; kRun > 1 && r < count; ++r) {
    const int end = h.range(first + r).end;
    for_each_row<1>(columns, {reached, end}, add_row);
    reached = end;
    UNROLL for (int i = 0; i < V; ++i) {
      stack[0][i] = stack[kRun > 1][i] + running[i];
      UNROLL for (int depth = 1; depth < kRun - 1; ++depth) stack[depth][i] = stack[depth + 1][i];
    }
    columns.template store<true>(first + r, stack[0]);
  }
}

template <typename T, int kWidth, bool kAdjacent>
void launch_channels(const Pass& pass, const Device& device) {
  using Single = Channels<T, kWidth, kAdjacent, 1>;
  const int across = pass.problem.w.longest();
  if (pass.slides) {
    if (across == 1 && pass.problem.h.ranges.longest == 1) {
      return launch_pass<slide<Single, 1>>(pass, device);
    }
    return dispatch_value<1, 2, kFewTaps>(across, [&](auto taps) {
      launch_pass<slide<Channels<T, kWidth, kAdjacent, taps>, kFewTaps>>(pass, device);
    });
  }
  dispatch_value<1, kLongestRun>(pass.rows == 1 ? 1 : kLongestRun, [&](auto run) {
    using Totals = std::conditional_t<kAdjacent, Channels<Acc<T>, kWidth, true, 1>, void>;
    if (across == 1) return launch_pass<in_runs<Single, Totals, run>>(pass, device);
    launch_pass<in_runs<Channels<T, kWidth, kAdjacent, 0>, void, run>>(pass, device);
  });
}

template <typename T>
void launch_packs(const Pass& pass, const Device& device) {
  static_assert(std::size(kPackWindows) == 5);
  dispatch_value<0, 1, 2, 3, 4>(pass.width, [&](auto window) {
    dispatch_value<false, true>(pass.problem.backward, [&](auto backward) {
      constexpr auto& kWindow = kPackWindows[decltype(window)::value];
      using Columns = Packs<T, kWindow[0], kWindow[1], kWindow[2], decltype(backward)::value>;
      if (pass.problem.h.ranges.longest == 1) return launch_pass<slide<Columns, 1>>(pass, device);
      launch_pass<slide<Columns, kWindow[0]>>(pass, device);
    });
  });
}

template <typename T, int kWidth, bool kAdjacent>
void launch_deep_channels(const Pass& pass, const Device& device) {
  const Problem& p = pass.problem;
  const int taps = std::max({p.w.longest(), p.h.longest(), pass.depth->axis.longest()});
  dispatch_value<1, 2, kFewTaps>(taps, [&]<typename Taps>(Taps) {
    using Columns = Deep<Channels<T, kWidth, kAdjacent, Taps::value>, Taps::value>;
    launch_pass<slide<Columns, Taps::value>>(pass, device);
  });
}

template <typename T>
void launch_deep(const Pass& pass, const Device& device) {
  if (pass.kernel == Kernel::planes) {
    return launch_deep_channels<T, kPlanesTogether, false>(pass, device);
  }
  if (pass.kernel == Kernel::channels) {
    return pass.width > 2 ? launch_deep_channels<T, 16 / sizeof(T), true>(pass, device)
                          : launch_deep_channels<T, 2, true>(pass, device);
  }
  dispatch_value<0, 1, 2>(pass.width, [&]<typename Index>(Index) {
    dispatch_value<false, true>(pass.problem.backward, [&]<typename Backward>(Backward) {
      constexpr int K = kPackWindows[Index::value][0], S = kPackWindows[Index::value][1];
      using Columns = Packs<T, K, S, kPackWindows[Index::value][2], Backward::value>;
      launch_pass<slide<Deep<Columns, Backward::value ? ceil_div(K, S) : K>, K>>(pass, device);
    });
  });
}

}  // namespace

void launch_walk(const Pass& pass, const Device& device) {
  if (pass.depth) {
    return dispatch_dtype<2, 4>(pass.problem.source.dtype,
                                [&]<typename T>(T) { launch_deep<T>(pass, device); });
  }
  dispatch_dtype(pass.problem.source.dtype, [&]<typename T>(T) {
    if (pass.kernel == Kernel::planes) {
      return launch_channels<T, kPlanesTogether, false>(pass, device);
    }
    if constexpr (sizeof(T) < 8) {
      if (pass.kernel == Kernel::packs) return launch_packs<T>(pass, device);
      if (pass.width > 2) return launch_channels<T, 16 / sizeof(T), true>(pass, device);
      if (pass.width == 2) return launch_channels<T, 2, true>(pass, device);
    }
    launch_channels<T, 1, true>(pass, device);
  });
}

}  // namespace torch_ext::avg_pool
