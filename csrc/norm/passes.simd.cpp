// ResNorm's passes over the features: each reads a row once from memory.
#include "norm/kernels.h"

#include "core/rows.h"

namespace graphfuse::GRAPHFUSE_ISA {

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
    prefetch_ahead(static_cast<const S*>(grad) + start, context.width);
    prefetch_ahead(static_cast<const S*>(x) + start, context.width);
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

}  // namespace graphfuse::GRAPHFUSE_ISA

GRAPHFUSE_END_SIMD
