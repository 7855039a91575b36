// A gather on whole rows takes each row in chunks that fit the registers.
#pragma once

#include "core/vec.h"

namespace graphfuse::GRAPHFUSE_ISA {

// The vectors of a row that are gathered together. A ragged end overlaps the vector before it, and
// both compute the same values there, so only rows narrower than a vector need masking.
template <class S, int kCount, class Lanes>
struct Chunk {
  static constexpr int kVectors = kCount;
  int64_t first, last;
  Lanes lanes;

  GRAPHFUSE_INLINE int64_t column(int i) const {
    return i + 1 < kCount ? first + i * kLanes<S> : last;
  }
  GRAPHFUSE_INLINE void prefetch_from(const void* matrix, int64_t start) const {
    prefetch(static_cast<const S*>(matrix) + start + first, kCount * kLanes<S> * sizeof(S));
  }
};

// Calls body(chunk) for each chunk of a row, with at most kMost vectors in one.
template <class S, int kMost = kMaxVectors, class Body>
GRAPHFUSE_INLINE void for_each_chunk(int64_t width, const Body& body) {
  if (width < kLanes<S>) return body(Chunk<S, 1, int>{0, 0, static_cast<int>(width)});
  for (int64_t first = 0; first < width; first += kMost * kLanes<S>) {
    const int64_t end = std::min<int64_t>(width, first + kMost * kLanes<S>);
    with_vector_count<kMost>(ceil_div(end - first, kLanes<S>), [&](auto vectors) {
      body(Chunk<S, vectors(), Whole>{first, end - kLanes<S>, {}});
    });
  }
}

// Whether rows can be written past the cache.
inline bool has_whole_lines(const void* matrix, int64_t row_bytes) {
  return row_bytes % kCacheLine == 0 && reinterpret_cast<uintptr_t>(matrix) % kCacheLine == 0;
}

}  // namespace graphfuse::GRAPHFUSE_ISA
