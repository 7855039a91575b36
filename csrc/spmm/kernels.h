// Aggregation's passes over the features. api.h describes the arguments.
#pragma once

#include "core/dispatch.h"
#include "spmm/api.h"

namespace graphfuse {

struct SparseMatrix {
  int64_t heads;
  const Layout* layout;
  const void* weights;
  int64_t panel_bytes;
  bool streams;
};

struct EdgeList {
  int64_t heads;
  const int32_t* sources;
  const int32_t* targets;
  const void* weights;
};

// A minimum is taken as -max(-messages), so `sign` is -1 for it.
struct Maxima {
  double sign;
  void* peaks;
  void* by_tie;  // forward's count of the ties, or backward's gradient for each of them
};

GRAPHFUSE_DECLARE_KERNEL(spmm_sum, const SparseMatrix&, const void* /*x*/,
                         const void* /*row_scale*/, const void* /*col_scale*/, void* /*out*/)
GRAPHFUSE_DECLARE_KERNEL(spmm_max, const SparseMatrix&, const void* /*x*/, const Maxima&,
                         void* /*out*/)
GRAPHFUSE_DECLARE_KERNEL(spmm_max_gradient, const SparseMatrix&, const void* /*x*/, const Maxima&,
                         void* /*out*/)
GRAPHFUSE_DECLARE_KERNEL(spmm_weight_gradient, const EdgeList&, const void* /*x*/, const Maxima&,
                         void* /*out*/)

}  // namespace graphfuse
