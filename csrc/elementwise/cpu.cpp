// A task widens a piece of each operand into a buffer, combines the buffers and stores the result.
#include <span>

#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"

#include "elementwise/combine.h"

namespace torch_ext::elementwise {
namespace {

template <typename Real, bool kWrites>
void transfer(const Operand& operand, int64_t offset, int length, std::span<Vec<Real>> buffer) {
  constexpr int L = kLanes<Real>;
  if (!operand.address) {
    std::ranges::fill(buffer, splat<Vec<Real>>(Real(operand.value)));
    return;
  }
  if (operand.storage != Storage::floats) {
    for (int i = 0; i < length; ++i, offset += operand.strides[0]) {
      kWrites ? operand.set_whole_number(offset, Real(buffer[i / L][i % L]))
              : void(buffer[i / L][i % L] = operand.whole_number(offset));
    }
    return;
  }
  dispatch_dtype<2, sizeof(Real)>(operand.dtype, [&]<typename T>(T) {
    T* const start = static_cast<T*>(operand.address) + offset;
    const int64_t stride = operand.strides[0];
    if constexpr (std::is_same_v<Acc<T>, Real>) {
      for (int i = 0; i < length; i += L) {
        kWrites ? store(start + i * stride, buffer[i / L], length - i, stride)
                : void(buffer[i / L] = load(start + i * stride, length - i, stride));
      }
    } else {
      if (!kWrites) buffer.back() = Vec<Real>{};
      for (int i = 0; i < length; ++i) {
        kWrites ? store(start + i * stride, Vec<T>{Acc<T>(buffer[i / L][i % L])}, 1)
                : void(buffer[i / L][i % L] = load_one(start + i * stride));
      }
    }
  });
}

template <typename Real>
void run_pieces(const Problem& p, int64_t begin, int64_t end) {
  Vec<Real> buffers[2][kCpuPiece / kLanes<Real>] = {};
  for (int64_t index = begin; index < end; ++index) {
    Offsets at;
    const int length = p.locate(index, at);
    const size_t vectors = ceil_div(length, kLanes<Real>);
    const std::span a(buffers[0], vectors), b(buffers[1], vectors);
    transfer<Real, false>(p.a, at.a, length, a);
    if (p.reads_b()) transfer<Real, false>(p.b, at.b, length, b);
    combine<Real>(p, a, b);
    transfer<Real, true>(p.result, at.result, length, a);
  }
}

}  // namespace

void run(const Problem& p, const Device&) {
  const double work = 4.0 * p.pieces * std::min<int64_t>(p.row, p.piece);
  parallel_for(p.pieces, work, [&](int64_t begin, int64_t end) {
    (p.widest == DType::float64 ? run_pieces<double> : run_pieces<float>)(p, begin, end);
  });
}

}  // namespace torch_ext::elementwise
