// A network's input, made ready for the tiled products.
#pragma once

#include "pointwise/filter.h"

namespace torch_ext::pointwise::tiled {

// The result is dense and channels-last, with 4 or 8 channels. It has zeros for the padding and for
// the channels that the image lacks.
struct Stem {
  View image;
  int channels, height, width, padding;
  DType dtype;
  void* result;
  int stored_channels, chunks;
  Divisor rows, row_chunks;  // of an image of the result, and of its row
};

// Defined in the CUDA library only.
void pad_image(const Stem& stem, const Device& device);

}  // namespace torch_ext::pointwise::tiled
