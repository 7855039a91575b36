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
  enum { kPeak, kSum, kWeighted, kMostLength = 1 + 2 * (1 + kWidestNarrowHead) };

 public:
  Forward(const Pass<T>& pass, int64_t rows)
      : pass_(pass),
        block_(pass.block),
        positive_(1 + block_.width),
        targets_(rows, block_.score_width),
        states_(rows, 1 + positive_ * (block_.tilt ? 2 : 1)) {}

  void start(const Sweep& sweep) {
    for (int64_t row = 0; row < sweep.size; ++row) {
      block_.x.target.read(sweep.node(row), targets_[row]);
      reset(states_[row]);
    }
  }

  void add(const Batch& batch) {
    for (const auto [row, begin, end] : batch) {
      V state[kMostLength];
      reset(state);
      for (int i = begin; i < end; ++i) {
        const Edge<T> edge(block_, batch, i, pass_.gather(batch, i), targets_[row]);
        if (block_.scores) block_.scores.set(edge.id, edge.score);
        const auto [decay, w] = raise_peak(state[kPeak], edge.score);
        add_edge(state, decay, w, edge);
        if (block_.tilt)
          add_edge(state + positive_, decay, edge.before_leaky(0) > 0 ? w : V{}, edge);
      }
      merge(states_[row], state);
    }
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

  GRAPHFUSE_INLINE void add_edge(V* state, V decay, V w, const Edge<T>& edge) const {
    state[kSum] = mul_add(state[kSum], decay, w);
    w *= edge.kept;
    for (int c = 0; c < block_.width; ++c)
      state[kWeighted + c] = mul_add(w, edge.message[c], state[kWeighted + c] * decay);
  }

  GRAPHFUSE_INLINE void merge(V* state, const V* more) const {
    const auto [on_old, on_new] = raise_peak(state[kPeak], more[kPeak]);
    for (int i = kSum; i < states_.length(); ++i)
      state[i] = mul_add(more[i], on_new, state[i] * on_old);
  }

  const Pass<T>& pass_;
  const Block<T>& block_;
  const int positive_;  // how far the sums over positive scores lie behind the others
  const Records<T> targets_, states_;
};

// What the two passes of backward have in common: a record and plain sums for each row.
template <class T>
class Backward {
 public:
  void absorb(const Backward& other, int64_t row) const {
    add_to_row(row, other.sums_[row]);
    other.sums_.clear(row, row + 1);
  }

 protected:
  Backward(const Pass<T>& pass, int64_t rows, int record_length, int num_sums)
      : pass_(pass), block_(pass.block), own_(rows, record_length), sums_(rows, num_sums) {}

  GRAPHFUSE_INLINE void add_to_row(int64_t row, const Vec<T>* more) const {
    for (int i = 0; i < sums_.length(); ++i) sums_[row][i] += more[i];
  }

  const Pass<T>& pass_;
  const Block<T>& block_;
  const Records<T> own_, sums_;
};

// The gradients in `value` and `source`. A row's sums are laid out as a source's record is.
template <class T>
class BySource : public Backward<T> {
  using Backward<T>::pass_, Backward<T>::block_, Backward<T>::own_, Backward<T>::sums_;

 public:
  BySource(const Pass<T>& pass, int64_t rows)
      : Backward<T>(pass, rows, pass.block.source_length(), pass.block.source_length()) {}

  void start(const Sweep& sweep) {
    for (int64_t row = 0; row < sweep.size; ++row) block_.pack_source(sweep.node(row), own_[row]);
    sums_.clear(0, sweep.size);
  }

  void add(const Batch& batch) {
    for (const auto [row, begin, end] : batch) {
      Vec<T> sums[2 * kWidestNarrowHead];
      std::fill_n(sums, sums_.length(), Vec<T>{});
      for (int i = begin; i < end; ++i) {
        Edge<T> edge(block_, batch, i, own_[row], pass_.gather(batch, i));
        edge.differentiate();
        for (int c = 0; c < block_.width; ++c) sums[c] = mul_add(edge.weight, edge.g()[c], sums[c]);
        for (int c = 0; c < block_.score_width; ++c) sums[block_.key_at + c] += edge.in_source(c);
      }
      this->add_to_row(row, sums);
    }
  }

  void finish(const Sweep& sweep, int64_t, int64_t begin, int64_t end) const {
    for (int64_t row = begin; row < end; ++row) {
      block_.d.value.write(sweep.node(row), sums_[row]);
      if (block_.d.source) block_.d.source.write(sweep.node(row), sums_[row] + block_.key_at);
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
  using Backward<T>::pass_, Backward<T>::block_, Backward<T>::own_, Backward<T>::sums_;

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
    parameters_.clear(0, parameter_rows);
    for (const auto [row, begin, end] : batch) {
      V sums[kWidestNarrowHead];
      std::fill_n(sums, width, V{});
      for (int i = begin; i < end; ++i) {
        Edge<T> edge(block_, batch, i, pass_.gather(batch, i), own_[row]);
        edge.differentiate();
        for (int c = 0; c < width; ++c) sums[c] += edge.in_target(c);
        for (int c = 0; block_.x.att && c < width; ++c) parameters_[0][c] += edge.in_att(c);
        if (block_.d.edge_attr || block_.d.edge_proj) pass_on_term(edge);
      }
      this->add_to_row(row, sums);
    }
    const int64_t count = parameter_rows * width * kLanes<T>;
    add_to(pass_.tile_sums + batch.tile * count, reinterpret_cast<T*>(parameters_[0]), count);
  }

  void finish(const Sweep& sweep, int64_t, int64_t begin, int64_t end) const {
    for (int64_t row = begin; row < end; ++row) block_.d.target.write(sweep.node(row), sums_[row]);
  }

 private:
  __attribute__((noinline)) void pass_on_term(const Edge<T>& edge) const {
    V in_term[kWidestNarrowHead] = {};
    for (int c = 0; c < block_.score_width; ++c) in_term[c] = edge.in_term(c);
    if (!block_.features) return block_.d.edge_attr.write(edge.id, in_term);
    const T* const attr = static_cast<const T*>(block_.attention.inputs.edge_attr);
    T* const d_attr = static_cast<T*>(block_.attention.gradients.edge_attr);
    for (int64_t f = 0, at = edge.id * block_.features; f < block_.features; ++f, ++at) {
      V in_feature{};
      for (int c = 0; c < block_.score_width; ++c) {
        if (block_.d.edge_proj) parameters_[1 + f][c] += in_term[c] * attr[at];
        in_feature = mul_add(in_term[c], block_.proj[f][c], in_feature);
      }
      // All blocks share the features.
      if (d_attr) d_attr[at] = sum_lanes(in_feature) + (block_.first_head ? d_attr[at] : 0);
    }
  }

  const Records<T> parameters_;  // one batch's sums
};

}  // namespace graphfuse::GRAPHFUSE_ISA::narrow_heads
