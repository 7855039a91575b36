// `cvt`, whose mnemonic names the result's type and then the operand's.
#pragma once

#include "table.h"

template <class Visit>
void for_integer_types(Visit visit) {
  visit(u8(), "u8"), visit(u16(), "u16"), visit(u32(), "u32"), visit(u64(), "u64");
  visit(s8(), "s8"), visit(s16(), "s16"), visit(s32(), "s32"), visit(s64(), "s64");
}

template <class Function>
void conversion(const char* stems, const char* to, const char* from, Function function) {
  lanewise(stems, (std::string(to) + "." + from).c_str(), function);
}

// From a float to a whole number, held in an integer or in a float.
template <class To, class From>
void define_rounding(const char* to, const char* from) {
  for (auto [stem, mode] :
       {std::pair{"cvt.rni{ftz}", FE_TONEAREST}, std::pair{"cvt.rzi{ftz}", FE_TOWARDZERO},
        std::pair{"cvt.rmi{ftz}", FE_DOWNWARD}, std::pair{"cvt.rpi{ftz}", FE_UPWARD}}) {
    auto whole = [](From a) -> To {
      if constexpr (std::is_integral_v<To>) return saturate<To>(std::nearbyint(a));
      return std::nearbyint(a);
    };
    Form form = lanewise_form(&decltype(whole)::operator());
    form.rounding = mode;
    define(std::string(stem) + "." + to + "." + from, form);
  }
}

template <class T>
void define_narrow_conversions(const char* type, const char* pair) {
  conversion("cvt", "f32", type, [](T a) -> float { return a; });
  conversion("cvt", "f64", type, [](T a) -> double { return a; });
  conversion("cvt.rn", type, "f32", [](float a) { return T(a); });
  conversion("cvt.rn", type, "f64", [](double a) { return T(a); });
  conversion("cvt.rn", type, "s32", [](s32 a) { return T(a); });
  conversion("cvt.rn", type, "u32", [](u32 a) { return T(a); });
  lanewise(
      "cvt.rn", (std::string(pair) + ".f32").c_str(),
      [](float high, float low) { return Pair<T>{T(low), T(high)}; }, Spread::kBothParts);
}

inline void define_conversions() {
  for_integer_types([]<class T>(T, const char* type) {
    for_integer_types([&]<class From>(From, const char* from) {
      conversion("cvt", type, from, [](From a) { return T(a); });
    });
    if constexpr (sizeof(T) > 1) {
      conversion("cvt{rnd}", "f32", type, [](T a) { return float(a); });
      conversion("cvt{rnd}", "f64", type, [](T a) { return double(a); });
      define_rounding<T, float>(type, "f32");
      define_rounding<T, double>(type, "f64");
    }
  });
  define_rounding<float, float>("f32", "f32");
  define_rounding<double, double>("f64", "f64");
  conversion("cvt{ftz}", "f64", "f32", [](float a) { return double(a); });
  conversion("cvt{rnd}{ftz}", "f32", "f64", [](double a) { return float(a); });
  conversion("cvt{ftz}.sat", "f32", "f32", [](float a) { return a > 1 ? 1 : a > 0 ? a : 0; });
  define_narrow_conversions<Half>("f16", "f16x2");
  define_narrow_conversions<Bfloat>("bf16", "bf16x2");
}
