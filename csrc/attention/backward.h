// Backward is a pass by source and a pass by target, so that each row owns the sums that it writes.
#pragma once

#include "attention/edges.h"

namespace graphfuse::GRAPHFUSE_ISA {

// For GATv2, with z = key + query: adds ds leaky'(z) to the first total, and ds leaky(z) to any
// second one.
template <int kSums, class T>
__attribute__((noinline)) void add_through_leaky(const Batch& batch, const Edges<T>& edges, T slope,
                                                 const std::array<Totals<T>, kSums>& totals) {
  add_edges<kSums>(batch, totals,
                   [=, keys = edges.keys(), queries = edges.queries(),
                    all = edges.ds.values](int edge) GRAPHFUSE_INLINE_LAMBDA {
                     const Vec<T> ds = splat(all[edge]), leaked = ds * slope;
                     return [=, key = keys[edge], query = queries[edge]](
                                int64_t at, Vec<T>* sums) GRAPHFUSE_INLINE_LAMBDA {
                       const Vec<T> z = load(key + at) + load(query + at), dz = z > 0 ? ds : leaked;
                       sums[0] += dz;
                       if constexpr (kSums > 1) sums[1] = mul_add(dz, z, sums[1]);
                     };
                   });
}

// For GAT: x leaky'(z)
template <class T>
GRAPHFUSE_INLINE void through_leaky(int size, const Edges<T>& edges, T slope, const PerEdge<T>& x,
                                    PerEdge<T>& out) {
  transform(
      size, out, [=](Vec<T> z, Vec<T> x) { return z > 0 ? x : x * slope; }, edges.before_leaky, x);
}

// The gradients in `value` and `source`.
template <class T>
class BySource {
 public:
  using Far = Targets<T>;

  BySource(const Pass<T, Far>& pass, int64_t rows)
      : head_(pass.head),
        sources_(head_.kind, rows, head_.width),
        edges_(head_, sources_, pass.far, true),
        as_message_(rows, head_.width),
        in_score_(rows, head_.width),
        numbers_(rows) {}

  void start(const Sweep& sweep) {
    sources_.pack(head_, sweep, 0, sweep.size);
    as_message_.clear(sweep.size);
    in_score_.clear(sweep.size);
    std::fill_n(numbers_.data(), sweep.size, T{0});
  }

  void add(const Batch& batch) {
    prefetch_rows(batch, as_message_);
    prefetch_rows(batch, in_score_);
    const PerEdge<T>& weights = edges_.weigh_again(batch);
    if (head_.kind == AttentionKind::kGat) {
      // The sum of weight leaky' (g . value) is value . (the sum of weight leaky' g).
      edges_.differentiate_partly();
      through_leaky(batch.size, edges_, head_.factor, edges_.ds, edges_.ds);
      through_leaky(batch.size, edges_, head_.factor, weights, sloped_);
      for (const Segment segment : batch) numbers_[segment.row] += sum_of(segment, edges_.ds);
      return add_weighted<2, T>(batch, edges_.grads(), {weights, sloped_},
                                {as_message_, in_score_});
    }
    edges_.differentiate();
    add_weighted<1, T>(batch, edges_.grads(), {weights}, {as_message_});
    if (head_.kind == AttentionKind::kDot) {
      add_weighted<1, T>(batch, edges_.queries(), {edges_.ds}, {in_score_});
    } else {
      add_through_leaky<1, T>(batch, edges_, head_.factor, {in_score_});
    }
  }

  void absorb(const BySource& other, int64_t row) const {
    as_message_.absorb(other.as_message_, row);
    in_score_.absorb(other.in_score_, row);
    numbers_[row] += std::exchange(other.numbers_[row], 0);
  }

  void finish(const Sweep& sweep, int64_t, int64_t begin, int64_t end) const {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t node = sweep.node(row);
      const T *const as_message = as_message_[row], *const in_score = in_score_[row];
      head_.d.value.write(node, [=, att = head_.att[0]](int64_t at) {
        return att ? mul_add(load(in_score + at), load(att + at), load(as_message + at))
                   : load(as_message + at);
      });
      if (head_.kind == AttentionKind::kDot) {
        head_.d.source.write(node, [&](int64_t at) { return load(in_score + at) * head_.factor; });
      } else if (head_.kind == AttentionKind::kGat) {
        *head_.d.source[node] = numbers_[row] + through_value(row);
      }
    }
    end_streaming();
  }

 private:
  // For GAT. A sum of 0 is left out, since no edge may have read the NaN that its value holds.
  T through_value(int64_t row) const {
    Vec<T> sum{};
    for (int64_t at = 0; at < in_score_.stride(); at += kLanes<T>) {
      const Vec<T> pull = load(in_score_[row] + at);
      sum = pull == 0 ? sum : mul_add(pull, load(sources_.value[row] + at), sum);
    }
    return sum_as_pairs<T>(sum);
  }

  const Head<T>& head_;
  const Sources<T> sources_;
  Edges<T> edges_;
  const Padded<T> as_message_, in_score_;  // the sums over a source's two roles
  const Buffer<T> numbers_;
  PerEdge<T> sloped_;
};

// What each tile adds up for the gradients in the parameters: a row for att, and F for edge_proj.
template <class T>
int64_t count_tile_sums(const Head<T>& head) {
  return (1 + (head.d.edge_proj ? head.attention.edge_features : 0)) * head.score_width;
}

// The gradients in `target`, `att` and the edge term.
template <class T>
class ByTarget {
  using V = Vec<T>;

 public:
  using Far = Sources<T>;

  ByTarget(const Pass<T, Far>& pass, int64_t rows)
      : head_(pass.head),
        tile_sums_(pass.tile_sums),
        targets_(head_.kind, rows, head_.width),
        edges_(head_, pass.far, targets_, false),
        sums_(rows, head_.score_width),
        att_sums_(head_.x.att ? rows : 0, head_.width) {}

  void start(const Sweep& sweep) {
    targets_.pack(head_, sweep, 0, sweep.size);
    sums_.clear(sweep.size);
    if (head_.x.att) att_sums_.clear(sweep.size);
  }

  void add(const Batch& batch) {
    prefetch_rows(batch, sums_);
    prefetch_rows(batch, att_sums_);
    const PerEdge<T>& weights = edges_.weigh_again(batch);
    edges_.differentiate();
    if (head_.kind == AttentionKind::kGat) {
      through_leaky(batch.size, edges_, head_.factor, edges_.ds, edges_.ds);
      for (const Segment segment : batch) *sums_[segment.row] += sum_of(segment, edges_.ds);
    } else if (head_.kind == AttentionKind::kDot) {
      add_weighted<1, T>(batch, edges_.keys(), {edges_.ds}, {sums_});
    } else {
      add_through_leaky<2, T>(batch, edges_, head_.factor, {sums_, att_sums_});
    }
    if (!head_.d.edge_attr && !head_.d.edge_proj) return;
    for (int edge = 0; edge < batch.size; ++edge) differentiate_term(edge, weights[edge]);
    edges_.terms().pass_on_gradients(batch, sums_of(batch.tile) + head_.score_width);
  }

  void absorb(const ByTarget& other, int64_t row) const {
    sums_.absorb(other.sums_, row);
    if (head_.x.att) att_sums_.absorb(other.att_sums_, row);
  }

  void finish(const Sweep& sweep, int64_t tile, int64_t begin, int64_t end) const {
    const T scale = head_.kind == AttentionKind::kDot ? head_.factor : 1;
    for (int64_t row = begin; row < end; ++row) {
      head_.d.target.write(sweep.node(row), [=, sums = sums_[row], att = head_.att[0]](int64_t at) {
        return load(sums + at) * (att ? load(att + at) : splat(scale));
      });
      if (head_.x.att) add_to(sums_of(tile), att_sums_[row], head_.width);
    }
    end_streaming();
  }

 private:
  double* sums_of(int64_t tile) const { return tile_sums_ + tile * count_tile_sums(head_); }

  GRAPHFUSE_INLINE void differentiate_term(int edge, T weight) const {
    T* const out = edges_.terms().terms()[edge];
    const T ds = edges_.ds[edge], scaled = ds * head_.factor;
    if (head_.kind == AttentionKind::kGat) return store(out, splat(ds));
    const T* const query = edges_.queries()[edge];
    if (head_.kind == AttentionKind::kDot) {
      const T* const grad = edges_.grads()[edge];
      for (int64_t at = 0; at < sums_.stride(); at += kLanes<T>) {
        store(out + at, mul_add(load(query + at), splat(scaled), load(grad + at) * weight));
      }
    } else {
      const T *const key = edges_.keys()[edge], *const att = head_.att[0];
      for (int64_t at = 0; at < sums_.stride(); at += kLanes<T>) {
        const V z = load(key + at) + load(query + at);
        store(out + at, (z > 0 ? splat(ds) : splat(scaled)) * load(att + at));
      }
    }
  }

  const Head<T>& head_;
  double* const tile_sums_;
  const Targets<T> targets_;
  Edges<T> edges_;
  const Padded<T> sums_, att_sums_;
};

}  // namespace graphfuse::GRAPHFUSE_ISA
