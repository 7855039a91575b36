// spmm's kernels against plain loops. Inputs are multiples of 1/8, so messages tie exactly.
#include "spmm/api.h"

#include "check.h"

namespace graphfuse {
namespace {

// A random matrix of context.rows targets, laid out in both directions. Without heads it has no
// weights either.
class Problem {
 public:
  Problem(const Context& context, int32_t sources, int64_t num_edges, int64_t heads,
          int64_t block_rows)
      : context_(context),
        by_source_(context),
        is_weighted_(heads > 0),
        heads_(std::max<int64_t>(heads, 1)),
        stride_(heads_ * context.width),
        edges_(context.rows, sources, num_edges),
        weights_(is_weighted_ ? draw(num_edges * heads, -8, 8) : Values(num_edges, 1.0)),
        x_(draw(sources * stride_)),
        grad_(draw(context.rows * stride_)) {
    by_source_.rows = sources;
    const int32_t *rows = edges_.rows.data(), *columns = edges_.columns.data();
    gf_build_layout(rows, columns, num_edges, context.rows, sources, block_rows, 0, 0, 1, 2,
                    &layout_);
    gf_build_layout(columns, rows, num_edges, sources, context.rows, block_rows, 0, 0, 1, 2,
                    &transpose_);
  }
  ~Problem() {
    gf_free_layout(layout_);
    gf_free_layout(transpose_);
  }

  void check_sum() const {
    const Values row_scale = draw(context_.rows), col_scale = draw(by_source_.rows);
    Values expected(grad_.size());
    for_each_message([&](int64_t from, int64_t to, int64_t entry) {
      expected[to] +=
          row_scale[to / stride_] * weights_[entry] * col_scale[from / stride_] * x_[from];
    });
    Array x(context_.dtype, x_), out(context_.dtype, expected.size()), weights = arranged(layout_);
    Array rows(compute(context_), row_scale), columns(compute(context_), col_scale);
    gf_spmm_sum(CTX(context_), heads_, layout_, weights.data(), 512, 1, x.data(), rows.data(),
                columns.data(), out.data());
    expect(out.matches(expected, stride_), "spmm's sum", context_);
  }

  void check_maximum(double sign) const {
    Values peaks(grad_.size(), -INFINITY), ties(grad_.size()), expected(grad_.size());
    Values d_x(x_.size()), d_weights(weights_.size());
    for_each_message([&](int64_t from, int64_t to, int64_t entry) {
      peaks[to] = std::max(peaks[to], sign * weights_[entry] * x_[from]);
    });
    for_each_message([&](int64_t from, int64_t to, int64_t entry) {
      if (sign * weights_[entry] * x_[from] < peaks[to]) return;
      expected[to] = sign * peaks[to];
      ties[to] += 1;
      d_x[from] += weights_[entry] * grad_[to];
      d_weights[entry] += x_[from] * grad_[to];
    });

    const DType wide = compute(context_);
    Array x(context_.dtype, x_), out(context_.dtype, expected.size()), weights = arranged(layout_);
    Array kept(wide, peaks.size()), counts(wide, ties.size()), shares(wide, grad_);
    gf_spmm_max(CTX(context_), heads_, layout_, weights.data(), 512, 1, x.data(), sign, kept.data(),
                counts.data(), out.data());
    expect(out.matches(expected, 1) && counts.matches(ties, 1), "spmm's maximum", context_);

    out = Array(context_.dtype, x_.size());
    weights = arranged(transpose_);
    gf_spmm_max_gradient(CTX(by_source_), heads_, transpose_, weights.data(), 128, 0, x.data(),
                         sign, kept.data(), shares.data(), out.data());
    expect(out.matches(d_x, stride_), "a maximum's gradient", context_);

    out = Array(wide, d_weights.size());
    weights = Array(wide, weights_);
    gf_spmm_weight_gradient(edges_.size, context_.width, mode_of(context_), heads_,
                            edges_.columns.data(), edges_.rows.data(), weights.data(), x.data(),
                            sign, kept.data(), shares.data(), out.data());
    expect(out.matches(d_weights, 1), "a maximum's gradient in the weights", context_);
  }

  Status sum_with_the_wrong_layout() const {
    return gf_spmm_sum(CTX(context_), 1, transpose_, nullptr, 128, 0, nullptr, nullptr, nullptr,
                       nullptr);
  }

 private:
  // Calls visit(offset in x, offset in the result, offset in the weights).
  template <class Visit>
  void for_each_message(const Visit& visit) const {
    for (int64_t edge = 0; edge < edges_.size; ++edge) {
      for (int64_t d = 0; d < stride_; ++d) {
        visit(edges_.columns[edge] * stride_ + d, edges_.rows[edge] * stride_ + d,
              edge * heads_ + d / context_.width);
      }
    }
  }

  // An empty Array has no address, which stands for ones.
  Array arranged(const Layout* layout) const {
    Array by_edge(compute(context_), weights_);
    Array out(compute(context_), is_weighted_ ? heads_ * gf_layout_slots(layout) : 0);
    if (is_weighted_) {
      gf_arrange_weights(0, heads_, mode_of(context_), layout, by_edge.data(), out.data());
    }
    return out;
  }

  Context context_, by_source_;
  bool is_weighted_;
  int64_t heads_, stride_;
  Edges edges_;
  Values weights_, x_, grad_;
  Layout *layout_ = nullptr, *transpose_ = nullptr;
};

// With 1200 edges, the last target is a hub, and so are both of two sources.
void check_reductions(const Context& context) {
  for (const int64_t block_rows : {0, 16}) {
    const int32_t sources = block_rows ? 40 : 2;
    for (const int64_t edges : {0, 1200}) {
      const Problem problem(context, sources, edges, draw_below(3), block_rows);
      problem.check_sum();
      if (context.dtype == compute(context)) problem.check_maximum(draw_below(2) ? 1 : -1);
    }
  }
}

void check_tiny(const Context& context) {
  const Problem problem(context, 20, 90, 1, 0);
  problem.check_sum();
  problem.check_maximum(1);
  expect(problem.sum_with_the_wrong_layout() == kInvalidArgument, "layout of another size",
         context);
  Context half = context;
  half.dtype = DType::kFloat16;
  expect(gf_spmm_weight_gradient(CTX(half), 1, nullptr, nullptr, nullptr, nullptr, 1, nullptr,
                                 nullptr, nullptr) == kInvalidArgument,
         "16 bits", context);
}

[[maybe_unused]] const bool kAdded[] = {add_check(check_reductions), add_tiny_check(check_tiny)};

}  // namespace
}  // namespace graphfuse
