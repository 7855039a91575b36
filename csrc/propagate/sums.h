// The sums beside a step: over columns for its rank-one term, and along edges for the gradient in
// their weights.
#pragma once

#include "propagate/kernels.h"

#include "core/rows.h"

namespace graphfuse::GRAPHFUSE_ISA {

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
    const Scratch<double> totals(groups.size * kSlab);
    std::fill_n(totals.data(), groups.size * kSlab, 0.0);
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
void edge_dots(const Context& context, const EdgeDots& args) {
  constexpr int64_t kAhead = 4;
  const int64_t width = context.width, head_bytes = std::min<int64_t>(width * sizeof(S), 256);
  const auto *a = static_cast<const S*>(args.at_target), *b = static_cast<const S*>(args.at_source);
  for_each_row(context, [=](int64_t edge, int64_t) {
    const int64_t next = std::min(edge + kAhead, context.rows - 1);
    prefetch(a + args.targets[next] * width, head_bytes);
    prefetch(b + args.sources[next] * width, head_bytes);
    const S *u = a + args.targets[edge] * width, *v = b + args.sources[edge] * width;
    static_cast<T*>(args.out)[edge] = sum_over_row<S>(
        width, [&](int64_t i, auto lanes) { return load(u + i, lanes) * load(v + i, lanes); });
  });
}

}  // namespace graphfuse::GRAPHFUSE_ISA
