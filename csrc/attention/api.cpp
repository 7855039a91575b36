#include "attention/api.h"

#include "attention/kernels.h"
#include "core/packed.h"
#include "graph/layout.h"

namespace graphfuse {
namespace {

void check(const Context& context, const Layout& layout, const Attention& attention) {
  require(context.dtype <= DType::kFloat64, "attention does not take 16 bits");
  require(layout.num_rows == context.rows && !layout.renumbered, "the layout does not suit");
  require(attention.heads > 0 && attention.kind <= AttentionKind::kDot, "unknown attention");
  require(!attention.is_narrow || context.width <= kWidestNarrowHead, "the heads are too wide");
  const bool needs_ids =
      attention.seed || attention.edge_seed || attention.inputs.edge_attr || attention.scores;
  require(!needs_ids || layout.slots == 0 || layout.edge_ids.data(), "the layout has no edge ids");
}

}  // namespace

int64_t gf_attention_size() { return sizeof(Attention); }

Status gf_attention_forward(int64_t rows, int64_t width, int64_t mode, const Layout* layout,
                            const Attention* attention) {
  return guarded(rows, width, mode, [&](const Context& context) {
    check(context, *layout, *attention);
    if (attention->is_narrow) return simd::narrow_forward(context, *layout, *attention);
    simd::attention_forward(context, *layout, *attention);
  });
}

Status gf_attention_by_source(int64_t rows, int64_t width, int64_t mode, const Layout* layout,
                              const Attention* attention) {
  return guarded(rows, width, mode, [&](const Context& context) {
    check(context, *layout, *attention);
    if (attention->is_narrow) return simd::narrow_by_source(context, *layout, *attention);
    simd::attention_by_source(context, *layout, *attention);
  });
}

Status gf_attention_by_target(int64_t rows, int64_t width, int64_t mode, const Layout* layout,
                              const Attention* attention) {
  return guarded(rows, width, mode, [&](const Context& context) {
    check(context, *layout, *attention);
    if (attention->is_narrow) return simd::narrow_by_target(context, *layout, *attention);
    simd::attention_by_target(context, *layout, *attention);
  });
}

GRAPHFUSE_PACKED(gf_attention_forward)
GRAPHFUSE_PACKED(gf_attention_by_source)
GRAPHFUSE_PACKED(gf_attention_by_target)

}  // namespace graphfuse
