// The C interface of ResNorm. In python/graphfuse/_ops/norm/, kernels.py says what each kernel
// computes, and cpp.py binds it.
#pragma once

#include "core/context.h"

namespace graphfuse {

struct Summary {
  double total, peak, ties, rows;  // of NStd over a group
};

// The gradient in a group's average and largest NStd.
struct SharedGrad {
  double average, peak;
};

// These pass over the features.

GRAPHFUSE_API Status gf_moments(int64_t rows, int64_t width, int64_t mode, const void* x,
                                double eps, void* out);
GRAPHFUSE_API Status gf_row_dots(int64_t rows, int64_t width, int64_t mode, const void* grad,
                                 const void* x, const void* mean, void* out);
GRAPHFUSE_API Status gf_affine(int64_t rows, int64_t width, int64_t mode, const void* x,
                               const void* affine, const void* grad, const void* grad_scale,
                               void* total, void* out);

// These see a few scalars for each node. `ids` is null when all rows are one group.

GRAPHFUSE_API Status gf_summarize(int64_t rows, int64_t width, int64_t mode, void* moments,
                                  const int64_t* ids, int64_t num_groups, Summary* out);
// With `summarize`, it first fills `summary` as gf_summarize does.
GRAPHFUSE_API Status gf_forward_affine(int64_t rows, int64_t width, int64_t mode, void* moments,
                                       const int64_t* ids, int64_t num_groups, Summary* summary,
                                       int64_t summarize, double e, double gamma, int64_t shift,
                                       void* out);
GRAPHFUSE_API Status gf_summarize_grad(int64_t rows, int64_t width, int64_t mode, void* moments,
                                       const int64_t* ids, int64_t num_groups,
                                       const Summary* summary, void* affine, void* dots, double e,
                                       double gamma, int64_t shift, SharedGrad* out);
// If `shared` is null, it is computed as gf_summarize_grad does.
GRAPHFUSE_API Status gf_backward_affine(int64_t rows, int64_t width, int64_t mode, void* moments,
                                        const int64_t* ids, int64_t num_groups,
                                        const Summary* summary, void* affine, void* dots, double e,
                                        double gamma, int64_t shift, const SharedGrad* shared,
                                        void* out);

}  // namespace graphfuse
