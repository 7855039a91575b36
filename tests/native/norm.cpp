#include "check.h"
#include "norm/api.h"

namespace graphfuse {
namespace {

constexpr double kE = 0.25, kGamma = 0.5;

Values plain_resnorm(const Values& x, const Batch& batch, int64_t width, bool shift) {
  const size_t rows = x.size() / width;
  const Values moments = plain_moments(x, width);
  const double *m = moments.data(), *s = m + rows;
  Values total(batch.size), count(batch.size), peak(batch.size), out(x.size());
  for (size_t row = 0; row < rows; ++row) {
    const int64_t group = batch.of_row[row];
    total[group] += s[row];
    ++count[group];
    peak[group] = std::max(peak[group], s[row]);
  }
  for (size_t row = 0; row < rows; ++row) {
    const int64_t group = batch.of_row[row];
    const double scale =
        std::pow(total[group] / count[group], kGamma) / std::pow(s[row], kE + kGamma);
    const double moved = shift ? m[row] * (1 - s[row] / peak[group]) : 0;
    for (int64_t d = 0; d < width; ++d) out[row * width + d] = (x[row * width + d] - moved) * scale;
  }
  return out;
}

// The derivative of <grad, resnorm(x)> along `direction`, by central differences.
double plain_slope(const Values& x, const Values& grad, const Values& direction, const Batch& batch,
                   int64_t width, bool shift) {
  constexpr double kStep = 1e-7;
  double slope = 0;
  for (const double sign : {1, -1}) {
    Values moved = x;
    for (size_t i = 0; i < x.size(); ++i) moved[i] += sign * kStep * direction[i];
    const Values out = plain_resnorm(moved, batch, width, shift);
    for (size_t i = 0; i < x.size(); ++i) slope += sign * grad[i] * out[i] / (2 * kStep);
  }
  return slope;
}

void check_resnorm(const Context& context, bool grouped, bool shift) {
  const int64_t rows = context.rows, width = context.width, size = rows * width;
  const DType wide = compute(context);
  const Batch batch(rows, grouped);
  const Values x = draw(size), grad = draw(size);
  Array input(context.dtype, x), incoming(context.dtype, grad), out(context.dtype, size);
  Array moments(wide, 2 * rows), dots(wide, 3 * rows);
  gf_moments(CTX(context), input.data(), kEps, moments.data());
  expect(moments.matches(plain_moments(x, width), 1), "moments", context);
  gf_row_dots(CTX(context), incoming.data(), input.data(), moments.data(), dots.data());
  expect(dots.matches(plain_dots(grad, x, moments.values(), width), 1, width), "row_dots", context);

  std::vector<Summary> summary(batch.size), fused_summary(batch.size);
  const auto per_node = [&](const auto& kernel, auto... rest) {
    expect(kernel(CTX(context), moments.data(), batch.ids(), batch.size, rest...) == kOk, "status",
           context);
  };
  Array map(wide, 3 * rows), fused_map(wide, 3 * rows);
  per_node(gf_summarize, summary.data());
  per_node(gf_forward_affine, summary.data(), 0, kE, kGamma, shift, map.data());
  per_node(gf_forward_affine, fused_summary.data(), 1, kE, kGamma, shift, fused_map.data());
  expect(fused_map.values() == map.values() &&
             !std::memcmp(summary.data(), fused_summary.data(), batch.size * sizeof(Summary)),
         "forward in one call", context);
  gf_affine(CTX(context), input.data(), map.data(), nullptr, nullptr, nullptr, out.data());
  expect(out.matches(plain_resnorm(x, batch, width, shift), width, 2), "resnorm", context);

  std::vector<SharedGrad> shared(batch.size);
  Array back(wide, 3 * rows), fused_back(wide, 3 * rows);
  const auto backward = [&](const auto& kernel, auto... rest) {
    per_node(kernel, summary.data(), map.data(), dots.data(), kE, kGamma, shift, rest...);
  };
  backward(gf_summarize_grad, shared.data());
  backward(gf_backward_affine, shared.data(), back.data());
  backward(gf_backward_affine, nullptr, fused_back.data());
  expect(fused_back.values() == back.values(), "backward in one call", context);

  const Values table = map.values(), scale(table.begin() + rows, table.begin() + 2 * rows);
  Values expected = plain_affine(x, back.values(), width);
  for (int64_t i = 0; i < size; ++i) expected[i] += scale[i / width] * grad[i];
  Array grad_scale(wide, scale), total(wide, Values(size));
  gf_affine(CTX(context), input.data(), back.data(), incoming.data(), grad_scale.data(),
            total.data(), out.data());
  expect(out.matches(expected, width, 2) && total.matches(expected, width, 2), "affine", context);

  // In short rows the largest NStd is often tied, and then there is no derivative to compare with.
  if (context.dtype != DType::kFloat64 || width < 16) return;
  const Values direction = draw(size);
  double error = plain_slope(x, grad, direction, batch, width, shift);
  for (int64_t i = 0; i < size; ++i) error -= expected[i] * direction[i];
  expect(std::abs(error) < 1e-6 * size, "resnorm backward", context);
}

void check_norm(const Context& context) {
  for (const bool grouped : {false, true}) {
    for (const bool shift : {false, true}) check_resnorm(context, grouped, shift);
  }
}

// Enough rows for several tasks.
void check_tall(const Context& context) {
  check_resnorm({9000, 16, DType::kFloat64, context.isa, context.threads}, false, true);
}

[[maybe_unused]] const bool kAdded[] = {add_check(check_norm), add_tiny_check(check_norm),
                                        add_single_check(check_tall)};

}  // namespace
}  // namespace graphfuse
