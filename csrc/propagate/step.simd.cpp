// One step on whole rows, straight from the caller's matrices. It normalises what it gathers, mixes
// in H, and takes each new row's statistics while that row is still in the first-level cache.
#include "propagate/kernels.h"

#include "core/chunks.h"
#include "core/rows.h"
#include "propagate/sums.h"

namespace graphfuse::GRAPHFUSE_ISA {

GRAPHFUSE_INLINE void stream_lines(void* to, const void* from, size_t bytes) {
  for (size_t i = 0; i < bytes / sizeof(float); i += kLanes<float>) {
    stream(static_cast<float*>(to) + i, load(static_cast<const float*>(from) + i));
  }
}

template <class S, class T = Compute<S>>
class RowStep {
 public:
  RowStep(const Context& context, const Operator& op, const Step& step)
      : context_(context),
        op_(op),
        step_(step),
        by_row_(op.layout->by_row ? &*op.layout->by_row : nullptr),
        num_sources_(op.layout->num_columns),
        sources_(by_row_ ? num_sources_ : 0),
        presummed_((by_row_ ? by_row_->num_pieces : context.rows) * context.width),
        streams_(op.streams && has_whole_lines(step.out, context.width * sizeof(S))) {}

  void run() const {
    const int64_t rows = context_.rows, width = context_.width;
    if (by_row_) {
      sum_pieces();
    } else {
      simd::aggregate_blocks(context_, op_, step_, presummed_.data());
    }
    const int64_t tasks = by_row_ ? by_row_->tasks.size() - 1 : ceil_div(rows, kTaskRows);
    const PartialSums<T> parts(step_.centered_sums ? tasks : 0, width);
    parallel_for(tasks, context_.threads, [&](int64_t task) {
      T* centered_sums = step_.centered_sums ? parts.start(task) : nullptr;
      const int64_t begin = by_row_ ? by_row_->tasks[task] : task * kTaskRows;
      const int64_t end = by_row_ ? by_row_->tasks[task + 1] : std::min(rows, begin + kTaskRows);
      const Buffer<S> staged(streams_ ? width : 0);
      for (int64_t row = begin; row < end; ++row) {
        const int64_t node = node_at(row), upcoming = node_at(std::min(row + 1, rows - 1));
        S* const home = static_cast<S*>(step_.out) + node * width;
        S* const out = streams_ ? staged.data() : home;
        for_each_chunk<S>(width, [&](auto chunk) { finish(chunk, row, node, upcoming, out); });
        if (streams_) stream_lines(home, out, width * sizeof(S));
        if (step_.stats) take_stats(node, out, centered_sums);
      }
      if (streams_) end_streaming();
    });
    if (step_.centered_sums) parts.finish(static_cast<T*>(step_.centered_sums));
  }

 private:
  int64_t node_at(int64_t row) const { return by_row_ ? by_row_->order[row] : row; }
  static T at(const void* vector, int64_t node) { return static_cast<const T*>(vector)[node]; }

  // Fills `sources_`, and then `presummed_` with the pieces of the hubs.
  void sum_pieces() const {
    const int64_t rows = context_.rows;
    parallel_ranges(num_sources_, 1 << 13, context_.threads, [&](int64_t begin, int64_t end) {
      for (int64_t node = begin; node < end; ++node) {
        sources_[node] =
            RowMap<T>::of(step_.affine, num_sources_, node).times(at(op_.col_scale, node));
      }
    });
    parallel_for(by_row_->num_pieces, context_.threads, [&](int64_t piece) {
      for_each_chunk<S>(context_.width, [&](auto chunk) {
        Vec<T> sum[chunk.kVectors] = {};
        gather_row(chunk, rows + piece, sum);
        for (int i = 0; i < chunk.kVectors; ++i) {
          store(&presummed_[piece * context_.width + chunk.column(i)], sum[i], chunk.lanes);
        }
      });
    });
    merge_large_hubs(*by_row_, presummed_.data(), context_.width);
  }

  // The hot loop: sum += weight * col_scale * affine(z[source]) over the slots of a row.
  template <class C>
  GRAPHFUSE_INLINE void gather_row(C chunk, int64_t row, Vec<T>* sum) const {
    constexpr int kLookahead = 24;  // slots; from 16 to 32 were alike on Zen 3
    const int64_t width = context_.width, last_source = num_sources_ - 1;
    const uint32_t* columns = by_row_->columns.data();
    const auto* weights = static_cast<const T*>(op_.weights);
    T offset = 0;
    for (int64_t slot = by_row_->offsets[row], end = by_row_->offsets[row + 1]; slot < end;
         ++slot) {
      const int64_t ahead = std::min<int64_t>(columns[slot + kLookahead], last_source);
      chunk.prefetch_from(step_.z, ahead * width);
      prefetch(&sources_[ahead], 1);
      const auto map = sources_[columns[slot]].times(weights ? weights[slot] : 1);
      const S* source = static_cast<const S*>(step_.z) + columns[slot] * width;
      offset += map.offset;
      GRAPHFUSE_UNROLL
      for (int i = 0; i < C::kVectors; ++i) {
        const Vec<T> centered = load(source + chunk.column(i), chunk.lanes) - map.center;
        sum[i] = mul_add(centered, splat(map.scale), sum[i]);
      }
    }
    GRAPHFUSE_UNROLL
    for (int i = 0; i < C::kVectors; ++i) sum[i] += offset;
  }

  // Computes and stores one chunk of one row of the result.
  template <class C>
  GRAPHFUSE_INLINE void finish(C chunk, int64_t row, int64_t node, int64_t upcoming, S* out) const {
    const int64_t width = context_.width;
    for (const void* matrix : {op_.diagonal ? step_.z : nullptr, step_.h, step_.dot_x,
                               static_cast<const void*>(streams_ ? nullptr : step_.out)}) {
      if (matrix) chunk.prefetch_from(matrix, upcoming * width);
    }
    Vec<T> sum[C::kVectors] = {};
    const auto add = [&](const auto* from, const auto& map) GRAPHFUSE_INLINE_LAMBDA {
      GRAPHFUSE_UNROLL
      for (int i = 0; i < C::kVectors; ++i)
        sum[i] += map(load(from + chunk.column(i), chunk.lanes));
    };
    const auto times = [](T factor) { return [=](Vec<T> v) { return v * factor; }; };

    if (!by_row_) {
      add(&presummed_[row * width], times(1));
    } else if (const uint32_t begin = by_row_->offsets[row], end = by_row_->offsets[row + 1];
               begin < end && by_row_->columns[begin] >= num_sources_) {
      for (uint32_t slot = begin; slot < end; ++slot) {
        add(&presummed_[(by_row_->columns[slot] - num_sources_) * width], times(1));
      }
    } else {
      gather_row(chunk, row, sum);
    }

    const T gain = op_.gain, gathered = gain * at(op_.row_scale, node);
    GRAPHFUSE_UNROLL
    for (int i = 0; i < C::kVectors; ++i) sum[i] *= gathered;
    if (const T own = op_.diagonal ? at(op_.diagonal, node) : 0; own != 0) {
      add(static_cast<const S*>(step_.z) + node * width,
          RowMap<T>::of(step_.affine, num_sources_, node).times(gain * own));
    }
    if (step_.sums) {
      const int64_t group = step_.group_ids ? step_.group_ids[node] : 0;
      add(static_cast<const T*>(step_.sums) + group * width, times(at(op_.left, node)));
    }
    if (step_.h) add(static_cast<const S*>(step_.h) + node * width, times(step_.h_gain));
    GRAPHFUSE_UNROLL
    for (int i = 0; i < C::kVectors; ++i) store(out + chunk.column(i), sum[i], chunk.lanes);
  }

  void take_stats(int64_t node, const S* out, T* centered_sums) const {
    const int64_t rows = context_.rows, width = context_.width;
    T* stats = static_cast<T*>(step_.stats) + node;
    if (step_.dot_x) {
      const S* x = static_cast<const S*>(step_.dot_x) + node * width;
      return row_dot(out, x, at(step_.dot_mean, node), width, stats, rows);
    }
    row_moments(out, width, static_cast<T>(step_.eps), stats, rows);
    if (centered_sums) {
      const T scale = std::pow(stats[rows], static_cast<T>(-step_.power));
      add_row(out, RowMap<T>{stats[0], scale, 0}, width, centered_sums);
    }
  }

  const Context context_;
  const Operator op_;
  const Step step_;
  const ByRow* by_row_;  // null for a layout by block
  const int64_t num_sources_;
  Scratch<RowMap<T>> sources_;  // col_scale * affine, side by side: one cache miss for each edge
  Buffer<T> presummed_;         // each piece of a hub, or for a layout by block, every row
  const bool streams_;          // each row is finished in L1, and then written past the cache
};

template <class S>
void step(const Context& context, const Operator& op, const Step& args) {
  RowStep<S>(context, op, args).run();
}

GRAPHFUSE_EXPORT_KERNEL(step)
GRAPHFUSE_EXPORT_KERNEL(column_sums)
GRAPHFUSE_EXPORT_KERNEL(edge_dots)

}  // namespace graphfuse::GRAPHFUSE_ISA

GRAPHFUSE_END_SIMD
