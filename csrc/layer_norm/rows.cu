// Rows that are contiguous and fit in registers.
//
// A team of threads shares a row, and each holds every `team`-th item of it. A team is part of a
// warp for short rows, and several warps for long ones. Blocks stay, and a team's next row comes
// into L2 while it works on this one. A thread keeps to its columns, so their gradients stay in
// registers.
#include "layer_norm/kernels.cuh"

namespace torch_ext::layer_norm {
namespace {

template <int V, int kItems>
class Team {
 public:
  DEVICE explicit Team(const Problem& p)
      : size(p.plan.team),
        index(small_quotient(threadIdx.x, size)),
        member(threadIdx.x - index * size),
        padded_width(size * kItems * V),
        width_(p.width),
        rows_(p.row_count()) {}

  DEVICE int column(int item) const { return (member + item * size) * V; }
  DEVICE bool has(int item) const { return column(item) < width_; }

  // Gives zeros beyond the row, and beyond the last row.
  template <typename T>
  DEVICE void load(const void* rows, int64_t row, Pack<T, V> (&items)[kItems]) const {
    const T* const start = static_cast<const T*>(rows) + row * width_;
    UNROLL for (int i = 0; i < kItems; ++i) {
      items[i] = {};
      if (row < rows_ && has(i)) items[i] = Pack<T, V>::load(start + column(i));
    }
  }

  template <typename T>
  DEVICE void prefetch(const void* rows, int64_t row) const {
    UNROLL for (int i = 0; V > 1 && i < kItems; ++i) {
      if (row < rows_ && has(i))
        prefetch_to_l2(static_cast<const T*>(rows) + row * width_ + column(i));
    }
  }

  template <typename T>
  DEVICE void store(void* rows, int64_t row, int item, const float* values) const {
    if (row >= rows_ || !has(item)) return;
    Pack<T, V>::from(values).store(static_cast<T*>(rows) + row * width_ + column(item));
  }

  // A table has a float for each column. Items of 8 lie in halves, so that no bank is hit twice.
  DEVICE int entry_of(int column) const {
    return V < 8 ? column : column / 4 % 2 * (padded_width / 2) + column / 8 * 4 + column % 4;
  }

  DEVICE void read(const float* table, int item, float* values) const {
    UNROLL for (int i = 0; i < V; i += kRun) {
      Pack<float, kRun>::load(table + run_of(item, i)).to(values + i);
    }
  }

  DEVICE void write(float* table, int item, const float* values) const {
    UNROLL for (int i = 0; i < V; i += kRun) {
      Pack<float, kRun>::from(values + i).store(table + run_of(item, i));
    }
  }

  // The whole block calls this together.
  template <int kCount>
  DEVICE void add_up(float (&sums)[kCount]) {
    UNROLL for (int distance = 1; distance < kWarp; distance *= 2) {
      if (distance >= size) return;
      UNROLL for (float& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
    if (size == kWarp) return;

    // Two places take turns, so that one barrier will do.
    using Places = float[2][2][kMostRowThreads / kWarp];
    static_assert(sizeof(Places) == kRowMeetingBytes);
    auto& of_warps = (*reinterpret_cast<Places*>(shared_memory()))[turn_ ^= 1];
    const int lane = threadIdx.x % kWarp, warps = size / kWarp;
    UNROLL for (int i = 0; i < kCount; ++i) {
      if (lane == 0) of_warps[i][threadIdx.x / kWarp] = sums[i];
    }
    __syncthreads();
    UNROLL for (int i = 0; i < kCount; ++i) {
      sums[i] = lane % 16 < warps ? of_warps[i][index * warps + lane % 16] : 0;
      sums[i] = warp_sum(sums[i], 1, 16);
    }
  }

  const int size, index, member, padded_width;

 private:
  static constexpr int kRun = V < 4 ? V : 4;

  DEVICE int run_of(int item, int first) const {
    return first / kRun * (padded_width / 2) + (member + item * size) * kRun;
  }

  const int width_;
  const int64_t rows_;
  int turn_ = 0;
};

template <typename In, typename Out, int V, int kItems>
__global__ void __launch_bounds__(kMostRowThreads, 2) forward(const __grid_constant__ Problem p) {
  Team<V, kItems> team(p);
  float* const weights = reinterpret_cast<float*>(shared_memory() + kRowMeetingBytes);
  float* const biases = weights + team.padded_width;
  const int step = gridDim.x * p.plan.teams;
  const float inverse_width = 1.f / p.width;
  int64_t row = blockIdx.x * p.plan.teams + team.index;
  await_previous_kernel();
  team.template prefetch<In>(p.input, row);
  for (int column = threadIdx.x; column < p.width; column += blockDim.x) {
    const float bias = load_parameter<In>(p.bias, column), weight = weight_at<In>(p, column);
    weights[team.entry_of(column)] = weight, biases[team.entry_of(column)] = bias;
  }
  __syncthreads();

#pragma unroll 1
  for (; p.outer > row - team.index; row += step) {
    float x[kItems][V], total[1] = {}, distances[2] = {};
    Pack<In, V> packs[kItems];
    team.load(p.input, row, packs);
    team.template prefetch<In>(p.input, row + step);
    UNROLL for (int i = 0; i < kItems; ++i) packs[i].to(x[i]);
    if (p.centres) {
      UNROLL for (int i = 0; i < kItems * V; ++i) total[0] += x[i / V][i % V];
      team.add_up(total);
    }
    const float mean = total[0] * inverse_width;
    UNROLL for (int i = 0; i < kItems; ++i) {
      const float centre = team.has(i) ? mean : 0;
      UNROLL for (float& value : x[i]) {
        value -= centre;
        distances[0] += value, distances[1] += value * value;
      }
    }
    team.add_up(distances);

    const Spread<float> spread(p, distances[0], distances[1], inverse_width);
    const float invstd = inverse_root(spread.variance);
    if (team.member == 0 && row < p.outer) {
      static_cast<float2*>(p.statistics)[row] = {mean + spread.correction, invstd};
    }
    UNROLL for (int i = 0; i < kItems; ++i) {
      float weight[V], bias[V];
      team.read(weights, i, weight), team.read(biases, i, bias);
      UNROLL for (int j = 0; j < V; ++j) {
        x[i][j] = (x[i][j] - spread.correction) * invstd * weight[j] + bias[j];
      }
      team.template store<Out>(p.result, row, i, x[i]);
    }
  }
}

// What backward reads of one row.
template <typename In, typename Out, int V, int kItems>
struct Operands {
  Pack<In, V> inputs[kItems];
  Pack<Out, V> gradients[kItems];
  float2 statistics;

  DEVICE Operands(const Problem& p, const Team<V, kItems>& team, int64_t row) : statistics{} {
    team.load(p.input, row, inputs), team.load(p.gradient, row, gradients);
    if (row < p.outer) statistics = static_cast<const float2*>(p.statistics)[row];
  }

  DEVICE static void prefetch(const Problem& p, const Team<V, kItems>& team, int64_t row) {
    team.template prefetch<In>(p.input, row), team.template prefetch<Out>(p.gradient, row);
    if (row < p.outer) prefetch_to_l2(static_cast<const float2*>(p.statistics) + row);
  }

  DEVICE void unpack(int item, float* z, float* g) const {
    inputs[item].to(z), gradients[item].to(g);
    UNROLL for (int j = 0; j < V; ++j) z[j] = (z[j] - statistics.x) * statistics.y;
  }

  // Has the compiler unpack them again, where it would keep twice the registers.
  DEVICE void forget_unpacked() {
    if constexpr (V > 1) {
      UNROLL for (int i = 0; i < kItems; ++i) forget(inputs[i]), forget(gradients[i]);
    }
  }

  template <typename T>
  DEVICE static void forget(Pack<T, V>& pack) {
    UNROLL for (auto& word : pack.items) asm volatile("" : "+r"(reinterpret_cast<uint32_t&>(word)));
  }
};

template <typename In, typename Out, int V, int kItems>
__global__ void __launch_bounds__(kMostRowThreads, 1) backward(const __grid_constant__ Problem p) {
  Team<V, kItems> team(p);
  float* const table = reinterpret_cast<float*>(shared_memory() + kRowMeetingBytes);
  const int step = gridDim.x * p.plan.teams;
  const float inverse_width = 1.f / p.width;
  int64_t row = blockIdx.x * p.plan.teams + team.index;
  await_previous_kernel();
  using Row = Operands<In, Out, V, kItems>;
  Row::prefetch(p, team, row);
  for (int column = threadIdx.x; column < team.padded_width; column += blockDim.x) {
    table[team.entry_of(column)] = column < p.width ? weight_at<In>(p, column) : 0;
  }
  __syncthreads();

  float grad_weight[kItems][V] = {}, grad_bias[kItems][V] = {};
#pragma unroll 1
  for (; p.outer > row - team.index; row += step) {
    Row own(p, team, row);
    Row::prefetch(p, team, row + step);
    float sums[2] = {}, z[V], g[V], weight[V];
    UNROLL for (int i = 0; i < kItems; ++i) {
      own.unpack(i, z, g), team.read(table, i, weight);
      UNROLL for (int j = 0; j < V; ++j) {
        const float gz = g[j] * z[j];
        grad_weight[i][j] += gz, grad_bias[i][j] += g[j];
        sums[0] += g[j] * weight[j], sums[1] += gz * weight[j];
      }
    }
    if (!p.result) continue;
    team.add_up(sums);
    own.forget_unpacked();
    const auto gradient =
        RowGradient<float>::from(p, own.statistics.y, sums[0], sums[1], inverse_width);
    UNROLL for (int i = 0; i < kItems; ++i) {
      own.unpack(i, z, g), team.read(table, i, weight);
      UNROLL for (int j = 0; j < V; ++j) g[j] = gradient(g[j] * weight[j], z[j]);
      team.template store<In>(p.result, row, i, g);
    }
  }
  admit_next_kernel();

  // The table now holds [team][weight, bias][column].
  __syncthreads();
  const int pitch = 2 * team.padded_width;
  UNROLL for (int i = 0; i < kItems; ++i) {
    team.write(table + team.index * pitch, i, grad_weight[i]);
    team.write(table + team.index * pitch + team.padded_width, i, grad_bias[i]);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < 2 * p.width; i += blockDim.x) {
    const bool is_bias = i >= p.width;
    const int entry = is_bias * team.padded_width + team.entry_of(i - is_bias * p.width);
    float total = 0;
    for (int other = 0; other < p.plan.teams; ++other) total += table[other * pitch + entry];
    static_cast<float*>(p.partials)[int64_t(blockIdx.x) * 2 * p.width + i] = total;
  }
}

}  // namespace

void run_rows(const Problem& p, const Device& device) {
  dispatch_mix<4>(p.input_dtype, p.output_dtype, [&]<typename In, typename Out>(In, Out) {
    dispatch_value<1, kVectorOf<In, Out>>(p.plan.vector, [&]<typename Vector>(Vector) {
      constexpr int V = Vector::value;
      dispatch_value<fewest_items(V), most_items(V)>(p.plan.items, [&]<typename Items>(Items) {
        p.backward ? launch<backward<In, Out, V, Items::value>>(device, grid_of(p.plan), p)
                   : launch<forward<In, Out, V, Items::value>>(device, grid_of(p.plan), p);
      });
    });
  });
}

}  // namespace torch_ext::layer_norm
