#include "kernels.h"

#ifdef __x86_64__

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512vl,fma,f16c"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512vl,fma,f16c")
#endif

#define GRAPHFUSE_AVX512
#define GRAPHFUSE_ISA avx512
#define GRAPHFUSE_VECTOR_BYTES 64
#include "simd/table.h"

const graphfuse::Kernels* const graphfuse::kAvx512Kernels = graphfuse::avx512::kTable;

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif
