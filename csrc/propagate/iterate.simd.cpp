// sum_k c[k] M^k x by Horner's rule. Columns are independent, so each panel is packed once and goes
// through all K steps while it is in cache.
#include "propagate/kernels.h"

#include "propagate/aggregate_blocks.h"
#include "propagate/panel_step.h"

namespace graphfuse::GRAPHFUSE_ISA {

// Takes the panels [first, last) through every step.
template <class S, class T = Compute<S>>
void iterate_panels(const Context& context, const PanelOperator<T>& op, const PanelSplit<T>& split,
                    int64_t first, int64_t last, const S* x, const double* coefficients,
                    int64_t steps, S* out) {
  const int64_t size = (op.rows + op.pieces() + op.spares) * split.stride();
  const bool mixes =
      std::any_of(coefficients, coefficients + steps, [](double c) { return c != 0; });
  const Workspace workspace((2 + mixes + op.gathers_halves) * size * sizeof(T));
  T *const ping = workspace.as<T>(), *const pong = ping + size, *const h = pong + size;
  auto* const halves = op.gathers_halves ? reinterpret_cast<HalfPair*>(h + mixes * size) : nullptr;
  const Scratch<T> sums(split.stride());
  for (int64_t index = first; index < last; ++index) {
    const auto panel = split[index];
    const int64_t stride = panel.vectors * kLanes<T>;
    const PartialSums<T> parts(op.terms.data() ? ceil_div(op.rows, kTaskRows) : 0, stride);
    PanelStep<T> step{ping,  pong,  nullptr, 0, op.terms.data() ? sums.data() : nullptr,
                      false, halves};

    const T start = coefficients[steps];
    parallel_ranges(op.rows, rows_per_task(stride), context.threads,
                    [&](int64_t begin, int64_t end) {
                      const auto pack_row = [&](int64_t row, const S* from) {
                        const T scale = start * op.factors[row].col_scale;
                        const bool has_spare = op.spares && op.factors[row].col_scale == 0;
                        for_each_vector<S>(panel.columns, [&](int64_t column, auto lanes) {
                          const Vec<T> value = load(from + column, lanes);
                          store(step.y + row * stride + column, value * scale);
                          if (mixes) store(&h[row * stride + column], value);
                          if (has_spare)
                            store(step.y + op.spare_row(row) * stride + column, value * start);
                        });
                      };
                      for_each_panel_row(x + panel.first_column, context.width, panel.columns,
                                         op.order, begin, end, pack_row);
                    });

    for (int64_t power = steps - 1; power >= 0; --power) {
      step.h = coefficients[power] != 0 ? h : nullptr;
      step.h_gain = coefficients[power];
      step.is_last = power == 0;
      with_vector_count(panel.vectors, [&](auto vectors) {
        if (step.sums) sum_terms<vectors()>(op, step.y, parts, sums.data(), context.threads);
        step_panel<vectors()>(op, step, context.threads);
      });
      std::swap(step.y, step.next);
    }
    unpack(context, step.y, panel.columns, op.order, out + panel.first_column);
  }
}

template <class S, class T = Compute<S>>
void iterate(const Context& context, const Operator& op, const void* x, const double* coefficients,
             int64_t steps, void* out) {
  const PanelOperator<T> panel_op(context, op);
  const PanelSplit<T> split(context.width, op.panel_bytes * (op.gathers_halves ? 2 : 1));
  // Threads that share a small panel spend their time trading its cache lines and waiting at the
  // end of each step. Give them a panel each instead.
  constexpr int64_t kSlotsWorthSharing = 1 << 15;
  const int64_t panel_bytes = context.rows * split.stride() * sizeof(T);
  const bool is_small = panel_bytes <= (op.layout->by_block ? 4 : 1) * kSmallPanelBytes;
  const bool alone =
      is_small && (split.count() % context.threads == 0 || split.count() >= 4 * context.threads ||
                   op.layout->slots < kSlotsWorthSharing);
  Context team = context;
  team.threads = alone ? 1 : context.threads;
  const int teams = context.threads / team.threads;
  parallel_ranges(split.count(), ceil_div(split.count(), teams), teams,
                  [&](int64_t first, int64_t last) {
                    iterate_panels(team, panel_op, split, first, last, static_cast<const S*>(x),
                                   coefficients, steps, static_cast<S*>(out));
                  });
}

GRAPHFUSE_EXPORT_KERNEL(iterate)
GRAPHFUSE_EXPORT_KERNEL(aggregate_blocks)

}  // namespace graphfuse::GRAPHFUSE_ISA

GRAPHFUSE_END_SIMD
