#include "norm/api.h"

#include "core/buffer.h"
#include "core/packed.h"
#include "norm/kernels.h"

namespace graphfuse {
namespace {

void grad_dots(const Context& context, const NormWithEpilogue& norm, const void* grad,
               const void* moments, void* out) {
  if (norm.epilogue.is_identity()) return simd::row_dots(context, grad, norm.x, moments, out);
  simd::row_dots_with(context, norm, grad, moments, out);
}

}  // namespace

Status gf_norm_forward(int64_t rows, int64_t width, int64_t mode, void* moments, const int64_t* ids,
                       int64_t num_groups, Summary* summary, void* affine, double e, double gamma,
                       int64_t shift, Activation activation, double p, const int64_t* seed,
                       double eps, int64_t knows_moments, int64_t knows_summary, const void* x,
                       void* out) {
  return guarded(rows, width, mode, [&](const Context& context) {
    const Norm norm{moments, summary, {ids, num_groups}, e, gamma, shift != 0};
    if (!knows_moments) simd::moments(context, x, eps, moments);
    if (!knows_summary) simd::summarize(context, moments, norm.groups, summary);
    simd::forward_affine(context, norm, affine);
    if (!out) return;
    const NormWithEpilogue whole{x, affine, {activation, p, seed}};
    if (!whole.epilogue.is_identity()) return simd::apply_with(context, whole, out);
    simd::affine(context, Affine{x, affine, nullptr, nullptr, nullptr, out});
  });
}

Status gf_norm_backward(int64_t rows, int64_t width, int64_t mode, void* moments,
                        const int64_t* ids, int64_t num_groups, const Summary* summary,
                        void* affine, double e, double gamma, int64_t shift, Activation activation,
                        double p, const int64_t* seed, void* dots, const SharedGrad* shared,
                        const void* grad, const void* x, void* total, void* out) {
  return typed(rows, width, mode, [&](const Context& context, auto as) {
    const Norm norm{moments, summary, {ids, num_groups}, e, gamma, shift != 0};
    const NormWithEpilogue whole{x, affine, {activation, p, seed}};
    require(!total || whole.epilogue.is_identity(), "a total with an epilogue");
    const Workspace tables(6 * rows * sizeof(*as(affine)));
    const auto through_stats = as(tables.as<void>());
    if (!dots) grad_dots(context, whole, grad, moments, dots = through_stats + 3 * rows);
    const Scratch<SharedGrad> computed(shared ? 0 : num_groups);
    if (!shared) simd::summarize_grad(context, norm, affine, dots, computed.data());
    simd::backward_affine(context, norm, affine, dots, shared ? shared : computed.data(),
                          through_stats);
    if (!whole.epilogue.is_identity()) {
      return simd::gradient_with(context, whole, grad, through_stats, out);
    }
    simd::affine(context, Affine{x, through_stats, grad, as(affine) + rows, total, out});
  });
}

Status gf_moments(int64_t rows, int64_t width, int64_t mode, const void* x, double eps, void* out) {
  return guarded(rows, width, mode,
                 [&](const Context& context) { simd::moments(context, x, eps, out); });
}

Status gf_summarize(int64_t rows, int64_t width, int64_t mode, void* moments, const int64_t* ids,
                    int64_t num_groups, Summary* out) {
  return guarded(rows, width, mode, [&](const Context& context) {
    simd::summarize(context, moments, Groups{ids, num_groups}, out);
  });
}

Status gf_affine(int64_t rows, int64_t width, int64_t mode, const void* x, const void* affine,
                 void* out) {
  return guarded(rows, width, mode, [&](const Context& context) {
    simd::affine(context, Affine{x, affine, nullptr, nullptr, nullptr, out});
  });
}

Status gf_row_dots(int64_t rows, int64_t width, int64_t mode, const void* grad, const void* x,
                   const void* mean, void* out) {
  return guarded(rows, width, mode,
                 [&](const Context& context) { simd::row_dots(context, grad, x, mean, out); });
}

Status gf_grad_dots(int64_t rows, int64_t width, int64_t mode, const void* moments,
                    const void* affine, Activation activation, double p, const int64_t* seed,
                    const void* grad, const void* x, void* out) {
  return guarded(rows, width, mode, [&](const Context& context) {
    grad_dots(context, {x, affine, {activation, p, seed}}, grad, moments, out);
  });
}

Status gf_summarize_grad(int64_t rows, int64_t width, int64_t mode, void* moments,
                         const int64_t* ids, int64_t num_groups, const Summary* summary,
                         void* affine, double e, double gamma, int64_t shift, void* dots,
                         SharedGrad* out) {
  return guarded(rows, width, mode, [&](const Context& context) {
    const Norm norm{moments, summary, {ids, num_groups}, e, gamma, shift != 0};
    simd::summarize_grad(context, norm, affine, dots, out);
  });
}

GRAPHFUSE_PACKED(gf_norm_forward)
GRAPHFUSE_PACKED(gf_norm_backward)
GRAPHFUSE_PACKED(gf_moments)
GRAPHFUSE_PACKED(gf_summarize)
GRAPHFUSE_PACKED(gf_affine)
GRAPHFUSE_PACKED(gf_row_dots)
GRAPHFUSE_PACKED(gf_grad_dots)
GRAPHFUSE_PACKED(gf_summarize_grad)

}  // namespace graphfuse
