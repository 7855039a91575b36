// A panel is a few columns of a matrix, packed as contiguous, aligned rows in the compute type.
// Far more of its rows fit in a cache than of the whole matrix.
#pragma once

#include "core/vec.h"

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

}  // namespace graphfuse::GRAPHFUSE_ISA
