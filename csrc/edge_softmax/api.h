// The C interface of edge_softmax. python/graphfuse/_ops/edge_softmax/spec.py says what it
// computes.
#pragma once

#include "core/context.h"

namespace graphfuse {

struct Layout;

// `rows` counts the targets, and `width` the heads. The layout is by row, with edge ids. The
// matrices are [edges, heads], in float32 or float64. `grad` is null in forward.
GRAPHFUSE_API Status gf_edge_softmax(int64_t rows, int64_t width, int64_t mode,
                                     const Layout* layout, const void* score, const void* grad,
                                     void* out);

}  // namespace graphfuse
