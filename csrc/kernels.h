// The kernels that pass over the features. simd/ implements them once, and each isa_*.cpp compiles
// that for one instruction set.
#pragma once

// Everything that simd/ uses from outside is included here, ahead of any target pragma, so that no
// shared inline function is compiled with instructions that the processor may lack.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>
#include <vector>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "graph/layout.h"
#include "support/buffer.h"
#include "support/parallel.h"
#include "types.h"

namespace graphfuse {

struct Kernels {
  void (*moments)(const Context&, const void* x, double eps, void* out);
  void (*row_dots)(const Context&, const void* grad, const void* x, const void* mean, void* out);
  void (*affine)(const Context&, const Affine&);
  void (*column_sums)(const Context&, const void* x, const void* weights, const Groups&,
                      const void* affine, void* out);
  void (*edge_dots)(const Context&, const EdgeList&, const void* at_row, const void* at_column,
                    void* out);
  void (*step)(const Context&, const Operator&, const Step&);
  void (*iterate)(const Context&, const Operator&, const void* x, const double* coefficients,
                  int64_t steps, void* out);
};

// Each is indexed by DType.
extern const Kernels* const kBaselineKernels;
extern const Kernels* const kAvx2Kernels;
extern const Kernels* const kAvx512Kernels;

}  // namespace graphfuse
