// What attention knows of each edge of a batch: its score, its weight, and the gradient in its
// score. The three passes share it, whichever end of the edges their rows are.
#pragma once

#include "attention/edge_terms.h"
#include "core/math.h"
#include "dropout/mask.h"

namespace graphfuse::GRAPHFUSE_ISA {

template <class T>
class Edges {
  using V = Vec<T>;
  using Kind = AttentionKind;

 public:
  // With `by_source`, the rows of a batch are `sources` and its columns `targets`. Else the
  // reverse.
  Edges(const Head<T>& head, const Sources<T>& sources, const Targets<T>& targets, bool by_source)
      : head_(head),
        sources_(sources),
        targets_(targets),
        by_source_(by_source),
        terms_(head),
        has_terms_(head.x.edge_attr && head.kind != Kind::kGat),
        keys_(has_terms_ ? kBatchEdges : 0, head.width),
        messages_(has_terms_ && head.kind == Kind::kDot ? kBatchEdges : 0, head.width) {
    if (has_terms_)
      for (int edge = 0; edge < kBatchEdges; ++edge) each_[edge] = edge;
  }

  // Sets `scores`, and for GAT `before_leaky`.
  void score(const Batch& batch) {
    batch_ = &batch;
    if (head_.x.edge_attr) terms_.read(batch);
    if (head_.kind == Kind::kGat) {
      score_numbers();
    } else {
      score_rows();
    }
    if (!head_.attention.edge_seed) return;
    draw(*head_.attention.edge_seed, head_.attention.edge_dropout, 1, 0, remains_);
    transform(
        batch.size, scores, [&](V s, V remains) { return remains == 0 ? splat<T>(-INFINITY) : s; },
        scores, remains_);
  }

  // `weights`, which is `p` after dropout.
  const PerEdge<T>& drop_out() {
    const Attention& attention = head_.attention;
    if (!attention.seed) return p;
    draw(*attention.seed, attention.dropout, attention.heads, head_.index, factors_);
    transform(batch_->size, weights_, [&](V p, V factor) { return p * factor; }, p, factors_);
    return weights_;
  }

  // For backward: `score`, and then `p` and `delta` from what forward kept. Returns the weights.
  const PerEdge<T>& weigh_again(const Batch& batch) {
    if (!by_source_ || head_.kind != Kind::kGat) number_rows(batch);
    read_numbers(batch);
    score(batch);
    transform(
        batch.size, p, [&](V s, V peak, V inverse) { return exp_of_negative(s - peak) * inverse; },
        scores, peak_, inverse_);
    return drop_out();
  }

  // ds = weights * (g . message) - p * delta + the caller's gradient in the scores
  void differentiate() {
    const auto [far, near] = far_and_near(messages(), grads());
    dot_rows(batch_->size, far, near, ds);
    if (head_.attention.seed)
      transform(batch_->size, ds, [&](V dot, V factor) { return dot * factor; }, ds, factors_);
    transform(
        batch_->size, ds, [&](V dot, V p, V delta) { return p * (dot - delta); }, ds, p, delta);
    complete_ds();
  }

  // Only the parts of ds that need no dot product.
  void differentiate_partly() {
    transform(batch_->size, ds, [&](V p, V delta) { return -p * delta; }, p, delta);
    complete_ds();
  }

  void number_rows(const Batch& batch) {
    for (const Segment segment : batch) fill(segment, rows_, segment.row);
  }

  // The source's part of the score, with the edge term.
  EdgeRows<T> keys() const {
    if (has_terms_) return {keys_, each_};
    return {head_.kind == Kind::kDot ? sources_.key : sources_.value, source_rows()};
  }
  EdgeRows<T> messages() const {
    if (has_terms_ && head_.kind == Kind::kDot) return {messages_, each_};
    return {sources_.value, source_rows()};
  }
  EdgeRows<T> queries() const { return {targets_.query, target_rows()}; }
  EdgeRows<T> grads() const { return {targets_.grad, target_rows()}; }
  const EdgeTerms<T>& terms() const { return terms_; }

  PerEdge<T> before_leaky, scores, p, delta, ds;

 private:
  const int32_t* source_rows() const { return by_source_ ? rows_ : batch_->columns; }
  const int32_t* target_rows() const { return by_source_ ? batch_->columns : rows_; }

  auto far_and_near(EdgeRows<T> of_sources, EdgeRows<T> of_targets) const {
    return by_source_ ? std::pair(of_targets, of_sources) : std::pair(of_sources, of_targets);
  }

  void read_numbers(const Batch& batch) {
    const int32_t* const rows = by_source_ ? batch.columns : rows_;
    const auto* const numbers = targets_.numbers.data();
    const int size = batch.size;
    // In two loops, so that the compiler moves all four at once, and then sorts whole vectors.
    for (int edge = 0; edge < size; ++edge) numbers_[edge] = numbers[rows[edge]];
    for (int edge = 0; edge < ceil_div(size, kLanes<T>) * kLanes<T>; ++edge) {
      target_score_.values[edge] = numbers_[edge].score;
      peak_.values[edge] = numbers_[edge].peak;
      inverse_.values[edge] = numbers_[edge].inverse;
      delta.values[edge] = numbers_[edge].delta;
    }
  }

  void score_numbers() {
    const Batch& batch = *batch_;
    const T* const source = sources_.score.data();
    if (by_source_) {
      for (const Segment segment : batch) fill(segment, before_leaky, source[segment.row]);
    } else {
      for (int edge = 0, size = batch.size; edge < size; ++edge)
        before_leaky[edge] = source[batch.columns[edge]];
      for (const Segment segment : batch)
        fill(segment, target_score_, targets_.numbers[segment.row].score);
    }
    if (head_.x.edge_attr) {
      for (int edge = 0; edge < batch.size; ++edge) before_leaky[edge] += *terms_.terms()[edge];
    }
    for (int edge = 0, size = batch.size; edge < size; edge += kLanes<T>) {
      const V z = load<T>(before_leaky + edge) + load<T>(target_score_ + edge);
      store<T>(before_leaky + edge, z);
      store<T>(scores + edge, z > 0 ? z : z * head_.factor);
    }
  }

  void score_rows() {
    const int size = batch_->size;
    const T factor = head_.factor;
    if (has_terms_) add_terms(head_.kind == Kind::kDot ? sources_.key : sources_.value, keys_);
    const auto [far, near] = far_and_near(keys(), queries());
    if (head_.kind == Kind::kDot) {
      if (has_terms_) add_terms(sources_.value, messages_);
      dot_rows(size, far, near, scores);
      transform(size, scores, [=](V dot) { return dot * factor; }, scores);
    } else {
      reduce_rows(size, far, near, scores, [=, att = head_.att[0]](V sum, V a, V b, int64_t at) {
        const V z = a + b;
        return mul_add(z > 0 ? z : z * factor, load(att + at), sum);
      });
    }
  }

  void add_terms(const Padded<T>& matrix, const Padded<T>& out) const {
    const EdgeRows<T> rows(matrix, source_rows());
    for (int edge = 0; edge < batch_->size; ++edge) {
      const T *const row = rows[edge], *const term = terms_.terms()[edge];
      T* const to = out[edge];
      prefetch(rows[edge + kAhead], rows.stride * sizeof(T));
      for (int64_t at = 0; at < rows.stride; at += kLanes<T>)
        store(to + at, load(row + at) + load(term + at));
    }
  }

  void complete_ds() {
    if (head_.scores) {
      for (int edge = 0; edge < batch_->size; ++edge)
        ds[edge] += *head_.scores[batch_->edge_ids[edge]];
    }
    if (!head_.attention.edge_seed) return;
    transform(
        batch_->size, ds, [&](V ds, V remains) { return remains == 0 ? V{} : ds; }, ds, remains_);
  }

  // Dropout's factors for the elements id * stride + offset of a mask.
  __attribute__((noinline)) void draw(int64_t seed, double chance, uint32_t stride, uint32_t offset,
                                      T* __restrict out) const {
    const Mask<T> mask(seed, chance);
    const int32_t* const ids = batch_->edge_ids;
    for (int edge = 0, size = batch_->size; edge < size; ++edge)
      out[edge] = mask.factor(uint64_t{static_cast<uint32_t>(ids[edge])} * stride + offset);
  }

  const Head<T>& head_;
  const Sources<T>& sources_;
  const Targets<T>& targets_;
  const bool by_source_;
  const EdgeTerms<T> terms_;
  const bool has_terms_;             // that are as wide as a head
  const Padded<T> keys_, messages_;  // with those added
  const Batch* batch_ = nullptr;
  PerEdge<int32_t> rows_, each_;
  PerEdge<T> target_score_, peak_, inverse_, remains_, factors_, weights_;
  typename Targets<T>::Numbers numbers_[kBatchEdges] = {};
};

}  // namespace graphfuse::GRAPHFUSE_ISA
