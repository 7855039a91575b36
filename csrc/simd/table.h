// Instantiates every kernel for the instruction set that the including file names.
#pragma once

#include "simd/iterate.h"
#include "simd/rows.h"
#include "simd/step.h"

namespace graphfuse::GRAPHFUSE_ISA {

template <class S>
constexpr Kernels kKernels = {moments<S>,   row_dots<S>, affine<S>, column_sums<S>,
                              edge_dots<S>, step<S>,     iterate<S>};

constexpr Kernels kTable[] = {kKernels<float>, kKernels<double>, kKernels<Float16>,
                              kKernels<BFloat16>};

}  // namespace graphfuse::GRAPHFUSE_ISA
