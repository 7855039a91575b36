// Propagation's passes over the features.
#pragma once

#include "core/dispatch.h"
#include "propagate/api.h"

namespace graphfuse {

struct Step {
  const void* z;             // [S, width]
  void* out;                 // [T, width]
  const void* affine;        // [3, S]; this and all pointers below may be null
  const void* sums;          // [groups, width], for the rank-one term
  const int64_t* group_ids;  // [T]
  const void* h;             // [T, width]
  double h_gain;
  void* stats;  // the [2, T] moments of out, or its [3, T] dots with dot_x
  const void* dot_x;
  const void* dot_mean;
  double eps;
  void* centered_sums;  // [width]: sum of (out - mean) / nstd^power
  double power;
};

// The context has a row for each edge.
struct EdgeDots {
  const int32_t* targets;
  const int32_t* sources;
  const void* at_target;
  const void* at_source;
  void* out;
};

GRAPHFUSE_DECLARE_KERNEL(step, const Operator&, const Step&)
GRAPHFUSE_DECLARE_KERNEL(aggregate_blocks, const Operator&, const Step&, void* /*out*/)
GRAPHFUSE_DECLARE_KERNEL(iterate, const Operator&, const void* /*x*/,
                         const double* /*coefficients*/, int64_t /*steps*/, void* /*out*/)
GRAPHFUSE_DECLARE_KERNEL(column_sums, const void* /*x*/, const void* /*weights*/, const Groups&,
                         const void* /*affine*/, void* /*out*/)
GRAPHFUSE_DECLARE_KERNEL(edge_dots, const EdgeDots&)

}  // namespace graphfuse
