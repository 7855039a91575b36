// One step of an iteration on one panel.
#pragma once

#include "propagate/panel_operator.h"

#include "core/gather.h"
#include "core/rows.h"

namespace graphfuse::GRAPHFUSE_ISA {

// A panel up to this size stays about as close as the second-level cache.
constexpr int64_t kSmallPanelBytes = 1 << 20;
// The next step would not find a panel this large in the cache in any case.
constexpr int64_t kStreamFromBytes = 8 << 20;

template <class T>
struct PanelStep {
  T* y;  // the sums of the hubs' pieces are appended to it
  T* next;
  const T* h;  // null if this step adds none
  T h_gain;
  const T* sums;     // of right * z, if there is a rank-one term
  bool is_last;      // then `next` gets z itself
  HalfPair* halves;  // room for y in bfloat16, if that is what the step gathers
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

// All of a step but the gather. A task works on a copy, which its stores cannot alias.
template <int kVectors, Home kHome, class T>
class RowFinisher {
 public:
  using Row = PanelRow<T, kVectors>;

  RowFinisher(const PanelOperator<T>& op, const PanelStep<T>& step)
      : op_(op),
        step_(step),
        factors_(op.factors.data()),
        is_large_(op.rows * sizeof(Row) >= kStreamFromBytes) {}

  // Writes kRows rows from `first` on, given z = A y for them.
  template <size_t kRows>
  GRAPHFUSE_INLINE void finish(int64_t first, std::array<Row, kRows> z) const {
    const auto each = [&](const auto& body) GRAPHFUSE_INLINE_LAMBDA {
      GRAPHFUSE_UNROLL
      for (size_t i = 0; i < kRows; ++i) body(z[i], first + i, (first + i) * Row::kStride);
    };
    if (streams()) {
      prefetch_ahead(step_.y + first * Row::kStride, kRows * Row::kStride);
      if (step_.h) prefetch_ahead(step_.h + first * Row::kStride, kRows * Row::kStride);
    }
    each([&](Row& sum, int64_t row, int64_t at) GRAPHFUSE_INLINE_LAMBDA {
      sum = sum.times(factors_[row].gathered);
      if (factors_[row].own != 0) sum.add(step_.y + at, factors_[row].own);
    });
    if (step_.h) {
      each([&](Row& sum, int64_t, int64_t at)
               GRAPHFUSE_INLINE_LAMBDA { sum.add(step_.h + at, step_.h_gain); });
    }
    if (step_.sums) {
      each([&](Row& sum, int64_t row, int64_t) GRAPHFUSE_INLINE_LAMBDA {
        sum.add(step_.sums, op_.rank_one[row].left);
        if (factors_[row].col_scale == 0) sum.write(step_.next + op_.spare_row(row) * Row::kStride);
      });
    }
    if (!step_.is_last) {
      each([&](Row& sum, int64_t row, int64_t)
               GRAPHFUSE_INLINE_LAMBDA { sum = sum.times(factors_[row].col_scale); });
    }
    if (streams()) {
      each([&](Row& sum, int64_t, int64_t at)
               GRAPHFUSE_INLINE_LAMBDA { sum.write_past_cache(step_.next + at); });
    } else {
      each([&](Row& sum, int64_t, int64_t at)
               GRAPHFUSE_INLINE_LAMBDA { sum.write(step_.next + at); });
    }
  }

  void end_task() const {
    if (streams()) end_streaming();
  }

 private:
  GRAPHFUSE_INLINE bool streams() const { return kHome == Home::kMemory && is_large_; }

  const PanelOperator<T>& op_;
  const PanelStep<T> step_;
  const typename PanelOperator<T>::Factors* factors_;
  const bool is_large_;
};

// Whether the kRows rows at `offsets` have the same length.
template <int kRows>
GRAPHFUSE_INLINE bool are_alike(const uint32_t* offsets) {
  uint32_t differences = 0;
  GRAPHFUSE_UNROLL
  for (int i = 1; i < kRows; ++i) differences |= offsets[i + 1] - 2 * offsets[i] + offsets[i - 1];
  return differences == 0;
}

template <int kVectors, Home kHome, class T>
void step_rows(const PanelOperator<T>& op, const PanelStep<T>& step, int threads) {
  using Row = PanelRow<T, kVectors>;
  // Far enough to cover a trip to memory, and near enough to stay in the first-level cache.
  constexpr int kLookahead = kHome == Home::kCache ? 0 : sizeof(Row) <= 2 * kCacheLine ? 48 : 24;
  // With its data at hand, a narrow row is mostly branches, which rows of one length can share.
  constexpr int kTogether = kHome == Home::kCache && kVectors == 1 ? 4 : 1;
  const ByRow& by_row = *op.layout.by_row;
  const auto run = [&](const ByRow::Job job) {
    T* const y = step.y;
    const T* const weights = op.weights;
    const uint32_t *const offsets = by_row.offsets.data(), *const columns = by_row.columns.data();
    const auto sums_from = [=](int64_t row, auto count) GRAPHFUSE_INLINE_LAMBDA {
      return gather<kVectors, kLookahead, count()>(y, columns, weights, offsets[row],
                                                   int64_t{offsets[row + 1]} - offsets[row]);
    };
    constexpr std::integral_constant<int, 1> kOne;
    if (job.of_pieces) {
      for (int64_t piece = job.first; piece < job.last; ++piece) {
        const int64_t row = by_row.piece_order[piece];
        sums_from(row, kOne)[0].write(y + row * Row::kStride);
      }
      return;
    }
    const RowFinisher<kVectors, kHome, T> finisher(op, step);
    for (int64_t row = job.first; row < job.last;) {
      if (kTogether > 1 && row + kTogether <= job.last && are_alike<kTogether>(offsets + row)) {
        finisher.finish(row, sums_from(row, std::integral_constant<int, kTogether>{}));
        row += kTogether;
      } else {
        finisher.finish(row, sums_from(row, kOne));
        ++row;
      }
    }
    finisher.end_task();
  };
  for (const std::vector<ByRow::Job>& jobs : by_row.phases) {
    if (&jobs != by_row.phases) {
      merge_large_hubs(by_row, step.y + op.rows * Row::kStride, Row::kStride);
    }
    parallel_for(jobs.size(), threads, [&](int64_t job) { run(jobs[job]); });
  }
}

template <int kVectors, class T>
void step_blocks(const PanelOperator<T>& op, const PanelStep<T>& step, int threads) {
  using Row = PanelRow<T, kVectors>;
  const auto gather_from = [&](const auto* panel) {
    gather_blocks<kVectors>(*op.layout.by_block, op.weights, panel, step.next, op.rows, threads);
  };
  if constexpr (std::is_same_v<T, float>) {
    if (step.halves) {
      parallel_ranges(op.rows, kTaskRows, threads, [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
          Row::read(step.y + row * Row::kStride)
              .write(step.halves + row * Row::template kStrideOf<HalfPair>);
        }
      });
      gather_from(step.halves);
    }
  }
  if (!step.halves) gather_from(step.y);
  parallel_ranges(op.rows, kTaskRows, threads, [&](int64_t begin, int64_t end) {
    const RowFinisher<kVectors, Home::kCache, T> finisher(op, step);
    for (int64_t row = begin; row < end; ++row) {
      finisher.finish(row, std::array{Row::read(step.next + row * Row::kStride)});
    }
  });
}

template <int kVectors, class T>
void step_panel(const PanelOperator<T>& op, const PanelStep<T>& step, int threads) {
  if (op.layout.by_block) {
    step_blocks<kVectors>(op, step, threads);
  } else if (op.rows * sizeof(PanelRow<T, kVectors>) <= kSmallPanelBytes) {
    step_rows<kVectors, Home::kCache>(op, step, threads);
  } else {
    step_rows<kVectors, Home::kMemory>(op, step, threads);
  }
}

}  // namespace graphfuse::GRAPHFUSE_ISA
