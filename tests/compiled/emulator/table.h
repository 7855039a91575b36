// The table of known instructions. It is keyed by the whole mnemonic, so that a modifier which
// nobody has defined makes the instruction unknown.
#pragma once

#include <map>
#include <string>
#include <utility>

#include "numbers.h"

using Name = const std::string&;

inline std::map<std::string, Form> forms;

inline Mask poison_of_result(Warp& warp, const Instruction& in) {
  const s32* input = in.operand + 1;
  Mask any = 0;
  for (int i = 0; i < in.form->operands - 1; ++i) any |= warp.poison[input[i]];
  if (!any) return 0;
  auto known_true = [&](int i) { return warp.nonzero(input[i]) & ~warp.poison[input[i]]; };
  auto known_zero = [&](int i) { return ~warp.nonzero(input[i]) & ~warp.poison[input[i]]; };
  switch (in.form->spread) {
    case Spread::kBothParts:
      return warp.poison[input[0]] & warp.poison[input[1]];
    case Spread::kSelected:
      return ~((known_true(2) & ~warp.poison[input[0]]) | (known_zero(2) & ~warp.poison[input[1]]));
    case Spread::kUnlessZero:
      return any & ~known_zero(0) & ~known_zero(1);
    case Spread::kUnlessTrue:
      return any & ~known_true(0) & ~known_true(1);
    default:
      return any;
  }
}

inline void run_lanewise(Warp& warp, const Instruction& in, Mask active) {
  const Form& form = *in.form;
  const Mask poisoned = poison_of_result(warp, in);
  Register partial, flushed[4];
  const u64* inputs[4];
  auto flush = [&](int operand, const u64* from, u64* to) {
    if (!form.flush_subnormals || !has(form.float32_operands, operand)) return false;
    for (int lane = 0; lane < kLanes; ++lane) to[lane] = flush_subnormal(from[lane]);
    return true;
  };
  for (int i = 0; i < form.operands - 1; ++i) {
    inputs[i] = warp.values(in.operand[i + 1]);
    if (flush(i + 1, inputs[i], flushed[i].lane)) inputs[i] = flushed[i].lane;
  }

  u64* out = active == kAllLanes ? warp.values(in.operand[0]) : partial.lane;
  if (form.rounding != FE_TONEAREST) std::fesetround(form.rounding);
  form.loop(out, inputs);
  if (form.rounding != FE_TONEAREST) std::fesetround(FE_TONEAREST);
  flush(0, out, out);

  if (active == kAllLanes) {
    warp.poison[in.operand[0]] = poisoned;
  } else {
    warp.write(in.operand[0], active, partial, poisoned);
  }
}

// In `pattern`, {rnd} stands for each of the four rounding modifiers, and {ftz} for .ftz or, as it
// is optional, nothing.
[[gnu::noinline]] inline void define(Name pattern, Form form) {
  auto with = [&](size_t at, const char* text) {
    return std::string(pattern).replace(at, 5, text);
  };
  if (size_t at = pattern.find("{rnd}"); at != pattern.npos) {
    for (auto [text, mode] : {std::pair{".rn", FE_TONEAREST}, std::pair{".rz", FE_TOWARDZERO},
                              std::pair{".rm", FE_DOWNWARD}, std::pair{".rp", FE_UPWARD}}) {
      form.rounding = mode;
      define(with(at, text), form);
    }
  } else if (size_t at = pattern.find("{ftz}"); at != pattern.npos) {
    define(with(at, ""), form);
    form.flush_subnormals = true;
    if (form.float32_operands) define(with(at, ".ftz"), form);
  } else {
    forms[pattern] = form;
  }
}

// `stem.type` for each of the space-separated `stems` and `types`.
[[gnu::noinline]] inline void define(const char* stems, const char* types, const Form& form) {
  auto words = [](std::string text) {
    std::vector<std::string> found;
    for (size_t space; (space = text.find(' ')) != text.npos; text.erase(0, space + 1)) {
      found.push_back(text.substr(0, space));
    }
    found.push_back(text);
    return found;
  };
  for (Name stem : words(stems)) {
    for (Name type : words(types)) define(stem + "." + type, form);
  }
}

template <class Function, class Result, class... Inputs, size_t... I>
Form lanewise_form(Result (Function::*)(Inputs...) const, std::index_sequence<I...>) {
  Form form{run_lanewise, 1 + sizeof...(Inputs)};
  form.float32_operands =
      (u32(std::is_same_v<Result, float>) | ... | (std::is_same_v<Inputs, float> << (I + 1)));
  form.loop = [](u64* out, const u64* const* in) {
    const u64* inputs[] = {in[I]...};
#pragma GCC ivdep  // `out` may be an input, but no lane reads another's
    for (int lane = 0; lane < kLanes; ++lane) {
      out[lane] = to_register(Function{}(from_register<Inputs>(inputs[I][lane])...));
    }
  };
  return form;
}

template <class Function, class Result, class... Inputs>
Form lanewise_form(Result (Function::*call)(Inputs...) const) {
  return lanewise_form(call, std::index_sequence_for<Inputs...>{});
}

// Defines an instruction by what one lane computes. The lambda's types are the operands' types.
template <class Function>
void lanewise(const char* stems, const char* types, Function, Spread spread = Spread::kAnyInput) {
  Form form = lanewise_form(&Function::operator());
  form.spread = spread;
  define(stems, types, form);
}

// The same for a type such as f16x2: `Function` is applied to each half of the registers.
template <class Function, class T, class... Inputs>
void pairwise(const char* stems, const char* types, T (Function::*)(Inputs...) const) {
  lanewise(stems, types, [](Pair<Inputs>... in) {
    return Pair<T>{Function{}(in.low...), Function{}(in.high...)};
  });
}

template <class Function>
void pairwise(const char* stems, const char* types, Function) {
  pairwise(stems, types, &Function::operator());
}
