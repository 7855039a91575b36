// One edge, for a block of narrow heads. The three passes share it, so all get the same scores.
#pragma once

#include "attention/narrow_nodes.h"
#include "core/math.h"
#include "dropout/mask.h"

namespace graphfuse::GRAPHFUSE_ISA::narrow_heads {

template <class T>
class Edge {
  using V = Vec<T>;
  using Kind = AttentionKind;

 public:
  // `source` and `target` are the records of its ends.
  GRAPHFUSE_INLINE Edge(const Block<T>& block, const Batch& batch, int edge, const V* source,
                        const V* target)
      : id(batch.edge_ids ? batch.edge_ids[edge] : 0),
        message(source),
        block_(block),
        a_(source + block.key_at),
        b_(target) {
    if (block.x.edge_attr) add_term();
    if (block.kind == Kind::kDot) {
      score = block.dot(a_, b_) * block.factor;
    } else if (block.kind == Kind::kGat) {
      score = before_leaky(0) * slope(0);
    } else {
      for (int c = 0; c < block.width; ++c)
        score = mul_add(before_leaky(c) * slope(c), block.att[c], score);
    }
    const Attention& all = block.attention;
    is_dropped_ = all.edge_seed && Mask<T>(*all.edge_seed, all.edge_dropout).factor(id) == 0;
    if (is_dropped_) score = splat<T>(-INFINITY);
    if (all.seed) draw();
  }

  GRAPHFUSE_INLINE V before_leaky(int c) const { return a_[c] + b_[c]; }

  // Sets `weight` and `ds`, given a target whose record is backward's.
  GRAPHFUSE_INLINE void differentiate() {
    const V* const numbers = g() + block_.width;
    const V p = exp_of_negative(score - numbers[Block<T>::kPeak]) * numbers[Block<T>::kInverse];
    weight = p * kept;
    if (is_dropped_) return;
    ds = p * (block_.dot(g(), message) * kept - numbers[Block<T>::kDelta]);
    if (block_.scores) ds += block_.scores.get(id);
  }

  GRAPHFUSE_INLINE const V* g() const { return b_ + block_.score_width; }

  // The gradients that pass through the score, in column c of each operand.
  GRAPHFUSE_INLINE V in_source(int c) const { return through_score(c, b_); }
  GRAPHFUSE_INLINE V in_target(int c) const { return through_score(c, a_); }
  GRAPHFUSE_INLINE V in_att(int c) const { return ds * slope(c) * before_leaky(c); }
  GRAPHFUSE_INLINE V in_term(int c) const {
    return block_.kind == Kind::kDot ? mul_add(weight, g()[c], in_source(c)) : in_source(c);
  }

  const int64_t id;
  const V* message;
  V score{}, kept = splat<T>(1);  // `kept` is dropout's factor
  V weight{}, ds{};

 private:
  GRAPHFUSE_INLINE V slope(int c) const {
    return before_leaky(c) > 0 ? splat<T>(1) : splat(block_.factor);
  }

  GRAPHFUSE_INLINE V through_score(int c, const V* other) const {
    if (block_.kind == Kind::kDot) return ds * block_.factor * other[c];
    return block_.kind == Kind::kGat ? ds * slope(c) : ds * slope(c) * block_.att[c];
  }

  __attribute__((noinline)) void add_term() {
    V term[kWidestNarrowHead] = {};
    const T* const attr = static_cast<const T*>(block_.attention.inputs.edge_attr);
    if (!block_.features) block_.x.edge_attr.read(id, term);
    for (int64_t f = 0; f < block_.features; ++f) {
      const V feature = splat(attr[id * block_.features + f]);
      for (int c = 0; c < block_.score_width; ++c)
        term[c] = mul_add(feature, block_.proj[f][c], term[c]);
    }
    for (int c = 0; c < block_.score_width; ++c) a_with_term_[c] = a_[c] + term[c];
    a_ = a_with_term_;
    if (block_.kind != Kind::kDot) return;
    for (int c = 0; c < block_.width; ++c) message_with_term_[c] = message[c] + term[c];
    message = message_with_term_;
  }

  __attribute__((noinline)) void draw() {
    const Attention& all = block_.attention;
    const Mask<T> mask(*all.seed, all.dropout);
    const uint64_t first = id * all.heads + block_.first_head;
    alignas(kVectorBytes) T factors[kLanes<T>];
    for (int lane = 0; lane < kLanes<T>; ++lane) factors[lane] = mask.factor(first + lane);
    kept = load(factors);
  }

  const Block<T>& block_;
  const V *a_, *b_;  // the source's operand with the edge term, and the target's
  bool is_dropped_;
  V a_with_term_[kWidestNarrowHead], message_with_term_[kWidestNarrowHead];
};

}  // namespace graphfuse::GRAPHFUSE_ISA::narrow_heads
