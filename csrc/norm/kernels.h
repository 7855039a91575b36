// ResNorm's passes over the features, and its arithmetic on per-node scalars between them.
#pragma once

#include "core/dispatch.h"
#include "norm/api.h"

namespace graphfuse {

struct Norm {
  const void* moments;  // [2, rows]
  const Summary* summary;
  Groups groups;
  double e;
  double gamma;
  bool shift;
};

GRAPHFUSE_DECLARE_KERNEL(summarize, const void* /*moments*/, const Groups&, Summary* /*out*/)
GRAPHFUSE_DECLARE_KERNEL(summarize_grad, const Norm&, const void* /*affine*/, const void* /*dots*/,
                         SharedGrad* /*out*/)
// Each row's affine map, and that of the part of its gradient that goes through the statistics.
GRAPHFUSE_DECLARE_KERNEL(forward_affine, const Norm&, void* /*out*/)
GRAPHFUSE_DECLARE_KERNEL(backward_affine, const Norm&, const void* /*affine*/, const void* /*dots*/,
                         const SharedGrad*, void* /*out*/)

struct Affine {
  const void* x;
  const void* affine;
  const void* grad;  // this and all below but out may be null
  const void* grad_scale;
  void* total;
  void* out;
};

GRAPHFUSE_DECLARE_KERNEL(moments, const void* /*x*/, double /*eps*/, void* /*out*/)
GRAPHFUSE_DECLARE_KERNEL(row_dots, const void* /*grad*/, const void* /*x*/, const void* /*mean*/,
                         void* /*out*/)
GRAPHFUSE_DECLARE_KERNEL(affine, const Affine&)

// epilogue(affine(x))
struct NormWithEpilogue {
  const void* x;
  const void* affine;
  Epilogue epilogue;
};

GRAPHFUSE_DECLARE_KERNEL(apply_with, const NormWithEpilogue&, void* /*out*/)
GRAPHFUSE_DECLARE_KERNEL(row_dots_with, const NormWithEpilogue&, const void* /*grad*/,
                         const void* /*mean*/, void* /*out*/)
GRAPHFUSE_DECLARE_KERNEL(gradient_with, const NormWithEpilogue&, const void* /*grad*/,
                         const void* /*through_stats*/, void* /*out*/)

}  // namespace graphfuse
