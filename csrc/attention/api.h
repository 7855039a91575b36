// The C interface of attention. In python/graphfuse/_ops/attention/, spec.py has the formulas
// and the shapes, and cpp.py binds it.
//
// `width` is that of one head. All tensors are contiguous, in float32 or float64, and null where
// they are absent or not wanted. The layout must not be renumbered. It needs edge ids if anything
// is drawn, read or written for each edge.
#pragma once

#include "core/context.h"

namespace graphfuse {

struct Layout;

enum class AttentionKind : int64_t { kGat, kGatv2, kDot };

constexpr int kWidestNarrowHead = 8;

struct AttentionInputs {
  void *value, *source, *target, *att, *edge_attr, *edge_proj;
};

struct Attention {
  AttentionKind kind;
  int64_t heads;
  int64_t edge_features;  // the columns of edge_attr, if there is an edge_proj
  int64_t streams;        // write node matrices past the cache
  int64_t is_narrow;      // let the lanes of a vector be heads, and not one head's columns
  double factor, dropout, edge_dropout;
  const int64_t *seed, *edge_seed;
  AttentionInputs inputs;
  void *kept_out, *stats, *tilt;  // forward writes them, and backward reads them
  void *out, *scores;             // in backward, the gradients in them
  AttentionInputs gradients;
};

GRAPHFUSE_API int64_t gf_attention_size();

// `rows` counts the targets.
GRAPHFUSE_API Status gf_attention_forward(int64_t rows, int64_t width, int64_t mode,
                                          const Layout* layout, const Attention* attention);
// The gradients in `value` and `source`, and given `tilt` the one in `target`. The layout is the
// transpose's, so `rows` counts the sources.
GRAPHFUSE_API Status gf_attention_by_source(int64_t rows, int64_t width, int64_t mode,
                                            const Layout* layout, const Attention* attention);
// The gradients in `target`, `att`, `edge_attr` and `edge_proj`.
GRAPHFUSE_API Status gf_attention_by_target(int64_t rows, int64_t width, int64_t mode,
                                            const Layout* layout, const Attention* attention);

}  // namespace graphfuse
