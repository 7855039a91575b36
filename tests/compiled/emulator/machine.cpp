// Runs a grid: one program at a time, and within it one warp at a time up to the next barrier.

#include <algorithm>
#include <cstring>

#include "collectives.h"
#include "conversions.h"
#include "floats.h"
#include "global_memory.h"
#include "integers.h"
#include "shared_memory.h"

namespace {

// For one warp of one program: far more than any real row needs, and reached within seconds.
constexpr u32 kMostBranches = 1 << 23;

Mask passing_guard(Warp& warp, const Instruction& in, Mask lanes) {
  if (in.guard < 0) return lanes;
  warp.require_defined(in, in.guard, lanes, "the predicate");
  return lanes & (in.guard_negated ? ~warp.nonzero(in.guard) : warp.nonzero(in.guard));
}

bool waits_for_whole_warp(const Instruction& in) {
  return in.form->flow == Flow::kWholeWarp || in.form->flow == Flow::kBarrier;
}

// Keeps the paths in the order of the code, and joins those that have met.
void add_path(Warp& warp, Path path) {
  if (!path.lanes) return;
  auto next = warp.paths.begin();
  while (next != warp.paths.end() && next->position < path.position) ++next;
  if (next != warp.paths.end() && next->position == path.position) {
    next->lanes |= path.lanes;
  } else {
    warp.paths.insert(next, path);
  }
}

// The earliest path that can move, so that lanes which lag catch up with the others.
Path take_path(Warp& warp) {
  const Instruction* code = warp.program.launch.code;
  for (auto path = warp.paths.begin(); path != warp.paths.end(); ++path) {
    if (warp.paths.size() == 1 || !waits_for_whole_warp(code[path->position])) {
      const Path taken = *path;
      warp.paths.erase(path);
      return taken;
    }
  }
  const Path &one = warp.paths[0], &other = warp.paths[1];
  warp.fail("Divergence", code[one.position], first_lane(one.lanes), "thread %d waits at line %d",
            warp.thread(first_lane(other.lanes)), code[other.position].line);
}

// Runs until the warp reaches a barrier, which it returns, or ends.
const Instruction* run_warp(Warp& warp) {
  const Instruction* code = warp.program.launch.code;
  while (!warp.paths.empty()) {
    auto [position, lanes] = take_path(warp);
    const bool alone = warp.paths.empty();
    do {
      const Instruction& in = code[position++];
      const Mask active = passing_guard(warp, in, lanes);
      if (!active) continue;
      if (in.form->flow == Flow::kBarrier) {
        if (active != kAllLanes) {
          warp.fail("Divergence", in, first_lane(~active), "this thread misses the barrier");
        }
        add_path(warp, {position, lanes});
        return &in;
      }
      if (in.form->run) {
        in.form->run(warp, in, active);
        continue;
      }
      if (in.form->flow == Flow::kBranch) {
        if (++warp.branches > kMostBranches) {
          warp.fail("EndlessLoop", in, first_lane(active), "%u branches taken", kMostBranches);
        }
        add_path(warp, {s32(in.offset), active});
      }
      lanes &= ~active;
      break;
    } while (alone);
    add_path(warp, {position, lanes});
  }
  return nullptr;
}

void run_program(Program& program, std::vector<Warp>& warps) {
  for (;;) {
    Warp& leader = warps.front();
    const Instruction* barrier = run_warp(leader);
    for (size_t i = 1; i < warps.size(); ++i) {
      const Instruction* reached = run_warp(warps[i]);
      if (reached == barrier) continue;
      if (reached && barrier) {
        leader.fail("Divergence", *barrier, 0, "warp %d waits at line %d", warps[i].index,
                    reached->line);
      }
      Warp &waiting = barrier ? leader : warps[i], &ended = barrier ? warps[i] : leader;
      waiting.fail("Divergence", barrier ? *barrier : *reached, 0,
                   "warp %d ended without reaching this barrier", ended.index);
    }
    if (!barrier) return;
    program.synced_at = ++program.clock;
  }
}

Warp new_warp(Program& program, int index) {
  const Launch& launch = program.launch;
  Register unwritten;
  std::memset(&unwritten, 0xFF, sizeof unwritten);  // NaN as a float of any size
  Warp warp{program, index, std::vector<Register>(launch.num_registers, unwritten)};
  warp.poison.resize(launch.num_registers);
  for (int lane = 0; lane < kLanes; ++lane) {
    warp.values(kThread)[lane] = warp.thread(lane);
    warp.values(kLane)[lane] = lane;
    warp.values(kWarp)[lane] = index;
  }
  for (int i = 0; i < launch.num_constants; ++i) {
    std::fill_n(warp.values(kNumSpecial + i), kLanes, launch.constants[i]);
  }
  return warp;
}

void start_program(Program& program, std::vector<Warp>& warps, s64 number) {
  const Launch& launch = program.launch;
  program.shared.assign(launch.shared_bytes, {});
  program.clock = program.synced_at = 1;
  for (Warp& warp : warps) {
    s64 rest = number;
    for (int axis = 0; axis < 3; rest /= launch.grid[axis++]) {
      std::fill_n(warp.values(kProgramX + axis), kLanes, rest % launch.grid[axis]);
    }
    const auto variables = warp.poison.begin() + kNumSpecial + launch.num_constants;
    std::fill(variables, warp.poison.end(), kAllLanes);
    warp.paths = {{0, kAllLanes}};
    warp.synced_at = warp.branches = 0;
  }
}

void define_everything() {
  define_integers();
  define_floats();
  define_conversions();
  define_global_memory();
  define_shared_memory();
  define_collectives();
  define("bra", {nullptr, 0, Flow::kBranch});
  define("bra.uni", {nullptr, 0, Flow::kBranch});
  define("ret", {nullptr, 0, Flow::kReturn});
  define("bar.sync", {nullptr, 0, Flow::kBarrier});
  define("barrier.sync", {nullptr, 0, Flow::kBarrier});
}

}  // namespace

extern "C" const Form* find_form(const char* mnemonic, int operands) {
  if (forms.empty()) define_everything();
  const auto found = forms.find(mnemonic);
  return found != forms.end() && found->second.operands == operands ? &found->second : nullptr;
}

// Returns false, having filled `fault`, at the first fault.
extern "C" bool run_grid(const Launch* launch, Fault* fault) {
  Program program{*launch};
  std::vector<Warp> warps;
  for (int i = 0; i < launch->warps; ++i) {
    warps.push_back(new_warp(program, launch->reverse ? launch->warps - 1 - i : i));
  }
  const s64 programs = s64(launch->grid[0]) * launch->grid[1] * launch->grid[2];
  try {
    for (s64 i = 0; i < programs; ++i) {
      start_program(program, warps, launch->reverse ? programs - 1 - i : i);
      run_program(program, warps);
    }
  } catch (const Fault& caught) {
    *fault = caught;
    return false;
  }
  return true;
}
