// CPU vectors, as wide as the instruction set that this library is compiled for.
#pragma once

#include <cmath>
#include <cstring>
#include <utility>

#ifdef __AVX2__
// GCC 12 warns of the deliberately undefined vectors in its own AVX-512 header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "common/view.h"

#define INLINE inline __attribute__((always_inline))
#define KERNEL_CODE inline  // for arithmetic that is also compiled with numeric.cuh

namespace torch_ext {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Doubles = double __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using HalfWords = uint16_t __attribute__((vector_size(kVectorBytes / 2)));

// The vector in which elements of type T are computed.
template <typename T>
using Vec = std::conditional_t<std::is_same_v<T, double>, Doubles, Floats>;
template <typename T>
constexpr int kLanes = kVectorBytes / sizeof(Acc<T>);

template <typename V, typename Scalar>
INLINE V splat(Scalar value) {
  return value - V{};  // unlike a sum, this keeps the sign of zero and so costs no arithmetic
}

INLINE Words extend(HalfWords bits) {
#if defined(__AVX512F__)
  return Words(_mm512_cvtepu16_epi32(__m256i(bits)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(bits)));
#else
  return __builtin_convertvector(bits, Words);
#endif
}

// Each word must be below 2^16.
INLINE HalfWords shorten(Words words) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i both = __m256i(words);
  return HalfWords(
      _mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
#else
  return __builtin_convertvector(words, HalfWords);
#endif
}

INLINE Floats widen(BFloat16, HalfWords bits) { return Floats(extend(bits) << 16); }

INLINE HalfWords narrow(BFloat16, Floats values) {
  const Words bits = Words(values);
  const Words nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return shorten(values == values ? nearest_even : splat<Words>(0x7fc0u));
}

INLINE Floats widen(Half, HalfWords bits) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(__m256i(bits));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(bits));
#else
  // Scaling moves the exponent to its new bias, and normalises subnormals on the way.
  const Words words = extend(bits), magnitude = (words & 0x7fff) << 13;
  const Words finite = Words(Floats(magnitude) * 0x1p112f);
  return Floats((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | (words >> 15 << 31));
#endif
}

INLINE HalfWords narrow(Half, Floats values) {
#if defined(__AVX512F__)
  return HalfWords(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return HalfWords(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#else
  const Words bits = Words(values) & 0x7fffffff;
  const Floats magnitude = Floats(bits);
  const Words normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Words subnormal = Words(magnitude + 0.5f) - 0x3f000000;  // the last place of 0.5 is 2^-24
  const Words special = values == values ? splat<Words>(0x7c00u) : splat<Words>(0x7e00u);
  const Words result = magnitude < 0x1p-14f ? subnormal : magnitude < 0x1p16f ? normal : special;
  return shorten(result | (Words(values) >> 31 << 15));
#endif
}

template <typename T>
INLINE Vec<T> load(const T* address) {
  std::conditional_t<sizeof(T) == 2, HalfWords, Vec<T>> raw;
  std::memcpy(&raw, address, sizeof raw);
  if constexpr (sizeof(T) == 2) {
    return widen(T{}, raw);
  } else {
    return raw;
  }
}

template <typename T>
INLINE void store(T* address, Vec<T> values) {
  if constexpr (sizeof(T) == 2) {
    const HalfWords raw = narrow(T{}, values);
    std::memcpy(address, &raw, sizeof raw);
  } else {
    std::memcpy(address, &values, sizeof values);
  }
}

// Whether one instruction can move the first few lanes, without touching the memory after them.
template <typename T>
constexpr bool kHasMaskedMoves =
    kVectorBytes == 64 ? sizeof(T) <= 4 : kVectorBytes == 32 && sizeof(T) == 4;

#if defined(__AVX512F__)
template <typename T>
INLINE Floats load_masked(const T* address, int count) {
  if constexpr (sizeof(T) == 4)
    return _mm512_maskz_loadu_ps((1u << count) - 1, address);
  else
    return widen(T{}, HalfWords(_mm256_maskz_loadu_epi16((1u << count) - 1, address)));
}

template <typename T>
INLINE void store_masked(T* address, Floats values, int count) {
  if constexpr (sizeof(T) == 4)
    _mm512_mask_storeu_ps(address, (1u << count) - 1, values);
  else
    _mm256_mask_storeu_epi16(address, (1u << count) - 1, __m256i(narrow(T{}, values)));
}
#elif defined(__AVX2__)
INLINE __m256i first_lanes(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

INLINE Floats load_masked(const float* address, int count) {
  return _mm256_maskload_ps(address, first_lanes(count));
}

INLINE void store_masked(float* address, Floats values, int count) {
  _mm256_maskstore_ps(address, first_lanes(count), values);
}
#endif

// A lane at a time. Inlined at every partial load and store, these would be most of a build.
template <typename T>
__attribute__((noinline)) Vec<T> gather(const T* address, int64_t count, int64_t stride) {
  T elements[kLanes<T>] = {};
  UNROLL for (int i = 0; i < kLanes<T>; ++i) {
    if (i < count) elements[i] = address[i * stride];
  }
  return load(elements);
}

template <typename T>
__attribute__((noinline)) void scatter(T* address, Vec<T> values, int64_t count, int64_t stride) {
  T elements[kLanes<T>];
  store(elements, values);
  UNROLL for (int i = 0; i < kLanes<T>; ++i) {
    if (i < count) address[i * stride] = elements[i];
  }
}

// The first `count` lanes from elements `stride` apart; the other lanes are zero.
template <typename T>
INLINE Vec<T> load(const T* address, int64_t count, int64_t stride = 1) {
  if (count >= kLanes<T> && stride == 1) return load(address);
  if constexpr (kHasMaskedMoves<T>) {
    if (stride == 1 && count > 0) [[likely]]
      return load_masked(address, count);
  }
  return gather(address, count, stride);
}

template <typename T>
INLINE void store(T* address, Vec<T> values, int64_t count, int64_t stride = 1) {
  if (count >= kLanes<T> && stride == 1) return store(address, values);
  if constexpr (kHasMaskedMoves<T>) {
    if (stride == 1 && count > 0) [[likely]]
      return store_masked(address, values, count);
  }
  scatter(address, values, count, stride);
}

// Covers `count` elements by calls of `body(first, lanes)`. But for the last, `lanes` is a
// constant.
template <typename T, typename Body>
INLINE void for_each_vector(int count, Body body) {
  const int whole = count / kLanes<T> * kLanes<T>;
  for (int first = 0; first < whole; first += kLanes<T>) {
    body(first, std::integral_constant<int, kLanes<T>>{});
  }
  if (whole < count) body(whole, count - whole);
}

template <typename T>
INLINE Acc<T> load_one(const T* address) {
  if constexpr (sizeof(T) == 2) {
    return widen(T{}, HalfWords{address->bits})[0];
  } else {
    return *address;
  }
}

// Lane i of the result is lane `kPick(i)` of `a` and `b` laid end to end.
template <auto kPick, typename V>
INLINE V shuffle(V a, V b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(a, b, kPick(kLane)...);
  }(std::make_integer_sequence<int, sizeof(V) / sizeof a[0]>{});
}

template <typename V, int kDistance = sizeof(V) / sizeof(V{}[0]) / 2>
INLINE auto lane_sum(V values) {
  values += shuffle<[](int lane) { return lane ^ kDistance; }>(values, values);
  if constexpr (kDistance > 1) {
    return lane_sum<V, kDistance / 2>(values);
  } else {
    return values[0];
  }
}

// The values that storing as T would leave.
template <typename T>
INLINE Vec<T> rounded(Vec<T> values) {
  if constexpr (sizeof(T) == 2) {
    return widen(T{}, narrow(T{}, values));
  } else {
    return values;
  }
}

// Parameters of a 16-bit layer may be kept in fp32, which is known only at run time.
template <typename T>
Vec<T> load_parameters(const View& view, int64_t offset, int64_t count, int64_t stride) {
  if (view.dtype == DType::float32) {
    return load(static_cast<const Acc<T>*>(view.data) + offset, count, stride);
  }
  return load(static_cast<const T*>(view.data) + offset, count, stride);
}

template <typename T>
void store_parameters(const View& view, int64_t offset, Vec<T> values, int64_t count,
                      int64_t stride) {
  if (view.dtype == DType::float32) {
    store(static_cast<Acc<T>*>(view.data) + offset, values, count, stride);
  } else {
    store(static_cast<T*>(view.data) + offset, values, count, stride);
  }
}

// The CPU's side of the type of this name in numeric.cuh.
template <typename T>
struct RawParameter {
  Acc<T> held = 0;

  void load(const View& view, int64_t offset, bool is_wanted = true) {
    if (!is_wanted || !view) return;
    held = view.dtype == DType::float32 ? static_cast<const float*>(view.data)[offset]
                                        : load_one(static_cast<const T*>(view.data) + offset);
  }
  Acc<T> value(const View&) const { return held; }
};

template <typename T>
void store_parameter(const View& view, int64_t offset, Acc<T> value) {
  if (view.dtype == DType::float32) {
    static_cast<float*>(view.data)[offset] = value;
  } else {
    store(static_cast<T*>(view.data) + offset, Vec<T>{value}, 1);
  }
}

// The result of a vector comparison as one bit a lane.
template <typename Flags>
INLINE unsigned lane_bits(Flags flags) {
  constexpr int kCount = sizeof flags / sizeof flags[0];
#if defined(__AVX512F__)
  if constexpr (kCount == 16) return _mm512_movepi32_mask(__m512i(flags));
#elif defined(__AVX2__)
  if constexpr (kCount == 8) return _mm256_movemask_ps(__m256(flags));
#endif
  unsigned bits = 0;
  UNROLL for (int i = 0; i < kCount; ++i) bits |= (flags[i] & 1) << i;
  return bits;
}

template <typename V>
INLINE V select_by_bits(unsigned bits, V if_set, V if_clear) {
  decltype(if_set < if_clear) lane_bit{};
  UNROLL for (int i = 0; i < int(sizeof(V) / sizeof if_set[0]); ++i) lane_bit[i] = 1 << i;
  return (lane_bit & int(bits)) != 0 ? if_set : if_clear;
}

// Transposes a square of vectors by swapping ever smaller off-diagonal blocks.
template <typename V, int kSize, int kBlock = kSize / 2>
INLINE void transpose(V (&rows)[kSize]) {
  const auto swap_blocks = []<int... kLane>(V& a, V& b, std::integer_sequence<int, kLane...>) {
    const V upper =
        __builtin_shufflevector(a, b, (kLane & kBlock ? kSize + kLane - kBlock : kLane)...);
    b = __builtin_shufflevector(a, b, (kLane & kBlock ? kSize + kLane : kLane + kBlock)...);
    a = upper;
  };
  UNROLL for (int i = 0; i < kSize; ++i) {
    if (!(i & kBlock)) {
      swap_blocks(rows[i], rows[i | kBlock], std::make_integer_sequence<int, kSize>{});
    }
  }
  if constexpr (kBlock > 1) transpose<V, kSize, kBlock / 2>(rows);
}

template <typename V>
INLINE V evens(V a, V b) {
  return shuffle<[](int lane) { return 2 * lane; }>(a, b);
}

// The first or second half of a[0], b[0], a[1], b[1] and so on.
template <int kHalf, typename V>
INLINE V interleave(V a, V b) {
  constexpr int kCount = sizeof(V) / sizeof a[0];
  return shuffle<[](int lane) { return (kHalf * kCount + lane) / 2 + lane % 2 * kCount; }>(a, b);
}

// e^x = 2^n * e^r with |r| <= ln(2) / 2, and e^r from its Taylor series.
INLINE Floats exponential(Floats x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  const Floats shifted = x * kLog2E + kRounder, n = shifted - kRounder;
  const Floats r = x - n * kLn2High - n * kLn2Low;
  Floats series = splat<Floats>(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
    series = series * r + term;
  }
  const Floats result = series * Floats((Words(shifted) + 127) << 23);
  return x < -87.f ? Floats{} : x > 88.f ? splat<Floats>(INFINITY) : result;
}

// Abramowitz and Stegun, formula 7.1.26: the absolute error is below 1e-7.
INLINE Floats normal_cdf(Floats x) {
  const Floats z = Floats(Words(x) & 0x7fffffff) * 0.70710678f, t = 1 / (1 + 0.3275911f * z);
  Floats series = splat<Floats>(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = series * t + term;
  }
  const Floats tail = 0.5f * t * series * exponential(-z * z);
  return x < 0 ? tail : 1 - tail;
}

INLINE Doubles exponential(Doubles x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = std::exp(x[i]);
  return x;
}

INLINE Doubles normal_cdf(Doubles x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = 0.5 * std::erfc(x[i] * -0.7071067811865476);
  return x;
}

template <typename V>
INLINE V reciprocal(V x) {
  return 1 / x;
}

template <typename Scalar>
Scalar inverse_root(Scalar x) {
  return 1 / std::sqrt(double(x));
}

inline void increment(int64_t* counter) { ++*counter; }
inline double inverse_of_count(double count) { return 1 / count; }

// One instruction, given -fno-math-errno.
template <typename V>
INLINE V square_root(V x) {
  V roots;
  UNROLL for (int i = 0; i < int(sizeof x / sizeof x[0]); ++i) roots[i] = std::sqrt(x[i]);
  return roots;
}

template <typename V>
INLINE V sigmoid(V x) {
  return 1 / (1 + exponential(-x));
}

}  // namespace torch_ext
