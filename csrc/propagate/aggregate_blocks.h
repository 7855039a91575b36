// The gather of one step, for a layout by block: out = A diag(col_scale) affine(z), in the compute
// type. It works on panels, so it is compiled with iterate, whose loops it shares.
#pragma once

#include "propagate/kernels.h"

#include "core/gather.h"
#include "core/rows.h"

namespace graphfuse::GRAPHFUSE_ISA {

template <class S, class T = Compute<S>>
void aggregate_blocks(const Context& context, const Operator& op, const Step& step, void* out) {
  const PanelSplit<T> split(context.width, op.panel_bytes);
  const int64_t rows = context.rows, sources = op.layout->num_columns;
  const Buffer<T> packed(sources * split.stride()), sums(rows * split.stride());
  for (int64_t index = 0; index < split.count(); ++index) {
    const auto panel = split[index];
    const int64_t stride = panel.vectors * kLanes<T>;
    parallel_ranges(
        sources, rows_per_task(stride), context.threads, [&](int64_t begin, int64_t end) {
          const S* z = static_cast<const S*>(step.z) + panel.first_column;
          for_each_panel_row(
              z, context.width, panel.columns, nullptr, begin, end,
              [&](int64_t row, const S* from) {
                const T scale = static_cast<const T*>(op.col_scale)[row];
                const auto map = RowMap<T>::of(step.affine, sources, row).times(scale);
                for_each_vector<S>(panel.columns, [&](int64_t column, auto lanes) {
                  store(&packed[row * stride + column], map(load(from + column, lanes)));
                });
              });
        });
    with_vector_count(panel.vectors, [&](auto vectors) {
      gather_blocks<vectors()>(*op.layout->by_block, static_cast<const T*>(op.weights),
                               packed.data(), sums.data(), rows, context.threads);
    });
    unpack(context, sums.data(), panel.columns, nullptr, static_cast<T*>(out) + panel.first_column);
  }
}

}  // namespace graphfuse::GRAPHFUSE_ISA
