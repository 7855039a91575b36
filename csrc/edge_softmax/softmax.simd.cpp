// A target's edges lie anywhere in the caller's order, so the time goes to finding them. They are
// in cache after the first of three loops. The lanes of a vector are heads.
#include "edge_softmax/kernels.h"

#include "core/math.h"

namespace graphfuse::GRAPHFUSE_ISA {

template <class T>
struct EdgeMatrices {
  const T *score, *grad;
  T* out;
  int64_t heads;
};

// One vector of heads, from `first` on, for the edges ids[0, count). More ids follow up to `known`.
template <class T, class Lanes>
GRAPHFUSE_INLINE void softmax_of_row(const EdgeMatrices<T> m, const int32_t* ids, int64_t count,
                                     int64_t known, int64_t first, Lanes lanes) {
  constexpr int64_t kAhead = 16;
  const auto at = [=](int64_t edge) { return ids[edge] * m.heads + first; };
  Vec<T> peak = splat(std::numeric_limits<T>::lowest());  // finite, so that -inf gives 0
  for (int64_t edge = 0; edge < count; ++edge) {
    const int64_t later = at(std::min(edge + kAhead, known - 1));
    prefetch(m.score + later, 1);
    prefetch(m.out + later, 1);
    if (m.grad) prefetch(m.grad + later, 1);
    const Vec<T> score = load(m.score + at(edge), lanes);
    peak = score > peak ? score : peak;
  }

  Vec<T> sum{}, dot{};
  for (int64_t begin = 0; begin < count; begin += kPieceEdges) {  // or a hub's sums would drift
    Vec<T> piece_sum{}, piece_dot{};
    for (int64_t edge = begin; edge < std::min(begin + kPieceEdges, count); ++edge) {
      const Vec<T> power = exp_of_negative(load(m.score + at(edge), lanes) - peak);
      store(m.out + at(edge), power, lanes);
      piece_sum += power;
      if (m.grad) piece_dot = mul_add(power, load(m.grad + at(edge), lanes), piece_dot);
    }
    sum += piece_sum;
    dot += piece_dot;
  }

  const Vec<T> inverse = sum == 0 ? Vec<T>{} : 1 / sum, mean = dot * inverse;
  for (int64_t edge = 0; edge < count; ++edge) {
    const Vec<T> p = load(m.out + at(edge), lanes) * inverse;
    store(m.out + at(edge), m.grad ? p * (load(m.grad + at(edge), lanes) - mean) : p, lanes);
  }
}

template <class T>
void edge_softmax(const Context& context, const Layout& layout, const void* score, const void* grad,
                  void* out) {
  const EdgeMatrices<T> matrices{static_cast<const T*>(score), static_cast<const T*>(grad),
                                 static_cast<T*>(out), context.width};
  const ByRow& by_row = *layout.by_row;
  parallel_for(by_row.tasks.size() - 1, context.threads, [&](int64_t task) {
    for (int64_t row = by_row.tasks[task]; row < by_row.tasks[task + 1]; ++row) {
      const auto slots = edge_slots(layout, row);
      const int64_t begin = slots.first, count = slots.second - begin;
      for_each_vector<T>(context.width, [&](int64_t first, auto lanes) {
        softmax_of_row(matrices, layout.edge_ids.data() + begin, count, layout.slots - begin, first,
                       lanes);
      });
    }
  });
}

GRAPHFUSE_EXPORT_WIDE_KERNEL(edge_softmax)

}  // namespace graphfuse::GRAPHFUSE_ISA

GRAPHFUSE_END_SIMD
