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

// A lane of two vectors, in bfloat16. Side by side like this, a shift and a mask widen both.
enum class HalfPair : uint32_t {};

// One row of a panel, in registers. In memory it is made of T, or for float, of HalfPairs.
template <class T, int kVectors>
struct PanelRow {
  static constexpr int64_t kStride = kVectors * kLanes<T>;
  template <class Stored>
  static constexpr int64_t kStrideOf =
      ceil_div(kVectors, std::is_same_v<Stored, T> ? 1 : 2) * kLanes<T>;
  Vec<T> v[kVectors];

  static GRAPHFUSE_INLINE Vec<T> vector_of(const T* row, int i) {
    return load(row + i * kLanes<T>);
  }
  static GRAPHFUSE_INLINE Vec<T> vector_of(const HalfPair* row, int i) {
    const Words pairs = bit_cast<Words>(load(row + i / 2 * kLanes<T>));
    return bit_cast<Vec<T>>(i % 2 ? pairs & 0xFFFF0000 : pairs << 16);
  }
  static GRAPHFUSE_INLINE PanelRow read(const T* row) {
    PanelRow result;
    GRAPHFUSE_UNROLL
    for (int i = 0; i < kVectors; ++i) result.v[i] = vector_of(row, i);
    return result;
  }

  template <class Stored>
  GRAPHFUSE_INLINE void add(const Stored* row) {
    GRAPHFUSE_UNROLL
    for (int i = 0; i < kVectors; ++i) v[i] += vector_of(row, i);
  }
  template <class Stored>
  GRAPHFUSE_INLINE void add(const Stored* row, T factor) {
    GRAPHFUSE_UNROLL
    for (int i = 0; i < kVectors; ++i) v[i] = mul_add(vector_of(row, i), splat(factor), v[i]);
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
  GRAPHFUSE_INLINE void write(HalfPair* row) const {
    const auto bits = [&](int i) GRAPHFUSE_INLINE_LAMBDA {
      return i < kVectors ? __builtin_convertvector(narrow(v[i], BFloat16{}), Words) : Words{};
    };
    GRAPHFUSE_UNROLL
    for (int i = 0; i < kVectors; i += 2) {
      store(row + i / 2 * kLanes<T>, bit_cast<Vec<T>>(bits(i) | bits(i + 1) << 16));
    }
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
