// The edge term t of a batch, and the gradients that come from the one in t.
#pragma once

#include "attention/head.h"

namespace graphfuse::GRAPHFUSE_ISA {

template <class T>
class EdgeTerms {
 public:
  // Without edge_attr it takes no memory.
  explicit EdgeTerms(const Head<T>& head)
      : head_(head),
        features_(head.x.edge_proj ? head.attention.edge_features : 0),
        width_(head.score_width),
        terms_(head.x.edge_attr ? kBatchEdges : 0, width_),
        attr_(features_ ? kBatchEdges + kProductRows : 0, features_),
        proj_(features_, width_),
        d_attr_(features_ && head.d.edge_attr ? kBatchEdges : 0, features_),
        d_proj_(head.d.edge_proj ? features_ + kProductRows : 0, width_),
        proj_transposed_(head.d.edge_attr ? width_ : 0, features_) {
    for (int64_t f = 0; f < features_; ++f) proj_.set(f, head.x.edge_proj[f], width_);
    if (features_)
      attr_.clear(kBatchEdges + kProductRows);  // `multiply` reads past the last edge and feature
    if (!head.d.edge_attr) return;
    proj_transposed_.clear(width_);
    for (int64_t f = 0; f < features_; ++f) {
      for (int64_t column = 0; column < width_; ++column)
        proj_transposed_[column][f] = proj_[f][column];
    }
  }

  // A row for each edge of the last batch. Backward overwrites it with the gradient in t.
  const Padded<T>& terms() const { return terms_; }

  void read(const Batch& batch) const {
    // The edges lie all over memory, so all their lines are asked for before the first is needed.
    const int64_t columns = features_ ? features_ : width_;
    for (int edge = 0; edge < batch.size; ++edge) {
      prefetch(row_of(head_.attention.inputs.edge_attr, batch, edge), columns * sizeof(T));
    }
    for (int edge = 0; edge < batch.size; ++edge) {
      (features_ ? attr_ : terms_)
          .set(edge, row_of(head_.attention.inputs.edge_attr, batch, edge), columns);
    }
    if (features_) multiply(batch.size, features_, attr_[0], attr_.stride(), 1, proj_, terms_);
  }

  // Writes or adds to the gradient in edge_attr, and adds that in edge_proj to `sums`, [F, width].
  void pass_on_gradients(const Batch& batch, double* sums) const {
    if (head_.d.edge_proj) {
      multiply(features_, batch.size, attr_[0], 1, attr_.stride(), terms_, d_proj_);
      for (int64_t f = 0; f < features_; ++f) add_to(sums + f * width_, d_proj_[f], width_);
    }
    if (!head_.d.edge_attr) return;
    if (features_)
      multiply(batch.size, width_, terms_[0], terms_.stride(), 1, proj_transposed_, d_attr_);
    const bool adds = features_ && head_.index > 0;  // all heads share the features
    for (int edge = 0; edge < batch.size; ++edge) {
      const T* const from = (features_ ? d_attr_ : terms_)[edge];
      T* const to = row_of(head_.attention.gradients.edge_attr, batch, edge);
      for_each_vector<T>(features_ ? features_ : width_, [&](int64_t at, auto lanes) {
        store(to + at, adds ? load(from + at) + load(to + at, lanes) : load(from + at), lanes);
      });
    }
  }

 private:
  // An edge's part of edge_attr, or of the gradient in it.
  GRAPHFUSE_INLINE T* row_of(void* tensor, const Batch& batch, int edge) const {
    const int64_t id = batch.edge_ids[edge];
    const int64_t at =
        features_ ? id * features_ : (id * head_.attention.heads + head_.index) * width_;
    return static_cast<T*>(tensor) + at;
  }

  const Head<T>& head_;
  const int64_t features_, width_;
  const Padded<T> terms_, attr_, proj_, d_attr_, d_proj_, proj_transposed_;
};

}  // namespace graphfuse::GRAPHFUSE_ISA
