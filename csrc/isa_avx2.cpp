#include "kernels.h"

#ifdef __x86_64__

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define GRAPHFUSE_AVX2
#define GRAPHFUSE_ISA avx2
#define GRAPHFUSE_VECTOR_BYTES 32
#include "simd/table.h"

const graphfuse::Kernels* const graphfuse::kAvx2Kernels = graphfuse::avx2::kTable;

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif
