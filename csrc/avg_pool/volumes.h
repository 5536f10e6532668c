// One average pooling of dense volumes, and how it comes down to poolings of images.
#pragma once

#include <array>
#include <optional>

#include "avg_pool/problem.h"

namespace torch_ext::avg_pool {

// The third axis of a pass that pools all three at once.
struct Depth {
  Axis axis;
  int64_t source_stride = 0, target_stride = 0;
};

struct Volumes {
  Problem planes;  // of whose views only the addresses and dtypes count
  Axis d;
  bool channels_last;

  // The same as a pooling of images, if it leaves the depth alone or treats each plane as a whole.
  std::optional<Problem> flattened() const {
    Problem p = planes;
    if (d.is_identity()) {
      (channels_last ? p.batch : p.channels) *= d.sources;
      return laid_out(p, {});
    }
    const int area = p.image_size(p.h) * p.image_size(p.w);
    if (p.h.is_identity() && p.w.is_identity()) {
      p.w = Axis::identity(area);
    } else if (p.is_global(p.h) && p.is_global(p.w)) {
      p.w = Axis::blocks(area, area, p.backward);
    } else {
      return std::nullopt;
    }
    p.h = d;
    return laid_out(p, {});
  }

  // Between two passes, the planes are pooled and the depth is not.
  int64_t elements_between() const {
    const Problem& p = planes;
    const int64_t area = p.backward ? p.h.sources * p.w.sources : p.h.targets * p.w.targets;
    return area * p.batch * p.channels * p.image_size(d);
  }

  std::array<Problem, 2> in_two_passes(const View& between) const {
    Volumes across = *this, deep = *this;
    Problem& p = deep.planes;
    across.d = Axis::identity(p.image_size(d)), p.scale = 1;
    for (Axis* axis : {&p.h, &p.w}) {
      *axis = Axis::identity(p.backward ? axis->sources : axis->targets);
    }
    Volumes &first = p.backward ? deep : across, &second = p.backward ? across : deep;
    first.planes.target = second.planes.source = between;
    return {*first.flattened(), *second.flattened()};
  }

  // Gives the views the strides of dense tensors that have this depth.
  Problem laid_out(Problem p, const Axis& depth) const {
    const auto lay_out = [&](View& view, int planes, int rows, int columns) {
      int64_t count = 1;
      const auto place = [&](int size) {
        return size > 1 ? std::exchange(count, count * size) : 0;
      };
      view.c = channels_last ? place(p.channels) : 0;
      view.w = place(columns), view.h = place(rows), place(planes);
      view.c = channels_last ? view.c : place(p.channels);
      view.n = place(p.batch);
    };
    lay_out(p.source, depth.sources, p.h.sources, p.w.sources);
    lay_out(p.target, depth.targets, p.h.targets, p.w.targets);
    return p;
  }

  Depth depth() const {
    const int64_t pixel = channels_last ? planes.channels : 1;
    return {d, pixel * planes.h.sources * planes.w.sources,
            pixel * planes.h.targets * planes.w.targets};
  }
};

}  // namespace torch_ext::avg_pool
