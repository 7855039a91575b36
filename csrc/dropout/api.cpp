#include "dropout/api.h"

#include "core/packed.h"
#include "dropout/kernels.h"

namespace graphfuse {

Status gf_dropout(int64_t rows, int64_t width, int64_t mode, Activation activation, double p,
                  const int64_t* seed, int64_t first, const void* x, const void* grad, void* out) {
  return guarded(rows, width, mode, [&](const Context& context) {
    simd::dropout(context, Epilogue{activation, p, seed}, first, x, grad, out);
  });
}

Status gf_rectify(int64_t rows, int64_t width, int64_t mode, double p, const int64_t* seed,
                  int64_t is_gradient, const void* in, uint32_t* passes, void* out) {
  return guarded(rows, width, mode, [&](const Context& context) {
    simd::rectify(context, Epilogue{Activation::kRelu, p, seed}, is_gradient != 0, in, passes, out);
  });
}

GRAPHFUSE_PACKED(gf_dropout)
GRAPHFUSE_PACKED(gf_rectify)

}  // namespace graphfuse
