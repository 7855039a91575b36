// Pieces for kernels that see whole rows, whether they stream over a matrix or have just
// gathered the row.
#pragma once

#include "core/vec.h"

namespace graphfuse::GRAPHFUSE_ISA {

// x -> (x - center) * scale + offset
template <class T>
struct RowMap {
  T center = 0, scale = 1, offset = 0;

  // Row `row` of a [3, rows] table, or the identity if there is none.
  static GRAPHFUSE_INLINE RowMap of(const void* affine, int64_t rows, int64_t row) {
    const T* table = static_cast<const T*>(affine);
    return table ? RowMap{table[row], table[rows + row], table[2 * rows + row]} : RowMap{};
  }
  GRAPHFUSE_INLINE RowMap times(T factor) const {
    return {center, scale * factor, offset * factor};
  }
  GRAPHFUSE_INLINE Vec<T> operator()(Vec<T> x) const {
    return mul_add(x - center, splat(scale), splat(offset));
  }
};

// Writes the mean and NStd to stats[0] and stats[rows].
template <class S, class T = Compute<S>>
GRAPHFUSE_INLINE void row_moments(const S* x, int64_t width, T eps, T* stats, int64_t rows) {
  // Summing distances from the first element makes the mean of a constant row exact.
  const T first = (width >= kLanes<S> ? load(x) : load(x, 1))[0];
  const T pivot = std::isfinite(first) ? first : 0;
  const T excess = sum_over_row<S>(
      width, [&](int64_t column, auto lanes) { return load(x + column, lanes) - pivot; });
  const T mean = pivot + excess / width;
  const T squares = sum_over_row<S>(width, [&](int64_t column, auto lanes) {
    const Vec<S> centered = load(x + column, lanes) - mean;
    return centered * centered;
  });
  stats[0] = mean;
  stats[rows] = std::sqrt(squares / width + eps);
}

// Writes the sums of grad, grad * (x - mean) and x - mean to stats[0], [rows] and [2 * rows].
template <class S, class T = Compute<S>>
GRAPHFUSE_INLINE void row_dot(const S* grad, const S* x, T mean, int64_t width, T* stats,
                              int64_t rows) {
  stats[rows] = sum_over_row<S>(width, [&](int64_t column, auto lanes) {
    return load(grad + column, lanes) * (load(x + column, lanes) - mean);
  });
  stats[0] = sum_over_row<S>(
      width, [&](int64_t column, auto lanes) { return load(grad + column, lanes); });
  stats[2 * rows] = sum_over_row<S>(
      width, [&](int64_t column, auto lanes) { return load(x + column, lanes) - mean; });
}

// sums += map(x)
template <class S, class T = Compute<S>>
GRAPHFUSE_INLINE void add_row(const S* x, RowMap<T> map, int64_t width, T* sums) {
  for_each_vector<S>(width, [&](int64_t column, auto lanes) {
    store(sums + column, load(sums + column, lanes) + map(load(x + column, lanes)), lanes);
  });
}

// Column sums kept per task, and added up in task order and in double.
template <class T>
class PartialSums {
 public:
  PartialSums(int64_t tasks, int64_t width) : tasks_(tasks), width_(width), parts_(tasks * width) {}

  T* start(int64_t task) const {
    std::fill_n(&parts_[task * width_], width_, T{0});
    return &parts_[task * width_];
  }

  void finish(T* out) const {
    const Scratch<double> totals(width_);
    std::fill_n(totals.data(), width_, 0.0);
    for (int64_t task = 0; task < tasks_; ++task) {
      for (int64_t column = 0; column < width_; ++column) {
        totals[column] += parts_[task * width_ + column];
      }
    }
    std::copy_n(totals.data(), width_, out);
  }

 private:
  int64_t tasks_, width_;
  Scratch<T> parts_;
};

// Calls body(row, row * width) for every row.
template <class Body>
void for_each_row(const Context& context, const Body& body) {
  const int64_t width = context.width;
  parallel_ranges(context.rows, rows_per_task(width), context.threads,
                  [&](int64_t begin, int64_t end) __attribute__((flatten)) {
                    const Body local = body;  // so that stores cannot alias what it captured
                    for (int64_t row = begin; row < end; ++row) local(row, row * width);
                  });
}

// The hardware prefetcher falls behind while a row is read a second time. A prefetch past the end
// of the matrix is harmless, so the address is formed as an integer.
template <class S>
GRAPHFUSE_INLINE void prefetch_ahead(const S* row, int64_t width) {
  constexpr int64_t kAheadBytes = 2048;
  prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(row) + kAheadBytes),
           std::min<int64_t>(width * sizeof(S), kAheadBytes));
}

// `load`, for a pass that reads a matrix from end to end. Alone, the hardware prefetcher stops at
// every 4 KB, which on Intel's server cores costs a fifth of the time.
template <class S, class Lanes>
GRAPHFUSE_INLINE Vec<S> load_in_order(const S* from, Lanes lanes) {
  prefetch_ahead(from, 1);
  return load(from, lanes);
}

}  // namespace graphfuse::GRAPHFUSE_ISA
