#include "spmm/api.h"

#include "core/packed.h"
#include "graph/layout.h"
#include "spmm/kernels.h"

namespace graphfuse {
namespace {

SparseMatrix checked(int64_t rows, int64_t heads, const Layout* layout, const void* weights,
                     int64_t panel_bytes, int64_t streams) {
  require(layout->num_rows == rows && !layout->renumbered, "the layout does not suit spmm");
  require(heads > 0, "no heads");
  return {heads, layout, weights, panel_bytes, streams != 0};
}

const Context& wide(const Context& context) {
  require(context.dtype <= DType::kFloat64, "only a sum takes 16 bits");
  return context;
}

}  // namespace

Status gf_spmm_sum(int64_t rows, int64_t width, int64_t mode, int64_t heads, const Layout* layout,
                   const void* weights, int64_t panel_bytes, int64_t streams, const void* x,
                   const void* row_scale, const void* col_scale, void* out) {
  return guarded(rows, width, mode, [&](const Context& context) {
    const SparseMatrix matrix = checked(rows, heads, layout, weights, panel_bytes, streams);
    simd::spmm_sum(context, matrix, x, row_scale, col_scale, out);
  });
}

Status gf_spmm_max(int64_t rows, int64_t width, int64_t mode, int64_t heads, const Layout* layout,
                   const void* weights, int64_t panel_bytes, int64_t streams, const void* x,
                   double sign, void* peaks, void* ties, void* out) {
  return guarded(rows, width, mode, [&](const Context& context) {
    const SparseMatrix matrix = checked(rows, heads, layout, weights, panel_bytes, streams);
    simd::spmm_max(wide(context), matrix, x, Maxima{sign, peaks, ties}, out);
  });
}

Status gf_spmm_max_gradient(int64_t rows, int64_t width, int64_t mode, int64_t heads,
                            const Layout* layout, const void* weights, int64_t panel_bytes,
                            int64_t streams, const void* x, double sign, void* peaks, void* shares,
                            void* out) {
  return guarded(rows, width, mode, [&](const Context& context) {
    const SparseMatrix matrix = checked(rows, heads, layout, weights, panel_bytes, streams);
    simd::spmm_max_gradient(wide(context), matrix, x, Maxima{sign, peaks, shares}, out);
  });
}

Status gf_spmm_weight_gradient(int64_t rows, int64_t width, int64_t mode, int64_t heads,
                               const int32_t* sources, const int32_t* targets, const void* weights,
                               const void* x, double sign, void* peaks, void* shares, void* out) {
  return guarded(rows, width, mode, [&](const Context& context) {
    const EdgeList edges{heads, sources, targets, weights};
    simd::spmm_weight_gradient(wide(context), edges, x, Maxima{sign, peaks, shares}, out);
  });
}

GRAPHFUSE_PACKED(gf_spmm_sum)
GRAPHFUSE_PACKED(gf_spmm_max)
GRAPHFUSE_PACKED(gf_spmm_max_gradient)
GRAPHFUSE_PACKED(gf_spmm_weight_gradient)

}  // namespace graphfuse
