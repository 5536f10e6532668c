// One dense convolution as matrix products, with a row for each pixel of its output. It is 1x1 at
// any stride, or a stem: an unpadded filter whose rows are aligned runs of the input's memory.
#pragma once

#include "common/norm/hosted.h"
#include "pointwise/filter.h"

namespace torch_ext::pointwise::tiled {

struct Pixel {
  int image, row, column;
};

// The output's.
struct Pixels {
  int count;
  Divisor plane, width;

  // The last one stands in for any beyond it, so that loads need no branch.
  HOST_DEVICE int clamped(int index) const { return index < count ? index : count - 1; }

  HOST_DEVICE Pixel operator[](int index) const {
    index = clamped(index);
    const int image = plane.quotient(index), within = index - image * plane.value;
    const int row = width.quotient(within);
    return {image, row, within - row * width.value};
  }
};

// Where a chunk lies in its row, and how many of its elements exist.
struct Piece {
  int offset, count;
};

// A channels-last tensor of under 2^31 elements. A row of it is some runs of adjacent elements.
struct Matrix {
  void* data;
  int image, row, column;  // strides
  int runs, run, run_pitch;
  Divisor run_chunks;
  bool is_dense;  // its rows follow one another

  HOST_DEVICE int chunks() const { return runs * run_chunks.value; }
  HOST_DEVICE int slabs() const { return ceil_div(chunks(), kSlab / kChunk); }

  HOST_DEVICE int offset(const Pixel& at) const {
    return at.image * image + at.row * row + at.column * column;
  }

  HOST_DEVICE Piece piece(int chunk) const {
    const int index = run_chunks.quotient(chunk);
    const int first = (chunk - index * run_chunks.value) * kChunk, left = run - first;
    if (index >= runs) return {0, 0};
    return {index * run_pitch + first, left < kChunk ? left : kChunk};
  }
};

// How the input is read: in aligned chunks, in a stem's aligned runs, or by the element.
enum class Access { chunks, runs, ragged };

struct Problem {
  DType dtype;
  bool backward;
  Access access;
  Pixels pixels;
  Matrix input, output;  // backward, the latter is its gradient
  Filter filter, grad_filter;
  HostedNorms norms;
  const void* gate;       // [image][channel], which scales the input after its norm
  void* grad_input;       // laid out as the input
  const void* addend;     // laid out as the result: a residual, or the gradient that came round one
  Activation activation;  // in inference, after the norm and the residual

  // Of the product that gives the output, or the input's gradient.
  HOST_DEVICE const Matrix& source() const { return backward ? output : input; }
  HOST_DEVICE const Matrix& target() const { return backward ? input : output; }

  // What is loaded beside the source, to change it.
  HOST_DEVICE const void* twin() const { return backward ? norms.unfinished.input : gate; }
};

}  // namespace torch_ext::pointwise::tiled
