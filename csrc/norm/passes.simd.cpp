// ResNorm's passes over the features: each reads a row once from memory.
#include "norm/kernels.h"

#include "norm/sums.h"
#include "norm/terms.h"

namespace graphfuse::GRAPHFUSE_ISA {

// The mean of (x - center)^kPower over each row of a batch. Two such calls read the batch, so each
// prefetches one half of the next: memory then never waits for the arithmetic.
template <int kPower, class S, class T = Compute<S>>
GRAPHFUSE_INLINE Vec<T> mean_distance(const S* x, int64_t width, int count, Vec<T> centers) {
  constexpr int kTogether = std::min(4, kLanes<T>);  // rows, to cover the latency of an add
  uintptr_t ahead =
      reinterpret_cast<uintptr_t>(x) + (kPower + 1) * kLanes<T> / 2 * width * sizeof(S);
  Vec<T> sums[kLanes<T>];
  for (int first = 0; first < kLanes<T>; first += kTogether) {
    const S* rows[kTogether];
    Vec<T> center[kTogether], sum[kTogether] = {};
    GRAPHFUSE_UNROLL
    for (int i = 0; i < kTogether; ++i) {
      rows[i] = x + std::min(first + i, count - 1) * width;
      center[i] = splat<T>(centers[first + i]);
    }
    for_each_vector<S>(width, [&](int64_t column, auto lanes) {
      prefetch(reinterpret_cast<const void*>(ahead + column * kTogether / 2 * sizeof(S)),
               kLanes<S> * kTogether / 2 * sizeof(S));
      GRAPHFUSE_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        const Vec<T> distance = keep(load(rows[i] + column, lanes) - center[i], lanes);
        sum[i] = kPower == 1 ? sum[i] + distance : mul_add(distance, distance, sum[i]);
      }
    });
    ahead += width * kTogether / 2 * sizeof(S);
    GRAPHFUSE_UNROLL
    for (int i = 0; i < kTogether; ++i) sums[first + i] = sum[i];
  }
  return sum_lanes_of_each<T>(sums) / static_cast<T>(width);
}

template <class S, class T = Compute<S>>
void moments(const Context& context, const void* matrix, double eps, void* out) {
  for_each_batch<T>(
      context, [=, rows = context.rows, width = context.width](int64_t first, int count) {
        const S* x = static_cast<const S*>(matrix) + first * width;
        // Summing distances from the first element makes the mean of a constant row exact.
        S stored[kLanes<T>];
        for (int i = 0; i < kLanes<T>; ++i) stored[i] = x[std::min(i, count - 1) * width];
        const Vec<T> leading = load(stored), pivot = leading - leading == 0 ? leading : Vec<T>{};
        const Vec<T> mean = pivot + mean_distance<1>(x, width, count, pivot);
        Vec<T> nstd = mean_distance<2>(x, width, count, mean) + static_cast<T>(eps);
        for (int i = 0; i < kLanes<T>; ++i) nstd[i] = std::sqrt(nstd[i]);
        store_batch(static_cast<T*>(out) + first, mean, count);
        store_batch(static_cast<T*>(out) + rows + first, nstd, count);
      });
}

template <class S, class T = Compute<S>>
void row_dots(const Context& context, const void* grad, const void* x, const void* means,
              void* out) {
  write_dots<T>(context, out, [=, width = context.width](int64_t row) {
    const T mean = static_cast<const T*>(means)[row];
    Dots<T> dots;
    for_each_vector<S>(width, [&](int64_t column, auto lanes) {
      const int64_t at = row * width + column;
      dots.add(load_in_order(static_cast<const S*>(grad) + at, lanes),
               load_in_order(static_cast<const S*>(x) + at, lanes), mean, lanes);
    });
    return dots;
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
      Vec<T> value = map(load_in_order(x + at, lanes));
      if (grad) value = mul_add(load_in_order(grad + at, lanes), grad_scale, value);
      if (total) store(total + at, load(total + at, lanes) + value, lanes);
      store(out + at, value, lanes);
    });
  });
}

GRAPHFUSE_EXPORT_KERNEL(moments)
GRAPHFUSE_EXPORT_KERNEL(row_dots)
GRAPHFUSE_EXPORT_KERNEL(affine)
GRAPHFUSE_EXPORT_KERNEL(summarize)
GRAPHFUSE_EXPORT_KERNEL(summarize_grad)
GRAPHFUSE_EXPORT_KERNEL(forward_affine)
GRAPHFUSE_EXPORT_KERNEL(backward_affine)

}  // namespace graphfuse::GRAPHFUSE_ISA

GRAPHFUSE_END_SIMD
