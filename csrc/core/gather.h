// Sums the rows of a panel over the neighbours that a Layout lists.
#pragma once

#include "core/panel.h"

namespace graphfuse::GRAPHFUSE_ISA {

// The hot loop: the sum of weights[slot] * panel[columns[slot]] over [begin, end).
template <int kVectors, int kLookahead, class T, class Id>
GRAPHFUSE_INLINE PanelRow<T, kVectors> gather(const T* panel, const Id* columns, const T* weights,
                                              int64_t begin, int64_t end) {
  static_assert(kLookahead <= kMaxLookahead);
  using Row = PanelRow<T, kVectors>;
  const auto sum = [&](const auto& add) GRAPHFUSE_INLINE_LAMBDA {
    const auto visit = [&](Row& into, int64_t slot) GRAPHFUSE_INLINE_LAMBDA {
      if constexpr (kLookahead > 0) {
        prefetch(panel + columns[slot + kLookahead] * Row::kStride, sizeof(Row));
      }
      add(into, panel + columns[slot] * Row::kStride, slot);
    };
    Row even{};
    int64_t slot = begin;
    if constexpr (kVectors <= 4) {  // too few sums to cover the latency of an add, so keep two sets
      Row odd{};
      for (; slot + 2 <= end; slot += 2) {
        visit(even, slot);
        visit(odd, slot + 1);
      }
      if (slot < end) visit(even, slot);
      even.add(odd);
    } else {
      for (; slot < end; ++slot) visit(even, slot);
    }
    return even;
  };
  if (weights)
    return sum([&](Row& into, const T* row, int64_t slot) { into.add(row, weights[slot]); });
  return sum([](Row& into, const T* row, int64_t) { into.add(row); });
}

// Each thread takes a run of tiles through one block of sources after another. It first calls
// start(first row, last row), and then add(a row of `sums`, the block of `panel`, the columns,
// first slot, last slot) for each segment. A row of either array has kStride elements.
template <int64_t kStride, class Source, class Sum, class Start, class Add>
void walk_blocks(const ByBlock& by_block, const Source* panel, Sum* sums, int64_t rows, int threads,
                 const Start& start, const Add& add) {
  // One run a thread, since each run reads the whole panel: four were a fifth slower on Zen 3.
  const int64_t runs = std::min(threads, by_block.num_tiles);
  parallel_for(runs, threads, [=, &by_block](int64_t run) {
    const int64_t first = by_block.first_tile(run, runs), last = by_block.first_tile(run + 1, runs);
    if (first == last) return;
    const int64_t tile_rows = by_block.tile_rows;
    start(first * tile_rows, std::min(last * tile_rows, rows));
    const uint16_t* const columns = by_block.columns.data();
    const Add local = add;  // so that stores cannot alias what it captured
    for (int64_t block = 0; block < by_block.num_blocks; ++block) {
      const Source* sources = panel + block * by_block.block_rows * kStride;
      for (int64_t tile = first; tile < last; ++tile) {
        const ByBlock::Cell& cell = by_block.cells[tile * by_block.num_blocks + block];
        Sum* const tile_sums = sums + tile * tile_rows * kStride;
        const ByBlock::Segment* segment = cell.segments.data();
        const ByBlock::Segment* const end = segment + cell.segments.size();
        for (int64_t slot = cell.first_slot; segment < end; slot += segment++->length) {
          if (end - segment > 8)
            prefetch(tile_sums + segment[8].row * kStride, kStride * sizeof(Sum));
          local(tile_sums + segment->row * kStride, sources, columns, slot, slot + segment->length);
        }
      }
    }
  });
}

// sums = A panel, with `rows` rows.
template <int kVectors, class T>
void gather_blocks(const ByBlock& by_block, const T* weights, const T* panel, T* sums, int64_t rows,
                   int threads) {
  constexpr int64_t kStride = PanelRow<T, kVectors>::kStride;
  walk_blocks<kStride>(
      by_block, panel, sums, rows, threads,
      [=](int64_t first, int64_t last) {
        std::fill(sums + first * kStride, sums + last * kStride, T{0});
      },
      [=](T* sum, const T* sources, const uint16_t* columns, int64_t begin, int64_t end)
          GRAPHFUSE_INLINE_LAMBDA {
            auto row = gather<kVectors, 0>(sources, columns, weights, begin, end);
            row.add(sum);
            row.write(sum);
          });
}

}  // namespace graphfuse::GRAPHFUSE_ISA
