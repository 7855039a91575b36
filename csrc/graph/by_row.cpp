#include <algorithm>
#include <numeric>
#include <utility>

#include "core/parallel.h"
#include "graph/clustering.h"
#include "graph/counting_sort.h"
#include "graph/layout.h"

namespace graphfuse {
namespace {

constexpr uint32_t kTaskSlots = 4096;
constexpr int32_t kSortWindow = 256;  // rows; wider windows would undo the clustering

uint32_t piece_count(uint32_t degree) {
  return degree <= kPieceEdges ? 0 : ceil_div(degree, kPieceEdges);
}

// Runs of equal degree make the exit of the gather loop predictable.
void sort_windows_by_degree(const Csr& graph, int32_t count, int threads, int32_t* order) {
  parallel_ranges(count, kSortWindow, threads, [&](int64_t begin, int64_t end) {
    std::stable_sort(order + begin, order + end,
                     [&](int32_t a, int32_t b) { return graph.degree(a) < graph.degree(b); });
  });
}

// Fills in the offsets of rows and pieces, and the tasks. Returns each hub's first piece, by row.
std::vector<uint32_t> measure(const Csr& graph, ByRow& by_row) {
  const int32_t num_rows = graph.num_nodes();
  std::vector<uint32_t> first_piece(num_rows);
  for (int32_t row = 0; row < num_rows; ++row) {
    first_piece[row] = by_row.num_pieces;
    const int32_t count = piece_count(graph.degree(by_row.order[row]));
    if (count > kFewPieces) by_row.large_hubs.push_back({by_row.num_pieces, count});
    by_row.num_pieces += count;
    by_row.piece_nodes.resize(by_row.num_pieces, by_row.order[row]);
  }
  by_row.offsets = Buffer<uint32_t>(int64_t{num_rows} + by_row.num_pieces + 1);
  uint32_t* const offsets = by_row.offsets.data();
  offsets[0] = 0;
  by_row.tasks = {0};
  const auto is_large = [&](int32_t row) {
    return piece_count(graph.degree(by_row.order[row])) > kFewPieces;
  };
  for (int32_t row = 0; row < num_rows; ++row) {
    const uint32_t degree = graph.degree(by_row.order[row]), pieces = piece_count(degree);
    offsets[row + 1] = offsets[row] + (pieces ? pieces : degree);
    const int32_t first = by_row.tasks.back();
    if (row + 1 == num_rows || row + 1 - first == kTaskRows ||
        offsets[row + 1] - offsets[first] >= kTaskSlots || is_large(row) || is_large(row + 1)) {
      by_row.tasks.push_back(row + 1);
    }
  }
  for (int32_t row = 0; row < num_rows; ++row) {
    uint32_t left = graph.degree(by_row.order[row]);
    if (piece_count(left) == 0) continue;
    for (uint32_t piece = num_rows + first_piece[row]; left > 0; ++piece) {
      const uint32_t length = std::min<uint32_t>(left, kPieceEdges);
      offsets[piece + 1] = offsets[piece] + length;
      left -= length;
    }
  }
  return first_piece;
}

// Hubs tend to share neighbours. Sorting the pieces by their first source turns that into reuse.
void order_pieces(int32_t num_rows, ByRow& by_row) {
  by_row.piece_order.resize(by_row.num_pieces);
  std::iota(by_row.piece_order.begin(), by_row.piece_order.end(), num_rows);
  const auto first_source = [&](uint32_t row) { return by_row.columns[by_row.offsets[row]]; };
  std::stable_sort(by_row.piece_order.begin(), by_row.piece_order.end(),
                   [&](uint32_t a, uint32_t b) { return first_source(a) < first_source(b); });
}

void plan_phases(int32_t first_hub, ByRow& by_row) {
  constexpr int32_t kJobPieces = kTaskSlots / kPieceEdges;
  auto& [rows_and_pieces, hubs] = by_row.phases;
  int32_t piece = 0;
  for (size_t task = 0; task + 1 < by_row.tasks.size(); ++task) {
    const int32_t first = by_row.tasks[task], last = by_row.tasks[task + 1];
    while (piece < by_row.num_pieces && by_row.columns[by_row.offsets[by_row.piece_order[piece]]] <
                                            static_cast<uint32_t>(last)) {
      rows_and_pieces.push_back({piece, std::min(piece + kJobPieces, by_row.num_pieces), true});
      piece += kJobPieces;
    }
    if (first < first_hub) rows_and_pieces.push_back({first, std::min(last, first_hub), false});
    if (last > first_hub) hubs.push_back({std::max(first, first_hub), last, false});
  }
}

// Sorts the slots [first, first + count) by source, so that each piece covers a narrow range.
// The sources are nodes, not rows: a hub's sum must not depend on the order of the rows.
void sort_slots(uint32_t first, uint32_t count, uint32_t* columns, int32_t* edge_ids) {
  std::vector<std::pair<uint32_t, int32_t>> slots(count);
  for (uint32_t i = 0; i < count; ++i)
    slots[i] = {columns[first + i], edge_ids ? edge_ids[first + i] : 0};
  std::sort(slots.begin(), slots.end());
  for (uint32_t i = 0; i < count; ++i) {
    columns[first + i] = slots[i].first;
    if (edge_ids) edge_ids[first + i] = slots[i].second;
  }
}

}  // namespace

void lay_out_rows(const Entries& entries, const LayoutOptions& options, int threads, Layout& out) {
  const int32_t num_rows = entries.num_rows;
  Csr graph{{}, Buffer<uint32_t>(entries.size)};
  const Buffer<int32_t> edge_ids(options.edge_ids ? entries.size : 0);
  graph.offsets = counting_sort(
      entries.size, num_rows, threads, [&](int64_t edge) { return entries.rows[edge]; },
      [&](int64_t edge, uint32_t slot) {
        graph.columns[slot] = entries.columns[edge];
        if (options.edge_ids) edge_ids[slot] = edge;
      });

  ByRow& by_row = out.by_row.emplace();
  by_row.order = Buffer<int32_t>(num_rows);
  int32_t* const order = by_row.order.data();
  std::iota(order, order + num_rows, 0);
  if (options.cluster_rows > 0) order_by_cluster(graph, options.cluster_rows, order);
  std::vector<uint32_t> row_of(options.renumber ? num_rows : 0);
  out.renumbered = options.renumber;
  int32_t first_hub = num_rows;
  if (options.renumber) {
    const auto is_whole = [&](int32_t node) { return piece_count(graph.degree(node)) == 0; };
    first_hub = std::stable_partition(order, order + num_rows, is_whole) - order;
    sort_windows_by_degree(graph, first_hub, threads, order);
    for (int32_t row = 0; row < num_rows; ++row) row_of[order[row]] = row;
  }

  const std::vector<uint32_t> first_piece = measure(graph, by_row);
  out.slots = by_row.offsets[int64_t{num_rows} + by_row.num_pieces];
  out.edge_ids = Buffer<int32_t>(options.edge_ids ? out.slots : 0);
  by_row.columns = Buffer<uint32_t>(out.slots + kMaxLookahead);
  std::fill_n(&by_row.columns[out.slots], kMaxLookahead, 0);
  parallel_ranges(num_rows, 4096, threads, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const uint32_t from = graph.offsets[order[row]], degree = graph.degree(order[row]);
      uint32_t to = by_row.offsets[row];
      if (const uint32_t pieces = piece_count(degree)) {
        std::iota(&by_row.columns[to], &by_row.columns[to + pieces],
                  entries.num_columns + first_piece[row]);
        if (options.edge_ids) std::fill_n(&out.edge_ids[to], pieces, -1);
        to = by_row.offsets[num_rows + first_piece[row]];
      }
      if (options.renumber && piece_count(degree)) {
        sort_slots(from, degree, graph.columns.data(), edge_ids.data());
      }
      for (uint32_t i = 0; i < degree; ++i) {
        const uint32_t node = graph.columns[from + i];
        by_row.columns[to + i] = options.renumber ? row_of[node] : node;
        if (options.edge_ids) out.edge_ids[to + i] = edge_ids[from + i];
      }
    }
  });
  order_pieces(num_rows, by_row);
  if (options.renumber) plan_phases(first_hub, by_row);
}

}  // namespace graphfuse
