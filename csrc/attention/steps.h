// The loops that a batch goes through. None of them knows which attention it serves.
#pragma once

#include "attention/batches.h"
#include "core/lanes.h"

namespace graphfuse::GRAPHFUSE_ISA {

// A matrix whose rows are aligned and padded to whole vectors, so that no loop needs a mask.
template <class T>
class Padded {
 public:
  Padded(int64_t rows, int64_t width)
      : stride_(ceil_div(width, kLanes<T>) * kLanes<T>), data_(rows * stride_) {}

  int64_t stride() const { return stride_; }
  GRAPHFUSE_INLINE T* operator[](int64_t row) const { return data_.data() + row * stride_; }
  void clear(int64_t rows) const { std::fill_n(data_.data(), rows * stride_, T{0}); }
  GRAPHFUSE_INLINE void set(int64_t row, const T* from, int64_t width) const {
    T* const to = (*this)[row];
    for_each_vector<T>(width,
                       [=](int64_t at, auto lanes) { store(to + at, load(from + at, lanes)); });
  }
  // Sets a row to own * itself + theirs * that of `other`, and clears the latter.
  void absorb(const Padded& other, int64_t row, T own = 1, T theirs = 1) const {
    T *const to = (*this)[row], *const from = other[row];
    for (int64_t at = 0; at < stride_; ++at)
      to[at] = own * to[at] + theirs * std::exchange(from[at], 0);
  }

 private:
  int64_t stride_;
  Buffer<T> data_;
};

// For each edge of a batch, a row of a Padded.
template <class T>
struct EdgeRows {
  EdgeRows(const Padded<T>& matrix, const int32_t* rows)
      : data(matrix[0]), stride(matrix.stride()), rows(rows) {}
  GRAPHFUSE_INLINE const T* operator[](int edge) const { return data + rows[edge] * stride; }

  const T* data;
  int64_t stride;
  const int32_t* rows;
};

// out[i] = function(in[i]...) for i in [0, size), a vector at a time.
template <class T, class Function, class... In>
GRAPHFUSE_INLINE void transform(int size, PerEdge<T>& out, const Function function,
                                const In&... in) {
  for (int i = 0; i < size; i += kLanes<T>) store(out + i, function(load<T>(in + i)...));
}

// Gives each edge of a segment the same value. It overwrites some that follow.
template <class T>
GRAPHFUSE_INLINE void fill(const Segment segment, PerEdge<T>& out, T value) {
  const auto values = value - typename VectorOf<T, kVectorBytes>::Type{};
  int edge = segment.begin;
  do {
    std::memcpy(out + edge, &values, kVectorBytes);
  } while ((edge += kVectorBytes / sizeof(T)) < segment.end);
}

// Combines a segment's values into one vector. `neutral` stands in for those past its end.
template <class T, class Combine>
GRAPHFUSE_INLINE Vec<T> fold(const Segment segment, const PerEdge<T>& values, T neutral,
                             const Combine& combine) {
  Vec<T> found = splat(neutral);
  int edge = segment.begin;
  for (; edge + kLanes<T> < segment.end; edge += kLanes<T>) {
    found = combine(found, load<T>(values + edge));
  }
  const auto is_inside = first_lanes<Vec<T>>(segment.end - edge);
  return is_inside ? combine(found, load<T>(values + edge)) : found;
}

template <class T>
GRAPHFUSE_INLINE T sum_of(const Segment segment, const PerEdge<T>& values) {
  return sum_lanes(fold(segment, values, T{0}, [&](Vec<T> a, Vec<T> b) { return a + b; }));
}

// NaNs are passed over.
template <class T>
GRAPHFUSE_INLINE T largest_of(const Segment segment, const PerEdge<T>& values, T at_least) {
  return max_lanes(
      fold(segment, values, at_least, [&](Vec<T> a, Vec<T> b) { return b > a ? b : a; }));
}

// out[edge] = the sum over a row of what add(sum, a[edge], b[edge], column) collects. An edge's
// bits do not depend on its place in the batch, so backward finds forward's scores again.
// Only `a` is prefetched: it is for the far end of the edges.
template <class T, class Add>
GRAPHFUSE_INLINE void reduce_rows(int size, const EdgeRows<T> a, const EdgeRows<T> b,
                                  PerEdge<T>& out, const Add add) {
  constexpr int kTogether = std::min(4, kLanes<T>);  // edges that share a loop over the columns
  for (int first = 0; first < size; first += kLanes<T>) {
    store(out + first, sum_each<T, kTogether>([&](int lane, Vec<T>* sums) GRAPHFUSE_INLINE_LAMBDA {
            const T *left[kTogether], *right[kTogether], *later[kTogether];
            GRAPHFUSE_UNROLL
            for (int i = 0; i < kTogether; ++i) {
              const int edge = first + lane + i;
              left[i] = a[edge], right[i] = b[edge], later[i] = a[edge + kAhead];
              sums[i] = Vec<T>{};
            }
            int64_t at = 0;
            do {
              GRAPHFUSE_UNROLL
              for (int i = 0; i < kTogether; ++i) {
                prefetch(later[i] + at, 1);
                sums[i] = add(sums[i], load(left[i] + at), load(right[i] + at), at);
              }
            } while ((at += kLanes<T>) < a.stride);
          }));
  }
}

template <class T>
__attribute__((noinline)) void dot_rows(int size, EdgeRows<T> a, EdgeRows<T> b, PerEdge<T>& out) {
  reduce_rows(size, a, b, out,
              [&](Vec<T> sum, Vec<T> x, Vec<T> y, int64_t) { return mul_add(x, y, sum); });
}

// With the bits that dot_rows gives, so that a target's only edge gets a gradient of exactly 0.
template <class T>
GRAPHFUSE_INLINE T dot(const T* a, const T* b, int64_t width) {
  Vec<T> sum{};
  for_each_vector<T>(width, [&](int64_t at, auto lanes) {
    sum = mul_add(load(a + at, lanes), load(b + at, lanes), sum);
  });
  return sum_as_pairs<T>(sum);
}

// The sums of a sweep through blocks outgrow the cache, so a batch asks for its own ahead of time.
template <class T>
GRAPHFUSE_INLINE void prefetch_rows(const Batch& batch, const Padded<T>& matrix) {
  if (!batch.is_cached || !matrix[0]) return;
  for (const Segment segment : batch) prefetch(matrix[segment.row], matrix.stride() * sizeof(T));
}

// One of a sweep's running sums. Before a segment is added, its row is multiplied by the segment's
// entry in `decays`, if there are any.
template <class T>
struct Totals {
  Totals(const Padded<T>& sums, const T* decays = nullptr)
      : data(sums[0]), stride(sums.stride()), decays(decays) {}

  T* data;
  int64_t stride;
  const T* decays;
};

// The hot loop, over kVectors vectors from column `first`.
template <int kVectors, int kSums, class T, class AtEdge>
GRAPHFUSE_INLINE void add_columns(const Batch& batch, const std::array<Totals<T>, kSums> totals,
                                  int64_t first, const AtEdge at_edge) {
  // Too few sums would not cover the latency of an add, so those are kept twice.
  constexpr int kSets = kSums * kVectors <= 4 ? 2 : 1;
  for (int index = 0, count = batch.num_segments; index < count; ++index) {
    const auto [row, begin, end] = batch.segments[index];
    Vec<T> sums[kSets][kVectors][kSums] = {};
    const auto add = [&](int set, int edge) GRAPHFUSE_INLINE_LAMBDA {
      const auto add_column = at_edge(edge);
      GRAPHFUSE_UNROLL
      for (int i = 0; i < kVectors; ++i) add_column(first + i * kLanes<T>, sums[set][i]);
    };
    int edge = begin;
    for (; edge + kSets <= end; edge += kSets) {
      add(0, edge);
      if constexpr (kSets > 1) add(1, edge + 1);
    }
    if (kSets > 1 && edge < end) add(0, edge);

    const Vec<T> decay = splat(totals[0].decays ? totals[0].decays[index] : T{1});
    GRAPHFUSE_UNROLL
    for (int i = 0; i < kVectors * kSums; ++i) {
      const int vector = i % kVectors, sum = i / kVectors;
      T* const total = totals[sum].data + row * totals[0].stride + first + vector * kLanes<T>;
      if constexpr (kSets > 1) sums[0][vector][sum] += sums[1][vector][sum];
      store(total, mul_add(load(total), decay, sums[0][vector][sum]));
    }
  }
}

// at_edge(edge) returns add(column, sums), which adds that edge to a vector of each of the totals.
template <int kSums, class T, class AtEdge>
GRAPHFUSE_INLINE void add_edges(const Batch& batch, const std::array<Totals<T>, kSums>& totals,
                                const AtEdge& at_edge) {
  constexpr int64_t kMost = kMaxVectors / 2;
  for (int64_t first = 0; first < totals[0].stride; first += kMost * kLanes<T>) {
    with_vector_count<kMost>(
        std::min(kMost, (totals[0].stride - first) / kLanes<T>),
        [&](auto vectors) { add_columns<vectors(), kSums>(batch, totals, first, at_edge); });
  }
}

// totals[k][row] += the sum over the row's edges of weights[k][edge] * x[edge]
template <int kSums, class T>
__attribute__((noinline)) void add_weighted(const Batch& batch, const EdgeRows<T> x,
                                            const std::array<const T*, kSums> weights,
                                            const std::array<Totals<T>, kSums>& totals) {
  add_edges<kSums>(batch, totals, [=](int edge) GRAPHFUSE_INLINE_LAMBDA {
    return [=, row = x[edge], later = x[edge + kAhead]](int64_t at, Vec<T>* sums)
               GRAPHFUSE_INLINE_LAMBDA {
                 prefetch(later + at, 1);
                 GRAPHFUSE_UNROLL
                 for (int k = 0; k < kSums; ++k)
                   sums[k] = mul_add(load(row + at), splat(weights[k][edge]), sums[k]);
               };
  });
}

template <class T>
GRAPHFUSE_INLINE void add_to(double* sums, const T* row, int64_t width) {
  for (int64_t column = 0; column < width; ++column) sums[column] += row[column];
}

// `count` sums over all edges, which each tile takes for itself.
class TileSums {
 public:
  TileSums(const Layout& layout, int64_t count)
      : tiles_(count_tiles(layout)), count_(count), sums_((1 + tiles_) * count) {
    std::fill_n(sums_.data(), (1 + tiles_) * count, 0.0);
  }

  double* by_tile() const { return sums_.data() + count_; }
  const double* add_up() const {
    for (int64_t tile = 0; tile < tiles_; ++tile)
      add_to(sums_.data(), by_tile() + tile * count_, count_);
    return sums_.data();
  }

 private:
  int64_t tiles_, count_;
  Buffer<double> sums_;  // the totals, and then a row for each tile
};

constexpr int kProductRows = 8;

// A small matrix product: out[i] = the sum over k < depth of a[i * a_row + k * a_step] * b[k].
// It takes the rows in eights, so `out` and `a` must have room to round `rows` up.
template <class T>
__attribute__((noinline)) void multiply(int64_t rows, int64_t depth, const T* a, int64_t a_row,
                                        int64_t a_step, const Padded<T>& b, const Padded<T>& out) {
  const int64_t stride = b.stride();
  const T* const right = b[0];
  T* const result = out[0];
  for (int64_t first = 0; first < rows; first += kProductRows) {
    for (int64_t at = 0; at < stride; at += kLanes<T>) {
      Vec<T> sums[kProductRows] = {};
      for (int64_t k = 0; k < depth; ++k) {
        const Vec<T> column = load(right + k * stride + at);
        GRAPHFUSE_UNROLL
        for (int i = 0; i < kProductRows; ++i) {
          sums[i] = mul_add(splat(a[(first + i) * a_row + k * a_step]), column, sums[i]);
        }
      }
      GRAPHFUSE_UNROLL
      for (int i = 0; i < kProductRows; ++i) store(result + (first + i) * stride + at, sums[i]);
    }
  }
}

}  // namespace graphfuse::GRAPHFUSE_ISA
