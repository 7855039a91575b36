// ResNorm's passes over the features.
#pragma once

#include "core/dispatch.h"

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

}  // namespace graphfuse
