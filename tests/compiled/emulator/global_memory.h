// Loads from and stores to tensors.
#pragma once

#include <cstring>

#include "table.h"

// Argument i lies in the middle of window i + 1 of the address space (see machine.py). So an access
// that runs off one tensor faults even where another argument is next to it in real memory.
constexpr int kWindowBits = 48;

inline u8* locate_global(Warp& warp, const Instruction& in, int lane, u64 address, u32 size) {
  const Launch& launch = warp.program.launch;
  const u64 index = (address >> kWindowBits) - 1;
  if (index >= u64(launch.num_regions)) {
    warp.fail("GlobalOutOfBounds", in, lane, "address %#lx is near no argument", address);
  }
  const Region& region = launch.regions[index];
  const s64 offset = address - region.address;
  if (offset < 0 || u64(offset) + size > region.size) {
    warp.fail("GlobalOutOfBounds", in, lane, "%u bytes at offset %ld of `%s`, which has %lu", size,
              offset, region.name, region.size);
  }
  if (address % size) {
    warp.fail("Misaligned", in, lane, "%u bytes at offset %ld of `%s` are %lu past a boundary",
              size, offset, region.name, address % size);
  }
  return region.data + offset;
}

template <class T, int kCount>
void load_global(Warp& warp, const Instruction& in, Mask active) {
  warp.require_defined(in, in.operand[kCount], active, "the address");
  const u64* base = warp.values(in.operand[kCount]);
  u64* out[kCount];
  for (int i = 0; i < kCount; ++i) {
    out[i] = warp.values(in.operand[i]);
    warp.set_poison(in.operand[i], active, 0);
  }
  for_lanes(active, [&](int lane) {
    T loaded[kCount];
    const u8* from = locate_global(warp, in, lane, base[lane] + in.offset, sizeof loaded);
    std::memcpy(loaded, from, sizeof loaded);
    for (int i = 0; i < kCount; ++i) out[i][lane] = loaded[i];
  });
}

template <class T, int kCount>
void store_global(Warp& warp, const Instruction& in, Mask active) {
  warp.require_defined(in, in.operand[0], active, "the address");
  for (int i = 1; i <= kCount; ++i) warp.require_defined(in, in.operand[i], active, "the value");
  const u64* base = warp.values(in.operand[0]);
  for_lanes(active, [&](int lane) {
    T stored[kCount];
    for (int i = 0; i < kCount; ++i) stored[i] = warp.values(in.operand[i + 1])[lane];
    u8* to = locate_global(warp, in, lane, base[lane] + in.offset, sizeof stored);
    std::memcpy(to, stored, sizeof stored);
  });
}

// Memory instructions care only for an element's size, and whether to extend its sign.
template <class Visit>
void for_memory_types(Visit visit) {
  visit(u8(), "b8 u8"), visit(u16(), "b16 u16"), visit(u32(), "b32 u32 f32");
  visit(u64(), "b64 u64 s64 f64"), visit(s8(), "s8"), visit(s16(), "s16"), visit(s32(), "s32");
}

inline void define_global_memory() {
  for_memory_types([]<class T>(T, const char* types) {
    lanewise("ld.param", types, [](T parameter) { return parameter; });
    define("ld.global", types, {load_global<T, 1>, 2});
    define("st.global", types, {store_global<T, 1>, 2});
    define("ld.global.v2", types, {load_global<T, 2>, 3});
    define("st.global.v2", types, {store_global<T, 2>, 3});
    if constexpr (sizeof(T) < 8) {
      define("ld.global.v4", types, {load_global<T, 4>, 5});
      define("st.global.v4", types, {store_global<T, 4>, 5});
    }
  });
}
