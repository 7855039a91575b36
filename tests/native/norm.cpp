#include "check.h"
#include "norm/api.h"

namespace graphfuse {
namespace {

constexpr double kE = 0.25, kGamma = 0.5;
constexpr Activation kNone = Activation::kNone;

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
  Array map(wide, 3 * rows), fused_map(wide, 3 * rows), fused_moments(wide, 2 * rows);
  Array fused_out(context.dtype, size);
  const auto call = [&](const auto& kernel, Array& with_moments, auto... rest) {
    expect(kernel(CTX(context), with_moments.data(), batch.ids(), batch.size, rest...) == kOk,
           "status", context);
  };
  call(gf_summarize, moments, summary.data());
  call(gf_norm_forward, moments, summary.data(), map.data(), kE, kGamma, shift, kNone, 0, nullptr,
       kEps, 1, 1, nullptr, nullptr);
  gf_affine(CTX(context), input.data(), map.data(), out.data());
  expect(out.matches(plain_resnorm(x, batch, width, shift), width, 2), "resnorm", context);
  call(gf_norm_forward, fused_moments, fused_summary.data(), fused_map.data(), kE, kGamma, shift,
       kNone, 0, nullptr, kEps, 0, 0, input.data(), fused_out.data());
  expect(fused_out.values() == out.values() && fused_map.values() == map.values() &&
             !std::memcmp(summary.data(), fused_summary.data(), batch.size * sizeof(Summary)),
         "forward in one call", context);

  std::vector<SharedGrad> shared(batch.size);
  Array total(wide, Values(size));
  const auto backward = [&](const auto& kernel, auto... rest) {
    call(kernel, moments, summary.data(), map.data(), kE, kGamma, shift, rest...);
  };
  backward(gf_summarize_grad, dots.data(), shared.data());
  backward(gf_norm_backward, kNone, 0, nullptr, dots.data(), shared.data(), incoming.data(),
           input.data(), total.data(), out.data());
  backward(gf_norm_backward, kNone, 0, nullptr, nullptr, nullptr, incoming.data(), input.data(),
           nullptr, fused_out.data());
  const Values expected = total.values();
  expect(out.matches(expected, width, 2), "the total of gradients", context);
  expect(fused_out.values() == out.values(), "backward in one call", context);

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
