// Reductions across the lanes of a vector.
#pragma once

#include "core/vec.h"

namespace graphfuse::GRAPHFUSE_ISA {

// For a vector without NaNs.
template <class V>
GRAPHFUSE_INLINE auto max_lanes(V v) {
  using T = std::decay_t<decltype(v[0])>;
  if constexpr (sizeof(V) > 16) {
    typename VectorOf<T, sizeof(V) / 2>::Type halves[2];
    std::memcpy(halves, &v, sizeof(v));
    return max_lanes(halves[0] > halves[1] ? halves[0] : halves[1]);
  } else if constexpr (sizeof(T) == 4) {
    const V swapped = {v[2], v[3], v[0], v[1]}, larger = v > swapped ? v : swapped;
    return larger[0] > larger[1] ? larger[0] : larger[1];
  } else {
    return v[0] > v[1] ? v[0] : v[1];
  }
}

// Lanes kFirst, kFirst + 2, ... of a, and then of b.
template <int kFirst, class V, size_t... kLane>
GRAPHFUSE_INLINE V every_other(V a, V b, std::index_sequence<kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (2 * kLane + kFirst)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){(2 * kLane + kFirst)...});
#endif
}

// The sums of neighbouring lanes of a, and then of b.
template <class T>
GRAPHFUSE_INLINE Vec<T> sum_pairs(Vec<T> a, Vec<T> b) {
  constexpr auto kAll = std::make_index_sequence<kLanes<T>>{};
  return every_other<0>(a, b, kAll) + every_other<1>(a, b, kAll);
}

// The sum of the lanes, with the bits that sum_each gives it.
template <class T>
GRAPHFUSE_INLINE T sum_as_pairs(Vec<T> v) {
  GRAPHFUSE_UNROLL
  for (int count = kLanes<T>; count > 1; count /= 2) v = sum_pairs<T>(v, v);
  return v[0];
}

// Lane i of the result is the sum of the lanes of vector i: three operations for each, where
// sum_lanes takes eight. make(i, vectors) gives kTogether of the vectors, from the i-th on.
template <class T, int kTogether, int kCount = kLanes<T>, class Make>
GRAPHFUSE_INLINE Vec<T> sum_each(const Make& make, int first = 0) {
  if constexpr (kCount > kTogether) {
    const Vec<T> low = sum_each<T, kTogether, kCount / 2>(make, first);
    return sum_pairs<T>(low, sum_each<T, kTogether, kCount / 2>(make, first + kCount / 2));
  } else {
    Vec<T> vectors[kTogether];
    make(first, vectors);
    GRAPHFUSE_UNROLL
    for (int count = kTogether / 2; count > 0; count /= 2) {
      GRAPHFUSE_UNROLL
      for (int i = 0; i < count; ++i) vectors[i] = sum_pairs<T>(vectors[2 * i], vectors[2 * i + 1]);
    }
    return vectors[0];
  }
}

}  // namespace graphfuse::GRAPHFUSE_ISA
