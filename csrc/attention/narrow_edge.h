// One edge, for a block of narrow heads. The three passes share it, so all get the same scores.
//
// Its shape is known to the compiler, and its address is never taken, so it lives in registers.
#pragma once

#include "attention/narrow_nodes.h"
#include "core/math.h"
#include "dropout/mask.h"

namespace graphfuse::GRAPHFUSE_ISA::narrow_heads {

// Sets the columns of each edge's term.
template <class T>
void read_terms(const Block<T>& block, const Batch& batch, Vec<T>* __restrict terms) {
  if (!block.features) {
    for (int edge = 0; edge < batch.size; ++edge)
      block.x.edge_attr.read(batch.edge_ids[edge], terms + edge * block.score_width);
    return;
  }
  const int64_t features = block.features;
  for (int edge = 0; edge < batch.size; ++edge)
    prefetch(block.features_of(batch.edge_ids[edge]), features * sizeof(T));
  with_vector_count<kWidestNarrowHead>(block.score_width, [&](auto count) {
    constexpr int kWidth = count();
    const Vec<T>* const proj = block.proj[0];
    for (int edge = 0; edge < batch.size; ++edge) {
      const T* const attr = block.features_of(batch.edge_ids[edge]);
      Vec<T> sums[kWidth] = {};
      for (int64_t f = 0; f < features; ++f) {
        GRAPHFUSE_UNROLL
        for (int c = 0; c < kWidth; ++c)
          sums[c] = mul_add(splat(attr[f]), proj[f * kWidth + c], sums[c]);
      }
      GRAPHFUSE_UNROLL
      for (int c = 0; c < kWidth; ++c) terms[edge * kWidth + c] = sums[c];
    }
  });
}

// What only some calls have for each edge. A loop of its own finds it, so that the hot loops make
// no calls.
template <class T>
class Extras {
 public:
  explicit Extras(const Block<T>& block)
      : block_(block),
        terms(block.x.edge_attr ? kBatchEdges : 0, block.score_width),
        kept(block.attention.seed ? kBatchEdges : 0, 1) {}

  __attribute__((noinline)) void find(const Batch& batch) {
    const Attention& all = block_.attention;
    if (block_.x.edge_attr) read_terms(block_, batch, terms[0]);
    if (all.edge_seed) {
      const Mask<T> mask(*all.edge_seed, all.edge_dropout);
      for (int edge = 0; edge < batch.size; ++edge)
        is_dropped[edge] = mask.factor(batch.edge_ids[edge]) == 0;
    }
    if (!all.seed) return;
    const Mask<T> mask(*all.seed, all.dropout);
    for (int edge = 0; edge < batch.size; ++edge) {
      const uint64_t first = int64_t{batch.edge_ids[edge]} * all.heads + block_.first_head;
      T* const factors = reinterpret_cast<T*>(kept[edge]);
      for (int lane = 0; lane < kLanes<T>; ++lane) factors[lane] = mask.factor(first + lane);
    }
  }

 private:
  const Block<T>& block_;

 public:
  const Records<T> terms, kept;  // `kept` has dropout's factors
  bool is_dropped[kBatchEdges] = {};
};

// What a hot loop reads of its pass, copied so that its stores cannot alias it.
template <class T, class Shape>
struct Fixed {
  Fixed(const Block<T>& block, const Extras<T>& extras)
      : factor(splat(block.factor)),
        terms(block.x.edge_attr ? extras.terms[0] : nullptr),
        kept(block.attention.seed ? extras.kept[0] : nullptr),
        is_dropped(block.attention.edge_seed ? extras.is_dropped : nullptr) {
    std::copy_n(block.att, Shape::kWidth, att);
  }

  Vec<T> factor, att[Shape::kWidth];
  const Vec<T>*terms, *kept;
  const bool* is_dropped;
};

template <class T, class Shape>
class Edge {
  using V = Vec<T>;
  using Kind = AttentionKind;
  static constexpr Kind kKind = Shape::kKind;
  static constexpr int kWidth = Shape::kWidth, kScoreWidth = Shape::kScoreWidth;

 public:
  // `source` and `target` are the records of its ends.
  GRAPHFUSE_INLINE Edge(const Fixed<T, Shape>& fixed, int edge, const V* source, const V* target)
      : kept(fixed.kept ? fixed.kept[edge] : splat<T>(1)),
        fixed_(fixed),
        b_(target),
        is_dropped_(fixed.is_dropped && fixed.is_dropped[edge]) {
    for (int c = 0; c < kWidth; ++c) message[c] = source[c];
    for (int c = 0; c < kScoreWidth; ++c) a_[c] = source[Shape::kKeyAt + c];
    for (int c = 0; fixed.terms && c < kScoreWidth; ++c) {
      a_[c] += fixed.terms[edge * kScoreWidth + c];
      if constexpr (kKind == Kind::kDot) message[c] += fixed.terms[edge * kScoreWidth + c];
    }
    if constexpr (kKind == Kind::kDot) {
      score = dot(a_, b_) * fixed.factor;
    } else if constexpr (kKind == Kind::kGat) {
      score = leaky(before_leaky(0), 0);
    } else {
      for (int c = 0; c < kWidth; ++c)
        score = mul_add(leaky(before_leaky(c), c), fixed.att[c], score);
    }
    if (is_dropped_) score = splat<T>(-INFINITY);
  }

  GRAPHFUSE_INLINE V before_leaky(int c) const { return a_[c] + b_[c]; }

  // Sets `weight` and `ds`, given a target whose record is backward's. The caller may have a
  // gradient in the score itself.
  GRAPHFUSE_INLINE void differentiate(const BlockOf<T>& d_scores, const int32_t* ids, int edge) {
    const V* const numbers = g() + kWidth;
    const V p = exp_of_negative(score - numbers[Block<T>::kPeak]) * numbers[Block<T>::kInverse];
    weight = p * kept;
    if (is_dropped_) return;
    ds = p * (dot(g(), message) * kept - numbers[Block<T>::kDelta]);
    if (d_scores) ds += d_scores.get(ids[edge]);
  }

  GRAPHFUSE_INLINE const V* g() const { return b_ + kScoreWidth; }

  // The gradients that pass through the score, in column c of each operand.
  GRAPHFUSE_INLINE V in_source(int c) const { return through_score(c, b_[c]); }
  GRAPHFUSE_INLINE V in_target(int c) const { return through_score(c, a_[c]); }
  GRAPHFUSE_INLINE V in_att(int c) const { return leaky(ds, c) * before_leaky(c); }
  GRAPHFUSE_INLINE V in_term(int c) const {
    return kKind == Kind::kDot ? mul_add(weight, g()[c], in_source(c)) : in_source(c);
  }

  const V kept;  // dropout's factor
  V message[kWidth], score{}, weight{}, ds{};

 private:
  static GRAPHFUSE_INLINE V dot(const V* a, const V* b) {
    V sum{};
    for (int c = 0; c < kWidth; ++c) sum = mul_add(a[c], b[c], sum);
    return sum;
  }

  // x times the slope of the leaky ReLU in column c.
  GRAPHFUSE_INLINE V leaky(V x, int c) const { return before_leaky(c) > 0 ? x : x * fixed_.factor; }

  GRAPHFUSE_INLINE V through_score(int c, V other) const {
    if constexpr (kKind == Kind::kDot) return ds * fixed_.factor * other;
    return kKind == Kind::kGat ? leaky(ds, c) : leaky(ds, c) * fixed_.att[c];
  }

  const Fixed<T, Shape>& fixed_;
  V a_[kScoreWidth];  // the source's operand, with the edge term
  const V* b_;        // the target's
  const bool is_dropped_;
};

}  // namespace graphfuse::GRAPHFUSE_ISA::narrow_heads
