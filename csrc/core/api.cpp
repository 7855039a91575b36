#include "core/api.h"

#include <unistd.h>

#include <algorithm>

namespace graphfuse {

int64_t gf_best_isa() {
  Isa best = Isa::kBaseline;
#ifdef __x86_64__
  // Every processor with AVX2 has F16C, which older compilers cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) best = Isa::kAvx2;
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) best = Isa::kAvx512;
#endif
  return static_cast<int64_t>(best);
}

int64_t gf_is_threaded() {
#ifdef _OPENMP
  return 1;
#else
  return 0;
#endif
}

int64_t gf_cache_bytes([[maybe_unused]] int64_t level) {
#ifdef _SC_LEVEL2_CACHE_SIZE
  return sysconf(level == 1 ? _SC_LEVEL1_DCACHE_SIZE : _SC_LEVEL2_CACHE_SIZE);
#else
  return 0;
#endif
}

Context Context::decode(int64_t rows, int64_t width, int64_t mode) {
  const int32_t dtype = mode & 15, isa = mode >> 4 & 15, threads = mode >> 8;
  require(rows >= 0 && width >= 0, "negative size");
  require(DType{dtype} <= DType::kBFloat16 && isa <= gf_best_isa(), "unknown mode");
  // A row of 8 floats leaves half of a 512-bit vector idle, and waking those units takes time.
  const Isa chosen = width <= 8 ? std::min(Isa{isa}, Isa::kAvx2) : Isa{isa};
  return {rows, width, DType{dtype}, chosen, std::max(threads, 1)};
}

}  // namespace graphfuse
