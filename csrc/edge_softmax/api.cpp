#include "edge_softmax/api.h"

#include "core/packed.h"
#include "edge_softmax/kernels.h"
#include "graph/layout.h"

namespace graphfuse {

Status gf_edge_softmax(int64_t rows, int64_t width, int64_t mode, const Layout* layout,
                       const void* score, const void* grad, void* out) {
  return guarded(rows, width, mode, [&](const Context& context) {
    require(context.dtype <= DType::kFloat64, "edge_softmax does not take 16 bits");
    require(layout->num_rows == rows && layout->by_row, "the layout does not suit edge_softmax");
    require(layout->slots == 0 || layout->edge_ids.data(), "the layout has no edge ids");
    simd::edge_softmax(context, *layout, score, grad, out);
  });
}

GRAPHFUSE_PACKED(gf_edge_softmax)

}  // namespace graphfuse
