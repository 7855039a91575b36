// The mask of python/graphfuse/_ops/dropout/spec.py.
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

// The mask for elements that lie anywhere. A loop over `factor` can be vectorised.
template <class T>
class Mask {
 public:
  GRAPHFUSE_INLINE Mask(int64_t seed, double p)
      : low_(seed), high_(seed >> 32), threshold_(mask_threshold(p)), scale_(kept_scale(p)) {}

  GRAPHFUSE_INLINE T factor(uint64_t index) const {
    const int32_t hash =
        mask_hash<uint32_t>(static_cast<uint32_t>(index) * kMaskStride + low_,
                            static_cast<uint32_t>(index >> 32) * kMaskStride + high_);
    return hash < threshold_ ? 0 : scale_;
  }

 private:
  uint32_t low_, high_;
  int32_t threshold_;
  T scale_;
};

}  // namespace graphfuse::GRAPHFUSE_ISA
