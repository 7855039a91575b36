#include "attention/api.h"

#include "attention/kernels.h"
#include "core/packed.h"
#include "graph/layout.h"

namespace graphfuse {
namespace {

using Kernel = void (*)(const Context&, const Layout&, const Attention&);

Status run(int64_t rows, int64_t width, int64_t mode, const Layout& layout,
           const Attention& attention, Kernel on_narrow_heads, Kernel on_others) {
  // The lanes of narrow heads' vectors are heads, so their count chooses the instruction set.
  return guarded(rows, attention.is_narrow ? attention.heads : width, mode, [&](Context context) {
    context.width = width;
    require(context.dtype <= DType::kFloat64, "attention does not take 16 bits");
    require(layout.num_rows == context.rows && !layout.renumbered, "the layout does not suit");
    require(attention.heads > 0 && attention.kind <= AttentionKind::kDot, "unknown attention");
    require(!attention.is_narrow || width <= kWidestNarrowHead, "the heads are too wide");
    const bool needs_ids =
        attention.seed || attention.edge_seed || attention.inputs.edge_attr || attention.scores;
    require(!needs_ids || layout.slots == 0 || layout.edge_ids.data(),
            "the layout has no edge ids");
    (attention.is_narrow ? on_narrow_heads : on_others)(context, layout, attention);
  });
}

}  // namespace

int64_t gf_attention_size() { return sizeof(Attention); }

Status gf_attention_forward(int64_t rows, int64_t width, int64_t mode, const Layout* layout,
                            const Attention* attention) {
  return run(rows, width, mode, *layout, *attention, simd::narrow_forward, simd::attention_forward);
}

Status gf_attention_by_source(int64_t rows, int64_t width, int64_t mode, const Layout* layout,
                              const Attention* attention) {
  return run(rows, width, mode, *layout, *attention, simd::narrow_by_source,
             simd::attention_by_source);
}

Status gf_attention_by_target(int64_t rows, int64_t width, int64_t mode, const Layout* layout,
                              const Attention* attention) {
  return run(rows, width, mode, *layout, *attention, simd::narrow_by_target,
             simd::attention_by_target);
}

GRAPHFUSE_PACKED(gf_attention_forward)
GRAPHFUSE_PACKED(gf_attention_by_source)
GRAPHFUSE_PACKED(gf_attention_by_target)

}  // namespace graphfuse
