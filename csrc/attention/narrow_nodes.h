// The nodes of many narrow heads, where the lanes of a vector are heads.
//
// One such head would leave most lanes idle, and each would pay for the whole walk. So a pass takes
// a block of kLanes heads at a time, and holds a vector for each of a head's columns.
#pragma once

#include "attention/steps.h"

namespace graphfuse::GRAPHFUSE_ISA::narrow_heads {

// What the compiler knows in a hot loop. `Block` has the same numbers at run time.
template <AttentionKind kOwnKind, int kOwnWidth>
struct Shape {
  static constexpr AttentionKind kKind = kOwnKind;
  static constexpr int kWidth = kOwnWidth;
  static constexpr int kScoreWidth = kKind == AttentionKind::kGat ? 1 : kWidth;
  static constexpr int kKeyAt = kKind == AttentionKind::kGatv2 ? 0 : kWidth;
  static constexpr int kSourceLength = kKeyAt + kScoreWidth;
  static constexpr int kTargetLength = kScoreWidth + kWidth + 3;
};

// Calls body(the Shape).
template <class Body>
GRAPHFUSE_INLINE void with_shape(AttentionKind kind, int width, const Body& body) {
  with_vector_count<kWidestNarrowHead>(width, [&](auto count) {
    if (kind == AttentionKind::kGat) body(Shape<AttentionKind::kGat, count()>{});
    if (kind == AttentionKind::kGatv2) body(Shape<AttentionKind::kGatv2, count()>{});
    if (kind == AttentionKind::kDot) body(Shape<AttentionKind::kDot, count()>{});
  });
}

// Moves a whole block of one row between [heads, width] and [width, heads], by shuffles.
template <bool kToColumns, class T>
__attribute__((noinline)) void transpose(const T* __restrict from, T* __restrict to, int width) {
  with_vector_count<kWidestNarrowHead>(width, [&](auto count) {
    for (int head = 0; head < kLanes<T>; ++head) {
      for (int c = 0; c < count(); ++c) {
        const int by_head = head * count() + c, by_column = c * kLanes<T> + head;
        to[kToColumns ? by_column : by_head] = from[kToColumns ? by_head : by_column];
      }
    }
  });
}

// A block of heads of a [rows, heads, width] tensor, which may be null.
template <class T>
class BlockOf {
 public:
  BlockOf(void* tensor, const Attention& attention, int64_t first_head, int width)
      : data_(tensor ? static_cast<T*>(tensor) + first_head * width : nullptr),
        stride_(attention.heads * width),
        width_(width),
        heads_(std::min<int64_t>(kLanes<T>, attention.heads - first_head)) {}

  explicit operator bool() const { return data_; }

  // For a width of 1. Here and in `read`, lanes past the last head are zero.
  GRAPHFUSE_INLINE Vec<T> get(int64_t row) const {
    const T* const from = data_ + row * stride_;
    return heads_ == kLanes<T> ? load(from) : load(from, heads_);
  }
  GRAPHFUSE_INLINE void set(int64_t row, Vec<T> x) const {
    T* const to = data_ + row * stride_;
    heads_ == kLanes<T> ? store(to, x) : store(to, x, heads_);
  }

  GRAPHFUSE_INLINE void read(int64_t row, Vec<T>* columns) const {
    if (width_ == 1) {
      columns[0] = get(row);
    } else if (heads_ == kLanes<T>) {
      transpose<true>(data_ + row * stride_, reinterpret_cast<T*>(columns), width_);
    } else {
      read_padded(data_ + row * stride_, reinterpret_cast<T*>(columns));
    }
  }

  GRAPHFUSE_INLINE void write(int64_t row, const Vec<T>* columns) const {
    if (width_ == 1) {
      set(row, columns[0]);
    } else if (heads_ == kLanes<T>) {
      transpose<false>(reinterpret_cast<const T*>(columns), data_ + row * stride_, width_);
    } else {
      write_padded(reinterpret_cast<const T*>(columns), data_ + row * stride_);
    }
  }

 private:
  // The last block may have fewer heads than lanes, and so goes by way of a whole one.
  __attribute__((noinline)) void read_padded(const T* from, T* columns) const {
    T whole[kWidestNarrowHead * kLanes<T>] = {};
    for_each_vector<T>(heads_ * width_,
                       [&](int64_t at, auto lanes) { store(whole + at, load(from + at, lanes)); });
    transpose<true>(whole, columns, width_);
  }
  __attribute__((noinline)) void write_padded(const T* columns, T* to) const {
    T whole[kWidestNarrowHead * kLanes<T>];
    transpose<false>(columns, whole, width_);
    for_each_vector<T>(heads_ * width_,
                       [&](int64_t at, auto lanes) { store(to + at, load(whole + at), lanes); });
  }

  T* data_;
  int64_t stride_;
  int width_, heads_;
};

// A matrix of vectors.
template <class T>
class Records {
 public:
  Records(int64_t rows, int length) : length_(length), data_(rows * length * kLanes<T>) {}

  int length() const { return length_; }
  GRAPHFUSE_INLINE Vec<T>* operator[](int64_t row) const {
    return reinterpret_cast<Vec<T>*>(data_.data()) + row * length_;
  }
  void clear(int64_t begin, int64_t end) const {
    std::fill((*this)[begin], (*this)[end], Vec<T>{});
  }

 private:
  int length_;
  Buffer<T> data_;
};

// One block of heads of all the caller's tensors.
template <class T>
struct Block {
  using V = Vec<T>;
  struct Inputs {
    BlockOf<T> value, source, target, att, edge_attr, edge_proj;
  };

  Block(const Attention& attention, int64_t first_head, int width)
      : attention(attention),
        kind(attention.kind),
        first_head(first_head),
        width(width),
        score_width(kind == AttentionKind::kGat ? 1 : width),
        key_at(kind == AttentionKind::kGatv2 ? 0 : width),
        features(attention.inputs.edge_proj ? attention.edge_features : 0),
        factor(attention.factor),
        x(of(attention.inputs)),
        d(of(attention.gradients)),
        out(of(attention.out, width)),
        scores(of(attention.scores, 1)),
        kept_out(of(attention.kept_out, width)),
        stats(of(attention.stats, 2)),
        tilt(of(attention.tilt, width)),
        proj(features, score_width) {
    if (x.att) x.att.read(0, att);
    for (int64_t f = 0; f < features; ++f) x.edge_proj.read(f, proj[f]);
  }

  // A source's record is its value, and from `key_at` on its operand in the score.
  int source_length() const { return key_at + score_width; }
  void pack_source(int64_t node, V* record) const {
    x.value.read(node, record);
    if (x.source) x.source.read(node, record + key_at);
  }

  // A target's record is its operand. For backward, g follows it, and then these.
  enum Number { kPeak, kInverse, kDelta, kNumbers };
  int target_length() const { return score_width + width + kNumbers; }

  // Given `tilt`, it also writes the gradient in `target`, while g is at hand.
  void pack_target(int64_t node, V* record) const {
    V *const g = record + score_width, *const numbers = g + width, kept[kWidestNarrowHead];
    x.target.read(node, record);
    out.read(node, g);
    stats.read(node, numbers);
    kept_out.read(node, kept);
    numbers[kDelta] = dot(g, kept);
    if (!tilt) return;
    tilt.read(node, kept);
    d.target.set(node, dot(g, kept));
  }

  GRAPHFUSE_INLINE const T* features_of(int64_t edge_id) const {
    return static_cast<const T*>(attention.inputs.edge_attr) + edge_id * features;
  }

  GRAPHFUSE_INLINE V dot(const V* a, const V* b) const {
    V sum{};
    for (int c = 0; c < width; ++c) sum = mul_add(a[c], b[c], sum);
    return sum;
  }

  const Attention& attention;
  const AttentionKind kind;
  const int64_t first_head;
  const int width, score_width, key_at;
  const int64_t features;
  const T factor;
  const Inputs x, d;  // the inputs, and the gradients in them
  const BlockOf<T> out, scores, kept_out, stats, tilt;
  const Records<T> proj;
  V att[kWidestNarrowHead] = {};

 private:
  BlockOf<T> of(void* tensor, int columns) const {
    return {tensor, attention, first_head, columns};
  }
  Inputs of(const AttentionInputs& all) const {
    return {of(all.value, width), of(all.source, score_width),    of(all.target, score_width),
            of(all.att, width),   of(all.edge_attr, score_width), of(all.edge_proj, score_width)};
  }
};

// What the workers of a pass share: a block, and the records at the far end of the edges.
template <class T>
struct Pass {
  const Block<T>& block;
  const Records<T>& far;
  double* tile_sums;  // for backward by target
};

// The record at the far end of an edge of the batch. It asks for that of a later edge too.
template <int kLength, class V>
GRAPHFUSE_INLINE const V* gather(const V* far, const Batch& batch, int edge) {
  prefetch(far + int64_t{batch.columns[edge + kAhead / 2]} * kLength, kLength * sizeof(V));
  return far + int64_t{batch.columns[edge]} * kLength;
}

}  // namespace graphfuse::GRAPHFUSE_ISA::narrow_heads
