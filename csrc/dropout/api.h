// The C interface of activation and dropout. In python/graphfuse/_ops/dropout/, spec.py says
// what the kernel computes and defines the mask, and cpp.py binds it.
#pragma once

#include "core/context.h"

namespace graphfuse {

enum class Activation : int64_t { kNone, kRelu, kLeakyRelu, kElu, kGelu };

// dropout(activation(.)) as the last thing that a pass does. Entry points take its three fields.
struct Epilogue {
  Activation activation = Activation::kNone;
  double p = 0;
  const int64_t* seed = nullptr;  // null for no dropout

  bool is_identity() const { return activation == Activation::kNone && !seed; }
};

// out = epilogue(x), or given `grad`, the gradient in x. x[0] is element `first` of the mask.
GRAPHFUSE_API Status gf_dropout(int64_t rows, int64_t width, int64_t mode, Activation activation,
                                double p, const int64_t* seed, int64_t first, const void* x,
                                const void* grad, void* out);
// out = dropout(relu(in)), which also sets a bit of `passes` for each element above 0 or NaN. With
// `is_gradient` it reads those bits instead, and out = dropout(in) where they are set, or else 0.
GRAPHFUSE_API Status gf_rectify(int64_t rows, int64_t width, int64_t mode, double p,
                                const int64_t* seed, int64_t is_gradient, const void* in,
                                uint32_t* passes, void* out);

}  // namespace graphfuse
