// Runs a reduction over either kind of Layout.
//
// A reduction joins a Combine of combines.h to the caller's matrices. With `at` an element's offset
// in the matrix of the sources or of the rows, it has
//   Source read(source, at, lanes)
//   State  start(at, lanes)
//   void   write(row, at, state, lanes)
//   void   prefetch_source(source, at, elements), prefetch_row(at, elements)
#pragma once

#include "spmm/kernels.h"

#include "core/chunks.h"
#include "core/gather.h"
#include "spmm/combines.h"

namespace graphfuse::GRAPHFUSE_ISA {

// An array of factors, or ones if it is null. A test for null would double the code of a loop.
template <class T>
class Factors {
 public:
  explicit Factors(const void* values)
      : values_(values ? static_cast<const T*>(values) : &kOne), mask_(values ? -1 : 0) {}
  GRAPHFUSE_INLINE const T& operator[](int64_t index) const { return values_[index & mask_]; }

 private:
  static constexpr T kOne = 1;
  const T* values_;
  int64_t mask_;
};

template <class T>
const T* weights_of(const SparseMatrix& matrix, int64_t head) {
  const T* weights = static_cast<const T*>(matrix.weights);
  return weights ? weights + head * matrix.layout->slots : nullptr;
}

// Gathers whole rows, straight from the caller's matrices.
template <class S, class Reduction, class T = Compute<S>>
class RowTraversal {
  using Combine = typename Reduction::Combine;
  using State = typename Combine::State;

 public:
  RowTraversal(const Context& context, const SparseMatrix& matrix, const Reduction& reduction)
      : context_(context),
        matrix_(matrix),
        reduction_(reduction),
        by_row_(*matrix.layout->by_row),
        vectors_(ceil_div(context.width, kLanes<T>)),
        pieces_(by_row_.num_pieces * matrix.heads * vectors_) {}

  void run() const {
    parallel_for(by_row_.num_pieces, context_.threads, [&](int64_t piece) {
      reduce_row(context_.rows + piece, by_row_.piece_nodes[piece]);
    });
    if constexpr (!std::is_same_v<Combine, Max<T>>) {  // a maximum's merge is exact
      merge_large_hubs(by_row_, reinterpret_cast<T*>(pieces_.data()),
                       matrix_.heads * vectors_ * sizeof(State) / sizeof(T));
    }
    parallel_for(by_row_.tasks.size() - 1, context_.threads, [&](int64_t task) {
      for (int64_t row = by_row_.tasks[task], end = by_row_.tasks[task + 1]; row < end; ++row) {
        const int64_t stride = matrix_.heads * context_.width;
        reduction_.prefetch_row(by_row_.order[std::min(row + 2, end - 1)] * stride, stride);
        reduce_row(row, by_row_.order[row]);
      }
      if (matrix_.streams) end_streaming();
    });
  }

 private:
  __attribute__((noinline)) void reduce_row(int64_t row, int64_t node) const {
    constexpr int kMost = kMaxVectors * kVectorBytes / sizeof(State);
    for (int64_t head = 0; head < matrix_.heads; ++head) {
      for_each_chunk<S, kMost>(context_.width,
                               [&](auto chunk) { reduce_chunk(chunk, row, node, head); });
    }
  }

  template <class C>
  GRAPHFUSE_INLINE void reduce_chunk(C chunk, int64_t row, int64_t node, int64_t head) const {
    constexpr int kLookahead = 24 * kVectorBytes / sizeof(typename Combine::Source);  // slots
    const Reduction reduction = reduction_;
    const int64_t stride = matrix_.heads * context_.width, offset = head * context_.width;
    const int64_t num_sources = matrix_.layout->num_columns;
    const int64_t begin = by_row_.offsets[row], end = by_row_.offsets[row + 1];
    const uint32_t* const columns = by_row_.columns.data();
    const auto piece = [&](int64_t index) {
      return &pieces_[(index * matrix_.heads + head) * vectors_ + chunk.first / kLanes<T>];
    };

    State states[C::kVectors];
    GRAPHFUSE_UNROLL
    for (int i = 0; i < C::kVectors; ++i) {
      states[i] = reduction.start(node * stride + offset + chunk.column(i), chunk.lanes);
    }
    if (begin < end && columns[begin] >= num_sources) {
      for (int64_t slot = begin; slot < end; ++slot) {
        const State* more = piece(columns[slot] - num_sources);
        GRAPHFUSE_UNROLL
        for (int i = 0; i < C::kVectors; ++i) Combine::merge(states[i], more[i]);
      }
    } else {
      const Factors<T> weights(weights_of<T>(matrix_, head));
      for (int64_t slot = begin; slot < end; ++slot) {
        const int64_t source = columns[slot];
        const int64_t ahead = std::min<int64_t>(columns[slot + kLookahead], num_sources - 1);
        reduction.prefetch_source(ahead, ahead * stride + offset + chunk.first,
                                  C::kVectors * kLanes<T>);
        const T weight = weights[slot];
        GRAPHFUSE_UNROLL
        for (int i = 0; i < C::kVectors; ++i) {
          const int64_t at = source * stride + offset + chunk.column(i);
          Combine::add(states[i], reduction.read(source, at, chunk.lanes), weight);
        }
      }
    }
    GRAPHFUSE_UNROLL
    for (int i = 0; i < C::kVectors; ++i) {
      if (row < context_.rows) {
        reduction.write(node, node * stride + offset + chunk.column(i), states[i], chunk.lanes);
      } else {
        piece(row - context_.rows)[i] = states[i];
      }
    }
  }

  const Context context_;
  const SparseMatrix matrix_;
  const Reduction reduction_;
  const ByRow& by_row_;
  const int64_t vectors_;       // in one head of a row
  const Buffer<State> pieces_;  // [pieces, heads, vectors]
};

// The most vectors in a row of a packed panel: with two for each State, half of AVX2's registers.
constexpr int kPanelVectors = kMaxVectors / 2;

// The hot loop on panels: adds the slots [begin, end) to a row's `totals`.
template <class Combine, int kVectors, class WeightAt>
GRAPHFUSE_INLINE void add_segment(typename Combine::State* totals,
                                  const typename Combine::Source* sources, const uint16_t* columns,
                                  int64_t slot, int64_t end, const WeightAt& weight_at) {
  using State = typename Combine::State;
  // Too few sums would not cover the latency of an add, so a small State is kept twice.
  constexpr int kSets = sizeof(State) == kVectorBytes ? 2 : 1;
  State states[kSets][kVectors];
  const auto add = [&](State* into, int64_t edge) GRAPHFUSE_INLINE_LAMBDA {
    const auto* source = sources + int64_t{columns[edge]} * kVectors;
    GRAPHFUSE_UNROLL
    for (int i = 0; i < kVectors; ++i) Combine::add(into[i], source[i], weight_at(edge));
  };
  GRAPHFUSE_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    for (int set = 0; set < kSets; ++set) states[set][i] = Combine::emptied(totals[i]);
  }
  for (; slot + kSets <= end; slot += kSets) {
    add(states[0], slot);
    if constexpr (kSets > 1) add(states[1], slot + 1);
  }
  if (kSets > 1 && slot < end) add(states[0], slot);
  GRAPHFUSE_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    if constexpr (kSets > 1) Combine::merge(states[0][i], states[1][i]);
    Combine::merge(totals[i], states[0][i]);
  }
}

// It does not depend on the storage type, and so is compiled half as often.
template <class Combine, class T>
__attribute__((noinline)) void reduce_panel(const Context& context, const ByBlock& by_block,
                                            const T* weights, int vectors,
                                            const typename Combine::Source* panel,
                                            typename Combine::State* states) {
  with_vector_count<kPanelVectors>(vectors, [&](auto count) {
    constexpr int kVectors = count();
    walk_blocks<kVectors>(
        by_block, panel, states, context.rows, context.threads, [](int64_t, int64_t) {},
        [=](auto... segment) GRAPHFUSE_INLINE_LAMBDA {
          if (weights) {
            add_segment<Combine, kVectors>(segment..., [=](int64_t slot) { return weights[slot]; });
          } else {
            add_segment<Combine, kVectors>(segment..., [](int64_t) { return One{}; });
          }
        });
  });
}

// Packs a few columns at a time, so that a block of sources stays in cache.
template <class S, class Reduction, class T = Compute<S>>
void traverse_blocks(const Context& context, const SparseMatrix& matrix,
                     const Reduction& reduction) {
  using Combine = typename Reduction::Combine;
  using Source = typename Combine::Source;
  constexpr int64_t kAhead = 12;  // rows
  const int64_t most = std::clamp<int64_t>(matrix.panel_bytes / sizeof(Source), 1, kPanelVectors);
  const int64_t width = context.width, stride = matrix.heads * width, rows = context.rows;
  const int64_t num_sources = matrix.layout->num_columns;
  const Buffer<Source> panel(num_sources * most);
  const Buffer<typename Combine::State> states(rows * most);
  for (int64_t head = 0; head < matrix.heads; ++head) {
    for (int64_t first = 0; first < width; first += most * kLanes<T>) {
      const int64_t columns = std::min(most * kLanes<T>, width - first),
                    offset = head * width + first;
      const int64_t vectors = ceil_div(columns, kLanes<T>);
      // Calls visit(node, its vector's index in the panel, at, lanes), and ahead(node, at) earlier.
      const auto over = [&](int64_t nodes, const auto& ahead, const auto& visit) {
        parallel_ranges(nodes, rows_per_task(columns), context.threads,
                        [&](int64_t begin, int64_t end) {
                          for (int64_t node = begin; node < end; ++node) {
                            if (node + kAhead < end)
                              ahead(node + kAhead, (node + kAhead) * stride + offset);
                            for_each_vector<S>(columns, [&](int64_t column, auto lanes) {
                              visit(node, node * vectors + column / kLanes<T>,
                                    node * stride + offset + column, lanes);
                            });
                          }
                          if (matrix.streams) end_streaming();
                        });
      };
      const auto prefetch_row = [&](int64_t, int64_t at) { reduction.prefetch_row(at, columns); };
      over(
          num_sources,
          [&](int64_t source, int64_t at) { reduction.prefetch_source(source, at, columns); },
          [&](int64_t source, int64_t i, int64_t at, auto lanes) {
            panel[i] = reduction.read(source, at, lanes);
          });
      over(rows, prefetch_row, [&](int64_t, int64_t i, int64_t at, auto lanes) {
        states[i] = reduction.start(at, lanes);
      });
      reduce_panel<Combine>(context, *matrix.layout->by_block, weights_of<T>(matrix, head), vectors,
                            panel.data(), states.data());
      over(rows, prefetch_row, [&](int64_t row, int64_t i, int64_t at, auto lanes) {
        reduction.write(row, at, states[i], lanes);
      });
    }
  }
}

template <class S, class Reduction>
void traverse(const Context& context, const SparseMatrix& matrix, const Reduction& reduction) {
  if (matrix.layout->by_block) return traverse_blocks<S>(context, matrix, reduction);
  RowTraversal<S, Reduction>(context, matrix, reduction).run();
}

}  // namespace graphfuse::GRAPHFUSE_ISA
