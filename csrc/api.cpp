// The plain C interface. It knows neither Python nor torch, so one build serves every version.
#include <unistd.h>

#include <new>
#include <stdexcept>

#include "edge_values.h"
#include "graph/layout.h"
#include "kernels.h"
#include "norm_terms.h"
#include "types.h"

#define GRAPHFUSE_API extern "C" __attribute__((visibility("default")))

using namespace graphfuse;

namespace {

enum Status : int64_t { kOk, kOutOfMemory, kInvalidArgument };

// No exception may cross into the caller.
template <class Body>
Status guarded(const Body& body) {
  try {
    body();
    return kOk;
  } catch (const std::invalid_argument&) {
    return kInvalidArgument;
  } catch (const std::exception&) {  // bad_alloc, or a container's length_error
    return kOutOfMemory;
  }
}

// Calls body(as), where as(pointer) casts to the compute type.
template <class Body>
Status typed(const Context& context, const Body& body) {
  return guarded([&] {
    if (context.dtype == DType::kFloat64) {
      body([](void* pointer) { return static_cast<double*>(pointer); });
    } else {
      body([](void* pointer) { return static_cast<float*>(pointer); });
    }
  });
}

const Kernels& kernels(const Context& context) {
  const Kernels* table = kBaselineKernels;
#ifdef __x86_64__
  if (context.isa == Isa::kAvx2) table = kAvx2Kernels;
  if (context.isa == Isa::kAvx512) table = kAvx512Kernels;
#endif
  return table[static_cast<int>(context.dtype)];
}

}  // namespace

// The best Isa that this processor and its operating system support.
GRAPHFUSE_API int64_t gf_best_isa() {
  Isa best = Isa::kBaseline;
#ifdef __x86_64__
  // Every processor with AVX2 has F16C, which older compilers cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) best = Isa::kAvx2;
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) best = Isa::kAvx512;
#endif
  return static_cast<int64_t>(best);
}

GRAPHFUSE_API int64_t gf_is_threaded() {
#ifdef _OPENMP
  return 1;
#else
  return 0;
#endif
}

// The size of the data cache at level 1 or 2, or at most 0 if the system does not say.
GRAPHFUSE_API int64_t gf_cache_bytes([[maybe_unused]] int64_t level) {
#ifdef _SC_LEVEL2_CACHE_SIZE
  return sysconf(level == 1 ? _SC_LEVEL1_DCACHE_SIZE : _SC_LEVEL2_CACHE_SIZE);
#else
  return 0;
#endif
}

GRAPHFUSE_API Status gf_build_layout(const EdgeList* edges, const LayoutOptions* options,
                                     int64_t threads, Layout** out) {
  return guarded([&] { *out = build_layout(*edges, *options, threads).release(); });
}

GRAPHFUSE_API int64_t gf_layout_slots(const Layout* layout) { return layout->slots; }

GRAPHFUSE_API Status gf_free_layout(Layout* layout) {
  return guarded([&] { delete layout; });
}

GRAPHFUSE_API Status gf_degrees(const Context* context, const EdgeList* edges, void* weights,
                                double* out) {
  return typed(*context, [&](auto as) { degrees(*edges, as(weights), out); });
}

GRAPHFUSE_API Status gf_arrange_weights(const Context* context, const Layout* layout, void* weights,
                                        void* out) {
  return typed(*context,
               [&](auto as) { arrange_weights(*layout, as(weights), as(out), context->threads); });
}

GRAPHFUSE_API Status gf_dropout_scales(const Context* context, int64_t seed, int64_t stream,
                                       double p, void* out) {
  return typed(*context, [&](auto as) {
    dropout_scales(seed, stream, context->rows, p, as(out), context->threads);
  });
}

GRAPHFUSE_API Status gf_summarize(const Context* context, void* moments, const Groups* groups,
                                  Summary* out) {
  return typed(*context, [&](auto as) { summarize(*context, as(moments), *groups, out); });
}

GRAPHFUSE_API Status gf_forward_affine(const Context* context, const Norm* norm, void* out) {
  return typed(*context, [&](auto as) { forward_affine(*context, *norm, as(out)); });
}

GRAPHFUSE_API Status gf_summarize_grad(const Context* context, const Norm* norm, void* affine,
                                       void* dots, SharedGrad* out) {
  return typed(*context,
               [&](auto as) { summarize_grad(*context, *norm, as(affine), as(dots), out); });
}

GRAPHFUSE_API Status gf_backward_affine(const Context* context, const Norm* norm, void* affine,
                                        void* dots, const SharedGrad* shared, void* out) {
  return typed(*context, [&](auto as) {
    backward_affine(*context, *norm, as(affine), as(dots), shared, as(out));
  });
}

GRAPHFUSE_API Status gf_moments(const Context* context, const void* x, double eps, void* out) {
  return guarded([&] { kernels(*context).moments(*context, x, eps, out); });
}

GRAPHFUSE_API Status gf_row_dots(const Context* context, const void* grad, const void* x,
                                 const void* mean, void* out) {
  return guarded([&] { kernels(*context).row_dots(*context, grad, x, mean, out); });
}

GRAPHFUSE_API Status gf_affine(const Context* context, const Affine* args) {
  return guarded([&] { kernels(*context).affine(*context, *args); });
}

GRAPHFUSE_API Status gf_column_sums(const Context* context, const void* x, const void* weights,
                                    const Groups* groups, const void* affine, void* out) {
  return guarded(
      [&] { kernels(*context).column_sums(*context, x, weights, *groups, affine, out); });
}

GRAPHFUSE_API Status gf_edge_dots(const Context* context, const EdgeList* edges, const void* at_row,
                                  const void* at_column, void* out) {
  return guarded([&] { kernels(*context).edge_dots(*context, *edges, at_row, at_column, out); });
}

GRAPHFUSE_API Status gf_step(const Context* context, const Operator* op, const Step* args) {
  return guarded([&] { kernels(*context).step(*context, *op, *args); });
}

GRAPHFUSE_API Status gf_iterate(const Context* context, const Operator* op, const void* x,
                                const double* coefficients, int64_t steps, void* out) {
  return guarded([&] { kernels(*context).iterate(*context, *op, x, coefficients, steps, out); });
}
