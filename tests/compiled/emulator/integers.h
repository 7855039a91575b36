// Instructions on integers, bits and predicates. Signed overflow wraps: see the compiler's flags.
#pragma once

#include "table.h"

// What does not depend on the sign. T is unsigned.
template <class T>
void define_bitwise(const char* types) {
  constexpr u32 kBits = 8 * sizeof(T);
  lanewise("mov", types, [](T a) { return a; });
  lanewise("selp", types, [](T a, T b, bool p) { return p ? a : b; }, Spread::kSelected);
  lanewise("and", types, [](T a, T b) -> T { return a & b; }, Spread::kUnlessZero);
  lanewise("or", types, [](T a, T b) -> T { return a | b; });
  lanewise("xor", types, [](T a, T b) -> T { return a ^ b; });
  lanewise("not", types, [](T a) -> T { return ~a; });
  lanewise("shl", types, [](T a, u32 by) -> T { return by < kBits ? a << by : 0; });
  lanewise("add", types, [](T a, T b) -> T { return a + b; });
  lanewise("sub", types, [](T a, T b) -> T { return a - b; });
  lanewise("neg", types, [](T a) -> T { return -a; });
  lanewise("mul.lo", types, [](T a, T b) -> T { return a * b; });
  lanewise("mad.lo", types, [](T a, T b, T c) -> T { return a * b + c; });
  lanewise("setp.eq", types, [](T a, T b) { return a == b; });
  lanewise("setp.ne", types, [](T a, T b) { return a != b; });
  lanewise("popc", types, [](T a) -> u32 { return std::popcount(a); });
  lanewise("clz", types, [](T a) -> u32 { return std::countl_zero(a); });
  lanewise(
      "bfi", types,
      [](T field, T base, u8 start, u8 length) -> T {
        if (start >= kBits) return base;
        T mask = (length >= kBits ? ~T(0) : (T(1) << length) - 1) << start;
        return (base & ~mask) | (field << start & mask);
      },
      Spread::kBothParts);
}

template <class T>
inline T shift_right(T a, u32 by) {
  return by < 8 * sizeof(T) ? a >> by : a < 0 ? -1 : 0;
}

// What does depend on the sign. Wide has twice the bits of T.
template <class T, class Wide>
void define_ordered(const char* types) {
  constexpr u32 kBits = 8 * sizeof(T);
  lanewise("min", types, [](T a, T b) { return a < b ? a : b; });
  lanewise("max", types, [](T a, T b) { return a > b ? a : b; });
  lanewise("abs", types, [](T a) -> T { return a < 0 ? -a : a; });
  lanewise("shr", types, [](T a, u32 by) { return shift_right(a, by); });
  lanewise("setp.lt", types, [](T a, T b) { return a < b; });
  lanewise("setp.le", types, [](T a, T b) { return a <= b; });
  lanewise("setp.gt", types, [](T a, T b) { return a > b; });
  lanewise("setp.ge", types, [](T a, T b) { return a >= b; });
  lanewise("mul.hi", types, [](T a, T b) -> T { return Wide(a) * b >> kBits; });
  // A card does not trap on a zero divisor, and masked lanes often have one.
  lanewise("div", types, [](T a, T b) -> T { return b ? Wide(a) / b : -1; });
  lanewise("rem", types, [](T a, T b) -> T { return b ? Wide(a) % b : -1; });
  lanewise("bfe", types, [](T a, u8 start, u8 length) -> T {
    if (length == 0) return 0;
    u32 spare = length < kBits ? kBits - length : 0;
    return T(shift_right(a, start) << spare) >> spare;
  });
  if constexpr (kBits < 64) {
    lanewise("mul.wide", types, [](T a, T b) -> Wide { return Wide(a) * b; });
    lanewise("mad.wide", types, [](T a, T b, Wide c) -> Wide { return Wide(a) * b + c; });
  }
}

inline u32 permute_bytes(u32 low, u32 high, u32 selectors) {
  u32 result = 0;
  for (int byte = 0; byte < 4; ++byte, selectors >>= 4) {
    s8 chosen = (u64(high) << 32 | low) >> 8 * (selectors & 7);
    result |= u32(u8(selectors & 8 ? chosen >> 7 : chosen)) << 8 * byte;
  }
  return result;
}

inline u32 look_up_bits(u32 a, u32 b, u32 c, u8 truth_table) {
  u32 result = 0;
  for (int bit = 0; bit < 32; ++bit) {
    result |= u32(has(truth_table, 4 * has(a, bit) + 2 * has(b, bit) + has(c, bit))) << bit;
  }
  return result;
}

template <class Part, int kParts>
void unpack(Warp& warp, const Instruction& in, Mask active) {
  const int whole = in.operand[kParts];
  for (int part = 0; part < kParts; ++part) {
    u64* out = warp.values(in.operand[part]);
    const int shift = 8 * sizeof(Part) * part;
    for_lanes(active, [&](int lane) { out[lane] = Part(warp.values(whole)[lane] >> shift); });
    warp.set_poison(in.operand[part], active, warp.poison[whole]);
  }
}

inline void define_integers() {
  define_bitwise<u16>("b16 u16 s16");
  define_bitwise<u32>("b32 u32 s32");
  define_bitwise<u64>("b64 u64 s64");
  define_ordered<u16, u32>("b16 u16");
  define_ordered<u32, u64>("b32 u32");
  define_ordered<u64, unsigned __int128>("b64 u64");
  define_ordered<s16, s32>("s16");
  define_ordered<s32, s64>("s32");
  define_ordered<s64, __int128>("s64");

  pairwise("add", "u16x2 s16x2", [](u16 a, u16 b) -> u16 { return a + b; });
  pairwise("min", "s16x2", [](s16 a, s16 b) { return a < b ? a : b; });
  pairwise("max", "s16x2", [](s16 a, s16 b) { return a > b ? a : b; });

  lanewise("mov", "pred", [](bool a) { return a; });
  lanewise("not", "pred", [](bool a) { return !a; });
  lanewise("and", "pred", [](bool a, bool b) -> bool { return a & b; }, Spread::kUnlessZero);
  lanewise("or", "pred", [](bool a, bool b) -> bool { return a | b; }, Spread::kUnlessTrue);
  lanewise("xor", "pred", [](bool a, bool b) { return a != b; });

  lanewise("lop3", "b32", [](u32 a, u32 b, u32 c, u8 t) { return look_up_bits(a, b, c, t); });
  lanewise("shf.l.wrap", "b32", [](u32 low, u32 high, u32 by) -> u32 {
    return (u64(high) << 32 | low) << (by & 31) >> 32;
  });
  lanewise("shf.r.wrap", "b32",
           [](u32 low, u32 high, u32 by) -> u32 { return (u64(high) << 32 | low) >> (by & 31); });

  // The compiler fills the unused parts of a register from registers that it never writes.
  constexpr Spread kParts = Spread::kBothParts;
  lanewise("prmt", "b32", [](u32 a, u32 b, u32 c) { return permute_bytes(a, b, c); }, kParts);
  // decode.py gives these names to a `mov` with a list in braces.
  lanewise("pack2", "b32", [](u16 low, u16 high) { return u32(high) << 16 | low; }, kParts);
  lanewise("pack2", "b64", [](u32 low, u32 high) { return u64(high) << 32 | low; }, kParts);
  lanewise("pack4", "b64", [](u16 a, u16 b, u16 c, u16 d) {
    return u64(d) << 48 | u64(c) << 32 | u64(b) << 16 | a;
  });
  define("unpack2.b32", {unpack<u16, 2>, 3});
  define("unpack2.b64", {unpack<u32, 2>, 3});
  define("unpack4.b64", {unpack<u16, 4>, 5});
}
