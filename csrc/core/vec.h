// One vector register, and moving it to and from each storage type. All that differs between
// instruction sets is in this file.
#pragma once

#include "core/simd.h"

#define GRAPHFUSE_INLINE inline __attribute__((always_inline))
#define GRAPHFUSE_INLINE_LAMBDA __attribute__((always_inline))
// Keeps an array of accumulators in registers.
#define GRAPHFUSE_UNROLL _Pragma("GCC unroll 16")

namespace graphfuse::GRAPHFUSE_ISA {

constexpr int kVectorBytes = GRAPHFUSE_VECTOR_BYTES;

enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};

template <class T, int kBytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kBytes)));
};

// S is a storage type, and T the type that it is computed in.
template <class S>
using Compute = std::conditional_t<std::is_same_v<S, double>, double, float>;
template <class S>
using Vec = typename VectorOf<Compute<S>, kVectorBytes>::Type;
template <class S>
constexpr int kLanes = kVectorBytes / sizeof(Compute<S>);

using Words = VectorOf<uint32_t, kVectorBytes>::Type;
using HalfWords = VectorOf<uint16_t, kVectorBytes / 2>::Type;

// Stands in for a lane count where the vector is whole, so that the test costs nothing.
struct Whole {};

template <class To, class From>
GRAPHFUSE_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

template <class T>
GRAPHFUSE_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

// a * b + c. The build forbids implicit contraction, which could round two copies of a loop apart.
#if defined(GRAPHFUSE_AVX512)
GRAPHFUSE_INLINE __m512 mul_add(__m512 a, __m512 b, __m512 c) { return _mm512_fmadd_ps(a, b, c); }
GRAPHFUSE_INLINE __m512d mul_add(__m512d a, __m512d b, __m512d c) {
  return _mm512_fmadd_pd(a, b, c);
}
#elif defined(GRAPHFUSE_AVX2)
GRAPHFUSE_INLINE __m256 mul_add(__m256 a, __m256 b, __m256 c) { return _mm256_fmadd_ps(a, b, c); }
GRAPHFUSE_INLINE __m256d mul_add(__m256d a, __m256d b, __m256d c) {
  return _mm256_fmadd_pd(a, b, c);
}
#else
template <class V>
GRAPHFUSE_INLINE V mul_add(V a, V b, V c) {
  return a * b + c;
}
#endif

template <class V>
GRAPHFUSE_INLINE auto sum_lanes(V v) {
  using T = std::decay_t<decltype(v[0])>;
  if constexpr (sizeof(V) > 16) {
    typename VectorOf<T, sizeof(V) / 2>::Type halves[2];
    std::memcpy(halves, &v, sizeof(v));
    return sum_lanes(halves[0] + halves[1]);
  } else if constexpr (sizeof(T) == 4) {
    return (v[0] + v[2]) + (v[1] + v[3]);
  } else {
    return v[0] + v[1];
  }
}

// All ones in the first `count` lanes.
template <class V>
GRAPHFUSE_INLINE auto first_lanes(int count) {
  using Mask = decltype(V{} < V{});
  using Lane = std::decay_t<decltype(Mask{}[0])>;
  Mask index{};
  for (size_t lane = 0; lane < sizeof(V) / sizeof(Lane); ++lane) index[lane] = lane;
  return index < static_cast<Lane>(count);
}

template <class V>
GRAPHFUSE_INLINE V keep(V v, int count) {
  return first_lanes<V>(count) ? v : V{};
}

template <class V>
GRAPHFUSE_INLINE V keep(V v, Whole) {
  return v;
}

GRAPHFUSE_INLINE Vec<float> widen(HalfWords bits, BFloat16) {
  return bit_cast<Vec<float>>(__builtin_convertvector(bits, Words) << 16);
}

GRAPHFUSE_INLINE HalfWords narrow(Vec<float> v, BFloat16) {
  const Words bits = bit_cast<Words>(v);
  const Words nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector(v == v ? nearest_even : Words{} + 0x7FC0, HalfWords);
}

GRAPHFUSE_INLINE Vec<float> widen(HalfWords bits, Float16) {
#if defined(GRAPHFUSE_AVX512)
  return _mm512_maskz_cvtph_ps(0xFFFF, bit_cast<__m256i>(bits));
#elif defined(GRAPHFUSE_AVX2)
  return _mm256_cvtph_ps(bit_cast<__m128i>(bits));
#else
  const Words wide = __builtin_convertvector(bits, Words), magnitude = (wide & 0x7FFF) << 13;
  const Words rebiased = bit_cast<Words>(bit_cast<Vec<float>>(magnitude) * 0x1p112f);
  const Words result = magnitude >= 0x0F800000 ? magnitude | 0x7F800000 : rebiased;
  return bit_cast<Vec<float>>(result | (wide & 0x8000) << 16);
#endif
}

GRAPHFUSE_INLINE HalfWords narrow(Vec<float> v, Float16) {
#if defined(GRAPHFUSE_AVX512)
  return bit_cast<HalfWords>(_mm512_maskz_cvtps_ph(0xFFFF, v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(GRAPHFUSE_AVX2)
  return bit_cast<HalfWords>(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#else
  const Words bits = bit_cast<Words>(v), magnitude = bits & 0x7FFFFFFF;
  const Words normal = (magnitude - 0x38000000 + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
  // Adding 0.5 leaves a subnormal's rounded bits at the bottom of the mantissa.
  const Words subnormal = bit_cast<Words>(bit_cast<Vec<float>>(magnitude) + 0.5f) - 0x3F000000;
  const Words overflow = v == v ? Words{} + 0x7C00 : Words{} + 0x7E00;
  const Words finite = magnitude < 0x38800000 ? subnormal : normal;
  const Words result = magnitude >= 0x47800000 ? overflow : finite;
  return __builtin_convertvector(result | (bits >> 16 & 0x8000), HalfWords);
#endif
}

template <class S>
GRAPHFUSE_INLINE Vec<S> load(const S* from, Whole = {}) {
  std::conditional_t<sizeof(S) == 2, HalfWords, Vec<S>> bits;
  std::memcpy(&bits, from, sizeof(bits));
  if constexpr (sizeof(S) == 2) {
    return widen(bits, S{});
  } else {
    return bits;
  }
}

template <class S>
GRAPHFUSE_INLINE void store(S* to, Vec<S> v, Whole = {}) {
  if constexpr (sizeof(S) == 2) {
    const HalfWords bits = narrow(v, S{});
    std::memcpy(to, &bits, sizeof(bits));
  } else {
    std::memcpy(to, &v, sizeof(v));
  }
}

// Stores to an aligned address past the cache, sparing the read of the line that it overwrites.
// Other threads see it only after end_streaming().
template <class T>
GRAPHFUSE_INLINE void stream(T* to, Vec<T> v) {
#if defined(GRAPHFUSE_AVX512)
  _mm512_stream_si512(reinterpret_cast<__m512i*>(to), bit_cast<__m512i>(v));
#elif defined(GRAPHFUSE_AVX2)
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), bit_cast<__m256i>(v));
#else
  store(to, v);
#endif
}

GRAPHFUSE_INLINE void end_streaming() {
#if defined(GRAPHFUSE_AVX512) || defined(GRAPHFUSE_AVX2)
  _mm_sfence();
#endif
}

// Copies fewer than 2 * kCount values in fixed-size moves: a call to memcpy would spill every
// vector register.
template <int kCount, class S>
GRAPHFUSE_INLINE void copy_short(S* to, const S* from, int count) {
  if (count >= kCount) {
    std::memcpy(to, from, kCount * sizeof(S));
    if (kCount > 1) std::memcpy(to + count - kCount, from + count - kCount, kCount * sizeof(S));
  } else if constexpr (kCount > 1) {
    copy_short<kCount / 2>(to, from, count);
  }
}

// The first `count` lanes, fewer than all. The rest are zero, and their memory is not touched.
template <class S>
GRAPHFUSE_INLINE Vec<S> load(const S* from, int count) {
#if defined(GRAPHFUSE_AVX512)
  if constexpr (sizeof(S) > 2) {
    return bit_cast<Vec<S>>(_mm512_maskz_loadu_epi32((1u << count * sizeof(S) / 4) - 1, from));
  }
#elif defined(GRAPHFUSE_AVX2)
  if constexpr (sizeof(S) > 2) {
    const auto mask = bit_cast<__m256i>(first_lanes<Vec<S>>(count));
    return bit_cast<Vec<S>>(_mm256_maskload_ps(reinterpret_cast<const float*>(from), mask));
  }
#endif
  S lanes[kLanes<S>] = {};
  copy_short<kLanes<S> / 2>(lanes, from, count);
  return load(lanes);
}

template <class S>
GRAPHFUSE_INLINE void store(S* to, Vec<S> v, int count) {
  S lanes[kLanes<S>];
  store(lanes, v);
  copy_short<kLanes<S> / 2>(to, lanes, count);
}

// Calls visit(column, lanes) for each vector of a row; `lanes` is Whole but for a ragged end.
template <class S, class Visit>
GRAPHFUSE_INLINE void for_each_vector(int64_t width, const Visit& visit) {
  int64_t column = 0;
  for (; column + kLanes<S> <= width; column += kLanes<S>) visit(column, Whole{});
  if (column < width) visit(column, static_cast<int>(width - column));
}

// The sum over a row of term(column, lanes).
template <class S, class Term>
GRAPHFUSE_INLINE Compute<S> sum_over_row(int64_t width, const Term& term) {
  constexpr int kChains = 4;  // independent sums, to cover the latency of an add
  Vec<S> sums[kChains] = {};
  int64_t first = 0;
  for (; first + kChains * kLanes<S> <= width; first += kChains * kLanes<S>) {
    GRAPHFUSE_UNROLL
    for (int i = 0; i < kChains; ++i) sums[i] += term(first + i * kLanes<S>, Whole{});
  }
  for_each_vector<S>(width - first, [&](int64_t column, auto lanes) {
    sums[0] += keep(term(first + column, lanes), lanes);
  });
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// The values are those of __builtin_prefetch. The second level can wait for far more lines at once
// than the first, which makes a gather from memory up to a quarter faster on Zen 4.
enum Cache { kL1 = 3, kL2 = 2 };

template <Cache kInto = kL2>
GRAPHFUSE_INLINE void prefetch(const void* from, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes; offset += kCacheLine) {
    __builtin_prefetch(static_cast<const char*>(from) + offset, 0, kInto);
  }
}

// The most vectors of one row that a gather sums at once: half of AVX2's registers.
constexpr int kMaxVectors = 8;

// Calls body(std::integral_constant<int, vectors>) for `vectors` in [1, kMaxVectors].
template <int kVectors = kMaxVectors, class Body>
GRAPHFUSE_INLINE void with_vector_count(int vectors, const Body& body) {
  if (vectors == kVectors) {
    body(std::integral_constant<int, kVectors>{});
  } else if constexpr (kVectors > 1) {
    with_vector_count<kVectors - 1>(vectors, body);
  }
}

}  // namespace graphfuse::GRAPHFUSE_ISA
