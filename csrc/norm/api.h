// The C interface of ResNorm. In python/graphfuse/_ops/norm/, spec.py says what each kernel
// computes, and cpp.py binds it.
#pragma once

#include "core/context.h"
#include "dropout/api.h"

namespace graphfuse {

template <class V>
struct SummaryOf {
  V total, peak, ties, rows;  // of NStd over a group
};

// The gradient in a group's average and largest NStd.
template <class V>
struct SharedGradOf {
  V average, peak;
};

using Summary = SummaryOf<double>;
using SharedGrad = SharedGradOf<double>;

// `ids` is null when all rows are one group. `activation`, `p` and `seed` are an Epilogue.

// Fills `moments` and `summary` unless they are known, then `affine`, and `out` unless it is null.
GRAPHFUSE_API Status gf_norm_forward(int64_t rows, int64_t width, int64_t mode, void* moments,
                                     const int64_t* ids, int64_t num_groups, Summary* summary,
                                     void* affine, double e, double gamma, int64_t shift,
                                     Activation activation, double p, const int64_t* seed,
                                     double eps, int64_t knows_moments, int64_t knows_summary,
                                     const void* x, void* out);
// `dots` and `shared` are computed if they are null. `total` may be null too, and must be with an
// epilogue.
GRAPHFUSE_API Status gf_norm_backward(int64_t rows, int64_t width, int64_t mode, void* moments,
                                      const int64_t* ids, int64_t num_groups,
                                      const Summary* summary, void* affine, double e, double gamma,
                                      int64_t shift, Activation activation, double p,
                                      const int64_t* seed, void* dots, const SharedGrad* shared,
                                      const void* grad, const void* x, void* total, void* out);

// Their stages, for callers that do something in between.

GRAPHFUSE_API Status gf_moments(int64_t rows, int64_t width, int64_t mode, const void* x,
                                double eps, void* out);
GRAPHFUSE_API Status gf_summarize(int64_t rows, int64_t width, int64_t mode, void* moments,
                                  const int64_t* ids, int64_t num_groups, Summary* out);
GRAPHFUSE_API Status gf_affine(int64_t rows, int64_t width, int64_t mode, const void* x,
                               const void* affine, void* out);
GRAPHFUSE_API Status gf_row_dots(int64_t rows, int64_t width, int64_t mode, const void* grad,
                                 const void* x, const void* mean, void* out);
GRAPHFUSE_API Status gf_grad_dots(int64_t rows, int64_t width, int64_t mode, const void* moments,
                                  const void* affine, Activation activation, double p,
                                  const int64_t* seed, const void* grad, const void* x, void* out);
GRAPHFUSE_API Status gf_summarize_grad(int64_t rows, int64_t width, int64_t mode, void* moments,
                                       const int64_t* ids, int64_t num_groups,
                                       const Summary* summary, void* affine, double e, double gamma,
                                       int64_t shift, void* dots, SharedGrad* out);

}  // namespace graphfuse
