// Sums over each row of a matrix. A vector's worth of rows is summed side by side, so that adding
// up their lanes, and whatever follows, costs a few instructions for all of them.
#pragma once

#include "core/lanes.h"
#include "core/rows.h"

namespace graphfuse::GRAPHFUSE_ISA {

// Lane i is the sum of the lanes of rows[i].
template <class T>
GRAPHFUSE_INLINE Vec<T> sum_lanes_of_each(const Vec<T>* rows) {
  return sum_each<T, 1>([=](int row, Vec<T>* into) GRAPHFUSE_INLINE_LAMBDA { *into = rows[row]; });
}

// Calls body(first, count) for each batch of kLanes<T> rows; the last one may have fewer.
template <class T, class Body>
void for_each_batch(const Context& context, const Body& body) {
  const int64_t grain = ceil_div(rows_per_task(context.width), kLanes<T>) * kLanes<T>;
  parallel_ranges(context.rows, grain, context.threads,
                  [&](int64_t begin, int64_t end) __attribute__((flatten)) {
                    const Body local = body;  // so that stores cannot alias what it captured
                    for (int64_t first = begin; first < end; first += kLanes<T>) {
                      local(first, static_cast<int>(std::min<int64_t>(kLanes<T>, end - first)));
                    }
                  });
}

// A value for each row of a batch.
template <class T>
GRAPHFUSE_INLINE void store_batch(T* to, Vec<T> values, int count) {
  count == kLanes<T> ? store(to, values) : store(to, values, count);
}

// What backward needs of a row.
template <class T>
struct Dots {
  Vec<T> grad{}, product{}, centered{};

  template <class Lanes>
  GRAPHFUSE_INLINE void add(Vec<T> incoming, Vec<T> x, T mean, Lanes lanes) {
    const Vec<T> distance = keep(x - mean, lanes);
    grad += incoming;
    product = mul_add(incoming, distance, product);
    centered += distance;
  }
};

// Fills the [3, rows] table `out` from dots_of(row).
template <class T, class DotsOf>
void write_dots(const Context& context, void* out, const DotsOf& dots_of) {
  for_each_batch<T>(context, [=, rows = context.rows](int64_t first, int count) {
    Vec<T> sums[3][kLanes<T>];
    for (int i = 0; i < kLanes<T>; ++i) {
      const Dots<T> dots = i < count ? dots_of(first + i) : Dots<T>{};
      sums[0][i] = dots.grad, sums[1][i] = dots.product, sums[2][i] = dots.centered;
    }
    for (int k = 0; k < 3; ++k) {
      store_batch(static_cast<T*>(out) + k * rows + first, sum_lanes_of_each<T>(sums[k]), count);
    }
  });
}

}  // namespace graphfuse::GRAPHFUSE_ISA
