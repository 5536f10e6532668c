// One average pooling, forward or backward, as plans and kernels see it.
#pragma once

#include <utility>

#include "avg_pool/axis.h"
#include "common/view.h"

namespace torch_ext::avg_pool {

// target[n, c, y, x] = scale * the weighted sum of source[n, c] over h.range(y) and w.range(x).
// Forward, the source is the input. Backward, it is the output's gradient.
struct Problem {
  bool backward = false;
  int batch = 0, channels = 0;
  Axis h, w;
  double scale = 1;
  View source, target;  // the stride of a dimension of one element is 0

  // The tensor on the input's side, which is never much the smaller.
  const View& image() const { return backward ? target : source; }
  int image_size(const Axis& axis) const { return backward ? axis.targets : axis.sources; }

  bool is_line() const { return h.is_identity() && h.sources == 1; }

  bool is_global(const Axis& axis) const {
    return (backward ? axis.sources : axis.targets) == 1 && axis.pad == 0 &&
           axis.kernel == image_size(axis) && !axis.weighs_sources && !axis.weighs_targets;
  }

  template <typename Change>
  void change_views(Change change) {
    change(source), change(target);
  }

  void transpose() {
    std::swap(h, w);
    change_views([](View& view) { std::swap(view.h, view.w); });
  }

  // Global pooling of planes whose rows are evenly spaced is pooling along one axis.
  void join_rows() {
    const int64_t width = image_size(w), size = image_size(h) * width;
    if (is_global(h) && is_global(w) && size < (1 << 30) && image().h == width * image().w &&
        width > 1) {
      h = Axis::identity(1), w = Axis::blocks(size, size, backward);
      change_views([](View& view) { view.h = 0; });
    }
  }
};

}  // namespace torch_ext::avg_pool
