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

// Tiles split the rows in a way that does not depend on the thread count, and no batch spans two.
inline int64_t count_tiles(const Layout& layout) {
  return layout.by_block ? layout.by_block->num_tiles : layout.by_row->tasks.size() - 1;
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

// A float32 sum of many thousand batches drifts. So the sums of a very long row are moved aside at
// fixed distances, into a second worker, and that worker's are added back at the end.
template <class Worker, class Shared>
class SetAside {
 public:
  static constexpr int64_t kEdges = 1 << 15, kBlocks = 64;  // the distances in the two layouts

  SetAside(const Shared& shared, const Sweep& sweep) : shared_(shared), sweep_(sweep) {}

  void take(const Worker& worker, int64_t begin, int64_t end) {
    if (!aside_) (aside_ = std::make_unique<Worker>(shared_, sweep_.size))->start(sweep_);
    for (int64_t row = begin; row < end; ++row) aside_->absorb(worker, row);
  }

  void give_back(const Worker& worker) const {
    for (int64_t row = 0; aside_ && row < sweep_.size; ++row) worker.absorb(*aside_, row);
  }

 private:
  const Shared& shared_;
  const Sweep sweep_;
  std::unique_ptr<Worker> aside_;
};

// A sweep is one of the layout's tasks. A hub's pieces lie side by side, and are taken in turn.
template <class Worker, class Shared>
void walk_rows(const Layout& layout, int threads, const Shared& shared) {
  const ByRow& by_row = *layout.by_row;
  const int64_t tasks = count_tiles(layout), tasks_per_worker = ceil_div(tasks, 16 * threads);
  parallel_ranges(tasks, std::max<int64_t>(tasks_per_worker, 8), threads,
                  [&](int64_t task, int64_t end_task) {
                    Worker worker(shared, std::min(kTaskRows, layout.num_rows));
                    Batcher<Worker> batcher(layout, worker);
                    for (; task < end_task; ++task) {
                      stop_if_asked();
                      const int64_t first = by_row.tasks[task];
                      const Sweep sweep{by_row.order.data(), first, by_row.tasks[task + 1] - first};
                      worker.start(sweep);
                      batcher.enter(task, 0);
                      SetAside<Worker, Shared> aside(shared, sweep);
                      for (int32_t row = 0; row < sweep.size; ++row) {
                        auto [begin, end] = edge_slots(layout, first + row);
                        for (; end - begin > aside.kEdges; begin += aside.kEdges) {
                          batcher.add(row, begin, begin + aside.kEdges);
                          batcher.flush();
                          aside.take(worker, row, row + 1);
                        }
                        batcher.add(row, begin, end);
                      }
                      batcher.flush();
                      aside.give_back(worker);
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
    SetAside<Worker, Shared> aside(shared, sweep);
    for (int64_t block = 0; block < by_block.num_blocks; ++block) {
      if (block > 0 && block % aside.kBlocks == 0) aside.take(worker, 0, sweep.size);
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
    aside.give_back(worker);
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
