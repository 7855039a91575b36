// What a running program consists of. The structures that Python fills are mirrored in machine.py.
#pragma once

#include <bit>
#include <cfenv>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;

constexpr int kLanes = 32;
using Mask = u32;  // a bit for each lane
constexpr Mask kAllLanes = ~0u;

inline bool has(Mask mask, int lane) { return mask >> lane & 1; }
inline int first_lane(Mask mask) { return std::countr_zero(mask); }

template <class Visit>
inline void for_lanes(Mask mask, Visit visit) {
  for (; mask; mask &= mask - 1) visit(first_lane(mask));
}

// Every type gets 64 bits, extended by its sign, since `ld` and `cvt` may name a wider register.
struct alignas(64) Register {
  u64 lane[kLanes];
};

struct Warp;
struct Instruction;
using Handler = void (*)(Warp&, const Instruction&, Mask active);
using LaneLoop = void (*)(u64* out, const u64* const* in);

enum class Flow { kPlain, kWholeWarp, kBarrier, kBranch, kReturn };

// Which results poison reaches. Triton computes freely on unwritten lanes and then discards them.
enum class Spread { kAnyInput, kBothParts, kSelected, kUnlessZero, kUnlessTrue };

// The meaning of one mnemonic with all of its modifiers.
struct Form {
  Handler run = nullptr;
  int operands = 0;
  Flow flow = Flow::kPlain;
  // The rest is for instructions in which each lane computes alone.
  LaneLoop loop = nullptr;
  Spread spread = Spread::kAnyInput;
  int rounding = FE_TONEAREST;
  u32 float32_operands = 0;
  bool flush_subnormals = false;
};

struct Instruction {
  const Form* form;
  s64 offset;  // of an address, or the target of a branch
  s32 line;
  s32 guard;  // a register, or -1
  s32 guard_negated;
  s32 operand[9];  // registers in the order written. Literals are given registers too.
};

// The memory of one tensor argument.
struct Region {
  const char* name;
  u8* data;
  u64 address;  // as the kernel sees it
  u64 size;
};

struct Launch {
  const Instruction* code;
  const u64* constants;  // the registers that follow the special ones
  const Region* regions;
  s32 num_constants, num_registers, num_regions;
  s32 grid[3];
  s32 warps, shared_bytes, reverse;
};

// The first registers, in the order of SPECIAL_REGISTERS in decode.py.
enum Special { kThread, kLane, kWarp, kProgramX, kProgramY, kProgramZ, kNumSpecial };

struct Fault {
  const char* kind;  // a class in faults.py
  s32 line, thread;
  s32 program[3];
  char detail[200];
};

// The latest reads, or the latest writes, of a byte of shared memory.
struct Access {
  u32 time = 0;
  s32 line = 0;
  s16 thread = 0;
  bool several_lanes = false, several_warps = false;
};

struct SharedByte {
  Access written, read;
  u8 value = 0xFF;
  bool poison = true;
};

struct Program {
  const Launch& launch;
  std::vector<SharedByte> shared = {};
  u32 clock = 1;      // advances at each barrier of either kind
  u32 synced_at = 1;  // the time of the last bar.sync
};

// Lanes that are at the same instruction.
struct Path {
  s32 position;
  Mask lanes;
};

struct Warp {
  Program& program;
  int index;
  std::vector<Register> registers;
  std::vector<Mask> poison = {};  // for each register, the lanes that hold no defined value
  std::vector<Path> paths = {};   // empty once every lane has returned
  u32 synced_at = 0;              // the time of the last bar.warp.sync
  u32 branches = 0;

  int thread(int lane) const { return index * kLanes + lane; }
  u64* values(int reg) { return registers[reg].lane; }

  Mask nonzero(int reg) {
    u64 mask = 0;
    for (u64 lane = 0; lane < kLanes; ++lane) mask |= u64(values(reg)[lane] != 0) << lane;
    return mask;
  }

  void set_poison(int reg, Mask active, Mask poisoned) {
    poison[reg] = (poison[reg] & ~active) | (poisoned & active);
  }

  void write(int reg, Mask active, const Register& result, Mask poisoned) {
    for_lanes(active, [&](int lane) { values(reg)[lane] = result.lane[lane]; });
    set_poison(reg, active, poisoned);
  }

  [[noreturn, gnu::format(printf, 5, 6)]] void fail(const char* kind, const Instruction& at,
                                                    int lane, const char* format, ...) {
    Fault fault{kind, at.line, thread(lane), {}, {}};
    for (int axis = 0; axis < 3; ++axis) fault.program[axis] = values(kProgramX + axis)[0];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fault.detail, sizeof fault.detail, format, arguments);
    va_end(arguments);
    throw fault;
  }

  void require_defined(const Instruction& at, int reg, Mask active, const char* what) {
    if (Mask bad = poison[reg] & active) {
      fail("PoisonUsed", at, first_lane(bad),
           "%s comes from a register or from shared memory that was never written", what);
    }
  }
};
