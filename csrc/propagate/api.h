// The C interface of propagation. In python/graphfuse/_ops/propagate/, spec.py says what each
// kernel computes, and cpp.py binds it and mirrors Operator.
#pragma once

#include "core/context.h"

namespace graphfuse {

struct Layout;

// gain * (diag(row_scale) A diag(col_scale) + diag(diagonal)) + left right^T, where A has
// T rows (targets) and S columns (sources).
struct Operator {
  const Layout* layout;
  const void* weights;    // one for each slot of the layout; null for ones
  const void* row_scale;  // [T]
  const void* col_scale;  // [S]
  const void* diagonal;   // null for none, as it must be unless S = T
  const void* left;       // null without a rank-one term
  const void* right;
  double gain;
  int64_t panel_bytes;     // of one row of a packed panel
  int64_t streams;         // a step on whole rows should write them past the cache
  int64_t gathers_halves;  // an iteration by block may round what it gathers to bfloat16
};

// sizeof(Operator), for a binding to check its mirror against.
GRAPHFUSE_API int64_t gf_operator_bytes();

// `rows` is T, and Step in propagate/kernels.h has the rest. The layout must not be renumbered.
GRAPHFUSE_API Status gf_step(int64_t rows, int64_t width, int64_t mode, const Operator* op,
                             const void* z, void* out, const void* affine, const void* sums,
                             const int64_t* ids, const void* h, double h_gain, void* stats,
                             const void* dot_x, const void* dot_mean, double eps,
                             void* centered_sums, double power);
// The layout must be square, and either by block or renumbered.
GRAPHFUSE_API Status gf_iterate(int64_t rows, int64_t width, int64_t mode, const Operator* op,
                                const void* x, const double* coefficients, int64_t steps,
                                void* out);

GRAPHFUSE_API Status gf_column_sums(int64_t rows, int64_t width, int64_t mode, const void* x,
                                    const void* weights, const int64_t* ids, int64_t num_groups,
                                    const void* affine, void* out);
GRAPHFUSE_API Status gf_edge_dots(int64_t rows, int64_t width, int64_t mode, const int32_t* targets,
                                  const int32_t* sources, int64_t size, const void* at_target,
                                  const void* at_source, void* out);

}  // namespace graphfuse
