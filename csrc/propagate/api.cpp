#include "propagate/api.h"

#include "core/packed.h"
#include "core/parallel.h"
#include "graph/layout.h"
#include "propagate/kernels.h"

namespace graphfuse {
namespace {

// A panel's rows are padded to whole vectors, and a step reads the padding too. So they get
// narrower vectors if that saves a sixth of a row.
Context with_least_padding(Context context) {
  const int64_t row_bytes = context.width * (context.dtype == DType::kFloat64 ? 8 : 4);
  const auto padded = [=](int64_t bytes) { return ceil_div(row_bytes, bytes) * bytes; };
  if (6 * padded(32) <= 5 * padded(64)) context.isa = std::min(context.isa, Isa::kAvx2);
  if (row_bytes <= 16) context.isa = Isa::kBaseline;
  return context;
}

}  // namespace

int64_t gf_operator_bytes() { return sizeof(Operator); }

Status gf_step(int64_t rows, int64_t width, int64_t mode, const Operator* op, const void* z,
               void* out, const void* affine, const void* sums, const int64_t* ids, const void* h,
               double h_gain, void* stats, const void* dot_x, const void* dot_mean, double eps,
               void* centered_sums, double power) {
  return guarded(rows, width, mode, [&](const Context& context) {
    const Layout& layout = *op->layout;
    require(layout.num_rows == rows && !layout.renumbered, "the layout does not suit a step");
    require(layout.num_columns == rows || !op->diagonal, "only a square matrix has a diagonal");
    simd::step(context, *op,
               Step{z, out, affine, sums, ids, h, h_gain, stats, dot_x, dot_mean, eps,
                    centered_sums, power});
  });
}

Status gf_iterate(int64_t rows, int64_t width, int64_t mode, const Operator* op, const void* x,
                  const double* coefficients, int64_t steps, void* out) {
  return guarded(rows, width, mode, [&](const Context& context) {
    const Layout& layout = *op->layout;
    require(layout.num_rows == rows && layout.num_columns == rows,
            "only a square matrix has powers");
    require(layout.by_block || layout.renumbered, "the layout does not suit panels");
    require(steps > 0, "no steps");
    require(!op->gathers_halves || (layout.by_block && context.dtype == DType::kBFloat16),
            "only bfloat16 by block is gathered in halves");
    simd::iterate(with_least_padding(context), *op, x, coefficients, steps, out);
  });
}

Status gf_column_sums(int64_t rows, int64_t width, int64_t mode, const void* x, const void* weights,
                      const int64_t* ids, int64_t num_groups, const void* affine, void* out) {
  return guarded(rows, width, mode, [&](const Context& context) {
    simd::column_sums(context, x, weights, Groups{ids, num_groups}, affine, out);
  });
}

Status gf_edge_dots(int64_t rows, int64_t width, int64_t mode, const int32_t* targets,
                    const int32_t* sources, int64_t size, const void* at_target,
                    const void* at_source, void* out) {
  return guarded(rows, width, mode, [&](const Context& context) {
    Context by_edge = context;
    by_edge.rows = size;
    simd::edge_dots(by_edge, EdgeDots{targets, sources, at_target, at_source, out});
  });
}

GRAPHFUSE_PACKED(gf_step)
GRAPHFUSE_PACKED(gf_iterate)
GRAPHFUSE_PACKED(gf_column_sums)
GRAPHFUSE_PACKED(gf_edge_dots)

}  // namespace graphfuse
