#include "norm/api.h"

#include "norm/kernels.h"
#include "norm/terms.h"

namespace graphfuse {

Status gf_moments(int64_t rows, int64_t width, int64_t mode, const void* x, double eps, void* out) {
  return guarded(rows, width, mode,
                 [&](const Context& context) { simd::moments(context, x, eps, out); });
}

Status gf_row_dots(int64_t rows, int64_t width, int64_t mode, const void* grad, const void* x,
                   const void* mean, void* out) {
  return guarded(rows, width, mode,
                 [&](const Context& context) { simd::row_dots(context, grad, x, mean, out); });
}

Status gf_affine(int64_t rows, int64_t width, int64_t mode, const void* x, const void* affine,
                 const void* grad, const void* grad_scale, void* total, void* out) {
  return guarded(rows, width, mode, [&](const Context& context) {
    simd::affine(context, Affine{x, affine, grad, grad_scale, total, out});
  });
}

Status gf_summarize(int64_t rows, int64_t width, int64_t mode, void* moments, const int64_t* ids,
                    int64_t num_groups, Summary* out) {
  return typed(rows, width, mode, [&](const Context& context, auto as) {
    summarize_groups(context, as(moments), {ids, num_groups}, out);
  });
}

Status gf_forward_affine(int64_t rows, int64_t width, int64_t mode, void* moments,
                         const int64_t* ids, int64_t num_groups, Summary* summary,
                         int64_t summarize, double e, double gamma, int64_t shift, void* out) {
  return typed(rows, width, mode, [&](const Context& context, auto as) {
    const Norm norm{moments, summary, {ids, num_groups}, e, gamma, shift != 0};
    if (summarize) summarize_groups(context, as(moments), norm.groups, summary);
    forward_affine(context, norm, as(out));
  });
}

Status gf_summarize_grad(int64_t rows, int64_t width, int64_t mode, void* moments,
                         const int64_t* ids, int64_t num_groups, const Summary* summary,
                         void* affine, void* dots, double e, double gamma, int64_t shift,
                         SharedGrad* out) {
  return typed(rows, width, mode, [&](const Context& context, auto as) {
    const Norm norm{moments, summary, {ids, num_groups}, e, gamma, shift != 0};
    summarize_grad(context, norm, as(affine), as(dots), out);
  });
}

Status gf_backward_affine(int64_t rows, int64_t width, int64_t mode, void* moments,
                          const int64_t* ids, int64_t num_groups, const Summary* summary,
                          void* affine, void* dots, double e, double gamma, int64_t shift,
                          const SharedGrad* shared, void* out) {
  return typed(rows, width, mode, [&](const Context& context, auto as) {
    const Norm norm{moments, summary, {ids, num_groups}, e, gamma, shift != 0};
    const Scratch<SharedGrad> computed(shared ? 0 : num_groups);
    if (!shared) summarize_grad(context, norm, as(affine), as(dots), computed.data());
    backward_affine(context, norm, as(affine), as(dots), shared ? shared : computed.data(),
                    as(out));
  });
}

}  // namespace graphfuse
