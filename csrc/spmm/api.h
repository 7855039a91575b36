// The C interface of spmm. In python/graphfuse/_ops/spmm/, spec.py says what each kernel
// computes, and cpp.py binds it.
//
// Here a matrix is [rows, heads, width]. `weights` is [heads, slots], or null for ones. The layout
// must not be renumbered. By block, it is gathered from panels with about `panel_bytes` for each
// source. With `streams`, results are written past the cache.
#pragma once

#include "core/context.h"

namespace graphfuse {

struct Layout;

// Only this kernel takes 16-bit features. Either scale may be null.
GRAPHFUSE_API Status gf_spmm_sum(int64_t rows, int64_t width, int64_t mode, int64_t heads,
                                 const Layout* layout, const void* weights, int64_t panel_bytes,
                                 int64_t streams, const void* x, const void* row_scale,
                                 const void* col_scale, void* out);
// `peaks` and `ties` may both be null.
GRAPHFUSE_API Status gf_spmm_max(int64_t rows, int64_t width, int64_t mode, int64_t heads,
                                 const Layout* layout, const void* weights, int64_t panel_bytes,
                                 int64_t streams, const void* x, double sign, void* peaks,
                                 void* ties, void* out);
// The layout is the transpose's, so `rows` counts the sources.
GRAPHFUSE_API Status gf_spmm_max_gradient(int64_t rows, int64_t width, int64_t mode, int64_t heads,
                                          const Layout* layout, const void* weights,
                                          int64_t panel_bytes, int64_t streams, const void* x,
                                          double sign, void* peaks, void* shares, void* out);
// `rows` counts the edges. `weights` and `out` are [rows, heads], and `peaks` is null for a sum.
GRAPHFUSE_API Status gf_spmm_weight_gradient(int64_t rows, int64_t width, int64_t mode,
                                             int64_t heads, const int32_t* sources,
                                             const int32_t* targets, const void* weights,
                                             const void* x, double sign, void* peaks, void* shares,
                                             void* out);

}  // namespace graphfuse
