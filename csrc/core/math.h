// Elementary functions on vectors. Those on float are good to a few units in the last place. Those
// on double, which serves for checking rather than for speed, call the C library lane by lane.
#pragma once

#include "core/vec.h"

namespace graphfuse::GRAPHFUSE_ISA {

// The polynomial whose coefficients these are, from the highest power down.
template <class V, class... Rest>
GRAPHFUSE_INLINE V horner(V x, double highest, Rest... rest) {
  using T = std::decay_t<decltype(x[0])>;
  V value = splat<T>(highest);
  ((value = mul_add(value, x, splat<T>(rest))), ...);
  return value;
}

// e^x = power * (1 + excess)
struct Exponential {
  Vec<float> power, excess;
};

// For x <= 88. The power is zero where e^x would be subnormal, and a NaN stays in the excess.
GRAPHFUSE_INLINE Exponential split_exp(Vec<float> x) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves the biased exponent in a sum's low bits
  x = x < -88.0f ? splat(-88.0f) : x;
  const Vec<float> rounded = mul_add(x, splat(kLog2E), splat(kRounder)), n = rounded - kRounder;
  const Vec<float> r = mul_add(n, splat(-kLn2Low), mul_add(n, splat(-kLn2High), x));
  const Vec<float> taylor = horner(r, 1 / 5040.f, 1 / 720., 1 / 120., 1 / 24., 1 / 6., 1 / 2., 1);
  return {bit_cast<Vec<float>>(bit_cast<Words>(rounded) << 23), r * taylor};
}

GRAPHFUSE_INLINE Vec<float> exp_of_negative(Vec<float> x) {
  const auto [power, excess] = split_exp(x);
  return mul_add(power, excess, power);
}

GRAPHFUSE_INLINE Vec<float> expm1_of_negative(Vec<float> x) {
  const auto [power, excess] = split_exp(x);
  return mul_add(power, excess, power - 1);
}

// The standard normal distribution function, given bell = exp(-x^2 / 2).
GRAPHFUSE_INLINE Vec<float> normal_cdf(Vec<float> x, Vec<float> bell) {
  // The tail beyond |x|, divided by bell * t, is smooth in t. A least-squares fit: within 3e-7.
  const Vec<float> t = 1 / mul_add(x < 0 ? -x : x, splat(0.3f), splat(1.0f));
  const Vec<float> tail = bell * t *
                          horner(t, 0.0362229566f, -0.159352787, 0.209816509, -0.0566420601,
                                 0.130003404, 0.0995140033, 0.120812099, 0.119625871);
  return x < 0 ? tail : 1 - tail;
}

// For any x. The two factors keep the power within range until the result itself overflows.
GRAPHFUSE_INLINE Vec<float> exponential(Vec<float> x) {
  constexpr float kExpOf32 = 7.89629602e13f;
  const auto is_large = x > 64;
  const Vec<float> value = exp_of_negative(is_large ? (x > 96 ? splat(96.0f) : x) - 32 : x);
  return is_large ? value * kExpOf32 : value;
}

GRAPHFUSE_INLINE Vec<float> logarithm(Vec<float> x) {
  constexpr float kInfinity = __builtin_inff();
  constexpr uint32_t kRootOfAHalf = 0x3F3504F3;
  const auto is_subnormal = x < 0x1p-126f;
  // x = 2^n m with m in [sqrt(1/2), sqrt(2)), and log m = 2 atanh(s).
  const Words bits = bit_cast<Words>(is_subnormal ? x * 0x1p24f : x) - kRootOfAHalf;
  const auto exponent = bit_cast<decltype(x < x)>(bits) >> 23;
  const Vec<float> n = __builtin_convertvector(exponent + (is_subnormal & -24), Vec<float>);
  const Vec<float> m = bit_cast<Vec<float>>((bits & 0x7FFFFF) + kRootOfAHalf);
  const Vec<float> s = (m - 1) / (m + 1);
  const Vec<float> of_m = s * horner(s * s, 2 / 9., 2 / 7., 2 / 5., 2 / 3., 2);
  const Vec<float> value = x < kInfinity ? mul_add(n, splat(0.693147181f), of_m) : x;
  return x > 0 ? value : x == 0 ? splat(-kInfinity) : splat(__builtin_nanf(""));
}

template <double (*kFunction)(double)>
__attribute__((noinline)) Vec<double> by_lane(Vec<double> x) {
  for (int lane = 0; lane < kLanes<double>; ++lane) x[lane] = kFunction(x[lane]);
  return x;
}

GRAPHFUSE_INLINE Vec<double> exp_of_negative(Vec<double> x) { return by_lane<::exp>(x); }
GRAPHFUSE_INLINE Vec<double> exponential(Vec<double> x) { return by_lane<::exp>(x); }
GRAPHFUSE_INLINE Vec<double> logarithm(Vec<double> x) { return by_lane<::log>(x); }
GRAPHFUSE_INLINE Vec<double> expm1_of_negative(Vec<double> x) { return by_lane<::expm1>(x); }
GRAPHFUSE_INLINE Vec<double> normal_cdf(Vec<double> x, Vec<double>) {
  return 0.5 * by_lane<::erfc>(x * -M_SQRT1_2);
}

}  // namespace graphfuse::GRAPHFUSE_ISA
