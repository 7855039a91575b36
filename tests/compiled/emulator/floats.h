// Floating-point instructions. Those that a card only approximates are rounded correctly here.
#pragma once

#include "table.h"

// -0 is less than +0, and a NaN loses to a number.
template <class T>
inline T smaller(T a, T b) {
  return b != b || a < b || (a == b && std::signbit(float(a))) ? a : b;
}

template <class T>
inline T larger(T a, T b) {
  return b != b || a > b || (a == b && !std::signbit(float(a))) ? a : b;
}

// What gives back one of its operands, but for the sign.
template <class T, class Define>
void define_float_selections(Define add) {
  add("min{ftz}", [](T a, T b) { return smaller(a, b); });
  add("max{ftz}", [](T a, T b) { return larger(a, b); });
  add("min{ftz}.NaN", [](T a, T b) { return a != a ? a : b != b ? b : smaller(a, b); });
  add("max{ftz}.NaN", [](T a, T b) { return a != a ? a : b != b ? b : larger(a, b); });
  add("abs{ftz}", [](T a) { return T(std::fabs(+a)); });
  add("neg{ftz}", [](T a) { return T(-a); });
}

template <class T>
void define_float_comparisons(const char* type) {
  lanewise("setp.eq{ftz}", type, [](T a, T b) { return a == b; });
  lanewise("setp.ne{ftz}", type, [](T a, T b) { return a < b || a > b; });
  lanewise("setp.lt{ftz}", type, [](T a, T b) { return a < b; });
  lanewise("setp.le{ftz}", type, [](T a, T b) { return a <= b; });
  lanewise("setp.gt{ftz}", type, [](T a, T b) { return a > b; });
  lanewise("setp.ge{ftz}", type, [](T a, T b) { return a >= b; });
  lanewise("setp.equ{ftz}", type, [](T a, T b) { return !(a < b || a > b); });
  lanewise("setp.neu{ftz}", type, [](T a, T b) { return a != b; });
  lanewise("setp.ltu{ftz}", type, [](T a, T b) { return !(a >= b); });
  lanewise("setp.leu{ftz}", type, [](T a, T b) { return !(a > b); });
  lanewise("setp.gtu{ftz}", type, [](T a, T b) { return !(a <= b); });
  lanewise("setp.geu{ftz}", type, [](T a, T b) { return !(a < b); });
  lanewise("setp.num{ftz}", type, [](T a, T b) { return a == a && b == b; });
  lanewise("setp.nan{ftz}", type, [](T a, T b) { return a != a || b != b; });
}

template <class T>
void define_wide_float(const char* type) {
  define_float_comparisons<T>(type);
  define_float_selections<T>([&](const char* stems, auto f) { lanewise(stems, type, f); });
  lanewise("mov", type, [](BitsOf<T> a) { return a; });
  lanewise("selp", type, [](T a, T b, bool p) { return p ? a : b; }, Spread::kSelected);
  lanewise("copysign", type, [](T sign, T size) { return std::copysign(size, sign); });
  lanewise("add{ftz} add{rnd}{ftz}", type, [](T a, T b) { return a + b; });
  lanewise("sub{ftz} sub{rnd}{ftz}", type, [](T a, T b) { return a - b; });
  lanewise("mul{ftz} mul{rnd}{ftz}", type, [](T a, T b) { return a * b; });
  lanewise("fma{rnd}{ftz}", type, [](T a, T b, T c) { return std::fma(a, b, c); });
  lanewise("div{rnd}{ftz} div.full{ftz} div.approx{ftz}", type, [](T a, T b) { return a / b; });
  lanewise("rcp{rnd}{ftz} rcp.approx{ftz}", type, [](T a) { return 1 / a; });
  lanewise("sqrt{rnd}{ftz} sqrt.approx{ftz}", type, [](T a) { return std::sqrt(a); });
  lanewise("rsqrt.approx{ftz}", type, [](T a) -> T { return 1 / std::sqrt(double(a)); });
}

template <class T>
void define_narrow_float(const char* type, const char* pair) {
  define_float_comparisons<T>(type);
  auto both = [&](const char* stems, auto function) {
    lanewise(stems, type, function);
    pairwise(stems, pair, function);
  };
  define_float_selections<T>(both);
  both("add add.rn", [](T a, T b) { return T(double(a) + b); });
  both("sub sub.rn", [](T a, T b) { return T(double(a) - b); });
  both("mul mul.rn", [](T a, T b) { return T(double(a) * b); });
  both("fma.rn", [](T a, T b, T c) { return T(double(a) * b + c); });
}

// The seeds of Newton's iterations in float64 read and write only the upper half of a register.
inline double upper_half(double a) {
  if (std::fpclassify(a) == FP_SUBNORMAL) return std::copysign(0.0, a);
  return a != a ? a : std::bit_cast<double>(std::bit_cast<u64>(a) >> 32 << 32);
}

inline void define_floats() {
  define_wide_float<float>("f32");
  define_wide_float<double>("f64");
  define_narrow_float<Half>("f16", "f16x2");
  define_narrow_float<Bfloat>("bf16", "bf16x2");
  lanewise("ex2.approx{ftz}", "f32", [](float a) { return std::exp2(a); });
  lanewise("lg2.approx{ftz}", "f32", [](float a) { return std::log2(a); });
  lanewise("rcp.approx.ftz", "f64", [](double a) { return upper_half(1 / upper_half(a)); });
  lanewise("rsqrt.approx.ftz", "f64",
           [](double a) { return upper_half(1 / std::sqrt(upper_half(a))); });
}
