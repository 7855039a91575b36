// Attention and edge_softmax against plain loops, and their gradients against differences of those.
#include <array>
#include <numeric>

#include "attention/api.h"
#include "check.h"
#include "edge_softmax/api.h"

namespace graphfuse {
namespace {

using Kind = AttentionKind;
enum Input { kValue, kSource, kTarget, kAtt, kAttr, kProj, kInputs };
using Inputs = std::array<Values, kInputs>;

constexpr int64_t kFeatures = 3, kSources = 40;
constexpr double kFactor = 0.25;

// `scores` is [edges, heads].
Values plain_softmax(const Edges& edges, int64_t rows, int64_t heads, Values scores) {
  Values sums(rows * heads);
  const auto sum_for = [&](size_t i) -> double& {
    return sums[edges.rows[i / heads] * heads + i % heads];
  };
  for (size_t i = 0; i < scores.size(); ++i) sum_for(i) += scores[i] = std::exp(scores[i]);
  for (size_t i = 0; i < scores.size(); ++i) scores[i] /= sum_for(i);
  return scores;
}

// Whether `gradient` is that of loss(x), along one random direction.
template <class Loss>
bool is_gradient(const Array& gradient, const Values& x, const Loss& loss) {
  constexpr double kStep = 1e-5;
  const Values direction = draw(x.size()), found = gradient.values();
  Values ahead = x, behind = x;
  double slope = 0, size = 1;
  for (size_t i = 0; i < x.size(); ++i) {
    ahead[i] += kStep * direction[i], behind[i] -= kStep * direction[i];
    slope += found[i] * direction[i], size += std::abs(found[i] * direction[i]);
  }
  return std::abs(slope - (loss(ahead) - loss(behind)) / (2 * kStep)) <= 2e-5 * size;
}

double dot(const Values& a, const Values& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// With `has_extras`, there are edge features and dropout.
class Problem {
 public:
  Problem(const Context& context, Kind kind, int64_t num_edges, int64_t block_rows, bool has_extras)
      : context_(context),
        kind_(kind),
        has_extras_(has_extras),
        // Over 8 narrow heads reach AVX-512. 17 fill a block, and leave one for the next.
        heads_(context.width <= kWidestNarrowHead && draw_below(4) == 0 ? 17 : 2),
        score_width_(kind == Kind::kGat ? 1 : context.width),
        edges_(context.rows, kSources, num_edges) {
    const int64_t per_score = heads_ * score_width_;
    x_ = {draw(kSources * heads_ * context.width),
          draw(kind == Kind::kGatv2 ? 0 : kSources * per_score),
          draw(context.rows * per_score, -4, 4),
          draw(kind == Kind::kGatv2 ? per_score : 0, -2, 2),
          draw(has_extras * num_edges * kFeatures),
          draw(has_extras * kFeatures * per_score, -2, 2)};
    for (double& target : x_[kTarget]) target += 1.0 / 128;  // away from the leaky ReLU's corner
    const int32_t *rows = edges_.rows.data(), *columns = edges_.columns.data();
    gf_build_layout(rows, columns, num_edges, context.rows, kSources, block_rows, 0, 0, has_extras,
                    2, &layout_);
    gf_build_layout(columns, rows, num_edges, kSources, context.rows, block_rows, 0, 0, has_extras,
                    2, &transpose_);
  }
  ~Problem() {
    gf_free_layout(layout_);
    gf_free_layout(transpose_);
  }

  void check() const {
    const DType dtype = context_.dtype;
    const Values expected = plain(x_), grad = draw(expected.size());
    const bool has_tilt = kind_ == Kind::kGat && !has_extras_;
    std::vector<Array> x, d;
    for (const Values& values : x_) {
      x.emplace_back(dtype, values);
      d.emplace_back(dtype, values.size());
    }
    Array out(dtype, grad.size()), kept(dtype, grad.size()), tilt(dtype, has_tilt * grad.size());
    Array stats(dtype, context_.rows * heads_ * 2), incoming(dtype, grad);
    const auto all = [&](std::vector<Array>& a) -> AttentionInputs {  // an empty one has no address
      return {a[kValue].data(), a[kSource].data(), a[kTarget].data(),
              a[kAtt].data(),   a[kAttr].data(),   a[kProj].data()};
    };
    Attention attention{};
    attention.kind = kind_, attention.heads = heads_, attention.factor = kFactor;
    attention.edge_features = has_extras_ * kFeatures, attention.streams = true;
    attention.is_narrow = context_.width <= kWidestNarrowHead && draw_below(2);
    attention.dropout = kP, attention.seed = has_extras_ ? &kSeed : nullptr;
    attention.inputs = all(x), attention.gradients = all(d), attention.out = out.data();
    attention.kept_out = kept.data(), attention.stats = stats.data(), attention.tilt = tilt.data();
    gf_attention_forward(CTX(context_), layout_, &attention);
    expect(out.matches(expected, context_.width), "attention", context_);

    attention.out = incoming.data();
    gf_attention_by_source(kSources, context_.width, mode_of(context_), transpose_, &attention);
    if (!has_tilt) gf_attention_by_target(CTX(context_), layout_, &attention);
    for (int input = 0; input < kInputs; ++input) {
      if (x_[input].empty()) continue;
      const auto loss = [&](const Values& values) {
        Inputs changed = x_;
        changed[input] = values;
        return dot(plain(changed), grad);
      };
      expect(is_gradient(d[input], x_[input], loss), "attention's gradient", context_);
    }
  }

 private:
  Values plain(const Inputs& x) const {
    const int64_t width = context_.width, count = edges_.size * heads_;
    // `i` counts the pairs of an edge and a head.
    const auto term = [&](int64_t i, int64_t c) {
      double sum = 0;
      for (int64_t f = 0; f < kFeatures * has_extras_; ++f) {
        sum += x[kAttr][i / heads_ * kFeatures + f] *
               x[kProj][(f * heads_ + i % heads_) * score_width_ + c];
      }
      return sum;
    };
    const auto source = [&](int64_t i) { return edges_.columns[i / heads_] * heads_ + i % heads_; };
    const auto target = [&](int64_t i) { return edges_.rows[i / heads_] * heads_ + i % heads_; };

    Values scores(count), out(context_.rows * heads_ * width);
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t c = 0; c < score_width_; ++c) {
        const Values& keys = x[kind_ == Kind::kGatv2 ? kValue : kSource];
        const double key = keys[source(i) * score_width_ + c] + term(i, c);
        const double query = x[kTarget][target(i) * score_width_ + c];
        const double leaky = std::max(key + query, kFactor * (key + query));
        scores[i] += kind_ == Kind::kDot   ? kFactor * key * query
                     : kind_ == Kind::kGat ? leaky
                                           : leaky * x[kAtt][i % heads_ * width + c];
      }
    }
    const Values p = plain_softmax(edges_, context_.rows, heads_, scores);
    for (int64_t i = 0; i < count; ++i) {
      const double weight = p[i] * (has_extras_ ? plain_factor(i) : 1);
      for (int64_t c = 0; c < width; ++c) {
        out[target(i) * width + c] +=
            weight * (x[kValue][source(i) * width + c] + (kind_ == Kind::kDot ? term(i, c) : 0));
      }
    }
    return out;
  }

  Context context_;
  Kind kind_;
  bool has_extras_;
  int64_t heads_, score_width_;
  Edges edges_;
  Inputs x_;
  Layout *layout_ = nullptr, *transpose_ = nullptr;
};

// With 1200 edges, the last target is a hub. Plain loops are slow here, so each size draws a kind.
void check_attention(const Context& context) {
  if (context.dtype != compute(context)) return;
  const int64_t edges = context.width < 8 ? 1200 : 3000 / context.width;
  Problem(context, Kind{draw_below(3)}, edges, 16 * draw_below(2), draw_below(2)).check();
}

void check_each_kind(const Context& context) {
  for (const Kind kind : {Kind::kGat, Kind::kGatv2, Kind::kDot}) {
    for (const int64_t block_rows : {0, 16}) {
      Problem(context, kind, 0, block_rows, false).check();
      for (const bool has_extras : {false, true})
        Problem(context, kind, 300, block_rows, has_extras).check();
    }
  }
}

void check_edge_softmax(const Context& context) {
  if (context.dtype != compute(context)) return;
  const Edges edges(context.rows, kSources, context.width < 8 ? 1200 : 50);
  const Values scores = draw(edges.size * context.width), grad = draw(scores.size());
  const auto plain = [&](const Values& x) {
    return plain_softmax(edges, context.rows, context.width, x);
  };
  Layout* layout = nullptr;
  gf_build_layout(edges.rows.data(), edges.columns.data(), edges.size, context.rows, kSources, 0, 0,
                  0, 1, 2, &layout);
  Array x(context.dtype, scores), incoming(context.dtype, grad);
  Array out(context.dtype, scores.size()), d(context.dtype, scores.size());
  gf_edge_softmax(CTX(context), layout, x.data(), nullptr, out.data());
  expect(out.matches(plain(scores), 1, 0), "edge_softmax", context);
  gf_edge_softmax(CTX(context), layout, x.data(), incoming.data(), d.data());
  expect(is_gradient(d, scores, [&](const Values& x) { return dot(plain(x), grad); }),
         "edge_softmax's gradient", context);
  gf_free_layout(layout);
}

[[maybe_unused]] const bool kAdded[] = {add_check(check_attention), add_check(check_edge_softmax),
                                        add_single_check(check_each_kind)};

}  // namespace
}  // namespace graphfuse
