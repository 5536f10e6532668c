// Rows that are contiguous and fit in registers.
//
// A team of threads shares a row, and each holds every `team`-th item of it. A team is part of a
// warp for short rows, and several warps for long ones. Blocks stay, and each thread's next items
// arrive in slots of its own in shared memory. A thread keeps to its columns, so their gradients
// stay in registers.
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

  DEVICE bool has(int64_t row, int item) const { return row < rows_ && has(item); }

  template <typename T>
  DEVICE T* at(T* rows, int64_t row, int item) const {
    return rows + row * width_ + column(item);
  }

  template <typename T>
  DEVICE void store(void* rows, int64_t row, int item, const float* values) const {
    if (has(row, item)) Pack<T, V>::from(values).store(at(static_cast<T*>(rows), row, item));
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

// A thread's items of one tensor, which are zeros beyond it. Two sets of slots take turns. Lone
// elements are too small for asynchronous copies, and are loaded when they are needed.
template <typename T, int V, int kItems>
class Stream {
 public:
  using Item = Pack<T, V>;

  DEVICE Stream(const Team<V, kItems>& team, const void* rows, void* slots)
      : team_(team), rows_(static_cast<const T*>(rows)), slots_(static_cast<Item*>(slots)) {}

  DEVICE void* end() const { return slots_ + 2 * kItems * blockDim.x; }

  DEVICE void request(int64_t row, int turn) const {
    if constexpr (V > 1) {
      UNROLL for (int i = 0; i < kItems; ++i) {
        copy_async<sizeof(Item)>(slot(turn, i), team_.at(rows_, row, i), team_.has(row, i));
      }
    }
  }

  DEVICE void read(int64_t row, int turn, int item, float* values) const {
    if (V > 1) return Item(*slot(turn, item)).to(values);
    (team_.has(row, item) ? Item::load(team_.at(rows_, row, item)) : Item{}).to(values);
  }

 private:
  DEVICE Item* slot(int turn, int item) const {
    return slots_ + threadIdx.x + (turn * kItems + item) * blockDim.x;
  }

  const Team<V, kItems>& team_;
  const T* const rows_;
  Item* const slots_;
};

// Fills a table with a parameter, or with `absent`. The block's first team does so.
template <typename T, int V, int kItems>
DEVICE void fill(const Team<V, kItems>& team, float* table, const View& parameter, float absent) {
  const auto copy = [&]<typename Stored>(const Stored* data) {
    Pack<Stored, V> packs[kItems] = {};
    UNROLL for (int i = 0; i < kItems; ++i) {
      if (data && team.has(i)) packs[i] = Pack<Stored, V>::load(data + team.column(i));
    }
    UNROLL for (int i = 0; i < kItems; ++i) {
      float values[V];
      packs[i].to(values);
      UNROLL for (float& value : values) value = data ? value : absent;
      team.write(table, i, values);
    }
  };
  if (team.index > 0) return;
  parameter.dtype == DType::float32 ? copy(static_cast<const float*>(parameter.data))
                                    : copy(static_cast<const T*>(parameter.data));
}

template <typename In, typename Out, int V, int kItems>
__global__ void __launch_bounds__(kMostRowThreads, 2) forward(const __grid_constant__ Problem p) {
  Team<V, kItems> team(p);
  float* const weights = reinterpret_cast<float*>(shared_memory() + kRowMeetingBytes);
  float* const biases = weights + team.padded_width;
  const int step = gridDim.x * p.plan.teams;
  const float inverse_width = 1.f / p.width;
  int64_t row = blockIdx.x * p.plan.teams + team.index;
  const Stream<In, V, kItems> inputs(team, p.input, biases + team.padded_width);
  await_previous_kernel();
  inputs.request(row, 0), commit_copies();
  fill<In>(team, weights, p.weight, 1), fill<In>(team, biases, p.bias, 0);
  __syncthreads();

#pragma unroll 1
  for (int turn = 0; p.outer > row - team.index; row += step, turn ^= 1) {
    float x[kItems][V], total[1] = {}, distances[2] = {};
    await_copies<0>();
    inputs.request(row + step, turn ^ 1), commit_copies();
    UNROLL for (int i = 0; i < kItems; ++i) inputs.read(row, turn, i, x[i]);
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
      static_cast<float*>(p.means)[row] = mean + spread.correction;
      static_cast<float*>(p.invstds)[row] = invstd;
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

template <typename In, typename Out, int V, int kItems>
__global__ void __launch_bounds__(kMostRowThreads, 1) backward(const __grid_constant__ Problem p) {
  Team<V, kItems> team(p);
  float* const table = reinterpret_cast<float*>(shared_memory() + kRowMeetingBytes);
  const int step = gridDim.x * p.plan.teams;
  const float inverse_width = 1.f / p.width;
  int64_t row = blockIdx.x * p.plan.teams + team.index;
  float2* const moments = reinterpret_cast<float2*>(table + team.padded_width) + threadIdx.x;
  const Stream<In, V, kItems> inputs(team, p.input, table + team.padded_width + 4 * blockDim.x);
  const Stream<Out, V, kItems> gradients(team, p.gradient, inputs.end());
  const auto request = [&](int64_t row, int turn) {
    inputs.request(row, turn), gradients.request(row, turn);
    float2& own = moments[turn * blockDim.x];
    copy_async<4>(&own.x, static_cast<const float*>(p.means) + row, row < p.outer && p.centres);
    copy_async<4>(&own.y, static_cast<const float*>(p.invstds) + row, row < p.outer);
    commit_copies();
  };
  await_previous_kernel();
  request(row, 0);
  fill<In>(team, table, p.weight, 1);
  __syncthreads();

  float grad_weight[kItems][V] = {}, grad_bias[kItems][V] = {};
#pragma unroll 1
  for (int turn = 0; p.outer > row - team.index; row += step, turn ^= 1) {
    request(row + step, turn ^ 1);
    await_copies<1>();
    const float mean = moments[turn * blockDim.x].x, invstd = moments[turn * blockDim.x].y;
    float sums[2] = {}, z[V], g[V], weight[V];
    const auto read = [&](int item) {
      inputs.read(row, turn, item, z), gradients.read(row, turn, item, g);
      team.read(table, item, weight);
      UNROLL for (float& value : z) value = (value - mean) * invstd;
    };
    UNROLL for (int i = 0; i < kItems; ++i) {
      read(i);
      UNROLL for (int j = 0; j < V; ++j) {
        const float gz = g[j] * z[j];
        grad_weight[i][j] += gz, grad_bias[i][j] += g[j];
        sums[0] += g[j] * weight[j], sums[1] += gz * weight[j];
      }
    }
    if (!p.result) continue;
    team.add_up(sums);
    const auto gradient = RowGradient<float>::from(p, invstd, sums[0], sums[1], inverse_width);
    UNROLL for (int i = 0; i < kItems; ++i) {
      read(i);
      UNROLL for (int j = 0; j < V; ++j) g[j] = gradient(g[j] * weight[j], z[j]);
      team.template store<In>(p.result, row, i, g);
    }
  }
  admit_next_kernel();

  // The table now holds [team][weight, bias][column].
  await_copies<0>();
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
