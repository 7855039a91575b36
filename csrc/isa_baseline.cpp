// SSE2 on x86-64 and NEON on aarch64.
#include "kernels.h"

#define GRAPHFUSE_ISA baseline
#define GRAPHFUSE_VECTOR_BYTES 16
#include "simd/table.h"

const graphfuse::Kernels* const graphfuse::kBaselineKernels = graphfuse::baseline::kTable;
