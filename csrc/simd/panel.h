// A panel is a few columns of a matrix, packed as contiguous, aligned rows in the compute type.
// Far more of its rows fit in a cache than of the whole matrix.
#pragma once

#include "simd/rows.h"

namespace graphfuse::GRAPHFUSE_ISA {

// How the columns of a matrix are shared out between panels.
template <class T>
class PanelSplit {
 public:
  struct Panel {
    int64_t first_column, columns;
    int vectors;
  };

  PanelSplit(int64_t width, int64_t panel_bytes) : width_(width) {
    const int64_t vectors = ceil_div(width, kLanes<T>);
    vectors_ = std::clamp<int64_t>(panel_bytes / kVectorBytes, 1, kMaxVectors);
    // A slightly wider panel beats a second trip through the graph for a sliver.
    if (vectors <= std::min(kMaxVectors, vectors_ * 3 / 2)) vectors_ = vectors;
  }

  int64_t stride() const { return vectors_ * kLanes<T>; }
  int64_t count() const { return ceil_div(width_, stride()); }
  Panel operator[](int64_t index) const {
    const int64_t first = index * stride(), columns = std::min(stride(), width_ - first);
    return {first, columns, static_cast<int>(ceil_div(columns, kLanes<T>))};
  }

 private:
  int64_t width_;
  int vectors_;
};

// One row of a panel, in registers.
template <class T, int kVectors>
struct PanelRow {
  static constexpr int64_t kStride = kVectors * kLanes<T>;
  Vec<T> v[kVectors];

  GRAPHFUSE_INLINE void add(const T* row) {
    GRAPHFUSE_UNROLL
    for (int i = 0; i < kVectors; ++i) v[i] += load(row + i * kLanes<T>);
  }
  GRAPHFUSE_INLINE void add(const T* row, T factor) {
    GRAPHFUSE_UNROLL
    for (int i = 0; i < kVectors; ++i)
      v[i] = mul_add(load(row + i * kLanes<T>), splat(factor), v[i]);
  }
  GRAPHFUSE_INLINE void add(const PanelRow& other) {
    GRAPHFUSE_UNROLL
    for (int i = 0; i < kVectors; ++i) v[i] += other.v[i];
  }
  GRAPHFUSE_INLINE PanelRow times(T factor) const {
    PanelRow scaled;
    GRAPHFUSE_UNROLL
    for (int i = 0; i < kVectors; ++i) scaled.v[i] = v[i] * factor;
    return scaled;
  }
  GRAPHFUSE_INLINE void write(T* row) const {
    GRAPHFUSE_UNROLL
    for (int i = 0; i < kVectors; ++i) store(row + i * kLanes<T>, v[i]);
  }
  GRAPHFUSE_INLINE void write_past_cache(T* row) const {
    GRAPHFUSE_UNROLL
    for (int i = 0; i < kVectors; ++i) stream(row + i * kLanes<T>, v[i]);
  }
};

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

// sums = A panel. Each thread takes a run of tiles through one block of sources after another.
template <int kVectors, class T>
void gather_blocks(const BlockLayout& layout, const T* weights, const T* panel, T* sums,
                   int64_t rows, int threads) {
  constexpr int64_t kStride = PanelRow<T, kVectors>::kStride;
  // One run a thread, since each run reads the whole panel: four were a fifth slower on Zen 3.
  parallel_for(threads, threads, [=, &layout](int64_t run) {
    const int64_t first = layout.first_tile(run, threads),
                  last = layout.first_tile(run + 1, threads);
    if (first == last) return;
    const int64_t tile_size = layout.tile_rows * kStride;
    std::fill(sums + first * tile_size, sums + std::min(last * tile_size, rows * kStride), T{0});
    const uint16_t* const columns = layout.columns.data();
    const T* const slot_weights = weights;
    for (int64_t block = 0; block < layout.num_blocks; ++block) {
      const T* sources = panel + block * layout.block_rows * kStride;
      for (int64_t tile = first; tile < last; ++tile) {
        const BlockLayout::Cell& cell = layout.cells[tile * layout.num_blocks + block];
        T* const tile_sums = sums + tile * tile_size;
        const BlockLayout::Segment *segment = cell.segments.data(), *const end =
                                                                        segment +
                                                                        cell.segments.size();
        for (int64_t slot = cell.first_slot; segment < end; slot += segment++->length) {
          if (end - segment > 8)
            prefetch(tile_sums + segment[8].row * kStride, kStride * sizeof(T));
          auto row =
              gather<kVectors, 0>(sources, columns, slot_weights, slot, slot + segment->length);
          row.add(tile_sums + segment->row * kStride);
          row.write(tile_sums + segment->row * kStride);
        }
      }
    }
  });
}

// Calls visit(row, address) for the rows [begin, end) of a panel, where `address` is that of the
// row's columns in the matrix. The hardware cannot predict those, so they are prefetched.
template <class S, class Visit>
GRAPHFUSE_INLINE void for_each_panel_row(S* matrix, int64_t width, int64_t columns,
                                         const int32_t* order, int64_t begin, int64_t end,
                                         const Visit& visit) {
  constexpr int64_t kAhead = 12;
  const auto address = [&](int64_t row) { return matrix + (order ? order[row] : row) * width; };
  for (int64_t row = begin; row < end; ++row) {
    if (row + kAhead < end) prefetch(address(row + kAhead), columns * sizeof(S));
    visit(row, address(row));
  }
}

// Copies a panel back into the columns that `matrix` points at.
template <class S, class T = Compute<S>>
void unpack(const Context& context, const T* panel, int64_t columns, const int32_t* order,
            S* matrix) {
  const int64_t stride = ceil_div(columns, kLanes<T>) * kLanes<T>;
  parallel_ranges(context.rows, rows_per_task(stride), context.threads,
                  [=](int64_t begin, int64_t end) {
                    for_each_panel_row(
                        matrix, context.width, columns, order, begin, end, [=](int64_t row, S* to) {
                          for_each_vector<S>(columns, [&](int64_t column, auto lanes) {
                            store(to + column, load(panel + row * stride + column), lanes);
                          });
                        });
                  });
}

// out = A diag(col_scale) affine(z), for a BlockLayout.
template <class S, class T = Compute<S>>
void aggregate_blocks(const Context& context, const Operator& op, const Step& step, T* out) {
  const PanelSplit<T> split(context.width, op.panel_bytes);
  const int64_t rows = context.rows;
  const Buffer<T> packed(rows * split.stride()), sums(rows * split.stride());
  for (int64_t index = 0; index < split.count(); ++index) {
    const auto panel = split[index];
    const int64_t stride = panel.vectors * kLanes<T>;
    parallel_ranges(rows, rows_per_task(stride), context.threads, [&](int64_t begin, int64_t end) {
      const S* z = static_cast<const S*>(step.z) + panel.first_column;
      for_each_panel_row(z, context.width, panel.columns, nullptr, begin, end,
                         [&](int64_t row, const S* from) {
                           const T scale = static_cast<const T*>(op.col_scale)[row];
                           const auto map = RowMap<T>::of(step.affine, rows, row).times(scale);
                           for_each_vector<S>(panel.columns, [&](int64_t column, auto lanes) {
                             store(&packed[row * stride + column], map(load(from + column, lanes)));
                           });
                         });
    });
    with_vector_count(panel.vectors, [&](auto vectors) {
      gather_blocks<vectors()>(*op.layout->by_block, static_cast<const T*>(op.weights),
                               packed.data(), sums.data(), rows, context.threads);
    });
    unpack(context, sums.data(), panel.columns, nullptr, out + panel.first_column);
  }
}

}  // namespace graphfuse::GRAPHFUSE_ISA
