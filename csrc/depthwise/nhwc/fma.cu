// Channels-last on CUDA cores.
//
// A block streams down a tile of the mosaic. Its threads lie across the channels first and then
// across a few strips of columns. Rows arrive through a ring in shared memory with their padding
// already in place, so the inner loop has no bounds checks. Results go straight to global memory.
//
// With kNormed, the kernels also do the work of the batch norms on either side. Forward, a thread
// normalises the chunks that it copied, before the block sees them. Backward, it normalises its own
// strip in registers, where it also needs the activation's slope. There too it finishes the
// next norm's gradient.
#include "common/cuda/launch.cuh"
#include "common/cuda/pipeline.cuh"
#include "common/norm/epilogue.cuh"
#include "common/norm/finish.cuh"
#include "depthwise/kernels.h"
#include "depthwise/nhwc/mosaic.cuh"
#include "depthwise/walk/fma.cuh"

namespace torch_ext::depthwise {
namespace {

// Steps down the rows of one tensor. It is the same in all threads of a block.
template <typename T, int kScale>
class RowCursor {
 public:
  DEVICE RowCursor(const View& view, const NhwcPlan& plan, const Placement& at,
                   const MosaicBlock& block)
      : view_(view),
        tiling_(plan.mosaic),
        at_(at),
        row_(row_of(plan, at, block, 0)),
        start_(row_start<T>(view, plan, row_)) {}

  DEVICE bool is_inside() const { return row_.is_inside(tiling_.down, at_.height); }
  DEVICE T* start() const { return start_; }

  DEVICE void advance() {
    start_ += view_.h;
    if (++row_.index < kScale * tiling_.period_h.value) return;
    start_ += tiling_.across * view_.n - row_.index * view_.h;
    row_.index = 0, ++row_.image;
  }

 private:
  const View& view_;
  const MosaicTiling& tiling_;
  const Placement& at_;
  MosaicIndex row_;
  T* start_;
};

// Copies a tensor's rows to shared memory as [pixel][channel], kScale rows a step. A strip is
// kWidth pixels wide, and each thread moves the same few 16-byte chunks of every row.
template <typename T, int V, int kScale, int kWidth, int kHalo>
class RowLoader {
 public:
  DEVICE RowLoader(const Problem& p, const View& view, const NhwcPlan& plan, const Placement& at,
                   const MosaicBlock& block)
      : p_(p),
        plan_(plan),
        cursor_(view, plan, at, block),
        row_bytes_((plan.mosaic.strips * kWidth + kHalo) * plan.channels * sizeof(T)) {
    const int element = threadIdx.x * (16 / sizeof(T)), first_pixel = element / plan.channels;
    channel_ = block.first_channel + element % plan.channels;
    UNROLL for (int i = 0; i < kChunks; ++i) {
      const int pixel = first_pixel + i * kPixelsPerPass * plan.mosaic.strips;
      offsets_[i] = offset_in_row(p, view, plan, at, column_of(plan, at, block, pixel), channel_);
    }
  }

  DEVICE int row_bytes() const { return row_bytes_; }

  // With a `twin`, it copies the next norm's input to that place too.
  DEVICE void load_step(char* shared, char* twin = nullptr) {
    with_alignment(plan_, [&]<typename Aligned>(Aligned) {
      UNROLL for (int row = 0; row < kScale; ++row, shared += row_bytes_, cursor_.advance()) {
        UNROLL for (int i = 0; i < kChunks; ++i) {
          const int place = (threadIdx.x + i * blockDim.x) * 16;
          if (i >= kWidth / kPixelsPerPass && place >= row_bytes_) break;
          const T* const from = cursor_.start() + offsets_[i];
          const bool exists = cursor_.is_inside() && offsets_[i] >= 0;
          load_chunk<Aligned::value>(p_, shared + place, from, channel_, exists);
          if (twin)
            load_chunk<Aligned::value>(p_, twin + place, beside_gradient(p_, from), channel_,
                                       exists);
        }
      }
    });
  }

  // Applies the norm and its activation to what this thread loaded for a step, but for padding.
  DEVICE void normalize_step(const MosaicBlock& block, int step, const float* table,
                             char* shared) const {
    const NormPrologue<T, 16 / sizeof(T)> norm(table + channel_ - block.first_channel,
                                               plan_.channels);
    with_known_kind(
        p_.norms.input_activation, [&]<Activation::Kind kKind>(const Activation& activation) {
#pragma unroll 1
          for (int row = 0; row < kScale; ++row, shared += row_bytes_) {
            const MosaicIndex index = row_of(plan_, plan_.source, block, kScale * step + row);
            if (!index.is_inside(plan_.mosaic.down, plan_.source.height)) continue;
            UNROLL for (int i = 0; i < kChunks; ++i) {
              const int place = (threadIdx.x + i * blockDim.x) * 16;
              if (i >= kWidth / kPixelsPerPass && place >= row_bytes_) break;
              if (offsets_[i] < 0) continue;
              const auto chunk = Pack<T, 16 / sizeof(T)>::load(shared + place);
              norm.template applied<kKind>(activation, chunk).store(shared + place);
            }
          }
        });
  }

 private:
  static constexpr int kPixelsPerPass = 16 / (V * sizeof(T));  // by the threads of one strip
  static constexpr int kChunks =
      ceil_div(kWidth + ceil_div(kHalo, NhwcFma::kFewestStrips), kPixelsPerPass);

  const Problem& p_;
  const NhwcPlan& plan_;
  RowCursor<T, kScale> cursor_;
  const int row_bytes_;
  int channel_, offsets_[kChunks];
};

// One thread's V channels of kPixels columns of the target.
template <typename T, int V, int kScale, int kPixels>
class Strip {
 public:
  const int index, channel;

  DEVICE Strip(const Problem& p, const View& target, const NhwcPlan& plan, const MosaicBlock& block)
      : index(threadIdx.x * V / plan.channels),
        channel(threadIdx.x * V % plan.channels),
        pixel_bytes_(plan.channels * sizeof(T)),
        cursor_(target, plan, plan.target, block) {
    UNROLL for (int i = 0; i < kPixels; ++i) {
      const MosaicIndex column = column_of(plan, plan.target, block, index * kPixels + i);
      offsets_[i] =
          offset_in_row(p, target, plan, plan.target, column, block.first_channel + channel);
    }
  }

  // From a staged row whose strips are kWidth pixels apart.
  template <int kWidth, int kCount>
  DEVICE void read(const char* row, float (&values)[kCount]) const {
    const int first = index * kWidth * pixel_bytes_ + channel * sizeof(T);
    UNROLL for (int i = 0; i < kCount / V; ++i, row += pixel_bytes_) {
      Pack<T, V>::load(row + first).to(values + i * V);
    }
  }

  DEVICE auto has_column() const {
    return [this](int column) { return offsets_[column] >= 0; };
  }

  DEVICE bool row_is_inside() const { return cursor_.is_inside(); }
  DEVICE void next_row() { cursor_.advance(); }

  DEVICE void write(const float (&values)[kPixels * V]) const {
    UNROLL for (int i = 0; i < kPixels; ++i) {
      const auto pack = Pack<T, V>::from(values + i * V);
      if (offsets_[i] >= 0) pack.store(cursor_.start() + offsets_[i]);
    }
  }

 private:
  const int pixel_bytes_;
  RowCursor<T, kScale> cursor_;
  int offsets_[kPixels];
};

// Shared memory holds the filters, the norms' tables and the ring.
template <int K, bool kNormed>
struct Shared {
  float *const norm, *const next_norm;
  char* const ring;

  DEVICE explicit Shared(const NhwcPlan& plan)
      : norm(reinterpret_cast<float*>(shared_memory() + filter_bytes(plan.channels, K))),
        next_norm(norm + norm_bytes(plan.channels) / sizeof(float)),
        ring(reinterpret_cast<char*>(norm) + kNormed * 2 * norm_bytes(plan.channels)) {}

  // Returns the filter of the block's `channel`.
  template <typename T>
  DEVICE const float* fill(const Problem& p, const NhwcPlan& plan, const MosaicBlock& block,
                           int channel) const {
    if (kNormed)
      NormPrologue<T, 1>::stage(p.norms.before, p.channels, block.first_channel, plan.channels,
                                norm);
    return stage_filters<T, K, 4>(p, block.first_channel, plan.channels, shared_memory()) +
           channel * (K * K + 1);
  }
};

template <typename T, int K, int S, bool kNormed>
__global__ void __maxnreg__(NhwcFma(sizeof(T), K, S, false).registers)
    nhwc_fma_forward(const __grid_constant__ Problem p, const __grid_constant__ NhwcPlan plan) {
  constexpr NhwcFma kTile(sizeof(T), K, S, false);
  constexpr int V = kTile.width, kColumns = kTile.columns;
  using Walker = ForwardWalker<K, S, kColumns, V>;
  const MosaicBlock block(plan, plan.mosaic.strips * kColumns);
  const Shared<K, kNormed> shared(plan);
  const int steps = block.rows.size() + Walker::kDepth - 1;

  RowLoader<T, V, S, S * kColumns, K - S> input(p, p.input, plan, plan.source, block);
  Pipeline<kTile.kStages> ring(shared.ring, plan.stage_bytes, steps);
  const auto load = [&](char* stage) { input.load_step(stage); };
  await_previous_kernel();
  ring.start(load);
  Strip<T, V, 1, kColumns> strip(p, p.output, plan, block);
  Walker walker;
  walker.load_filter(shared.template fill<T>(p, plan, block, strip.channel));
  MomentsEpilogue<T, V> moments;

#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const char* stage = ring.next(load, [&](char* fresh) {
      if (kNormed && p.norms.before) input.normalize_step(block, step, shared.norm, fresh);
    });
    UNROLL for (int j = 0; j < S; ++j) {
      float x[Walker::kSpan * V];
      strip.template read<S * kColumns>(stage + j * input.row_bytes(), x);
      walker.take(j, x, [](int) { return true; });
    }
    if (step < Walker::kDepth - 1) continue;
    if (strip.row_is_inside()) {
      if (p.activation) activate<float, kIsCoarse<T>>(p.activation, walker.finished());
      strip.write(walker.finished());
      if (kNormed && p.norms.moments) moments.add_outputs(walker.finished(), strip.has_column());
    }
    strip.next_row();
  }

  if (!kNormed || !p.norms.moments) return;
  admit_next_kernel();
  moments.write(p.norms, p.channels, block.partial, block.first_channel, plan.channels,
                shared.ring);
}

// All three gradients in one pass over the input, the output gradient and the input gradient.
template <typename T, int K, int S, bool kNormed>
__global__ void __maxnreg__(NhwcFma(sizeof(T), K, S, true).registers)
    nhwc_fma_backward(const __grid_constant__ Problem p, const __grid_constant__ NhwcPlan plan) {
  constexpr NhwcFma kTile(sizeof(T), K, S, true);
  constexpr int V = kTile.width, kColumns = kTile.columns;
  using Walker = BackwardWalker<K, S, kColumns, V>;
  constexpr int kLeadIn = Walker::kDepth - 1;
  const MosaicBlock block(plan, plan.mosaic.strips * kColumns);
  const Shared<K, kNormed> shared(plan);
  const int steps = block.rows.size() + kLeadIn;
  const bool finishes = kNormed && sizeof(T) == 2 && p.norms.unfinished;

  RowLoader<T, V, 1, kColumns, kLeadIn> grad_output(p, p.grad_output, plan, plan.source, block);
  RowLoader<T, V, S, S * kColumns, 0> input(p, p.input, plan, plan.target, block);
  Pipeline<kTile.kStages> ring(shared.ring, plan.stage_bytes, steps);
  int loaded = 0;
  const int twin = plan.stage_bytes - grad_output.row_bytes();
  const auto load = [&](char* stage) {
    finishes ? grad_output.load_step(stage, stage + twin) : grad_output.load_step(stage);
    if (loaded++ >= kLeadIn && (kNormed || p.grad_weight)) {
      input.load_step(stage + grad_output.row_bytes());
    }
  };
  await_previous_kernel();
  ring.start(load);
  Strip<T, V, S, Walker::kInputs> strip(p, p.grad_input, plan, block);
  unsigned has_gradient = 0;  // a bit for each column of the window
  if (finishes) {
    NormFinish<T, 1>::stage(p.norms.unfinished, p.channels, block.first_channel, plan.channels,
                            shared.next_norm);
    UNROLL for (int i = 0; i < Walker::kSpan; ++i) {
      const MosaicIndex column = column_of(plan, plan.source, block, strip.index * kColumns + i);
      has_gradient |= column.is_inside(plan.mosaic.across, plan.source.width) << i;
    }
  }
  Walker walker;
  walker.load_filter(shared.template fill<T>(p, plan, block, strip.channel));
  MomentsEpilogue<T, V> moments;

  // A whole turn of the window needs no moves between registers, but with the norms it is too long.
#pragma unroll(K == 3 && !kNormed ? Walker::kDepth : 1)
  for (int step = 0; step < steps; ++step) {
    const char* stage = ring.next(load);
    auto& newest = walker.advance();
    strip.template read<kColumns>(stage, newest);
    if (finishes &&
        row_of(plan, plan.source, block, step).is_inside(plan.mosaic.down, plan.source.height)) {
      const NormFinish<T, V> finish(shared.next_norm + strip.channel, plan.channels);
      float y[Walker::kSpan * V];
      strip.template read<kColumns>(stage + twin, y);
      UNROLL for (int i = 0; i < Walker::kSpan * V; ++i) {
        if (has_gradient >> i / V & 1) newest[i] = finish(newest[i], y[i], i % V);
      }
    }
    UNROLL for (float& value : newest) settle(value);
    if (step < kLeadIn) continue;
    if (p.grad_bias) walker.add_bias_gradient();
    UNROLL for (int j = 0; j < S; ++j, strip.next_row()) {
      if (!strip.row_is_inside()) continue;
      const char* const inputs = stage + grad_output.row_bytes() + j * input.row_bytes();
      float x[Walker::kInputs * V], dx[Walker::kInputs * V];
      if (kNormed || p.grad_input) {
        walker.input_gradient(j, dx);
        if constexpr (kNormed) {
          strip.template read<S * kColumns>(inputs, x);
          const NormPrologue<T, V> norm(shared.norm + strip.channel, plan.channels);
          if (p.norms.before)
            moments.add_gradients(p.norms.input_activation, norm, x, dx, strip.has_column());
        }
        strip.write(dx);
      }
      if (p.grad_weight) {
        if (!kNormed) strip.template read<S * kColumns>(inputs, x);
        walker.add_weight_gradient(j, x);
      }
    }
  }

  if (kNormed || p.needs_parameter_gradients()) admit_next_kernel();
  if (kNormed && p.norms.moments) {
    moments.write(p.norms, p.channels, block.partial, block.first_channel, plan.channels,
                  shared.ring);
  }
  if (!p.needs_parameter_gradients()) return;
  walker.write_partial(p, block.partial, block.first_channel, plan.channels, plan.mosaic.strips,
                       shared.ring,
                       [&](int group, int member) { return member * (plan.channels / V) + group; });
}

}  // namespace

void run_nhwc_fma(const Problem& p, const Plan& chosen, const Device& device) {
  const auto& plan = chosen.as<NhwcPlan>();
  const Grid grid{plan.blocks, plan.threads, plan.shared_bytes, true};
  dispatch_fma(p, [&]<typename T, typename Filter, typename Stride>(T, Filter, Stride) {
    constexpr int K = Filter::value, S = Stride::value;
    dispatch_value<false, true>(p.is_normed(), [&]<typename Normed>(Normed) {
      if constexpr (!nhwc_uses_mma(sizeof(T), K, S)) {
        constexpr bool kNormed = Normed::value && K <= kWidestNormed;
        if (p.backward) return launch<nhwc_fma_backward<T, K, S, kNormed>>(device, grid, p, plan);
        launch<nhwc_fma_forward<T, K, S, kNormed>>(device, grid, p, plan);
      }
    });
  });
}

}  // namespace torch_ext::depthwise
