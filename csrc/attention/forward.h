// Forward, with an online softmax: each row keeps its largest score so far, and its sums decay
// whenever that grows.
#pragma once

#include "attention/edges.h"

namespace graphfuse::GRAPHFUSE_ISA {

template <class T>
class Forward {
  using V = Vec<T>;

 public:
  using Far = Sources<T>;

  Forward(const Pass<T, Far>& pass, int64_t rows)
      : head_(pass.head),
        targets_(head_.kind, rows, head_.width, false),
        edges_(head_, pass.far, targets_, false),
        softmax_(rows),
        sums_(rows, head_.width),
        positive_sums_(head_.tilt ? rows : 0, head_.width) {}

  void start(const Sweep& sweep) {
    targets_.pack_inputs(head_, sweep, 0, sweep.size);
    std::fill_n(softmax_.data(), sweep.size, Softmax{});
    sums_.clear(sweep.size);
    if (head_.tilt) positive_sums_.clear(sweep.size);
  }

  void add(const Batch& batch) {
    if (head_.kind != AttentionKind::kGat) edges_.number_rows(batch);
    prefetch_rows(batch, sums_);
    prefetch_rows(batch, positive_sums_);
    edges_.score(batch);
    if (head_.scores) {
      for (int edge = 0; edge < batch.size; ++edge)
        *head_.scores[batch.edge_ids[edge]] = edges_.scores[edge];
    }
    exponentiate(batch);
    const PerEdge<T>& weights = edges_.drop_out();
    add_up(batch, edges_.p, &Softmax::sum);
    if (!head_.tilt)
      return add_weighted<1, T>(batch, edges_.messages(), {weights}, {{{sums_, decays_}}});

    const auto if_positive = [&](V z, V x) { return z > 0 ? x : V{}; };
    transform(batch.size, positive_, if_positive, edges_.before_leaky, edges_.p);
    add_up(batch, positive_, &Softmax::positive_sum);
    if (head_.attention.seed)
      transform(batch.size, positive_, if_positive, edges_.before_leaky, weights);
    add_weighted<2, T>(batch, edges_.messages(), {weights, positive_},
                       {{{sums_, decays_}, positive_sums_}});
  }

  void absorb(const Forward& other, int64_t row) const {
    Softmax &own = softmax_[row], more = std::exchange(other.softmax_[row], Softmax{});
    const T peak = std::max(own.peak, more.peak);
    const T a = exp_of_negative(splat(own.peak - peak))[0];
    const T b = exp_of_negative(splat(more.peak - peak))[0];
    own = {peak, a * own.sum + b * more.sum, a * own.positive_sum + b * more.positive_sum};
    sums_.absorb(other.sums_, row, a, b);
    if (head_.tilt) positive_sums_.absorb(other.positive_sums_, row, a, b);
  }

  void finish(const Sweep& sweep, int64_t, int64_t begin, int64_t end) const {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t node = sweep.node(row);
      const auto [peak, sum, positive_sum] = softmax_[row];
      const T inverse = sum == 0 ? 0 : 1 / sum;
      const auto out = [=, sums = sums_[row]](int64_t at) { return load(sums + at) * inverse; };
      head_.out.write(node, out);
      if (!head_.stats) continue;
      head_.kept_out.write(node, out);
      head_.stats[node][0] = peak;
      head_.stats[node][1] = inverse;
      if (!head_.tilt) continue;
      // A division, so that the tilt is exactly 0 where every score is positive.
      const T share = sum == 0 ? 0 : positive_sum / sum, scale = (1 - head_.factor) * inverse;
      head_.tilt.write(node, [=, sums = sums_[row], positive = positive_sums_[row]](int64_t at) {
        return (load(positive + at) - load(sums + at) * share) * scale;
      });
    }
    end_streaming();
  }

 private:
  struct Softmax {
    T peak = std::numeric_limits<T>::lowest();  // finite, so that a score of -inf gives 0
    T sum = 0, positive_sum = 0;
  };

  // Raises each row's peak. Sets p to exp(score - peak), and `decays_` to exp(old peak - peak).
  void exponentiate(const Batch& batch) {
    int index = 0;
    for (const Segment segment : batch) {
      T& peak = softmax_[segment.row].peak;
      const T raised = largest_of(segment, edges_.scores, peak);
      decays_[index++] = peak - raised;
      fill(segment, peaks_, peak = raised);
    }
    transform(index, decays_, [&](V gap) { return exp_of_negative(gap); }, decays_);
    transform(
        batch.size, edges_.p, [&](V s, V peak) { return exp_of_negative(s - peak); }, edges_.scores,
        peaks_);
  }

  GRAPHFUSE_INLINE void add_up(const Batch& batch, const PerEdge<T>& values,
                               T Softmax::* field) const {
    const T* decay = decays_;
    for (const Segment segment : batch) {
      T& sum = softmax_[segment.row].*field;
      sum = sum * *decay++ + sum_of(segment, values);
    }
  }

  const Head<T>& head_;
  const Targets<T> targets_;
  Edges<T> edges_;
  const Buffer<Softmax> softmax_;
  const Padded<T> sums_, positive_sums_;
  PerEdge<T> peaks_, positive_;
  PerEdge<T> decays_;  // for each segment
};

}  // namespace graphfuse::GRAPHFUSE_ISA
