// Conversions, packed elements and special functions on the GPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/view.h"

#define DEVICE __device__ __forceinline__
#define KERNEL_CODE DEVICE  // for arithmetic that is also compiled with simd.h

namespace torch_ext {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;

DEVICE float widen(Half x) { return __half2float(__ushort_as_half(x.bits)); }
DEVICE float widen(BFloat16 x) { return __uint_as_float(uint32_t(x.bits) << 16); }
DEVICE float widen(float x) { return x; }
DEVICE double widen(double x) { return x; }

template <typename T>
DEVICE T narrow(Acc<T> x) {
  if constexpr (std::is_same_v<T, Half>) {
    return {__half_as_ushort(__float2half_rn(x))};
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
  } else {
    return x;
  }
}

template <typename T>
DEVICE Acc<T> load_one(const T* address) {
  return widen(*address);
}

// The value that storing as T would leave.
template <typename T>
DEVICE Acc<T> rounded(Acc<T> x) {
  return widen(narrow<T>(x));
}

// Two 16-bit elements in one register, rounded by one instruction.
template <typename T>
DEVICE uint32_t narrow_pair(float low, float high) {
  uint32_t word;
  if constexpr (std::is_same_v<T, Half>) {
    const __half2_raw pair = __floats2half2_rn(low, high);
    memcpy(&word, &pair, sizeof word);
  } else {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    memcpy(&word, &pair, sizeof word);
  }
  return word;
}

template <typename T>
DEVICE void widen_pair(uint32_t word, float* values) {
  values[0] = widen(T{uint16_t(word)});
  values[1] = std::is_same_v<T, Half> ? widen(Half{uint16_t(word >> 16)})
                                      : __uint_as_float(word & 0xffff0000);
}

// kCount adjacent elements that move as one aligned load or store.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  static constexpr bool kPaired = sizeof(T) == 2 && kCount > 1;
  std::conditional_t<kPaired, uint32_t, T> items[kPaired ? kCount / 2 : kCount];

  DEVICE static Pack load(const void* address) { return *static_cast<const Pack*>(address); }
  DEVICE void store(void* address) const { *static_cast<Pack*>(address) = *this; }

  DEVICE static Pack from(const Acc<T>* values) {
    Pack pack;
    if constexpr (kPaired) {
      UNROLL for (int i = 0; i < kCount; i += 2) {
        pack.items[i / 2] = narrow_pair<T>(values[i], values[i + 1]);
      }
    } else {
      UNROLL for (int i = 0; i < kCount; ++i) pack.items[i] = narrow<T>(values[i]);
    }
    return pack;
  }

  DEVICE void to(Acc<T>* values) const {
    if constexpr (kPaired) {
      UNROLL for (int i = 0; i < kCount; i += 2) widen_pair<T>(items[i / 2], values + i);
    } else {
      UNROLL for (int i = 0; i < kCount; ++i) values[i] = widen(items[i]);
    }
  }
};

static __device__ uint64_t zero_bits = 0;

// Parameters of a 16-bit layer may be kept in fp32, which is known only at run time.
template <typename T>
struct RawParameter {
  std::conditional_t<sizeof(T) == 2, uint32_t, T> bits;

  // Gives zero if the view is absent. Nothing waits for the value, so several loads can be in
  // flight. That rules out a branch, after which the compiler would move the value, and so wait.
  DEVICE void load(const View& view, int64_t offset, bool is_wanted = true) {
    const bool is_wide = sizeof(T) == 2 && view.dtype == DType::float32;
    const void* address = static_cast<const T*>(view.data) + (offset << is_wide);
    address = is_wanted & bool(view) ? address : &zero_bits;
    if constexpr (sizeof(T) == 2) {
      asm volatile(
          "{ .reg .pred wide; setp.ne.s32 wide, %2, 0; "
          "@wide ld.global.u32 %0, [%1]; @!wide ld.global.u16 %0, [%1]; }"
          : "=r"(bits)
          : "l"(address), "r"(int(is_wide)));
    } else if constexpr (sizeof(T) == 4) {
      asm volatile("ld.global.f32 %0, [%1];" : "=f"(bits) : "l"(address));
    } else {
      bits = *static_cast<const T*>(address);
    }
  }

  DEVICE Acc<T> value(const View& view) const {
    if constexpr (sizeof(T) == 2) {
      return view.dtype == DType::float32 ? __uint_as_float(bits) : widen(T{uint16_t(bits)});
    } else {
      return bits;
    }
  }
};

template <typename T>
DEVICE Acc<T> load_parameter(const View& view, int64_t offset) {
  RawParameter<T> raw;
  raw.load(view, offset);
  return raw.value(view);
}

template <typename T>
DEVICE void store_parameter(const View& view, int64_t offset, Acc<T> value) {
  if (sizeof(T) == 2 && view.dtype == DType::float32) {
    static_cast<float*>(view.data)[offset] = value;
  } else {
    static_cast<T*>(view.data)[offset] = narrow<T>(value);
  }
}

// One instruction each. CUDA's own intrinsics spend four more on subnormal results.
DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within an ulp, subnormals included, and with no slow path for zero.
DEVICE float square_root(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 2^-11 of its result.
DEVICE float rough_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Whether rounding to T dwarfs the error of that function.
template <typename T>
constexpr bool kIsCoarse = std::is_same_v<T, BFloat16>;

// One instruction each, with NaN passing through.
DEVICE float at_least(float x, float bound) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(bound));
  return x;
}
DEVICE float at_most(float x, float bound) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(bound));
  return x;
}

template <typename T>
DEVICE uint32_t pair_at_least(uint32_t pair, uint32_t bounds) {
  if constexpr (std::is_same_v<T, Half>) {
    asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(bounds));
  } else {
    asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(bounds));
  }
  return pair;
}

template <typename T>
DEVICE uint32_t pair_at_most(uint32_t pair, uint32_t bounds) {
  if constexpr (std::is_same_v<T, Half>) {
    asm("min.NaN.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(bounds));
  } else {
    asm("min.NaN.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(bounds));
  }
  return pair;
}

// Before sm_90, bf16 has no plain product. Adding -0 changes nothing.
template <typename T>
DEVICE uint32_t pair_product(uint32_t pair, uint32_t factors) {
  if constexpr (std::is_same_v<T, Half>) {
    asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(0x80008000));
  }
  return pair;
}

// Each half is all ones where the elements are equal.
template <typename T>
DEVICE uint32_t pair_equal(uint32_t a, uint32_t b) {
  std::conditional_t<std::is_same_v<T, Half>, __half2_raw, __nv_bfloat162_raw> left, right;
  memcpy(&left, &a, sizeof a), memcpy(&right, &b, sizeof b);
  using Pair = std::conditional_t<std::is_same_v<T, Half>, __half2, __nv_bfloat162>;
  return __heq2_mask(Pair(left), Pair(right));
}

// 1 / count for a count of 1 or more, in a fraction of a division's time.
DEVICE double inverse_of_count(double count) {
  double inverse;
  asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(inverse) : "d"(count));
  UNROLL for (int i = 0; i < 2; ++i) inverse = fma(inverse, fma(-count, inverse, 1.0), inverse);
  return inverse;
}

// Unlike ++, this does not wait for the old value.
DEVICE void increment(int64_t* counter) {
  atomicAdd(reinterpret_cast<unsigned long long*>(counter), 1);
}

DEVICE float inverse_root(float x) { return rsqrtf(x); }
DEVICE double inverse_root(double x) { return 1 / sqrt(x); }
DEVICE double square_root(double x) { return sqrt(x); }
DEVICE double reciprocal(double x) { return 1 / x; }
DEVICE float exponential(float x) { return power_of_two(x * 1.44269504f); }
DEVICE double exponential(double x) { return exp(x); }
DEVICE float sigmoid(float x) { return reciprocal(1 + exponential(-x)); }
DEVICE double sigmoid(double x) { return 1 / (1 + exp(-x)); }
DEVICE float normal_cdf(float x) { return 0.5f + 0.5f * erff(x * 0.70710678f); }
DEVICE double normal_cdf(double x) { return 0.5 + 0.5 * erf(x * 0.7071067811865476); }

// For 0 <= dividend < 2^20, in a fifth of the instructions of an integer division.
DEVICE int small_quotient(int dividend, int divisor) {
  return (dividend + 0.5f) * reciprocal(float(divisor));
}

// Calls `use(load(i))` for each i of [first, end) in steps, with kBatch loads in flight. After the
// last come zeros. The compiler's own unrolling would make the loads wait for one another.
template <int kBatch, typename Load, typename Use>
DEVICE void in_batches(int first, int end, int step, Load load, Use use) {
#pragma unroll 1
  for (; first < end; first += kBatch * step) {
    decltype(load(0)) values[kBatch] = {};
    UNROLL for (int i = 0; i < kBatch; ++i) {
      if (first + i * step < end) values[i] = load(first + i * step);
    }
    UNROLL for (const auto& value : values) use(value);
  }
}

// Keeps a value in a register. Left alone, the compiler derives whatever follows from the thread
// index again in every turn of a loop; it cannot see through a shuffle. For whole warps only.
template <typename Value>
DEVICE Value pinned(Value value) {
  return __shfl_xor_sync(kAllLanes, value, 0);
}

// Has a value worked out here. Left alone, the compiler does so again in each branch that uses it.
DEVICE void settle(float& value) { asm volatile("" : "+f"(value)); }

// The shuffle tells the compiler that the value is the same in all lanes.
DEVICE int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0); }

// Every lane gets the same bits, because each pair of lanes adds the same two numbers.
template <typename Value>
DEVICE Value warp_sum(Value value, int first_stride = 1, int width = kWarp) {
  for (int stride = first_stride; stride < width; stride *= 2) {
    value += __shfl_xor_sync(kAllLanes, value, stride);
  }
  return value;
}

}  // namespace torch_ext
