// Activation and dropout, or their gradient, in one pass over the elements.
#include "dropout/kernels.h"

#include "core/rows.h"
#include "dropout/epilogue.h"

namespace graphfuse::GRAPHFUSE_ISA {

constexpr int64_t kElementsPerTask = 1 << 15;

template <class S, class T = Compute<S>>
void dropout(const Context& context, const Epilogue& settings, int64_t first, const void* x,
             const void* grad, void* out) {
  const auto task = [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    const VectorEpilogue<T> epilogue(settings);
    const auto visit = [=](int64_t index, auto lanes, Vec<T> factors) {
      const int64_t at = index - first;
      Vec<T> value = load_in_order(static_cast<const S*>(x) + at, lanes);
      value = grad ? epilogue.gradient(
                         load_in_order(static_cast<const S*>(grad) + at, lanes) * factors, value)
                   : epilogue.activate(value) * factors;
      store(static_cast<S*>(out) + at, value, lanes);
    };
    epilogue.for_each_vector_of(first + begin, first + end, visit);
  };
  parallel_ranges(context.rows * context.width, kElementsPerTask, context.threads, task);
}

GRAPHFUSE_EXPORT_KERNEL(dropout)

}  // namespace graphfuse::GRAPHFUSE_ISA

GRAPHFUSE_END_SIMD
