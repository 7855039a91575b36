#include "graph/api.h"

#include <algorithm>
#include <limits>

#include "core/packed.h"
#include "core/parallel.h"
#include "graph/layout.h"

namespace graphfuse {
namespace {

int32_t as_count(int64_t value) {
  require(value >= 0 && value <= std::numeric_limits<int32_t>::max(), "size out of range");
  return value;
}

// From [edges, heads] to [heads, slots].
template <class T>
void arrange_weights(const Layout& layout, const T* weights, int64_t heads, T* out, int threads) {
  parallel_ranges(layout.slots, kEdgesPerTask, threads, [&](int64_t begin, int64_t end) {
    for (int64_t slot = begin; slot < end; ++slot) {
      const int64_t edge = layout.edge_ids[slot];
      for (int64_t head = 0; head < heads; ++head) {
        out[head * layout.slots + slot] = edge < 0 ? 1 : weights[edge * heads + head];
      }
    }
  });
}

template <class T>
void degrees(int64_t rows, const int32_t* targets, int64_t size, const T* weights, double* out) {
  std::fill_n(out, rows, 0.0);
  parallel_ranges(size, kEdgesPerTask, 1,
                  [=](int64_t begin, int64_t end) {  // in order, yet stoppable
                    for (int64_t edge = begin; edge < end; ++edge)
                      out[targets[edge]] += weights ? weights[edge] : 1;
                  });
}

}  // namespace

Status gf_copy_edges(const Strided* index, int64_t size, int64_t threads, int32_t* out,
                     EdgeCounts* counts) {
  return guarded([&] { *counts = copy_edges(*index, as_count(size), as_count(threads), out); });
}

Status gf_find_loops(const int32_t* edges, int64_t size, int64_t* out) {
  return guarded([&] { find_loops(edges, size, out); });
}

Status gf_are_equal(const Strided* a, const Strided* b, int64_t rows, int64_t columns,
                    int64_t threads, bool* out) {
  return guarded([&] { *out = are_equal(*a, *b, rows, columns, as_count(threads)); });
}

Status gf_build_layout(const int32_t* rows, const int32_t* columns, int64_t size, int64_t num_rows,
                       int64_t num_columns, int64_t block_rows, int64_t cluster_rows,
                       int64_t renumber, int64_t edge_ids, int64_t threads, Layout** out) {
  return guarded([&] {
    const Entries entries{rows, columns, size, as_count(num_rows), as_count(num_columns)};
    const LayoutOptions options{as_count(block_rows), as_count(cluster_rows), renumber != 0,
                                edge_ids != 0};
    *out = build_layout(entries, options, std::max(as_count(threads), 1)).release();
  });
}

int64_t gf_layout_slots(const Layout* layout) { return layout->slots; }

Status gf_free_layout(Layout* layout) {
  return guarded([&] { delete layout; });
}

Status gf_arrange_weights(int64_t rows, int64_t width, int64_t mode, const Layout* layout,
                          void* weights, void* out) {
  return typed(rows, width, mode, [&](const Context& context, auto as) {
    require(layout->slots == 0 || layout->edge_ids.data(), "the layout has no edge ids");
    arrange_weights(*layout, as(weights), context.width, as(out), context.threads);
  });
}

Status gf_degrees(int64_t rows, int64_t width, int64_t mode, const int32_t* targets, int64_t size,
                  void* weights, double* out) {
  return typed(rows, width, mode, [&](const Context& context, auto as) {
    degrees(context.rows, targets, size, as(weights), out);
  });
}

Status gf_inverse_counts(int64_t rows, int64_t width, int64_t mode, const int32_t* edges,
                         int64_t size, void* out) {
  return typed(rows, width, mode, [&](const Context&, auto as) {
    const Scratch<double> counts(rows);
    degrees<float>(rows, edges + size, size, nullptr, counts.data());
    for (int64_t row = 0; row < rows; ++row) as(out)[row] = 1 / std::max(counts[row], 1.0);
  });
}

GRAPHFUSE_PACKED(gf_inverse_counts)
GRAPHFUSE_PACKED(gf_arrange_weights)
GRAPHFUSE_PACKED(gf_degrees)

}  // namespace graphfuse
