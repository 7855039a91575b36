#include "graph/layout.h"

#include <algorithm>
#include <limits>
#include <stdexcept>

#include "support/parallel.h"

namespace graphfuse {
namespace {

void check(const EdgeList& edges, const LayoutOptions& options, int threads) {
  if (edges.num_nodes < 0 || edges.size < 0 || edges.size > std::numeric_limits<int32_t>::max() ||
      options.block_rows > 1 << 16) {
    throw std::invalid_argument("size out of range");
  }
  parallel_ranges(edges.size, 1 << 16, threads, [&](int64_t begin, int64_t end) {
    uint32_t largest = 0;  // unsigned, so that a negative id is a large one
    for (int64_t edge = begin; edge < end; ++edge) {
      largest = std::max(largest, std::max<uint32_t>(edges.rows[edge], edges.columns[edge]));
    }
    if (largest >= static_cast<uint32_t>(edges.num_nodes)) {
      throw std::invalid_argument("node id out of range");
    }
  });
}

}  // namespace

std::unique_ptr<Layout> build_layout(const EdgeList& edges, const LayoutOptions& options,
                                     int threads) {
  check(edges, options, threads);
  auto layout = std::make_unique<Layout>();
  (options.block_rows > 0 ? lay_out_blocks : lay_out_rows)(edges, options, threads, *layout);
  return layout;
}

}  // namespace graphfuse
