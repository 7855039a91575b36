// The passes of passes.simd.cpp with an Epilogue after ResNorm. Backward forms the epilogue's input
// and mask again in both of its passes, which costs less than writing a matrix in between.
#include "norm/kernels.h"

#include "dropout/epilogue.h"
#include "norm/sums.h"

namespace graphfuse::GRAPHFUSE_ISA {

template <class S, class T = Compute<S>>
void apply_with(const Context& context, const NormWithEpilogue& norm, void* out) {
  const VectorEpilogue<T> epilogue(norm.epilogue);
  const S* x = static_cast<const S*>(norm.x);
  for_each_row(context, [=](int64_t row, int64_t start) {
    const auto map = RowMap<T>::of(norm.affine, context.rows, row);
    epilogue.for_each_vector_of(
        start, start + context.width, [&](int64_t at, auto lanes, Vec<T> factors) {
          store(static_cast<S*>(out) + at,
                epilogue.activate(map(load_in_order(x + at, lanes))) * factors, lanes);
        });
  });
}

template <class S, class T = Compute<S>>
void row_dots_with(const Context& context, const NormWithEpilogue& norm, const void* grad,
                   const void* means, void* out) {
  const VectorEpilogue<T> epilogue(norm.epilogue);
  const S *x = static_cast<const S*>(norm.x), *incoming = static_cast<const S*>(grad);
  write_dots<T>(context, out, [=](int64_t row) {
    const auto map = RowMap<T>::of(norm.affine, context.rows, row);
    const T mean = static_cast<const T*>(means)[row];
    const int64_t start = row * context.width;
    Dots<T> dots;
    epilogue.for_each_vector_of(
        start, start + context.width, [&](int64_t at, auto lanes, Vec<T> factors) {
          const Vec<T> value = load_in_order(x + at, lanes);
          const Vec<T> passed =
              epilogue.gradient(load_in_order(incoming + at, lanes) * factors, map(value));
          dots.add(keep(passed, lanes), value, mean, lanes);
        });
    return dots;
  });
}

template <class S, class T = Compute<S>>
void gradient_with(const Context& context, const NormWithEpilogue& norm, const void* grad,
                   const void* through_stats, void* out) {
  const VectorEpilogue<T> epilogue(norm.epilogue);
  const S *x = static_cast<const S*>(norm.x), *incoming = static_cast<const S*>(grad);
  for_each_row(context, [=](int64_t row, int64_t start) {
    const auto map = RowMap<T>::of(norm.affine, context.rows, row);
    const auto rest = RowMap<T>::of(through_stats, context.rows, row);
    epilogue.for_each_vector_of(
        start, start + context.width, [&](int64_t at, auto lanes, Vec<T> factors) {
          const Vec<T> value = load_in_order(x + at, lanes);
          const Vec<T> passed =
              epilogue.gradient(load_in_order(incoming + at, lanes) * factors, map(value));
          store(static_cast<S*>(out) + at, mul_add(passed, splat(map.scale), rest(value)), lanes);
        });
  });
}

GRAPHFUSE_EXPORT_KERNEL(apply_with)
GRAPHFUSE_EXPORT_KERNEL(row_dots_with)
GRAPHFUSE_EXPORT_KERNEL(gradient_with)

}  // namespace graphfuse::GRAPHFUSE_ISA

GRAPHFUSE_END_SIMD
