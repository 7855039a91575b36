// Runs the workers of forward.h and backward.h over each head.
#include "attention/kernels.h"

#include "attention/backward.h"
#include "attention/forward.h"

namespace graphfuse::GRAPHFUSE_ISA {

template <class Worker, class T>
void run_head(const Context& context, const Layout& layout, const Head<T>& head,
              const typename Worker::Far& far, double* tile_sums = nullptr) {
  const Sweep all{nullptr, 0, layout.num_columns};
  parallel_ranges(all.size, rows_per_task(context.width), context.threads,
                  [&](int64_t begin, int64_t end) { far.pack(head, all, begin, end); });
  walk<Worker>(layout, context.threads, Pass<T, typename Worker::Far>{head, far, tile_sums});
}

template <class T>
void attention_forward(const Context& context, const Layout& layout, const Attention& attention) {
  const Sources<T> sources(attention.kind, layout.num_columns, context.width);
  for (int64_t head = 0; head < attention.heads; ++head) {
    run_head<Forward<T>>(context, layout, Head<T>(attention, head, context.width), sources);
  }
}

template <class T>
void attention_by_source(const Context& context, const Layout& layout, const Attention& attention) {
  const Targets<T> targets(attention.kind, layout.num_columns, context.width);
  for (int64_t head = 0; head < attention.heads; ++head) {
    run_head<BySource<T>>(context, layout, Head<T>(attention, head, context.width), targets);
  }
}

template <class T>
void attention_by_target(const Context& context, const Layout& layout, const Attention& attention) {
  const Sources<T> sources(attention.kind, layout.num_columns, context.width);
  for (int64_t index = 0; index < attention.heads; ++index) {
    const Head<T> head(attention, index, context.width);
    const int64_t width = head.score_width;
    const TileSums sums(layout, count_tile_sums(head));
    run_head<ByTarget<T>>(context, layout, head, sources, sums.by_tile());
    const double* const totals = sums.add_up();
    if (head.d.att) std::copy_n(totals, width, head.d.att[0]);
    for (int64_t f = 0; head.d.edge_proj && f < attention.edge_features; ++f) {
      std::copy_n(totals + (1 + f) * width, width, head.d.edge_proj[f]);
    }
  }
}

GRAPHFUSE_EXPORT_WIDE_KERNEL(attention_forward)
GRAPHFUSE_EXPORT_WIDE_KERNEL(attention_by_source)
GRAPHFUSE_EXPORT_WIDE_KERNEL(attention_by_target)

}  // namespace graphfuse::GRAPHFUSE_ISA

GRAPHFUSE_END_SIMD
