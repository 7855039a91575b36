// The reductions that traversal.h runs, and the gradient in the weights.
#include "spmm/kernels.h"

#include "core/rows.h"
#include "spmm/traversal.h"

namespace graphfuse::GRAPHFUSE_ISA {

// A matrix to write, past the cache if that is wanted and each vector is aligned.
template <class S>
class Output {
 public:
  Output(void* data, const Context& context, const SparseMatrix& matrix)
      : data_(static_cast<S*>(data)),
        streams_(sizeof(S) > 2 && matrix.streams &&
                 has_whole_lines(data, context.width * sizeof(S))) {}

  explicit operator bool() const { return data_; }
  GRAPHFUSE_INLINE void prefetch_at(int64_t at, int64_t count) const {
    if (data_ && !streams_) prefetch(data_ + at, count * sizeof(S));
  }
  template <class Lanes>
  GRAPHFUSE_INLINE void write(int64_t at, Vec<S> value, Lanes lanes) const {
    if constexpr (sizeof(S) > 2 && std::is_same_v<Lanes, Whole>) {
      if (streams_) return stream(data_ + at, value);
    }
    store(data_ + at, value, lanes);
  }

 private:
  S* data_;
  bool streams_;
};

template <class S, class T = Compute<S>>
struct SumReduction {
  using Combine = Sum<T>;
  using State = typename Combine::State;
  const S* x;
  Factors<T> row_scale, col_scale;
  Output<S> out;

  GRAPHFUSE_INLINE void prefetch_source(int64_t source, int64_t at, int64_t count) const {
    prefetch(x + at, count * sizeof(S));
    prefetch(&col_scale[source], 1);
  }
  GRAPHFUSE_INLINE void prefetch_row(int64_t at, int64_t count) const {
    out.prefetch_at(at, count);
  }
  template <class Lanes>
  GRAPHFUSE_INLINE typename Combine::Source read(int64_t source, int64_t at, Lanes lanes) const {
    return {load(x + at, lanes) * col_scale[source]};
  }
  template <class Lanes>
  GRAPHFUSE_INLINE State start(int64_t, Lanes) const {
    return {Vec<T>{}};
  }
  template <class Lanes>
  GRAPHFUSE_INLINE void write(int64_t row, int64_t at, State state, Lanes lanes) const {
    out.write(at, state.sum * row_scale[row], lanes);
  }
};

template <class T>
struct MaxReduction {
  using Combine = Max<T>;
  using State = typename Combine::State;
  const T* x;
  T sign;
  Output<T> peaks, ties;
  Output<T> out;

  GRAPHFUSE_INLINE void prefetch_source(int64_t, int64_t at, int64_t count) const {
    prefetch(x + at, count * sizeof(T));
  }
  GRAPHFUSE_INLINE void prefetch_row(int64_t at, int64_t count) const {
    out.prefetch_at(at, count);
    peaks.prefetch_at(at, count);
    ties.prefetch_at(at, count);
  }
  template <class Lanes>
  GRAPHFUSE_INLINE typename Combine::Source read(int64_t, int64_t at, Lanes lanes) const {
    return {load(x + at, lanes) * sign};
  }
  template <class Lanes>
  GRAPHFUSE_INLINE State start(int64_t, Lanes) const {
    return Combine::empty();
  }
  template <class Lanes>
  GRAPHFUSE_INLINE void write(int64_t, int64_t at, State state, Lanes lanes) const {
    const Vec<T> count = state.peak == state.peak ? state.ties : state.peak;
    out.write(at, count == 0 ? Vec<T>{} : state.peak * sign, lanes);
    if (!peaks) return;
    peaks.write(at, state.peak, lanes);
    ties.write(at, count, lanes);
  }
};

template <class T>
struct MaxGradientReduction {
  using Combine = MaxGradient<T>;
  using State = typename Combine::State;
  const T* x;
  T sign;
  const T *peaks, *shares;
  Output<T> out;

  GRAPHFUSE_INLINE void prefetch_source(int64_t, int64_t at, int64_t count) const {
    prefetch(peaks + at, count * sizeof(T));
    prefetch(shares + at, count * sizeof(T));
  }
  GRAPHFUSE_INLINE void prefetch_row(int64_t at, int64_t count) const {
    prefetch(x + at, count * sizeof(T));
    out.prefetch_at(at, count);
  }
  template <class Lanes>
  GRAPHFUSE_INLINE typename Combine::Source read(int64_t, int64_t at, Lanes lanes) const {
    return {load(peaks + at, lanes), load(shares + at, lanes)};
  }
  template <class Lanes>
  GRAPHFUSE_INLINE State start(int64_t at, Lanes lanes) const {
    return {load(x + at, lanes) * sign, Vec<T>{}};
  }
  template <class Lanes>
  GRAPHFUSE_INLINE void write(int64_t, int64_t at, State state, Lanes lanes) const {
    out.write(at, state.sum, lanes);
  }
};

template <class S, class T = Compute<S>>
void spmm_sum(const Context& context, const SparseMatrix& matrix, const void* x,
              const void* row_scale, const void* col_scale, void* out) {
  traverse<S>(context, matrix,
              SumReduction<S>{static_cast<const S*>(x),
                              Factors<T>(row_scale),
                              Factors<T>(col_scale),
                              {out, context, matrix}});
}

template <class T>
void spmm_max(const Context& context, const SparseMatrix& matrix, const void* x,
              const Maxima& maxima, void* out) {
  const Output<T> peaks{maxima.peaks, context, matrix}, ties{maxima.by_tie, context, matrix};
  const T sign = maxima.sign;
  traverse<T>(context, matrix,
              MaxReduction<T>{static_cast<const T*>(x), sign, peaks, ties, {out, context, matrix}});
}

template <class T>
void spmm_max_gradient(const Context& context, const SparseMatrix& matrix, const void* x,
                       const Maxima& maxima, void* out) {
  const T *peaks = static_cast<T*>(maxima.peaks), *shares = static_cast<T*>(maxima.by_tie);
  const T sign = maxima.sign;
  const Output<T> d_x{out, context, matrix};
  traverse<T>(context, matrix,
              MaxGradientReduction<T>{static_cast<const T*>(x), sign, peaks, shares, d_x});
}

template <class T>
void spmm_weight_gradient(const Context& context, const EdgeList& edges, const void* features,
                          const Maxima& maxima, void* out) {
  constexpr int64_t kAhead = 4, kPrefetched = 64;  // edges, and columns of each
  const int64_t width = context.width, stride = edges.heads * width;
  const T* x = static_cast<const T*>(features);
  const T *peaks = static_cast<T*>(maxima.peaks), *shares = static_cast<T*>(maxima.by_tie);
  const T sign = maxima.sign;
  for_each_row(context, [=](int64_t edge, int64_t) {
    const int64_t next = std::min(edge + kAhead, context.rows - 1);
    const int64_t count = std::min(stride, kPrefetched);
    prefetch(x + edges.sources[next] * stride, count * sizeof(T));
    prefetch(shares + edges.targets[next] * stride, count * sizeof(T));
    if (peaks) prefetch(peaks + edges.targets[next] * stride, count * sizeof(T));
    for (int64_t head = 0; head < edges.heads; ++head) {
      const int64_t entry = edge * edges.heads + head;
      const int64_t from = edges.sources[edge] * stride + head * width;
      const int64_t to = edges.targets[edge] * stride + head * width;
      const T factor = peaks ? sign * static_cast<const T*>(edges.weights)[entry] : 0;
      static_cast<T*>(out)[entry] = sum_over_row<T>(width, [&](int64_t i, auto lanes) {
        const Vec<T> value = load(x + from + i, lanes), share = load(shares + to + i, lanes);
        return value *
               (peaks ? share_of(value * factor, load(peaks + to + i, lanes), share) : share);
      });
    }
  });
}

GRAPHFUSE_EXPORT_KERNEL(spmm_sum)
// Beside float32 peaks and shares, 16-bit features would save little.
GRAPHFUSE_EXPORT_WIDE_KERNEL(spmm_max)
GRAPHFUSE_EXPORT_WIDE_KERNEL(spmm_max_gradient)
GRAPHFUSE_EXPORT_WIDE_KERNEL(spmm_weight_gradient)

}  // namespace graphfuse::GRAPHFUSE_ISA

GRAPHFUSE_END_SIMD
