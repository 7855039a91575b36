// Cuts either kind of Layout into batches of edges.
//
// An edge's weight takes some thirty scalar operations. Done for one row at a time they would fill
// few lanes and wait for each other, so each step runs over a whole batch, from arrays in L1.
#pragma once

#include "core/vec.h"

namespace graphfuse::GRAPHFUSE_ISA {

constexpr int kBatchEdges = 256;
// How many edges ahead a loop asks for the rows that it will gather.
constexpr int kAhead = 32;
static_assert(kAhead <= kMaxLookahead);

// A value for each edge of a batch. Past the last there is room for whole vectors, and to look
// ahead.
template <class T>
struct alignas(kCacheLine) PerEdge {
  T values[kBatchEdges + kAhead] = {};

  GRAPHFUSE_INLINE operator T*() { return values; }
  GRAPHFUSE_INLINE operator const T*() const { return values; }
};

// The edges [begin, end) of a batch, which belong to one row of the sweep.
struct Segment {
  int32_t row, begin, end;
};

struct Batch {
  int size = 0, num_segments = 0;
  int64_t tile;
  bool is_cached;           // whether the columns come from a block that stays in cache
  const int32_t* edge_ids;  // if the layout has them
  PerEdge<int32_t> columns;
  Segment segments[kBatchEdges];

  const Segment* begin() const { return segments; }
  const Segment* end() const { return segments + num_segments; }
};

// Rows of the layout whose running sums a thread holds at one time. They are counted from 0.
struct Sweep {
  const int32_t* order;
  int64_t first, size;

  GRAPHFUSE_INLINE int64_t node(int64_t row) const {
    return order ? order[first + row] : first + row;
  }
};

// Some of a large hub's edges, which any thread may take. Its task adds the spans up in order.
struct Span {
  int64_t task, begin, end;
};

inline std::vector<Span> spans_of(const Layout& layout) {
  // Each span keeps a worker until the end, and a longer one would drift.
  constexpr int64_t kLeastEdges = 1 << 13, kMostEdges = 1 << 15, kPerHub = 64;
  const ByRow& by_row = *layout.by_row;
  std::vector<Span> spans;
  for (size_t task = 0; !by_row.large_hubs.empty() && task + 1 < by_row.tasks.size(); ++task) {
    const auto [first, end] = edge_slots(layout, by_row.tasks[task]);
    if (end - first <= kFewPieces * kPieceEdges) continue;
    const int64_t length = std::clamp((end - first) / kPerHub, kLeastEdges, kMostEdges);
    for (int64_t begin = first; begin < end; begin += length) {
      spans.push_back({static_cast<int64_t>(task), begin, std::min(begin + length, end)});
    }
  }
  return spans;
}

// Tiles split the edges in a way that does not depend on the thread count, and no batch is in two.
inline int64_t count_tiles(const Layout& layout) {
  if (layout.by_block) return layout.by_block->num_tiles;
  return layout.by_row->tasks.size() - 1 + spans_of(layout).size();
}

// Collects rows' edges into batches. It cuts a row only at fixed distances from its start, so that
// no sum depends on which rows share a batch.
template <class Worker>
class Batcher {
 public:
  Batcher(const Layout& layout, Worker& worker) : layout_(layout), worker_(worker) {
    batch_.is_cached = layout.by_block.has_value();
  }

  // What follows is in this tile, and its columns count from `first_column`.
  void enter(int64_t tile, int32_t first_column) {
    batch_.tile = tile;
    first_column_ = first_column;
  }

  GRAPHFUSE_INLINE void add(int32_t row, int64_t slot, int64_t end) {
    while (slot < end) {
      const int length = std::min<int64_t>(end - slot, kBatchEdges);
      if (batch_.size + length > kBatchEdges || slot != first_slot_ + batch_.size) {
        flush();
        first_slot_ = slot;
      }
      batch_.segments[batch_.num_segments++] = {row, batch_.size, batch_.size + length};
      batch_.size += length;
      slot += length;
    }
  }

  __attribute__((noinline)) void flush() {
    if (batch_.size == 0) return;
    if (layout_.by_block) {
      copy_columns(&layout_.by_block->columns[first_slot_], batch_.size);
    } else {
      copy_columns(&layout_.by_row->columns[first_slot_], batch_.size + kAhead);
    }
    batch_.edge_ids = layout_.edge_ids.data() ? &layout_.edge_ids[first_slot_] : nullptr;
    worker_.add(batch_);
    batch_.size = batch_.num_segments = 0;
  }

 private:
  template <class Id>
  GRAPHFUSE_INLINE void copy_columns(const Id* __restrict from, int count) {
    int32_t* __restrict to = batch_.columns;
    // Past the batch's end, a hub may name its pieces as columns.
    const uint32_t first = first_column_, last = layout_.num_columns - 1;
    for (int i = 0; i < count; ++i) to[i] = std::min<uint32_t>(first + from[i], last);
  }

  const Layout& layout_;
  Worker& worker_;
  Batch batch_;
  int64_t first_slot_ = 0;
  int32_t first_column_ = 0;
};

// A sweep is one of the layout's tasks. A hub's pieces lie side by side, and are taken in turn.
template <class Worker, class Shared>
void walk_rows(const Layout& layout, int threads, const Shared& shared) {
  const ByRow& by_row = *layout.by_row;
  const int64_t tasks = by_row.tasks.size() - 1;
  const auto sweep_of = [&](int64_t task) {
    const int64_t first = by_row.tasks[task];
    return Sweep{by_row.order.data(), first, by_row.tasks[task + 1] - first};
  };

  const std::vector<Span> spans = spans_of(layout);
  std::vector<std::unique_ptr<Worker>> parts(spans.size());
  parallel_for(spans.size(), threads, [&](int64_t index) {
    Worker& worker = *(parts[index] = std::make_unique<Worker>(shared, 1));
    Batcher<Worker> batcher(layout, worker);
    worker.start(sweep_of(spans[index].task));
    batcher.enter(tasks + index, 0);
    batcher.add(0, spans[index].begin, spans[index].end);
    batcher.flush();
  });

  const int64_t tasks_per_worker = std::max<int64_t>(ceil_div(tasks, 16 * threads), 8);
  parallel_ranges(tasks, tasks_per_worker, threads, [&](int64_t task, int64_t end_task) {
    Worker worker(shared, std::min(kTaskRows, layout.num_rows));
    Batcher<Worker> batcher(layout, worker);
    const auto is_earlier = [&](const Span& span) { return span.task < task; };
    size_t span = std::partition_point(spans.begin(), spans.end(), is_earlier) - spans.begin();
    for (; task < end_task; ++task) {
      stop_if_asked();
      const Sweep sweep = sweep_of(task);
      worker.start(sweep);
      batcher.enter(task, 0);
      const size_t first_span = span;
      while (span < spans.size() && spans[span].task == task) worker.absorb(*parts[span++], 0);
      for (int32_t row = 0; span == first_span && row < sweep.size; ++row) {
        const auto [begin, end] = edge_slots(layout, sweep.first + row);
        batcher.add(row, begin, end);
      }
      batcher.flush();
      worker.finish(sweep, task, 0, sweep.size);
    }
  });
}

// A sweep is a few tiles, which take one block of sources after another.
template <class Worker, class Shared>
void walk_blocks(const Layout& layout, int threads, const Shared& shared) {
  constexpr int64_t kSweepRows = 8192;  // their sums and a whole panel share the last cache
  const ByBlock& by_block = *layout.by_block;
  const int64_t sweeps = ceil_div(layout.num_rows, kSweepRows * threads) * threads;
  parallel_for(sweeps, threads, [&](int64_t index) {
    const int64_t first = by_block.first_tile(index, sweeps), height = by_block.tile_rows;
    const int64_t last = by_block.first_tile(index + 1, sweeps);
    if (first == last) return;
    const int64_t end_row = std::min<int64_t>(last * height, layout.num_rows);
    const Sweep sweep{nullptr, first * height, end_row - first * height};
    Worker worker(shared, sweep.size);
    Batcher<Worker> batcher(layout, worker);
    worker.start(sweep);
    // A float32 sum of many thousand batches drifts, so a second worker takes it now and then.
    constexpr int64_t kBlocksInOneSum = 64;
    std::unique_ptr<Worker> aside;
    for (int64_t block = 0; block < by_block.num_blocks; ++block) {
      if (block > 0 && block % kBlocksInOneSum == 0) {
        if (!aside) (aside = std::make_unique<Worker>(shared, sweep.size))->start(sweep);
        for (int64_t row = 0; row < sweep.size; ++row) aside->absorb(worker, row);
      }
      for (int64_t tile = first; tile < last; ++tile) {
        stop_if_asked();
        const ByBlock::Cell& cell = by_block.cells[tile * by_block.num_blocks + block];
        batcher.enter(tile, block * by_block.block_rows);
        int64_t slot = cell.first_slot;
        for (const auto [row, length] : cell.segments) {
          batcher.add((tile - first) * height + row, slot, slot + length);
          slot += length;
        }
        batcher.flush();
      }
    }
    for (int64_t row = 0; aside && row < sweep.size; ++row) worker.absorb(*aside, row);
    for (int64_t tile = first, row = 0; tile < last; ++tile, row += height) {
      worker.finish(sweep, tile, row, std::min(row + height, sweep.size));
    }
  });
}

// Shows every edge to a Worker(shared, the most rows in a sweep), which has
//   start(sweep), then
//   add(batch) for each batch,
//   absorb(another worker, row), which moves that worker's sums of a row into its own, and
//   finish(sweep, tile, first row, last row) for each tile.
template <class Worker, class Shared>
void walk(const Layout& layout, int threads, const Shared& shared) {
  (layout.by_block ? walk_blocks<Worker, Shared> : walk_rows<Worker, Shared>)(layout, threads,
                                                                              shared);
}

}  // namespace graphfuse::GRAPHFUSE_ISA
