#include "aggregate/api.h"

#include "aggregate/kernels.h"
#include "core/packed.h"
#include "graph/layout.h"

namespace graphfuse {

Status gf_aggregate(int64_t rows, int64_t width, int64_t mode, const Layout* layout,
                    int64_t by_source, const Instruction* instructions, int64_t count,
                    void* const* tensors) {
  return guarded(rows, width, mode, [&](const Context& context) {
    require(context.dtype <= DType::kFloat64, "aggregate does not take 16 bits");
    require(layout->num_rows == rows && layout->by_row && !layout->renumbered,
            "the layout does not suit aggregate");
    require(layout->slots == 0 || layout->edge_ids.data(), "the layout has no edge ids");
    simd::aggregate(context, *layout, Program{instructions, count, tensors, by_source != 0});
  });
}

int64_t gf_instruction_size() { return sizeof(Instruction); }

GRAPHFUSE_PACKED(gf_aggregate)

}  // namespace graphfuse
