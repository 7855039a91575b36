// One head of the caller's tensors, and packed copies of its nodes.
//
// A pass takes the heads in turn, because far more nodes of one head fit in a cache. It packs all
// the nodes at the far end of the edges, and a sweep at a time those at the near end.
#pragma once

#include "attention/steps.h"
#include "core/chunks.h"

namespace graphfuse::GRAPHFUSE_ISA {

// One head of a [rows, heads, width] tensor, which may be null.
template <class T>
class HeadOf {
 public:
  HeadOf(void* tensor, const Attention& attention, int64_t head, int64_t width)
      : data_(tensor ? static_cast<T*>(tensor) + head * width : nullptr),
        width_(width),
        stride_(attention.heads * width),
        streams_(attention.streams && has_whole_lines(tensor, width * sizeof(T))) {}

  explicit operator bool() const { return data_; }
  GRAPHFUSE_INLINE T* operator[](int64_t row) const { return data_ + row * stride_; }
  GRAPHFUSE_INLINE void prefetch_row(int64_t row) const {
    if (data_) prefetch((*this)[row], width_ * sizeof(T));
  }

  // Sets each vector of a row to vector_at(column).
  template <class VectorAt>
  GRAPHFUSE_INLINE void write(int64_t row, const VectorAt& vector_at) const {
    T* const to = (*this)[row];
    if (streams_) {
      for (int64_t at = 0; at < width_; at += kLanes<T>) stream(to + at, vector_at(at));
    } else {
      for_each_vector<T>(width_,
                         [&](int64_t at, auto lanes) { store(to + at, vector_at(at), lanes); });
    }
  }

 private:
  T* data_;
  int64_t width_, stride_;
  bool streams_;
};

template <class T>
struct Head {
  struct Inputs {
    HeadOf<T> value, source, target, att, edge_attr, edge_proj;
  };

  Head(const Attention& attention, int64_t index, int64_t width)
      : attention(attention),
        kind(attention.kind),
        index(index),
        width(width),
        score_width(kind == AttentionKind::kGat ? 1 : width),
        factor(attention.factor),
        x(of(attention.inputs)),
        d(of(attention.gradients)),
        out(of(attention.out, width)),
        scores(of(attention.scores, 1)),
        kept_out(of(attention.kept_out, width)),
        stats(of(attention.stats, 2)),
        tilt(of(attention.tilt, width)),
        att(x.att ? 1 : 0, width) {
    if (x.att) att.set(0, x.att[0], width);
  }

  const Attention& attention;
  const AttentionKind kind;
  const int64_t index, width;
  const int64_t score_width;  // of `source`, `target` and the edge term
  const T factor;
  const Inputs x, d;  // the inputs, and the gradients in them
  const HeadOf<T> out, scores, kept_out, stats, tilt;
  const Padded<T> att;

 private:
  HeadOf<T> of(void* tensor, int64_t columns) const { return {tensor, attention, index, columns}; }
  Inputs of(const AttentionInputs& all) const {
    return {of(all.value, width), of(all.source, score_width),    of(all.target, score_width),
            of(all.att, width),   of(all.edge_attr, score_width), of(all.edge_proj, score_width)};
  }
};

// How many rows ahead packing prefetches. The hardware does not follow one head of each row.
constexpr int64_t kPackAhead = 8;

template <class T>
struct Sources {
  Sources(AttentionKind kind, int64_t rows, int64_t width)
      : value(rows, width),
        key(kind == AttentionKind::kDot ? rows : 0, width),
        score(kind == AttentionKind::kGat ? rows : 0) {}

  // Packs the rows [begin, end) of `nodes`.
  void pack(const Head<T>& head, const Sweep nodes, int64_t begin, int64_t end) const {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t node = nodes.node(row), later = nodes.node(std::min(row + kPackAhead, end - 1));
      head.x.value.prefetch_row(later);
      head.x.source.prefetch_row(later);
      value.set(row, head.x.value[node], head.width);
      if (head.kind == AttentionKind::kDot) key.set(row, head.x.source[node], head.width);
      if (head.kind == AttentionKind::kGat) score[row] = *head.x.source[node];
    }
  }

  Padded<T> value, key;
  Buffer<T> score;
};

template <class T>
struct Targets {
  // Side by side, so that an edge finds them in one cache line. Forward sets only `score`.
  struct Numbers {
    T score, peak, inverse, delta;
  };

  Targets(AttentionKind kind, int64_t rows, int64_t width, bool is_backward = true)
      : query(kind == AttentionKind::kGat ? 0 : rows, width),
        grad(is_backward ? rows : 0, width),
        numbers(rows) {}

  void pack_inputs(const Head<T>& head, const Sweep nodes, int64_t begin, int64_t end) const {
    for (int64_t row = begin; row < end; ++row) {
      head.x.target.prefetch_row(nodes.node(std::min(row + kPackAhead, end - 1)));
      const T* const target = head.x.target[nodes.node(row)];
      numbers[row].score = *target;
      if (head.kind != AttentionKind::kGat) query.set(row, target, head.width);
    }
  }

  // Given `tilt`, it also writes the gradient in `target`, while each row of `grad` is at hand.
  void pack(const Head<T>& head, const Sweep nodes, int64_t begin, int64_t end) const {
    pack_inputs(head, nodes, begin, end);
    for (int64_t row = begin; row < end; ++row) {
      const int64_t node = nodes.node(row), later = nodes.node(std::min(row + kPackAhead, end - 1));
      head.out.prefetch_row(later);
      head.kept_out.prefetch_row(later);
      head.tilt.prefetch_row(later);
      grad.set(row, head.out[node], head.width);
      numbers[row].peak = head.stats[node][0];
      numbers[row].inverse = head.stats[node][1];
      numbers[row].delta = dot(grad[row], head.kept_out[node], head.width);
      if (head.tilt) *head.d.target[node] = dot(grad[row], head.tilt[node], head.width);
    }
  }

  Padded<T> query, grad;
  Buffer<Numbers> numbers;
};

// What the workers of a pass share: a head, and the packed nodes at the far end of the edges.
template <class T, class Far>
struct Pass {
  const Head<T>& head;
  const Far& far;
  double* tile_sums;  // for backward by target
};

}  // namespace graphfuse::GRAPHFUSE_ISA
