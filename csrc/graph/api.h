// The C interface to a graph: its edges, its layouts, and the degrees of its nodes.
#pragma once

#include "core/context.h"
#include "graph/edge_list.h"

namespace graphfuse {

struct Layout;

// See graph/edge_list.h.
GRAPHFUSE_API Status gf_copy_edges(const Strided* index, int64_t size, int64_t threads,
                                   int32_t* out, EdgeCounts* counts);
GRAPHFUSE_API Status gf_find_loops(const int32_t* edges, int64_t size, int64_t* out);
GRAPHFUSE_API Status gf_are_equal(const Strided* a, const Strided* b, int64_t rows, int64_t columns,
                                  int64_t threads, bool* out);

// See Entries and LayoutOptions in graph/layout.h. The caller frees `*out` with gf_free_layout.
GRAPHFUSE_API Status gf_build_layout(const int32_t* rows, const int32_t* columns, int64_t size,
                                     int64_t num_rows, int64_t num_columns, int64_t block_rows,
                                     int64_t cluster_rows, int64_t renumber, int64_t edge_ids,
                                     int64_t threads, Layout** out);
GRAPHFUSE_API int64_t gf_layout_slots(const Layout* layout);
GRAPHFUSE_API Status gf_free_layout(Layout* layout);

// Weights from the order of the edges to that of the slots, for a layout built with `edge_ids`.
// `width` counts the heads: [edges, heads] becomes [heads, slots].
GRAPHFUSE_API Status gf_arrange_weights(int64_t rows, int64_t width, int64_t mode,
                                        const Layout* layout, void* weights, void* out);

// The [rows] row sums of A, added in the order of the edges. `weights` may be null.
GRAPHFUSE_API Status gf_degrees(int64_t rows, int64_t width, int64_t mode, const int32_t* targets,
                                int64_t size, void* weights, double* out);
// One over each of the [rows] counts of edges, or 1 where there is none. `edges` is [2, size].
GRAPHFUSE_API Status gf_inverse_counts(int64_t rows, int64_t width, int64_t mode,
                                       const int32_t* edges, int64_t size, void* out);

}  // namespace graphfuse
