// Activation and dropout, or their gradient, in one pass over the elements.
#include "dropout/kernels.h"

#include "dropout/epilogue.h"

namespace graphfuse::GRAPHFUSE_ISA {

constexpr int64_t kElementsPerTask = 1 << 15;

template <class S, class T = Compute<S>>
void dropout(const Context& context, const Epilogue& settings, int64_t first, const void* x,
             const void* grad, void* out) {
  const auto task = [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    const VectorEpilogue<T> epilogue(settings);
    const S* from = static_cast<const S*>(x) + begin;
    const S* incoming = grad ? static_cast<const S*>(grad) + begin : nullptr;
    S* to = static_cast<S*>(out) + begin;
    const int64_t start = first + begin;
    for_each_vector<S>(end - begin, [&](int64_t at, auto lanes) {
      const Vec<T> value = load(from + at, lanes);
      store(to + at,
            incoming ? epilogue.gradient(load(incoming + at, lanes), value, start + at)
                     : epilogue(value, start + at),
            lanes);
    });
  };
  parallel_ranges(context.rows * context.width, kElementsPerTask, context.threads, task);
}

GRAPHFUSE_EXPORT_KERNEL(dropout)

}  // namespace graphfuse::GRAPHFUSE_ISA

GRAPHFUSE_END_SIMD
