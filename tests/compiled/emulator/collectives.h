// Instructions by which the lanes of a warp exchange values. The last operand says who takes part.
#pragma once

#include <algorithm>

#include "table.h"

inline Mask members_of(Warp& warp, const Instruction& in, Mask active, int lane) {
  const Mask members = warp.values(in.operand[in.form->operands - 1])[lane];
  if (Mask absent = members & ~active) {
    warp.fail("Divergence", in, lane, "lane %d is named in the mask but does not take part",
              first_lane(absent));
  }
  if (!has(members, lane)) warp.fail("Divergence", in, lane, "the mask leaves this lane out");
  return members;
}

enum class Shuffle { kUp, kDown, kButterfly, kIndex };

template <Shuffle kMode>
void shuffle(Warp& warp, const Instruction& in, Mask active) {
  warp.require_defined(in, in.operand[2], active, "the lane to read");
  const u64* value = warp.values(in.operand[1]);
  Register result;
  Mask poisoned = 0;
  for_lanes(active, [&](int lane) {
    const int step = warp.values(in.operand[2])[lane] & 31;
    const u32 control = warp.values(in.operand[3])[lane];
    const int segment_bits = control >> 8 & 31, segment = lane & segment_bits;
    const int limit = segment | (control & 31 & ~segment_bits);
    int source = kMode == Shuffle::kUp          ? lane - step
                 : kMode == Shuffle::kDown      ? lane + step
                 : kMode == Shuffle::kButterfly ? lane ^ step
                                                : segment | (step & ~segment_bits);
    if (kMode == Shuffle::kUp ? source < limit : source > limit) source = lane;
    result.lane[lane] = value[source];
    const Mask undefined = warp.poison[in.operand[1]] | ~members_of(warp, in, active, lane);
    poisoned |= Mask(has(undefined, source)) << lane;
  });
  warp.write(in.operand[0], active, result, poisoned);
}

// Gives each lane `Combine(values, members)`.
template <class Combine>
void combine_members(Warp& warp, const Instruction& in, Mask active) {
  Register result;
  Mask poisoned = 0, previous = 0;
  u64 combined = 0;
  for_lanes(active, [&](int lane) {
    const Mask members = members_of(warp, in, active, lane);
    if (members != previous) combined = Combine{}(warp, in.operand[1], members);
    previous = members;
    result.lane[lane] = combined;
    if (warp.poison[in.operand[1]] & members) poisoned |= 1u << lane;
  });
  warp.write(in.operand[0], active, result, poisoned);
}

template <class T, class Operation>
void define_reduction(const char* stem, const char* types, Operation) {
  auto fold = [](Warp& warp, int reg, Mask members) -> u64 {
    T total = warp.values(reg)[first_lane(members)];
    for_lanes(members & (members - 1),
              [&](int lane) { total = Operation{}(total, T(warp.values(reg)[lane])); });
    return total;
  };
  define(stem, types, {combine_members<decltype(fold)>, 3, Flow::kWholeWarp});
}

template <class Decide>
void define_vote(const char* mnemonic, Decide) {
  auto count = [](Warp& warp, int reg, Mask members) -> u64 {
    return Decide{}(warp.nonzero(reg) & members, members);
  };
  define(mnemonic, {combine_members<decltype(count)>, 3, Flow::kWholeWarp});
}

inline void synchronize_warp(Warp& warp, const Instruction& in, Mask active) {
  for_lanes(active, [&](int lane) {
    if (members_of(warp, in, active, lane) != kAllLanes) {
      warp.fail("UnknownInstruction", in, lane, "a barrier for part of a warp is not modelled");
    }
  });
  warp.synced_at = ++warp.program.clock;
}

inline void define_collectives() {
  define("shfl.sync.up.b32", {shuffle<Shuffle::kUp>, 5, Flow::kWholeWarp});
  define("shfl.sync.down.b32", {shuffle<Shuffle::kDown>, 5, Flow::kWholeWarp});
  define("shfl.sync.bfly.b32", {shuffle<Shuffle::kButterfly>, 5, Flow::kWholeWarp});
  define("shfl.sync.idx.b32", {shuffle<Shuffle::kIndex>, 5, Flow::kWholeWarp});
  define_reduction<u32>("redux.sync.add", "u32 s32", [](u32 a, u32 b) { return a + b; });
  define_reduction<u32>("redux.sync.and", "b32", [](u32 a, u32 b) { return a & b; });
  define_reduction<u32>("redux.sync.or", "b32", [](u32 a, u32 b) { return a | b; });
  define_reduction<u32>("redux.sync.xor", "b32", [](u32 a, u32 b) { return a ^ b; });
  define_reduction<u32>("redux.sync.min", "u32", [](u32 a, u32 b) { return std::min(a, b); });
  define_reduction<u32>("redux.sync.max", "u32", [](u32 a, u32 b) { return std::max(a, b); });
  define_reduction<s32>("redux.sync.min", "s32", [](s32 a, s32 b) { return std::min(a, b); });
  define_reduction<s32>("redux.sync.max", "s32", [](s32 a, s32 b) { return std::max(a, b); });
  define_vote("vote.sync.ballot.b32", [](Mask ayes, Mask) { return ayes; });
  define_vote("vote.sync.any.pred", [](Mask ayes, Mask) { return ayes != 0; });
  define_vote("vote.sync.all.pred", [](Mask ayes, Mask members) { return ayes == members; });
  define("bar.warp.sync", {synchronize_warp, 1, Flow::kWholeWarp});
}
