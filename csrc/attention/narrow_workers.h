// The three passes for narrow heads, as workers of batches.h.
//
// Each sums a segment on its own before it adds it to the row, so long sums are rounded less often.
#pragma once

#include "attention/narrow_edge.h"

namespace graphfuse::GRAPHFUSE_ISA::narrow_heads {

template <class T>
class Forward {
  using V = Vec<T>;
  // A row's state: its peak, and its sums of w = exp(score - peak) and of w k m. For the tilt, the
  // same sums over positive scores follow.
  enum { kPeak, kSum, kWeighted };

 public:
  Forward(const Pass<T>& pass, int64_t rows)
      : pass_(pass),
        block_(pass.block),
        positive_(1 + block_.width),
        extras_(block_),
        targets_(rows, block_.score_width),
        states_(rows, 1 + positive_ * (block_.tilt ? 2 : 1)) {}

  void start(const Sweep& sweep) {
    for (int64_t row = 0; row < sweep.size; ++row) {
      block_.x.target.read(sweep.node(row), targets_[row]);
      reset(states_[row]);
    }
  }

  void add(const Batch& batch) {
    extras_.find(batch);
    with_shape(block_.kind, block_.width, [&](auto shape) { add_edges<decltype(shape)>(batch); });
  }

  void absorb(const Forward& other, int64_t row) const {
    merge(states_[row], other.states_[row]);
    reset(other.states_[row]);
  }

  void finish(const Sweep& sweep, int64_t, int64_t begin, int64_t end) const {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t node = sweep.node(row);
      const V *const state = states_[row], sum = state[kSum], inverse = sum == 0 ? V{} : 1 / sum;
      V columns[kWidestNarrowHead] = {};
      for (int c = 0; c < block_.width; ++c) columns[c] = state[kWeighted + c] * inverse;
      block_.out.write(node, columns);
      if (!block_.stats) continue;
      block_.kept_out.write(node, columns);
      const V stats[] = {state[kPeak], inverse};
      block_.stats.write(node, stats);
      if (!block_.tilt) continue;
      // A division, so that the tilt is exactly 0 where every score is positive.
      const V share = sum == 0 ? V{} : state[positive_ + kSum] / sum;
      for (int c = 0; c < block_.width; ++c) {
        const V lean = state[positive_ + kWeighted + c] - state[kWeighted + c] * share;
        columns[c] = lean * (1 - block_.factor) * inverse;
      }
      block_.tilt.write(node, columns);
    }
  }

 private:
  // The peak starts finite, so that a score of -inf gives 0.
  GRAPHFUSE_INLINE void reset(V* state) const {
    state[kPeak] = splat(std::numeric_limits<T>::lowest());
    for (int i = kSum; i < states_.length(); ++i) state[i] = V{};
  }

  struct Factors {
    V on_old, on_new;
  };

  // Of the two factors one is always 1, so a single exponential serves.
  static GRAPHFUSE_INLINE Factors raise_peak(V& peak, V score) {
    const auto is_higher = score > peak;
    const V lower = exp_of_negative(is_higher ? peak - score : score - peak);
    const V one = 1 + (score - score);  // NaN for a score of +inf, as exp(score - peak) is
    peak = is_higher ? score : peak;
    return {is_higher ? lower : splat<T>(1), is_higher ? one : lower};
  }

  template <class Shape>
  __attribute__((noinline)) void add_edges(const Batch& batch) const {
    constexpr int kSums = 1 + Shape::kWidth, kSets = Shape::kKind == AttentionKind::kGat ? 2 : 1;
    const Fixed<T, Shape> fixed(block_, extras_);
    const V* const far = pass_.far[0];
    const BlockOf<T> scores = block_.scores;
    for (const auto [row, begin, end] : batch) {
      V peak = splat(std::numeric_limits<T>::lowest()), sums[kSets][kSums] = {};
      const V* const target = targets_[row];
      for (int i = begin; i < end; ++i) {
        const Edge<T, Shape> edge(fixed, i, gather<Shape::kSourceLength>(far, batch, i), target);
        if (scores) scores.set(batch.edge_ids[i], edge.score);
        const Factors factors = raise_peak(peak, edge.score);
        for (int set = 0; set < kSets; ++set) {
          const V w = set == 0 ? factors.on_new : edge.before_leaky(0) > 0 ? factors.on_new : V{};
          sums[set][0] = mul_add(sums[set][0], factors.on_old, w);
          for (int c = 0; c < Shape::kWidth; ++c) {
            sums[set][1 + c] =
                mul_add(w * edge.kept, edge.message[c], sums[set][1 + c] * factors.on_old);
          }
        }
      }
      V* const state = states_[row];
      const Factors factors = raise_peak(state[kPeak], peak);
      for (int set = 0; set < kSets && (set == 0 || block_.tilt); ++set) {
        V* const own = state + kSum + set * kSums;
        for (int i = 0; i < kSums; ++i)
          own[i] = mul_add(sums[set][i], factors.on_new, own[i] * factors.on_old);
      }
    }
  }

  GRAPHFUSE_INLINE void merge(V* state, const V* more) const {
    const auto [on_old, on_new] = raise_peak(state[kPeak], more[kPeak]);
    for (int i = kSum; i < states_.length(); ++i)
      state[i] = mul_add(more[i], on_new, state[i] * on_old);
  }

  const Pass<T>& pass_;
  const Block<T>& block_;
  const int positive_;  // how far the sums over positive scores lie behind the others
  Extras<T> extras_;
  const Records<T> targets_, states_;
};

// What the two passes of backward have in common: a record and plain sums for each row.
template <class T>
class Backward {
 public:
  void absorb(const Backward& other, int64_t row) const {
    for (int i = 0; i < sums_.length(); ++i) sums_[row][i] += other.sums_[row][i];
    other.sums_.clear(row, row + 1);
  }

 protected:
  Backward(const Pass<T>& pass, int64_t rows, int record_length, int num_sums)
      : pass_(pass),
        block_(pass.block),
        extras_(block_),
        own_(rows, record_length),
        sums_(rows, num_sums) {}

  const Pass<T>& pass_;
  const Block<T>& block_;
  Extras<T> extras_;
  const Records<T> own_, sums_;
};

// The gradients in `value` and `source`. A row's sums are laid out as a source's record is.
template <class T>
class BySource : public Backward<T> {
  using Backward<T>::pass_, Backward<T>::block_, Backward<T>::extras_, Backward<T>::own_,
      Backward<T>::sums_;

 public:
  BySource(const Pass<T>& pass, int64_t rows)
      : Backward<T>(pass, rows, pass.block.source_length(), pass.block.source_length()) {}

  void start(const Sweep& sweep) {
    for (int64_t row = 0; row < sweep.size; ++row) block_.pack_source(sweep.node(row), own_[row]);
    sums_.clear(0, sweep.size);
  }

  void add(const Batch& batch) {
    extras_.find(batch);
    with_shape(block_.kind, block_.width, [&](auto shape) { add_edges<decltype(shape)>(batch); });
  }

  void finish(const Sweep& sweep, int64_t, int64_t begin, int64_t end) const {
    for (int64_t row = begin; row < end; ++row) {
      block_.d.value.write(sweep.node(row), sums_[row]);
      if (block_.d.source) block_.d.source.write(sweep.node(row), sums_[row] + block_.key_at);
    }
  }

 private:
  template <class Shape>
  __attribute__((noinline)) void add_edges(const Batch& batch) const {
    const Fixed<T, Shape> fixed(block_, extras_);
    const Vec<T>* const far = pass_.far[0];
    const BlockOf<T> d_scores = block_.scores;
    for (const auto [row, begin, end] : batch) {
      Vec<T> sums[Shape::kSourceLength] = {};
      const Vec<T>* const source = own_[row];
      for (int i = begin; i < end; ++i) {
        Edge<T, Shape> edge(fixed, i, source, gather<Shape::kTargetLength>(far, batch, i));
        edge.differentiate(d_scores, batch.edge_ids, i);
        for (int c = 0; c < Shape::kWidth; ++c)
          sums[c] = mul_add(edge.weight, edge.g()[c], sums[c]);
        for (int c = 0; c < Shape::kScoreWidth; ++c) sums[Shape::kKeyAt + c] += edge.in_source(c);
      }
      for (int c = 0; c < Shape::kSourceLength; ++c) sums_[row][c] += sums[c];
    }
  }
};

// The rows that each tile adds up for the gradients in parameters: one for att, F for edge_proj.
template <class T>
int64_t count_parameter_rows(const Block<T>& block) {
  return 1 + (block.d.edge_proj ? block.features : 0);
}

// The gradients in `target`, `att` and the edge term.
template <class T>
class ByTarget : public Backward<T> {
  using V = Vec<T>;
  using Backward<T>::pass_, Backward<T>::block_, Backward<T>::extras_, Backward<T>::own_,
      Backward<T>::sums_;

 public:
  ByTarget(const Pass<T>& pass, int64_t rows)
      : Backward<T>(pass, rows, pass.block.target_length(), pass.block.score_width),
        parameters_(count_parameter_rows(block_), block_.score_width) {}

  void start(const Sweep& sweep) {
    for (int64_t row = 0; row < sweep.size; ++row) block_.pack_target(sweep.node(row), own_[row]);
    sums_.clear(0, sweep.size);
  }

  void add(const Batch& batch) {
    const int width = block_.score_width;
    const int64_t parameter_rows = count_parameter_rows(block_);
    extras_.find(batch);
    with_shape(block_.kind, block_.width, [&](auto shape) { add_edges<decltype(shape)>(batch); });
    with_vector_count<kWidestNarrowHead>(width, [&](auto count) {
      if (block_.d.edge_proj) pass_to_proj<count()>(batch);
      if (block_.d.edge_attr) pass_to_attr<count()>(batch);
    });
    const int64_t count = parameter_rows * width * kLanes<T>;
    add_to(pass_.tile_sums + batch.tile * count, reinterpret_cast<T*>(parameters_[0]), count);
  }

  void finish(const Sweep& sweep, int64_t, int64_t begin, int64_t end) const {
    for (int64_t row = begin; row < end; ++row) block_.d.target.write(sweep.node(row), sums_[row]);
  }

 private:
  // It leaves the gradient in each edge's term in the place of that term.
  template <class Shape>
  __attribute__((noinline)) void add_edges(const Batch& batch) const {
    constexpr int kWidth = Shape::kScoreWidth;
    const Fixed<T, Shape> fixed(block_, extras_);
    const V* const far = pass_.far[0];
    const BlockOf<T> d_scores = block_.scores;
    V *const in_terms = fixed.terms ? extras_.terms[0] : nullptr, in_att[kWidth] = {};
    for (const auto [row, begin, end] : batch) {
      V sums[kWidth] = {};
      const V* const target = own_[row];
      for (int i = begin; i < end; ++i) {
        Edge<T, Shape> edge(fixed, i, gather<Shape::kSourceLength>(far, batch, i), target);
        edge.differentiate(d_scores, batch.edge_ids, i);
        for (int c = 0; c < kWidth; ++c) {
          sums[c] += edge.in_target(c);
          if constexpr (Shape::kKind == AttentionKind::kGatv2) in_att[c] += edge.in_att(c);
          if (in_terms) in_terms[i * kWidth + c] = edge.in_term(c);
        }
      }
      for (int c = 0; c < kWidth; ++c) sums_[row][c] += sums[c];
    }
    for (int c = 0; c < kWidth; ++c) parameters_[0][c] = in_att[c];
  }

  template <int kWidth>
  void pass_to_proj(const Batch& batch) const {
    const V* const in_terms = extras_.terms[0];
    for (int64_t f = 0; f < block_.features; ++f) {
      V sums[kWidth] = {};
      for (int i = 0; i < batch.size; ++i) {
        const V feature = splat(block_.features_of(batch.edge_ids[i])[f]);
        GRAPHFUSE_UNROLL
        for (int c = 0; c < kWidth; ++c)
          sums[c] = mul_add(in_terms[i * kWidth + c], feature, sums[c]);
      }
      GRAPHFUSE_UNROLL
      for (int c = 0; c < kWidth; ++c) parameters_[1 + f][c] = sums[c];
    }
  }

  template <int kWidth>
  void pass_to_attr(const Batch& batch) const {
    T* const d_attr = static_cast<T*>(block_.attention.gradients.edge_attr);
    const auto is_a_head =
        first_lanes<V>(std::min<int64_t>(kLanes<T>, block_.attention.heads - block_.first_head));
    for (int i = 0; i < batch.size; ++i) {
      const V* const in_term = extras_.terms[i];
      const int64_t id = batch.edge_ids[i];
      if (!block_.features) block_.d.edge_attr.write(id, in_term);
      for (int64_t f = 0, at = id * block_.features; f < block_.features; ++f, ++at) {
        V in_feature{};
        for (int c = 0; c < kWidth; ++c)
          in_feature = mul_add(in_term[c], block_.proj[f][c], in_feature);
        // All blocks share the features. An idle lane is NaN where a feature is infinite.
        d_attr[at] = sum_lanes(is_a_head ? in_feature : V{}) + (block_.first_head ? d_attr[at] : 0);
      }
    }
  }

  const Records<T> parameters_;  // one batch's sums
};

}  // namespace graphfuse::GRAPHFUSE_ISA::narrow_heads
