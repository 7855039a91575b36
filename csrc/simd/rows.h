// Kernels that stream over the rows of a matrix, and the per-row pieces that a step's epilogue
// shares with them.
#pragma once

#include "simd/vec.h"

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
    std::vector<double> totals(width_);
    for (int64_t task = 0; task < tasks_; ++task) {
      for (int64_t column = 0; column < width_; ++column) {
        totals[column] += parts_[task * width_ + column];
      }
    }
    std::copy(totals.begin(), totals.end(), out);
  }

 private:
  int64_t tasks_, width_;
  Buffer<T> parts_;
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

template <class S, class T = Compute<S>>
void moments(const Context& context, const void* x, double eps, void* out) {
  for_each_row(context, [=](int64_t row, int64_t start) {
    prefetch_ahead(static_cast<const S*>(x) + start, context.width);
    row_moments(static_cast<const S*>(x) + start, context.width, static_cast<T>(eps),
                static_cast<T*>(out) + row, context.rows);
  });
}

template <class S, class T = Compute<S>>
void row_dots(const Context& context, const void* grad, const void* x, const void* mean,
              void* out) {
  for_each_row(context, [=](int64_t row, int64_t start) {
    row_dot(static_cast<const S*>(grad) + start, static_cast<const S*>(x) + start,
            static_cast<const T*>(mean)[row], context.width, static_cast<T*>(out) + row,
            context.rows);
  });
}

template <class S, class T = Compute<S>>
void affine(const Context& context, const Affine& args) {
  const auto *x = static_cast<const S*>(args.x), *grad = static_cast<const S*>(args.grad);
  auto* total = static_cast<T*>(args.total);
  auto* out = static_cast<S*>(args.out);
  for_each_row(context, [=](int64_t row, int64_t start) {
    const auto map = RowMap<T>::of(args.affine, context.rows, row);
    const Vec<T> grad_scale = splat(grad ? static_cast<const T*>(args.grad_scale)[row] : 0);
    for_each_vector<S>(context.width, [&](int64_t column, auto lanes) {
      const int64_t at = start + column;
      Vec<T> value = map(load(x + at, lanes));
      if (grad) value = mul_add(load(grad + at, lanes), grad_scale, value);
      if (total) store(total + at, load(total + at, lanes) + value, lanes);
      store(out + at, value, lanes);
    });
  });
}

template <class S, class T = Compute<S>>
void column_sums(const Context& context, const void* x, const void* weights, const Groups& groups,
                 const void* affine, void* out) {
  const int64_t rows = context.rows, width = context.width;
  const auto add = [&](int64_t row, int64_t first, int64_t count, T* sums) {
    const auto map = RowMap<T>::of(affine, rows, row).times(static_cast<const T*>(weights)[row]);
    add_row(static_cast<const S*>(x) + row * width + first, map, count, sums);
  };
  if (!groups.ids) {
    const PartialSums<T> parts(ceil_div(rows, kTaskRows), width);
    parallel_ranges(rows, kTaskRows, context.threads, [&](int64_t begin, int64_t end) {
      T* sums = parts.start(begin / kTaskRows);
      for (int64_t row = begin; row < end; ++row) add(row, 0, width, sums);
    });
    parts.finish(static_cast<T*>(out));
    return;
  }
  // A group's rows may lie anywhere, so threads share out columns instead.
  constexpr int64_t kSlab = 32;
  parallel_ranges(width, kSlab, context.threads, [&](int64_t first, int64_t last) {
    std::vector<double> totals(groups.size * kSlab);
    for (int64_t row = 0; row < rows; ++row) {
      T values[kSlab] = {};
      add(row, first, last - first, values);
      for (int64_t i = 0; i < kSlab; ++i) totals[groups.ids[row] * kSlab + i] += values[i];
    }
    for (int64_t group = 0; group < groups.size; ++group) {
      std::copy_n(&totals[group * kSlab], last - first,
                  static_cast<T*>(out) + group * width + first);
    }
  });
}

template <class S, class T = Compute<S>>
void edge_dots(const Context& context, const EdgeList& edges, const void* at_row,
               const void* at_column, void* out) {
  constexpr int64_t kAhead = 4;
  const int64_t width = context.width, head_bytes = std::min<int64_t>(width * sizeof(S), 256);
  const auto *a = static_cast<const S*>(at_row), *b = static_cast<const S*>(at_column);
  for_each_row(
      {edges.size, width, context.dtype, context.isa, context.threads}, [=](int64_t edge, int64_t) {
        const int64_t next = std::min(edge + kAhead, edges.size - 1);
        prefetch(a + edges.rows[next] * width, head_bytes);
        prefetch(b + edges.columns[next] * width, head_bytes);
        const S *u = a + edges.rows[edge] * width, *v = b + edges.columns[edge] * width;
        static_cast<T*>(out)[edge] = sum_over_row<S>(
            width, [&](int64_t i, auto lanes) { return load(u + i, lanes) * load(v + i, lanes); });
      });
}

}  // namespace graphfuse::GRAPHFUSE_ISA
