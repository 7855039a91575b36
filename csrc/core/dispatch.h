// How plain code calls a kernel that is compiled once for each instruction set and dtype.
//
// An op's kernels.h says GRAPHFUSE_DECLARE_KERNEL(name, parameters...). A file named *.simd.cpp
// defines `template <class S> void name(const Context&, parameters...)` for a storage type S, and
// says GRAPHFUSE_EXPORT_KERNEL(name). Anyone may then call simd::name(context, arguments...).
// Each such file costs seconds of parsing for each instruction set, so an op should have few.
#pragma once

#include "core/context.h"

namespace graphfuse {

template <class... Parameters>
struct ByDType {
  void (*kernels[4])(const Context&, Parameters...);
};

}  // namespace graphfuse

#ifdef __x86_64__
#define GRAPHFUSE_FOR_ISA(isa, table) \
  (isa == Isa::kAvx512 ? avx512::table : isa == Isa::kAvx2 ? avx2::table : baseline::table)
#else
#define GRAPHFUSE_FOR_ISA(isa, table) baseline::table
#endif

#define GRAPHFUSE_TARGET_IS_SET false  // until core/simd.h

#define GRAPHFUSE_DECLARE_KERNEL(name, ...)                                            \
  static_assert(!GRAPHFUSE_TARGET_IS_SET, "include this header ahead of core/simd.h"); \
  namespace baseline {                                                                 \
  extern const ByDType<__VA_ARGS__> name##_table;                                      \
  }                                                                                    \
  namespace avx2 {                                                                     \
  extern const ByDType<__VA_ARGS__> name##_table;                                      \
  }                                                                                    \
  namespace avx512 {                                                                   \
  extern const ByDType<__VA_ARGS__> name##_table;                                      \
  }                                                                                    \
  namespace simd {                                                                     \
  template <class... Arguments>                                                        \
  void name(const Context& context, const Arguments&... arguments) {                   \
    require(context.width > 0, "no columns");                                          \
    const auto& table = GRAPHFUSE_FOR_ISA(context.isa, name##_table);                  \
    table.kernels[static_cast<int>(context.dtype)](context, arguments...);             \
  }                                                                                    \
  }

#define GRAPHFUSE_EXPORT_KERNEL(name)     \
  decltype(name##_table) name##_table = { \
      {name<float>, name<double>, name<Float16>, name<BFloat16>}};
// For a kernel whose caller widens 16-bit tensors first, which halves the time to build it.
#define GRAPHFUSE_EXPORT_WIDE_KERNEL(name) \
  decltype(name##_table) name##_table = {{name<float>, name<double>}};
