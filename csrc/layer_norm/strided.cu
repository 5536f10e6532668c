// The channels of a channels-first image, and any rows that are too wide for registers.
//
// A block takes a tile of neighbouring rows. Its teams lie side by side along memory, each with V
// rows, and a thread takes every `team`-th column of those. It keeps its first items in slots of
// its own in shared memory, and reads the others again in each pass.
#include "layer_norm/kernels.cuh"

namespace torch_ext::layer_norm {
namespace {

// A thread's place in its block, and in the tile that starts at `first_row`.
template <int V>
struct Place {
  int team, member;
  int64_t row, offset;
  bool is_live;

  DEVICE Place(const Problem& p, int64_t first_row)
      : team(threadIdx.x & (p.plan.teams - 1)),
        member(small_quotient(threadIdx.x, p.plan.teams)),
        row(first_row + team * V),
        offset(row + row / p.inner * p.inner * (p.width - 1) + member * p.inner),
        is_live(row < p.row_count()) {}

  DEVICE int column(const Problem& p, int item) const { return member + item * p.plan.team; }
  DEVICE int64_t at(const Problem& p, int item) const {
    return offset + item * p.plan.team * p.inner;
  }
};

// One tensor's items. They are zeros beyond it.
template <typename T, int V>
class Items {
 public:
  using Item = Pack<T, V>;

  DEVICE Items(const Problem& p, const Place<V>& place, const void* tensor, char* slots)
      : p_(p),
        place_(place),
        tensor_(static_cast<const T*>(tensor)),
        slots_(reinterpret_cast<Item*>(slots) + threadIdx.x) {}

  DEVICE static int bytes(const Problem& p) {
    return p.plan.items * kStridedThreads * sizeof(Item);
  }

  DEVICE Item load(int item) const {
    const bool exists = place_.is_live && place_.column(p_, item) < p_.width;
    return exists ? Item::load(tensor_ + place_.at(p_, item)) : Item{};
  }

  // Fills the slots, with all its loads in flight where their size allows.
  DEVICE void start() const {
    if constexpr (sizeof(Item) >= 4) {
      for (int i = 0; i < p_.plan.items; ++i) {
        const bool exists = place_.is_live && place_.column(p_, i) < p_.width;
        copy_async<sizeof(Item)>(slots_ + i * kStridedThreads, tensor_ + exists * place_.at(p_, i),
                                 exists);
      }
      commit_copies();
    } else {
      int i = 0;
      in_batches<8>(
          0, p_.plan.items, 1, [&](int item) { return load(item); },
          [&](const Item& item) {
            if (i < p_.plan.items) slots_[i++ * kStridedThreads] = item;
          });
    }
  }

  DEVICE Item operator[](int item) const {
    return item < p_.plan.items ? slots_[item * kStridedThreads] : load(item);
  }

 private:
  const Problem& p_;
  const Place<V>& place_;
  const T* const tensor_;
  Item* const slots_;
};

// Each row's sums, over the members of its team. The whole block calls this together.
template <typename Scalar, int kCount, int V>
DEVICE void add_up(const Problem& p, const Place<V>& place, Scalar (&sums)[kCount][V]) {
  Scalar* const meeting = reinterpret_cast<Scalar*>(shared_memory());
  Scalar* const totals = meeting + 2 * V * kStridedThreads;
  const int entries = kCount * V * p.plan.teams;
  UNROLL for (int i = 0; i < kCount * V; ++i) {
    meeting[place.member * entries + i * p.plan.teams + place.team] = sums[i / V][i % V];
  }
  __syncthreads();
  for (int entry = threadIdx.x; entry < entries; entry += kStridedThreads) {
    Scalar total = 0;
#pragma unroll 8
    for (int member = 0; member < p.plan.team; ++member) total += meeting[member * entries + entry];
    totals[entry] = total;
  }
  __syncthreads();
  UNROLL for (int i = 0; i < kCount * V; ++i) sums[i / V][i % V] =
      totals[i * p.plan.teams + place.team];
}

template <typename In, typename Out, int V>
__global__ void __launch_bounds__(kStridedThreads, 4) forward(const __grid_constant__ Problem p) {
  using Scalar = Acc<In>;
  char* const slots = shared_memory() + strided_meeting_bytes(V, sizeof(Scalar));
  const Scalar inverse_width = Scalar(1) / p.width;
  const int tile = p.plan.teams * V;
  await_previous_kernel();
  for (int64_t first = int64_t(blockIdx.x) * tile; first < p.row_count();
       first += gridDim.x * tile) {
    const Place<V> place(p, first);
    const Items<In, V> inputs(p, place, p.input, slots);
    const int count = ceil_div(p.width - place.member, p.plan.team);
    inputs.start();
    await_copies<0>();

    Scalar x[V], means[1][V] = {}, distances[2][V] = {};
    if (p.centres) {
#pragma unroll 2
      for (int i = 0; i < count; ++i) {
        inputs[i].to(x);
        UNROLL for (int j = 0; j < V; ++j) means[0][j] += x[j];
      }
      add_up(p, place, means);
      UNROLL for (Scalar& mean : means[0]) mean *= inverse_width;
    }
#pragma unroll 2
    for (int i = 0; i < count; ++i) {
      inputs[i].to(x);
      UNROLL for (int j = 0; j < V; ++j) {
        x[j] -= means[0][j];
        distances[0][j] += x[j], distances[1][j] += x[j] * x[j];
      }
    }
    add_up(p, place, distances);
    if (!place.is_live) continue;

    Scalar invstd[V];
    UNROLL for (int j = 0; j < V; ++j) {
      const Spread<Scalar> spread(p, distances[0][j], distances[1][j], inverse_width);
      means[0][j] += spread.correction, invstd[j] = inverse_root(spread.variance);
      if (place.member > 0) continue;
      static_cast<Scalar*>(p.means)[place.row + j] = means[0][j];
      static_cast<Scalar*>(p.invstds)[place.row + j] = invstd[j];
    }
#pragma unroll 2
    for (int i = 0; i < count; ++i) {
      const int column = place.column(p, i);
      const Scalar bias = load_parameter<In>(p.bias, column), weight = weight_at<In>(p, column);
      inputs[i].to(x);
      UNROLL for (int j = 0; j < V; ++j) x[j] = (x[j] - means[0][j]) * invstd[j] * weight + bias;
      Pack<Out, V>::from(x).store(static_cast<Out*>(p.result) + place.at(p, i));
    }
  }
}

template <typename In, typename Out, int V>
__global__ void __launch_bounds__(kStridedThreads, 3) backward(const __grid_constant__ Problem p) {
  using Scalar = Acc<In>;
  char* const slots = shared_memory() + strided_meeting_bytes(V, sizeof(Scalar));
  const Scalar inverse_width = Scalar(1) / p.width;
  const int tile = p.plan.teams * V, count = ceil_div(p.width, p.plan.team);
  char* const gradient_slots = slots + Items<In, V>::bytes(p);
  Scalar* const partials = static_cast<Scalar*>(p.partials) + int64_t(blockIdx.x) * 2 * p.width;
  Scalar* const of_columns =
      p.plan.sums_on_chip ? reinterpret_cast<Scalar*>(gradient_slots + Items<Out, V>::bytes(p))
                          : partials;
  await_previous_kernel();
  for (int i = threadIdx.x; i < 2 * p.width; i += kStridedThreads) of_columns[i] = 0;
  __syncthreads();

  for (int64_t first = int64_t(blockIdx.x) * tile; first < p.row_count();
       first += gridDim.x * tile) {
    const Place<V> place(p, first);
    const Items<In, V> inputs(p, place, p.input, slots);
    const Items<Out, V> gradients(p, place, p.gradient, gradient_slots);
    inputs.start(), gradients.start();
    Scalar means[V] = {}, invstds[V] = {};
    UNROLL for (int j = 0; j < V; ++j) {
      if (place.is_live && p.centres) means[j] = static_cast<const Scalar*>(p.means)[place.row + j];
      if (place.is_live) invstds[j] = static_cast<const Scalar*>(p.invstds)[place.row + j];
    }
    await_copies<0>();

    Scalar z[V], g[V], sums[2][V] = {};
    const auto unpack = [&](int item) {
      inputs[item].to(z), gradients[item].to(g);
      UNROLL for (int j = 0; j < V; ++j) z[j] = (z[j] - means[j]) * invstds[j];
      return weight_at<In>(p, min(place.column(p, item), p.width - 1));
    };
#pragma unroll 2
    for (int i = 0; i < count; ++i) {
      const Scalar weight = unpack(i);
      Scalar grad_weight = 0, grad_bias = 0;
      UNROLL for (int j = 0; j < V; ++j) {
        const Scalar gz = g[j] * z[j];
        grad_weight += gz, grad_bias += g[j];
        sums[0][j] += g[j] * weight, sums[1][j] += gz * weight;
      }
      grad_weight = warp_sum(grad_weight, 1, p.plan.teams);
      grad_bias = warp_sum(grad_bias, 1, p.plan.teams);
      if (const int column = place.column(p, i); place.team == 0 && column < p.width) {
        of_columns[column] += grad_weight, of_columns[p.width + column] += grad_bias;
      }
    }
    if (!p.result) continue;
    add_up(p, place, sums);

    RowGradient<Scalar> rows[V];
    UNROLL for (int j = 0; j < V; ++j) {
      rows[j] = rows[j].from(p, invstds[j], sums[0][j], sums[1][j], inverse_width);
    }
#pragma unroll 2
    for (int i = 0; place.is_live && place.column(p, i) < p.width; ++i) {
      const Scalar weight = unpack(i);
      UNROLL for (int j = 0; j < V; ++j) g[j] = rows[j](g[j] * weight, z[j]);
      Pack<In, V>::from(g).store(static_cast<In*>(p.result) + place.at(p, i));
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; p.plan.sums_on_chip && i < 2 * p.width; i += kStridedThreads) {
    partials[i] = of_columns[i];
  }
}

}  // namespace

void run(const Problem& p, const Device& device) {
  if (p.plan.kernel == Plan::rows) return run_rows(p, device);
  dispatch_mix(p.input_dtype, p.output_dtype, [&]<typename In, typename Out>(In, Out) {
    dispatch_value<1, kVectorOf<In, Out>>(p.plan.vector, [&]<typename Vector>(Vector) {
      p.backward ? launch<backward<In, Out, Vector::value>>(device, grid_of(p.plan), p)
                 : launch<forward<In, Out, Vector::value>>(device, grid_of(p.plan), p);
    });
  });
}

}  // namespace torch_ext::layer_norm
