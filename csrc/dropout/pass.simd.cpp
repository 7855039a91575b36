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

// A task starts at a whole word of `passes`, and a word holds whole vectors.
template <class S, class T = Compute<S>>
void rectify(const Context& context, const Epilogue& settings, bool is_gradient, const void* in,
             uint32_t* passes, void* out) {
  const auto task = [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    const VectorEpilogue<T> epilogue(settings);
    decltype(Vec<T>{} < 0) lane_bits{};
    for (int lane = 0; lane < kLanes<T>; ++lane) lane_bits[lane] = 1 << lane;
    uint32_t word = 0;
    const auto forward = [=, &word](int64_t at, auto lanes, Vec<T> factors) {
      const Vec<T> x = load_in_order(static_cast<const S*>(in) + at, lanes);
      const uint32_t bits = sum_lanes(lane_bits & ~(x <= 0));
      passes[at / 32] = word = at % 32 ? word | bits << at % 32 : bits;
      store(static_cast<S*>(out) + at, (x < 0 ? Vec<T>{} : x) * factors, lanes);
    };
    const auto backward = [=](int64_t at, auto lanes, Vec<T> factors) {
      const Vec<T> grad = load_in_order(static_cast<const S*>(in) + at, lanes) * factors;
      const int32_t bits = passes[at / 32] >> at % 32;
      store(static_cast<S*>(out) + at, (lane_bits & bits) != 0 ? grad : Vec<T>{}, lanes);
    };
    if (is_gradient) return epilogue.for_each_vector_of(begin, end, backward);
    epilogue.for_each_vector_of(begin, end, forward);
  };
  parallel_ranges(context.rows * context.width, kElementsPerTask, context.threads, task);
}

GRAPHFUSE_EXPORT_KERNEL(dropout)
GRAPHFUSE_EXPORT_KERNEL(rectify)

}  // namespace graphfuse::GRAPHFUSE_ISA

GRAPHFUSE_END_SIMD
