// Runs the workers of narrow_workers.h over each block of heads.
#include "attention/kernels.h"

#include "attention/narrow_workers.h"
#include "core/chunks.h"

namespace graphfuse::GRAPHFUSE_ISA {
namespace narrow_heads {

template <class T>
using Pack = void (Block<T>::*)(int64_t node, Vec<T>* record) const;

template <class Worker, class T>
void run_block(const Context& context, const Layout& layout, const Block<T>& block, Pack<T> pack,
               int record_length, double* tile_sums = nullptr) {
  const Records<T> far(layout.num_columns, record_length);
  parallel_ranges(layout.num_columns, rows_per_task(record_length * kLanes<T>), context.threads,
                  [&](int64_t begin, int64_t end) {
                    for (int64_t node = begin; node < end; ++node) (block.*pack)(node, far[node]);
                  });
  walk<Worker>(layout, context.threads, Pass<T>{block, far, tile_sums});
}

template <class T>
void narrow_forward(const Context& context, const Layout& layout, const Attention& attention) {
  for (int64_t first = 0; first < attention.heads; first += kLanes<T>) {
    const Block<T> block(attention, first, context.width);
    run_block<Forward<T>>(context, layout, block, &Block<T>::pack_source, block.source_length());
  }
}

template <class T>
void narrow_by_source(const Context& context, const Layout& layout, const Attention& attention) {
  for (int64_t first = 0; first < attention.heads; first += kLanes<T>) {
    const Block<T> block(attention, first, context.width);
    run_block<BySource<T>>(context, layout, block, &Block<T>::pack_target, block.target_length());
  }
}

template <class T>
void narrow_by_target(const Context& context, const Layout& layout, const Attention& attention) {
  for (int64_t first = 0; first < attention.heads; first += kLanes<T>) {
    const Block<T> block(attention, first, context.width);
    const int64_t rows = count_parameter_rows(block), count = rows * block.score_width * kLanes<T>;
    const TileSums sums(layout, count);
    run_block<ByTarget<T>>(context, layout, block, &Block<T>::pack_source, block.source_length(),
                           sums.by_tile());
    const Records<T> totals(rows, block.score_width);
    std::copy_n(sums.add_up(), count, reinterpret_cast<T*>(totals[0]));
    if (block.d.att) block.d.att.write(0, totals[0]);
    for (int64_t f = 1; f < rows; ++f) block.d.edge_proj.write(f - 1, totals[f]);
  }
}

}  // namespace narrow_heads

using namespace narrow_heads;
GRAPHFUSE_EXPORT_WIDE_KERNEL(narrow_forward)
GRAPHFUSE_EXPORT_WIDE_KERNEL(narrow_by_source)
GRAPHFUSE_EXPORT_WIDE_KERNEL(narrow_by_target)

}  // namespace graphfuse::GRAPHFUSE_ISA

GRAPHFUSE_END_SIMD
