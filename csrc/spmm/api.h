// The C interface of spmm. In python/graphfuse/_ops/spmm/, kernels.py says what each kernel
// computes, and cpp.py binds it.
//
// Here a matrix is [rows, heads, width]. `weights` is [heads, slots], or null for ones. With
// `streams`, results are written past the cache. The layout must not be renumbered.
#pragma once

#include "core/context.h"

namespace graphfuse {

struct Layout;

// Either scale may be null.
GRAPHFUSE_API Status gf_spmm_sum(int64_t rows, int64_t width, int64_t mode, int64_t heads,
                                 const Layout* layout, const void* weights, int64_t streams,
                                 const void* x, const void* row_scale, const void* col_scale,
                                 void* out);
// `peaks` and `ties` are in the compute type, and may both be null.
GRAPHFUSE_API Status gf_spmm_max(int64_t rows, int64_t width, int64_t mode, int64_t heads,
                                 const Layout* layout, const void* weights, int64_t streams,
                                 const void* x, double sign, void* peaks, void* ties, void* out);
// The layout is the transpose's, so `rows` counts the sources.
GRAPHFUSE_API Status gf_spmm_max_gradient(int64_t rows, int64_t width, int64_t mode, int64_t heads,
                                          const Layout* layout, const void* weights,
                                          int64_t streams, const void* x, double sign, void* peaks,
                                          void* shares, void* out);
// `rows` counts the edges. `weights` and `out` are [rows, heads], and `peaks` is null for a sum.
GRAPHFUSE_API Status gf_spmm_weight_gradient(int64_t rows, int64_t width, int64_t mode,
                                             int64_t heads, const int32_t* sources,
                                             const int32_t* targets, const void* weights,
                                             const void* x, double sign, void* peaks, void* shares,
                                             void* out);

}  // namespace graphfuse
