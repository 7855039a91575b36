// The per-row factors of an iteration on panels. The iterate z is held as y = col_scale * z, so
// that an unweighted edge is a bare add.
#pragma once

#include "propagate/kernels.h"

#include "core/vec.h"

namespace graphfuse::GRAPHFUSE_ISA {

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
        gathers_halves(op.gathers_halves),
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

  int64_t pieces() const { return layout.by_row ? layout.by_row->num_pieces : 0; }
  // Where col_scale is 0, y says nothing of z. A rank-one term needs it, so it gets a row of its
  // own.
  int64_t spare_row(int64_t row) const { return rows + pieces() + rank_one[row].spare; }

  const Layout& layout;
  const T* weights;
  const int32_t* order;
  int64_t rows, spares = 0;
  bool gathers_halves;
  Scratch<Factors> factors;
  Scratch<RankOne> rank_one;
  Scratch<Term> terms;  // by node
};

}  // namespace graphfuse::GRAPHFUSE_ISA
