#include "graph/layout.h"

#include <algorithm>
#include <limits>

#include "core/context.h"
#include "core/parallel.h"

namespace graphfuse {
namespace {

void check(const Entries& entries, const LayoutOptions& options, int threads) {
  require(entries.size >= 0 && entries.size <= std::numeric_limits<int32_t>::max(), "edge count");
  require(options.block_rows <= 1 << 16, "a block's columns must fit in 16 bits");
  require(entries.num_rows == entries.num_columns || !(options.cluster_rows || options.renumber),
          "only a square matrix can be reordered");
  parallel_ranges(entries.size, 1 << 16, threads, [&](int64_t begin, int64_t end) {
    uint32_t row = 0, column = 0;  // the largest; unsigned, so that a negative id is a large one
    for (int64_t edge = begin; edge < end; ++edge) {
      row = std::max<uint32_t>(row, entries.rows[edge]);
      column = std::max<uint32_t>(column, entries.columns[edge]);
    }
    require(int64_t{row} < entries.num_rows && int64_t{column} < entries.num_columns,
            "node id out of range");
  });
}

}  // namespace

std::unique_ptr<Layout> build_layout(const Entries& entries, const LayoutOptions& options,
                                     int threads) {
  check(entries, options, threads);
  auto layout = std::make_unique<Layout>();
  layout->num_rows = entries.num_rows;
  layout->num_columns = entries.num_columns;
  (options.block_rows > 0 ? lay_out_blocks : lay_out_rows)(entries, options, threads, *layout);
  return layout;
}

}  // namespace graphfuse
