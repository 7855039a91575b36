// The mask of python/graphfuse/_ops/dropout/mask.py.
#pragma once

#include "core/vec.h"

namespace graphfuse::GRAPHFUSE_ISA {

constexpr uint32_t kMaskStride = 0x61C88647;

// An element's hash. `counter` is its index's low word times kMaskStride plus the seed's low word,
// and `key` the same of their high words.
template <class Bits>
GRAPHFUSE_INLINE Bits mask_hash(Bits counter, Bits key) {
  Bits bits = (counter ^ (counter >> 16) ^ key) * 0x21F0AAADu;
  bits = (bits ^ (bits >> 15)) * 0x735A2D97u;
  return (bits ^ (bits >> 15)) * 0x31848BABu;
}

// An element is dropped if its hash, as an int32, is below this.
inline int32_t mask_threshold(double p) {
  return std::min<int64_t>(p * 0x1p32, UINT32_MAX) + INT32_MIN;
}

inline double kept_scale(double p) { return p < 1 ? 1 / (1 - p) : 0; }

}  // namespace graphfuse::GRAPHFUSE_ISA
