// Sums the rows of a panel over the neighbours that a Layout lists.
#pragma once

#include "core/panel.h"

namespace graphfuse::GRAPHFUSE_ISA {

// The hot loop: for kRows rows of `length` slots each, from `first_slot` on, the sums of
// weights[slot] * panel[columns[slot]]. No sum's bits depend on kRows.
template <int kVectors, int kLookahead, int kRows, class Source, class Id, class T>
GRAPHFUSE_INLINE std::array<PanelRow<T, kVectors>, kRows> gather(
    const Source* panel, const Id* columns, const T* weights, int64_t first_slot, int64_t length) {
  static_assert(kLookahead <= kMaxLookahead);
  using Row = PanelRow<T, kVectors>;
  using Rows = std::array<Row, kRows>;
  constexpr int64_t kStride = Row::template kStrideOf<Source>;
  const auto sum = [&](const auto& add) GRAPHFUSE_INLINE_LAMBDA {
    const auto visit = [&](Rows& into, int64_t slot) GRAPHFUSE_INLINE_LAMBDA {
      GRAPHFUSE_UNROLL
      for (int i = 0; i < kRows; ++i, slot += length) {
        if constexpr (kLookahead > 0) {
          prefetch(panel + columns[slot + kLookahead] * kStride, kStride * sizeof(Source));
        }
        add(into[i], panel + columns[slot] * kStride, slot);
      }
    };
    Rows even{};
    int64_t slot = first_slot;
    const int64_t end = first_slot + length;
    if constexpr (kVectors <= 4) {  // too few sums to cover the latency of an add, so keep two sets
      Rows odd{};
      for (; slot + 2 <= end; slot += 2) {
        visit(even, slot);
        visit(odd, slot + 1);
      }
      if (slot < end) visit(even, slot);
      GRAPHFUSE_UNROLL
      for (int i = 0; i < kRows; ++i) even[i].add(odd[i]);
    } else {
      for (; slot < end; ++slot) visit(even, slot);
    }
    return even;
  };
  if (weights)
    return sum([&](Row& into, const Source* row, int64_t slot) { into.add(row, weights[slot]); });
  return sum([](Row& into, const Source* row, int64_t) { into.add(row); });
}

// Each thread takes a run of tiles through one block of sources after another. It first calls
// start(first row, last row), and then add(a row of `sums`, the block of `panel`, the columns,
// first slot, last slot) for each segment. A stride is the length of a row of that array.
template <int64_t kStride, int64_t kPanelStride = kStride, class Source, class Sum, class Start,
          class Add>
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
      const Source* sources = panel + block * by_block.block_rows * kPanelStride;
      for (int64_t tile = first; tile < last; ++tile) {
        const ByBlock::Cell& cell = by_block.cells[tile * by_block.num_blocks + block];
        Sum* const tile_sums = sums + tile * tile_rows * kStride;
        const ByBlock::Segment* segment = cell.segments.data();
        const ByBlock::Segment* const end = segment + cell.segments.size();
        for (int64_t slot = cell.first_slot; segment < end; slot += segment++->length) {
          if (end - segment > 8) {
            prefetch<kL1>(tile_sums + segment[8].row * kStride, kStride * sizeof(Sum));
          }
          local(tile_sums + segment->row * kStride, sources, columns, slot, slot + segment->length);
        }
      }
    }
  });
}

// sums = A panel, with `rows` rows.
template <int kVectors, class Source, class T>
void gather_blocks(const ByBlock& by_block, const T* weights, const Source* panel, T* sums,
                   int64_t rows, int threads) {
  constexpr int64_t kStride = PanelRow<T, kVectors>::kStride;
  walk_blocks<kStride, PanelRow<T, kVectors>::template kStrideOf<Source>>(
      by_block, panel, sums, rows, threads,
      [=](int64_t first, int64_t last) {
        std::fill(sums + first * kStride, sums + last * kStride, T{0});
      },
      [=](T* sum, const Source* sources, const uint16_t* columns, int64_t begin, int64_t end)
          GRAPHFUSE_INLINE_LAMBDA {
            auto row = gather<kVectors, 0, 1>(sources, columns, weights, begin, end - begin)[0];
            row.add(sum);
            row.write(sum);
          });
}

}  // namespace graphfuse::GRAPHFUSE_ISA
