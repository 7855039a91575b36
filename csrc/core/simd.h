// Switches the rest of a *.simd.cpp file to one instruction set. The build compiles each such file
// with GRAPHFUSE_BASELINE (SSE2 or NEON), and on x86-64 with GRAPHFUSE_AVX2 and GRAPHFUSE_AVX512.
//
// The linker keeps any one copy of an inline function, so a shared one must never be compiled with
// instructions that the processor may lack. Hence all that follows this header lies in the
// namespace GRAPHFUSE_ISA, and all else comes before it: here, or in the op's kernels.h.
#pragma once

#if defined(GRAPHFUSE_AVX512)
#define GRAPHFUSE_ISA avx512
#elif defined(GRAPHFUSE_AVX2)
#define GRAPHFUSE_ISA avx2
#elif defined(GRAPHFUSE_BASELINE)
#define GRAPHFUSE_ISA baseline
#else
#error "only a *.simd.cpp file may include this header"
#endif

// A universal build on macOS compiles every file for ARM too, where these copies are never called.
#ifndef __x86_64__
#undef GRAPHFUSE_AVX512
#undef GRAPHFUSE_AVX2
#endif

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(GRAPHFUSE_AVX2) || defined(GRAPHFUSE_AVX512)
#include <immintrin.h>
#endif

#include "core/buffer.h"
#include "core/dispatch.h"
#include "core/parallel.h"
#include "graph/layout.h"

#undef GRAPHFUSE_TARGET_IS_SET
#define GRAPHFUSE_TARGET_IS_SET true

// The checks widen the baseline, to run AVX-512's lane counts on any processor.
#if defined(GRAPHFUSE_AVX512)
#define GRAPHFUSE_VECTOR_BYTES 64
#define GRAPHFUSE_FEATURES "avx512f,avx512bw,avx512vl,fma,f16c"
#elif defined(GRAPHFUSE_AVX2)
#define GRAPHFUSE_VECTOR_BYTES 32
#define GRAPHFUSE_FEATURES "avx2,fma,f16c"
#elif !defined(GRAPHFUSE_VECTOR_BYTES)
#define GRAPHFUSE_VECTOR_BYTES 16
#endif

// A *.simd.cpp file ends with GRAPHFUSE_END_SIMD, because Clang wants its pragma closed.
#define GRAPHFUSE_PRAGMA(text) _Pragma(#text)
#if !defined(GRAPHFUSE_FEATURES)
#define GRAPHFUSE_TARGET(features)
#define GRAPHFUSE_END_SIMD
#elif defined(__clang__)
#define GRAPHFUSE_TARGET(features) \
  GRAPHFUSE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define GRAPHFUSE_END_SIMD GRAPHFUSE_PRAGMA(clang attribute pop)
#else
#define GRAPHFUSE_TARGET(features) GRAPHFUSE_PRAGMA(GCC target(features))
#define GRAPHFUSE_END_SIMD
#endif

GRAPHFUSE_TARGET(GRAPHFUSE_FEATURES)
