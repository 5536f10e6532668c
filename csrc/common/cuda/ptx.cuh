// The instructions that CUDA C++ has no plain spelling for. All exist from sm_80 on.
#pragma once

#include "common/cuda/numeric.cuh"
#include "common/device.h"

namespace torch_ext {

DEVICE char* shared_memory() {
  extern __shared__ __align__(128) char bytes[];
  return bytes;
}

DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts a copy of 4, 8 or 16 bytes to shared memory. Unless `present`, it writes zeros and reads
// nothing. kWholeLine has L2 fetch the surrounding 128 bytes, for blocks that share them.
template <int kBytes, bool kWholeLine = false>
DEVICE void copy_async(void* shared, const void* global, bool present) {
#define TORCH_EXT_COPY(instruction)                                           \
  asm volatile("{ .reg .pred absent; setp.eq.u32 absent, %2, 0; " instruction \
               " [%0], [%1], %3, absent; }" ::"r"(shared_address(shared)),    \
               "l"(global), "r"(uint32_t(present)), "n"(kBytes))
  if constexpr (kBytes < 16) {
    TORCH_EXT_COPY("cp.async.ca.shared.global");
  } else if constexpr (kWholeLine) {
    TORCH_EXT_COPY("cp.async.cg.shared.global.L2::128B");
  } else {
    TORCH_EXT_COPY("cp.async.cg.shared.global");
  }
#undef TORCH_EXT_COPY
}

// One 16-byte load, for which L2 fetches the surrounding 128 bytes.
template <typename Chunk>
DEVICE Chunk load_with_line(const void* global) {
  static_assert(sizeof(Chunk) == sizeof(uint4));
  uint4 words;
  asm volatile("ld.global.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(global));
  Chunk chunk;
  memcpy(&chunk, &words, sizeof chunk);
  return chunk;
}

// One 16-byte store. A plain one can be split when the compiler merges it with another branch's.
template <typename T, int kCount>
DEVICE void store_chunk(void* global, const Pack<T, kCount>& pack) {
  static_assert(sizeof pack == sizeof(uint4));
  uint4 words;
  memcpy(&words, &pack, sizeof words);
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(words.x), "r"(words.y),
               "r"(words.z), "r"(words.w)
               : "memory");
}

// `count` steps of `bytes` from a global address, in one instruction. Left alone, the compiler
// folds the step into 64-bit element offsets, which takes six.
template <typename T>
DEVICE T* stepped(T* global, uint32_t bytes, uint32_t count) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(global) : "r"(bytes), "r"(count));
  __builtin_assume(__isGlobal(global));
  return global;
}

// Starts a copy of the first `bytes` of a 16-byte chunk; the rest becomes zero. The instruction
// counts as reading all 16, so a chunk that passes the tensor's `end` is copied at once, in pieces.
DEVICE void copy_async_prefix(void* shared, const void* global, int bytes, const void* end) {
  if (static_cast<const char*>(global) + 16 <= end) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
                 "l"(global), "r"(bytes));
    return;
  }
  uint16_t pieces[8];
  UNROLL for (int i = 0; i < 8; ++i) {
    pieces[i] = 2 * i < bytes ? static_cast<const uint16_t*>(global)[i] : 0;
  }
  uint4 words;
  memcpy(&words, pieces, sizeof words);
  *static_cast<uint4*>(shared) = words;
}

// Likewise, for a chunk that lies wholly in its tensor. It stays in L1, for other warps.
DEVICE void copy_async_cached(void* shared, const void* global, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(bytes));
}

DEVICE void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }

// Waits until at most kPending of this thread's committed groups are still in flight.
template <int kPending>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Loads four 8x8 matrices of 16-bit elements. Lane 8 * m + r gives the address of row r of
// matrix m. Lane 4 * g + t receives elements 2t and 2t + 1 of row g, or of column g if kTransposed.
template <bool kTransposed>
DEVICE void load_matrices(uint32_t (&m)[4], const void* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

DEVICE uint32_t transpose_matrix(uint32_t matrix) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(matrix));
  return result;
}

// d (16x8) = a (16x16) * b (16x8) + c, on tensor cores.
template <typename T>
DEVICE void mma(float (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2],
                const float (&c)[4]) {
#define TORCH_EXT_MMA(type)                                                                   \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                         \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"     \
               : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])                               \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "f"(c[0]), \
                 "f"(c[1]), "f"(c[2]), "f"(c[3]))
  if constexpr (std::is_same_v<T, Half>) {
    TORCH_EXT_MMA("f16");
  } else {
    TORCH_EXT_MMA("bf16");
  }
#undef TORCH_EXT_MMA
}

// A barrier for a cluster of `blocks`, after which they see each other's writes. Before sm_90 a
// cluster is one block. cooperative_groups.h would add seconds to every file's compilation.
DEVICE void sync_cluster(int blocks) {
#if __CUDA_ARCH__ >= 900
  if (blocks > 1) return __cluster_barrier_arrive(), __cluster_barrier_wait();
#endif
  __syncthreads();
}

// Adds up, in order, what each block of the cluster holds in one variable of its shared memory.
template <typename Value>
DEVICE Value cluster_sum(const Value& own, int blocks) {
#if __CUDA_ARCH__ >= 900
  if (blocks > 1) {
    Value values[kLargestCluster] = {}, sum{};
    UNROLL for (int rank = 0; rank < kLargestCluster; ++rank) {
      if (rank < blocks) {
        values[rank] = *static_cast<const Value*>(__cluster_map_shared_rank(&own, rank));
      }
    }
    UNROLL for (const Value& value : values) sum += value;
    return sum;
  }
#endif
  return own;
}

// A block must outlive the others' reads of its shared memory. Every thread calls the first of
// these after its last such read, and the second before it ends.
DEVICE void release_cluster(int blocks) {
#if __CUDA_ARCH__ >= 900
  if (blocks > 1) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

DEVICE void await_cluster(int blocks) {
#if __CUDA_ARCH__ >= 900
  if (blocks > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

// Lets a kernel launched with `overlaps_previous` take its place on the GPU now. Called early in a
// kernel that fills the GPU, this can leave the next one's blocks unevenly spread.
DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// In a kernel launched with `overlaps_previous`: waits for the previous kernel and its writes.
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace torch_ext
