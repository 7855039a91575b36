// sum_k c[k] M^k x by Horner's rule. Columns are independent, so each panel is packed once and goes
// through all K steps while it is in cache.
//
// The iterate is held as y = col_scale * z, so that an unweighted edge is a bare add.
#include "propagate/kernels.h"

#include "core/gather.h"
#include "core/rows.h"
#include "propagate/aggregate_blocks.h"

namespace graphfuse::GRAPHFUSE_ISA {

// A panel up to this size stays about as close as the second-level cache.
constexpr int64_t kSmallPanelBytes = 1 << 20;

// An Operator restated for y, in the order of the layout's rows.
template <class T>
struct PanelOperator {
  struct Factors {
    T gathered, own, col_scale;  // z' = gathered * (A y) + own * y + ...
  };
  struct RankOne {
    T left;
    int32_t spare;  // see `spare_row`
  };
  struct Term {  // right * z of one node is factor * y[row]
    int64_t row;
    T factor;
  };

  PanelOperator(const Context& context, const Operator& op)
      : layout(*op.layout),
        weights(static_cast<const T*>(op.weights)),
        order(layout.by_row ? layout.by_row->order.data() : nullptr),
        rows(context.rows),
        tasks(layout.by_row ? layout.by_row->tasks.size() - 1 : ceil_div(rows, kTaskRows)),
        factors(rows),
        rank_one(op.left ? rows : 0),
        terms(op.left ? rows : 0) {
    parallel_ranges(rows, 1 << 13, context.threads, [&](int64_t begin, int64_t end) {
      const T gain = op.gain;
      for (int64_t row = begin; row < end; ++row) {
        const int64_t node = order ? order[row] : row;
        const auto at = [&](const void* vector) { return static_cast<const T*>(vector)[node]; };
        const T diagonal = op.diagonal ? at(op.diagonal) : 0;
        const T own = diagonal == 0 ? 0 : gain * diagonal / at(op.col_scale);
        factors[row] = {gain * at(op.row_scale), own, at(op.col_scale)};
        if (!op.left) continue;
        rank_one[row].left = at(op.left);
        terms[node] = {row, at(op.right) / (at(op.col_scale) == 0 ? 1 : at(op.col_scale))};
      }
    });
    for (int64_t row = 0; op.left && row < rows; ++row) {
      if (factors[row].col_scale != 0) continue;
      rank_one[row].spare = spares++;
      terms[order ? order[row] : row].row = spare_row(row);
    }
  }

  int64_t first_row(int64_t task) const {
    return layout.by_row ? layout.by_row->tasks[task] : std::min(rows, task * kTaskRows);
  }
  int64_t pieces() const { return layout.by_row ? layout.by_row->num_pieces : 0; }
  // Where col_scale is 0, y says nothing of z. A rank-one term needs it, so it gets a row of its
  // own.
  int64_t spare_row(int64_t row) const { return rows + pieces() + rank_one[row].spare; }

  const Layout& layout;
  const T* weights;
  const int32_t* order;
  int64_t rows, tasks, spares = 0;
  Scratch<Factors> factors;
  Scratch<RankOne> rank_one;
  Scratch<Term> terms;  // by node
};

template <class T>
struct PanelStep {
  T* y;  // the sums of the hubs' pieces are appended to it
  T* next;
  const T* h;  // null if this step adds none
  T h_gain;
  const T* sums;  // of right * z, if there is a rank-one term
  bool is_last;   // then `next` gets z itself
};

// Where a panel lives between steps, which decides how much prefetching pays.
enum class Home { kCache, kMemory };

// The column sums of right * z. They go by node, so that no order of the rows can change a bit.
template <int kVectors, class T>
void sum_terms(const PanelOperator<T>& op, const T* y, const PartialSums<T>& parts, T* sums,
               int threads) {
  using Row = PanelRow<T, kVectors>;
  constexpr int64_t kLookahead = 24;
  const auto* terms = op.terms.data();
  parallel_ranges(op.rows, kTaskRows, threads, [&](int64_t begin, int64_t end) {
    Row sum{};
    for (int64_t node = begin; node < end; ++node) {
      prefetch(y + terms[std::min(node + kLookahead, op.rows - 1)].row * Row::kStride, sizeof(Row));
      sum.add(y + terms[node].row * Row::kStride, terms[node].factor);
    }
    sum.write(parts.start(begin / kTaskRows));
  });
  parts.finish(sums);
}

// Finishes the rows of each task, given neighbours(row) = (A y)[row].
template <int kVectors, Home kHome, class T, class Neighbours>
void finish_rows(const PanelOperator<T>& op, const PanelStep<T>& shared, int threads,
                 const Neighbours& shared_neighbours) {
  using Row = PanelRow<T, kVectors>;
  // The next step would not find a panel this large in the cache in any case.
  constexpr int64_t kStreamFromBytes = 8 << 20, kStreamLookahead = 8;
  parallel_for(op.tasks, threads, [&](int64_t task) {
    const PanelStep<T> step = shared;  // local copies, which stores cannot alias
    const Neighbours neighbours = shared_neighbours;
    const auto* factors = op.factors.data();
    const auto* rank_one = op.rank_one.data();
    const int64_t rows = op.rows;
    const bool streams = kHome == Home::kMemory && rows * sizeof(Row) >= kStreamFromBytes;
    for (int64_t row = op.first_row(task), end = op.first_row(task + 1); row < end; ++row) {
      if (streams && row + kStreamLookahead < rows) {
        prefetch(step.y + (row + kStreamLookahead) * Row::kStride, sizeof(Row));
        if (step.h) prefetch(step.h + (row + kStreamLookahead) * Row::kStride, sizeof(Row));
      }
      Row z = neighbours(row).times(factors[row].gathered);
      if (factors[row].own != 0) z.add(step.y + row * Row::kStride, factors[row].own);
      if (step.h) z.add(step.h + row * Row::kStride, step.h_gain);
      if (rank_one) {
        z.add(step.sums, rank_one[row].left);
        if (factors[row].col_scale == 0) z.write(step.next + op.spare_row(row) * Row::kStride);
      }
      if (!step.is_last) z = z.times(factors[row].col_scale);
      T* const next = step.next + row * Row::kStride;
      streams ? z.write_past_cache(next) : z.write(next);
    }
    if (streams) end_streaming();
  });
}

template <int kVectors, Home kHome, class T>
void step_rows(const PanelOperator<T>& op, const PanelStep<T>& step, int threads) {
  using Row = PanelRow<T, kVectors>;
  // Far enough to cover a trip to memory, and near enough to stay in the first-level cache.
  constexpr int kLookahead = kHome == Home::kCache ? 0 : sizeof(Row) <= 2 * kCacheLine ? 48 : 24;
  const ByRow& by_row = *op.layout.by_row;
  const auto neighbours = [y = step.y, weights = op.weights, offsets = by_row.offsets.data(),
                           columns = by_row.columns.data()](int64_t row) GRAPHFUSE_INLINE_LAMBDA {
    return gather<kVectors, kLookahead>(y, columns, weights, offsets[row], offsets[row + 1]);
  };
  parallel_ranges(by_row.num_pieces, 8, threads, [&](int64_t begin, int64_t end) {
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t row = by_row.piece_order[piece];
      neighbours(row).write(step.y + row * Row::kStride);
    }
  });
  finish_rows<kVectors, kHome>(op, step, threads, neighbours);
}

template <int kVectors, class T>
void step_panel(const PanelOperator<T>& op, const PanelStep<T>& step, int threads) {
  using Row = PanelRow<T, kVectors>;
  if (op.layout.by_block) {
    gather_blocks<kVectors>(*op.layout.by_block, op.weights, step.y, step.next, op.rows, threads);
    finish_rows<kVectors, Home::kCache>(op, step, threads, [sums = step.next](int64_t row) {
      Row sum{};
      sum.add(sums + row * Row::kStride);
      return sum;
    });
  } else if (op.rows * sizeof(Row) <= kSmallPanelBytes) {
    step_rows<kVectors, Home::kCache>(op, step, threads);
  } else {
    step_rows<kVectors, Home::kMemory>(op, step, threads);
  }
}

// Takes the panels [first, last) through every step.
template <class S, class T = Compute<S>>
void iterate_panels(const Context& context, const PanelOperator<T>& op, const PanelSplit<T>& split,
                    int64_t first, int64_t last, const S* x, const double* coefficients,
                    int64_t steps, S* out) {
  const int64_t size = (op.rows + op.pieces() + op.spares) * split.stride();
  const bool mixes =
      std::any_of(coefficients, coefficients + steps, [](double c) { return c != 0; });
  const Workspace workspace((mixes ? 3 : 2) * size * sizeof(T));
  T *const ping = workspace.as<T>(), *const pong = ping + size, *const h = pong + size;
  const Scratch<T> sums(split.stride());
  for (int64_t index = first; index < last; ++index) {
    const auto panel = split[index];
    const int64_t stride = panel.vectors * kLanes<T>;
    const PartialSums<T> parts(op.terms.data() ? ceil_div(op.rows, kTaskRows) : 0, stride);
    PanelStep<T> step{ping, pong, nullptr, 0, sums.data(), false};

    const T start = coefficients[steps];
    parallel_for(op.tasks, context.threads, [&](int64_t task) {
      const auto pack_row = [&](int64_t row, const S* from) {
        const T scale = start * op.factors[row].col_scale;
        const bool has_spare = op.spares && op.factors[row].col_scale == 0;
        for_each_vector<S>(panel.columns, [&](int64_t column, auto lanes) {
          const Vec<T> value = load(from + column, lanes);
          store(step.y + row * stride + column, value * scale);
          if (mixes) store(&h[row * stride + column], value);
          if (has_spare) store(step.y + op.spare_row(row) * stride + column, value * start);
        });
      };
      for_each_panel_row(x + panel.first_column, context.width, panel.columns, op.order,
                         op.first_row(task), op.first_row(task + 1), pack_row);
    });

    for (int64_t power = steps - 1; power >= 0; --power) {
      step.h = coefficients[power] != 0 ? h : nullptr;
      step.h_gain = coefficients[power];
      step.is_last = power == 0;
      with_vector_count(panel.vectors, [&](auto vectors) {
        if (op.terms.data()) sum_terms<vectors()>(op, step.y, parts, sums.data(), context.threads);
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
  const PanelSplit<T> split(context.width, op.panel_bytes);
  // Threads that share a small panel spend their time trading its cache lines and waiting at the
  // end of each step. Give them a panel each instead.
  constexpr int64_t kSlotsWorthSharing = 1 << 15;
  const bool is_small = context.rows * split.stride() * sizeof(T) <= kSmallPanelBytes;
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
