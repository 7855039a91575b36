// ResNorm's passes over the features.
#pragma once

#include "core/dispatch.h"
#include "dropout/api.h"

namespace graphfuse {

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
