// SSE2 on x86-64 and NEON on aarch64.
#include "kernels.h"

#define GRAPHFUSE_ISA baseline
#ifndef GRAPHFUSE_VECTOR_BYTES  // the checks widen it, to run AVX-512's lane counts on any
                                // processor
#define GRAPHFUSE_VECTOR_BYTES 16
#endif
#include "simd/table.h"

const graphfuse::Kernels* const graphfuse::kBaselineKernels = graphfuse::baseline::kTable;
