// PTX's types, and how each sits in a register.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>

#include "state.h"

struct Half {
  u16 bits;
  explicit Half(double value) : bits(std::bit_cast<u16>(_Float16(value))) {}
  operator float() const { return std::bit_cast<_Float16>(bits); }
};

struct Bfloat {
  u16 bits;
  explicit Bfloat(double value) {
    // Rounding to odd on the way through float32 keeps the second rounding correct.
    float near = value;
    u32 wide = std::bit_cast<u32>(near);
    if (near != value) wide = (wide - (std::fabs(near) > std::fabs(value))) | 1;
    bits = value != value ? 0x7FFF : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(u32(bits) << 16); }
};

template <class T>
struct Pair {
  T low, high;
};

template <class T>
using BitsOf =
    std::conditional_t<sizeof(T) == 2, u16, std::conditional_t<sizeof(T) == 4, u32, u64>>;

template <class T>
inline T from_register(u64 bits) {
  if constexpr (std::is_integral_v<T>) {
    return T(bits);
  } else {
    return std::bit_cast<T>(BitsOf<T>(bits));
  }
}

template <class T>
inline u64 to_register(T value) {
  if constexpr (std::is_integral_v<T>) {
    return u64(value);
  } else {
    return std::bit_cast<BitsOf<T>>(value);
  }
}

// A conversion to an integer clamps. NaN gives 0, or the top bit if either type has 64 bits.
template <class To, class From>
inline To saturate(From value) {
  using Limits = std::numeric_limits<To>;
  if (value != value)
    return sizeof(To) == 8 || sizeof(From) == 8 ? To(1) << (8 * sizeof(To) - 1) : 0;
  if (value <= From(Limits::min())) return Limits::min();
  return value >= From(Limits::max()) ? Limits::max() : To(value);
}

inline u64 flush_subnormal(u64 float32) {
  return float32 & 0x7F800000 ? float32 : float32 & 0x80000000;
}
