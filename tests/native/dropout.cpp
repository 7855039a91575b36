#include "check.h"
#include "dropout/api.h"
#include "norm/api.h"

namespace graphfuse {
namespace {

// The value and the slope.
std::pair<double, double> plain_activation(Activation activation, double x) {
  const double cdf = std::erfc(-x / std::sqrt(2)) / 2;
  if (activation == Activation::kGelu) {
    return {x * cdf, cdf + x * std::exp(-x * x / 2) / std::sqrt(2 * M_PI)};
  }
  if (x > 0 || activation == Activation::kNone) return {x, 1};
  if (activation == Activation::kElu) return {std::expm1(x), std::exp(x)};
  const double slope = activation == Activation::kLeakyRelu ? 0.01 : 0;
  return {slope * x, slope};
}

struct Expected {
  Expected(Activation activation, const Values& x, const Values& incoming, int64_t first) {
    for (size_t i = 0; i < x.size(); ++i) {
      const auto [value, slope] = plain_activation(activation, x[i]);
      out.push_back(value * plain_factor(first + i));
      grad.push_back(incoming[i] * slope * plain_factor(first + i));
    }
  }
  Values out, grad;
};

void check_alone(const Context& context, Activation activation) {
  const int64_t size = context.rows * context.width, first = (int64_t{1} << 32) - size / 2 - 1;
  const Values x = draw(size), grad = draw(size);
  const Expected expected(activation, x, grad, first);
  Array input(context.dtype, x), incoming(context.dtype, grad);
  Array out(context.dtype, size), d_x(context.dtype, size);
  gf_dropout(CTX(context), activation, kP, &kSeed, first, input.data(), nullptr, out.data());
  gf_dropout(CTX(context), activation, kP, &kSeed, first, input.data(), incoming.data(),
             d_x.data());
  expect(out.matches(expected.out, 1), "dropout", context);
  expect(d_x.matches(expected.grad, 1), "dropout backward", context);
}

void check_rectify(const Context& context) {
  const int64_t size = context.rows * context.width;
  const Values x = draw(size), grad = draw(size);
  const Expected expected(Activation::kRelu, x, grad, 0);
  Array input(context.dtype, x), incoming(context.dtype, grad);
  Array out(context.dtype, size), d_x(context.dtype, size);
  std::vector<uint32_t> passes((size + 31) / 32);
  gf_rectify(CTX(context), kP, &kSeed, false, input.data(), passes.data(), out.data());
  gf_rectify(CTX(context), kP, &kSeed, true, incoming.data(), passes.data(), d_x.data());
  expect(out.matches(expected.out, 1), "rectify", context);
  expect(d_x.matches(expected.grad, 1), "rectify backward", context);
}

// Against ResNorm without an epilogue, which norm.cpp checks.
void check_after_norm(const Context& context, Activation activation) {
  const int64_t rows = context.rows, width = context.width, size = rows * width;
  const Values x = draw(size), grad = draw(size);
  Array input(context.dtype, x), incoming(context.dtype, grad), out(context.dtype, size);
  Array moments(compute(context), 2 * rows), map(compute(context), 3 * rows);
  Summary summary;
  gf_norm_forward(CTX(context), moments.data(), nullptr, 1, &summary, map.data(), 0.25, 0.5, 1,
                  activation, kP, &kSeed, kEps, 0, 0, input.data(), out.data());
  // The kernel's own result, since rounding decides on which side of ReLU's kink a zero falls.
  Context widened = context;
  widened.dtype = compute(context);
  Array wide_input(widened.dtype, x), normalized(widened.dtype, size);
  gf_affine(CTX(widened), wide_input.data(), map.data(), normalized.data());
  const Expected expected(activation, normalized.values(), grad, 0);
  expect(out.matches(expected.out, width), "resnorm with an epilogue", context);

  const auto backward = [&](Activation with, const int64_t* seed, Array& from, Array& to) {
    gf_norm_backward(CTX(context), moments.data(), nullptr, 1, &summary, map.data(), 0.25, 0.5, 1,
                     with, kP, seed, nullptr, nullptr, from.data(), input.data(), nullptr,
                     to.data());
  };
  Array passed(context.dtype, expected.grad), fused(context.dtype, size);
  backward(activation, &kSeed, incoming, fused);
  backward(Activation::kNone, nullptr, passed, out);
  // In 16 bits `passed` is rounded, which short rows magnify.
  const bool is_wide = context.dtype == compute(context);
  expect(fused.matches(out.values(), size, is_wide ? 2 : 16), "its backward", context);
}

void check_dropout(const Context& context) {
  check_rectify(context);
  for (int64_t activation = 0; activation <= static_cast<int64_t>(Activation::kGelu);
       ++activation) {
    check_alone(context, Activation{activation});
    check_after_norm(context, Activation{activation});
  }
}

[[maybe_unused]] const bool kAdded[] = {add_check(check_dropout), add_tiny_check(check_dropout)};

}  // namespace
}  // namespace graphfuse
