#include <algorithm>

#include "core/parallel.h"
#include "graph/counting_sort.h"
#include "graph/layout.h"

namespace graphfuse {
namespace {

constexpr int64_t kSegmentCost = 4;  // in edges: loading and storing the sum, and leaving the loop

struct LocalEdge {
  uint16_t row, column;
};

// At least 32 tiles for threads to share, and otherwise as tall as sorting by length repays.
int32_t tile_shift(int32_t num_rows) {
  int32_t shift = 6;
  while (shift < 11 && (num_rows >> shift) >= 64) ++shift;
  return shift;
}

// Groups one cell's edges into segments, and calls place(edge, slot) with both counted in the cell.
template <class Place>
std::vector<ByBlock::Segment> make_segments(const LocalEdge* edges, uint32_t size,
                                            int32_t tile_rows, const Place& place) {
  if (size == 0) return {};
  std::vector<uint32_t> cursors(tile_rows);
  for (uint32_t edge = 0; edge < size; ++edge) ++cursors[edges[edge].row];
  std::vector<uint16_t> rows(tile_rows);
  const auto starts = counting_sort(
      tile_rows, kPieceEdges + 1, 1,
      [&](int64_t row) { return std::min<uint32_t>(cursors[row], kPieceEdges); },
      [&](int64_t row, uint32_t slot) { rows[slot] = row; });

  std::vector<ByBlock::Segment> segments;
  segments.reserve(tile_rows - starts[1]);
  uint32_t slot = 0;
  for (int32_t rank = starts[1]; rank < tile_rows; ++rank) {
    uint32_t left = cursors[rows[rank]];
    cursors[rows[rank]] = slot;
    for (slot += left; left > 0; left -= segments.back().length) {
      segments.push_back(
          {rows[rank], static_cast<uint16_t>(std::min<uint32_t>(left, kPieceEdges))});
    }
  }
  for (uint32_t edge = 0; edge < size; ++edge) place(edge, cursors[edges[edge].row]++);
  return segments;
}

}  // namespace

void lay_out_blocks(const Entries& entries, const LayoutOptions& options, int threads,
                    Layout& out) {
  ByBlock& by_block = out.by_block.emplace();
  const int32_t shift = tile_shift(entries.num_rows);
  const uint32_t block_rows = options.block_rows;
  by_block.tile_rows = 1 << shift;
  by_block.num_tiles = ceil_div(entries.num_rows, by_block.tile_rows);
  by_block.block_rows = block_rows;
  by_block.num_blocks = ceil_div(entries.num_columns, block_rows);
  by_block.cells.resize(int64_t{by_block.num_tiles} * by_block.num_blocks);

  const Buffer<LocalEdge> by_cell(entries.size);
  const Buffer<int32_t> edge_ids(options.edge_ids ? entries.size : 0);
  const auto starts = counting_sort(
      entries.size, by_block.cells.size(), threads,
      [&](int64_t edge) {
        return int64_t{entries.rows[edge] >> shift} * by_block.num_blocks +
               entries.columns[edge] / block_rows;
      },
      [&](int64_t edge, uint32_t slot) {
        by_cell[slot] = {static_cast<uint16_t>(entries.rows[edge] & (by_block.tile_rows - 1)),
                         static_cast<uint16_t>(entries.columns[edge] % block_rows)};
        if (options.edge_ids) edge_ids[slot] = edge;
      });

  out.slots = entries.size;
  out.edge_ids = Buffer<int32_t>(options.edge_ids ? out.slots : 0);
  by_block.columns = Buffer<uint16_t>(out.slots);
  parallel_for(by_block.cells.size(), threads, [&](int64_t cell) {
    const uint32_t first = starts[cell];
    const auto place = [&](uint32_t edge, uint32_t slot) {
      by_block.columns[first + slot] = by_cell[first + edge].column;
      if (options.edge_ids) out.edge_ids[first + slot] = edge_ids[first + edge];
    };
    by_block.cells[cell] = {first, make_segments(by_cell.data() + first, starts[cell + 1] - first,
                                                 by_block.tile_rows, place)};
  });

  by_block.work.assign(by_block.num_tiles + 1, 0);
  for (int64_t tile = 0, cell = 0; tile < by_block.num_tiles; ++tile) {
    int64_t work = by_block.work[tile] + by_block.tile_rows;
    for (int32_t block = 0; block < by_block.num_blocks; ++block, ++cell) {
      work += starts[cell + 1] - starts[cell] + kSegmentCost * by_block.cells[cell].segments.size();
    }
    by_block.work[tile + 1] = work;
  }
}

int32_t ByBlock::first_tile(int64_t part, int64_t parts) const {
  return std::lower_bound(work.begin(), work.end(), work.back() * part / parts) - work.begin();
}

}  // namespace graphfuse
