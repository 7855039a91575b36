// The two ways in which a graph is laid out for gathering. In both, a row sums its neighbours in an
// order that only the entries and the layout's parameters decide.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "core/buffer.h"

namespace graphfuse {

// Neighbours summed in one run. It bounds float32 drift, and the work that one row gives a thread.
constexpr int32_t kPieceEdges = 512;
// So many pieces may be added in float32 with no drift to speak of.
constexpr int32_t kFewPieces = 32;
// How many slots ahead a gather may prefetch.
constexpr int32_t kMaxLookahead = 64;

// A sparse matrix with an entry (rows[e], columns[e]) for each edge e. A gather reads sources by
// column, and writes targets by row.
struct Entries {
  const int32_t* rows;
  const int32_t* columns;
  int64_t size;
  int32_t num_rows;
  int32_t num_columns;
};

// CSR, for sparse graphs. Row p holds node order[p].
//
// A hub's neighbours are cut into pieces, which follow as extra rows num_rows, num_rows + 1, ...
// and are summed first. The hub's own row then lists them as its neighbours, under the extra
// columns num_columns, num_columns + 1, ...
struct ByRow {
  struct Job {
    int32_t first, last;
    bool of_pieces;  // then the range is of `piece_order`, and otherwise of rows
  };

  Buffer<int32_t> order;       // [num_rows]
  Buffer<uint32_t> offsets;    // [num_rows + num_pieces + 1]
  Buffer<uint32_t> columns;    // [slots + kMaxLookahead]; node ids, or rows if renumbered
  std::vector<int32_t> tasks;  // row boundaries, at about equal work; a large hub has its own
  int32_t num_pieces = 0;
  std::vector<int32_t> piece_nodes;  // the hub that each piece belongs to
  struct Run {
    int32_t first, count;
  };
  std::vector<Run> large_hubs;  // the pieces of each hub that has more than kFewPieces
  // The rows of the pieces, such that those with the same sources are close.
  std::vector<uint32_t> piece_order;
  // If renumbered, the hubs are the last rows, and the second phase. The first has all other rows,
  // with each piece beside the rows that it reads, so that one trip to memory serves both.
  std::vector<Job> phases[2];
};

// Adds up each large hub's pieces in float64. The first then holds the sum, and the others zero.
template <class T>
void merge_large_hubs(const ByRow& by_row, T* pieces, int64_t stride) {
  std::vector<double> sums;
  for (const auto [first, count] : by_row.large_hubs) {
    sums.assign(stride, 0);
    T* const head = pieces + first * stride;
    for (T* piece = head; piece < head + count * stride; piece += stride) {
      for (int64_t i = 0; i < stride; ++i) sums[i] += std::exchange(piece[i], T{0});
    }
    std::copy(sums.begin(), sums.end(), head);
  }
}

// For dense graphs. A cell holds the edges from one block of sources, small enough to stay in
// cache, to one tile of rows. Empty cells take room too, so there should be more edges than cells.
struct ByBlock {
  struct Segment {
    uint16_t row;  // within the tile
    uint16_t length;
  };
  struct Cell {
    int64_t first_slot;
    std::vector<Segment> segments;  // sorted by length, so that loop exits are predictable
  };

  int32_t tile_rows, num_tiles, block_rows, num_blocks;
  std::vector<Cell> cells;    // [num_tiles, num_blocks]
  Buffer<uint16_t> columns;   // [slots], within the block
  std::vector<int64_t> work;  // [num_tiles + 1]: the cost of all earlier tiles

  // Where part `part` begins, when the tiles are split into `parts` of about equal work.
  int32_t first_tile(int64_t part, int64_t parts) const;
};

// A matrix that is ready for gathering, either by row or by block.
struct Layout {
  int32_t num_rows = 0, num_columns = 0;
  bool renumbered = false;  // by_row names its columns by row, not by node
  int64_t slots = 0;
  Buffer<int32_t> edge_ids;  // [slots] if asked for; -1 where a hub lists one of its pieces
  std::optional<ByRow> by_row;
  std::optional<ByBlock> by_block;
};

// Where the edges of one of `by_row`'s rows begin and end. A hub's pieces lie side by side.
inline std::pair<int64_t, int64_t> edge_slots(const Layout& layout, int64_t row) {
  const ByRow& by_row = *layout.by_row;
  const int64_t begin = by_row.offsets[row], end = by_row.offsets[row + 1];
  const int64_t piece = int64_t{by_row.columns[begin]} - layout.num_columns;
  if (begin == end || piece < 0) return {begin, end};
  const uint32_t* const pieces = &by_row.offsets[layout.num_rows + piece];
  return {pieces[0], pieces[end - begin]};
}

struct LayoutOptions {
  int32_t block_rows;    // above 0: by block, with this many sources in a block
  int32_t cluster_rows;  // above 0: visit the rows in clusters of about this size
  bool renumber;  // for packed panels: sort rows by degree, name columns by row, and plan phases
  bool edge_ids;
};

// Throws InvalidArgument on an id out of range, and if asked to cluster or renumber a matrix
// that is not square.
std::unique_ptr<Layout> build_layout(const Entries& entries, const LayoutOptions& options,
                                     int threads);
void lay_out_rows(const Entries& entries, const LayoutOptions& options, int threads, Layout& out);
void lay_out_blocks(const Entries& entries, const LayoutOptions& options, int threads, Layout& out);

}  // namespace graphfuse
