// Walks a layout's rows and its hubs' pieces, and hands their edges to the interpreter in tiles.
// A tile runs across rows, so that short rows fill it too.
#include "aggregate/kernels.h"

#include "aggregate/interpreter.h"

namespace graphfuse::GRAPHFUSE_ISA {

constexpr int64_t kTileBytes = 4096;       // of one value, so that some six of them fit L1
constexpr int64_t kLeastPartEdges = 2048;  // repays setting up an interpreter
constexpr int64_t kMostParts = 512;        // enough to balance any number of threads
constexpr int64_t kMostTotals = 1 << 22;   // of all parts together

template <class T>
class Walk {
 public:
  Walk(const Context& context, const Layout& layout, const Program& program)
      : context_(context),
        layout_(layout),
        by_row_(*layout.by_row),
        program_(program),
        sinks_(program.count) {
    int64_t piece_columns = 0;
    for (int64_t i = 0; i < program.count; ++i) {
      const Instruction& instruction = program.instructions[i];
      sinks_[i] = {{}, {}, num_totals_};
      if (instruction.operation >= Operation::kTotal) {
        num_totals_ += instruction.rows * padded<T>(instruction.width);
      }
      piece_columns += count_tables(instruction) * instruction.width;
    }
    pieces_ = Buffer<T>(piece_columns * by_row_.num_pieces);
    T* next = pieces_.data();
    for (int64_t i = 0; i < program.count; ++i) {
      const Instruction& instruction = program.instructions[i];
      for (int table = 0; table < count_tables(instruction); ++table) {
        T* const nodes = static_cast<T*>(program.tensors[instruction.output + table]);
        (table ? sinks_[i].ties : sinks_[i].values) = {nodes, next, context.rows,
                                                       instruction.width};
        next += instruction.width * by_row_.num_pieces;
      }
    }
  }

  void run() {
    // The parts depend on the sizes alone, and so do the bits of the totals.
    const int64_t most = std::clamp<int64_t>(kMostTotals / (num_totals_ + 1), 1, kMostParts);
    const int64_t parts = std::clamp<int64_t>(layout_.slots / kLeastPartEdges, 1, most);
    Buffer<double> totals(parts * num_totals_);
    parallel_for(parts, context_.threads, [&](int64_t part) {
      walk(first_row(part, parts), first_row(part + 1, parts), totals.data() + part * num_totals_);
    });
    if (by_row_.num_pieces) {
      parallel_ranges(context_.rows, kTaskRows, context_.threads, [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
          if (is_hub(row)) merge_pieces(row);
        }
      });
    }
    write_totals(totals.data(), parts);
  }

 private:
  // The tables that have a row for each node.
  static int count_tables(const Instruction& instruction) {
    const Operation operation = instruction.operation;
    return operation == Operation::kMaximum ? 2 : operation == Operation::kAddUp;
  }

  bool is_hub(int64_t row) const {
    const uint32_t first = by_row_.offsets[row];
    return first < by_row_.offsets[row + 1] &&
           by_row_.columns[first] >= uint32_t(layout_.num_columns);
  }

  // Pieces count as rows here. A row costs about as much as one edge.
  int64_t first_row(int64_t part, int64_t parts) const {
    int64_t low = 0, high = context_.rows + by_row_.num_pieces;
    const int64_t work = (by_row_.offsets[high] + high) * part / parts;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      by_row_.offsets[middle] + middle < work ? low = middle + 1 : high = middle;
    }
    return low;
  }

  void walk(int64_t begin, int64_t end, double* totals) const {
    const int height =
        std::clamp<int64_t>(kTileBytes / (context_.width * sizeof(T)), 4, kMostTileEdges);
    Buffer<T> recent(num_totals_);
    std::fill_n(recent.data(), num_totals_, T{0});
    std::fill_n(totals, num_totals_, 0.0);
    Interpreter<T> interpreter(program_, sinks_.data(), recent.data(), height, context_.width);

    // Each tile is run while the rows of the next are on their way.
    Tile tiles[2], *ready = &tiles[0], *filling = &tiles[1];
    int64_t recent_edges = 0;
    const auto advance = [&](bool is_last) {
      interpreter.prefetch_for(*filling);
      interpreter.run(*ready);
      recent_edges += std::exchange(ready->count, 0);
      std::swap(ready, filling);
      if (recent_edges < kPieceEdges && !is_last) return;
      for (int64_t i = 0; i < num_totals_; ++i) totals[i] += std::exchange(recent[i], T{0});
      recent_edges = 0;
      stop_if_asked();
    };
    for (int64_t row = begin; row < end; ++row) {
      if (is_hub(row)) continue;
      const bool is_piece = row >= context_.rows;
      const int32_t node = is_piece ? by_row_.piece_nodes[row - context_.rows] : by_row_.order[row];
      const int64_t place = is_piece ? row : node;
      clear(place);
      for (int64_t slot = by_row_.offsets[row]; slot < by_row_.offsets[row + 1]; ++slot) {
        const int32_t edge = filling->count++, other = by_row_.columns[slot];
        filling->sources[edge] = program_.by_source ? node : other;
        filling->targets[edge] = program_.by_source ? other : node;
        filling->ids[edge] = layout_.edge_ids[slot];
        filling->places[edge] = place;
        if (filling->count == height) advance(false);
      }
    }
    advance(false);
    advance(true);
  }

  void clear(int64_t place) const {
    for (int64_t i = 0; i < program_.count; ++i) {
      const auto& [values, ties, _] = sinks_[i];
      if (values.width == 0) continue;
      std::fill_n(values[place], values.width,
                  ties.width ? -std::numeric_limits<T>::infinity() : 0);
      if (ties.width) std::fill_n(ties[place], ties.width, T{0});
    }
  }

  // In float64, since a hub may have thousands of pieces.
  void merge_pieces(int64_t row) const {
    const int64_t first =
        context_.rows + by_row_.columns[by_row_.offsets[row]] - layout_.num_columns;
    const int64_t end = first + by_row_.offsets[row + 1] - by_row_.offsets[row];
    const int32_t node = by_row_.order[row];
    for (int64_t i = 0; i < program_.count; ++i) {
      const auto& [values, ties, _] = sinks_[i];
      for (int64_t column = 0; column < values.width; ++column) {
        double value = values[first][column], count = ties.width ? ties[first][column] : 0;
        for (int64_t piece = first + 1; piece < end; ++piece) {
          if (ties.width) {
            offer<double>(value, count, values[piece][column], ties[piece][column]);
          } else {
            value += values[piece][column];
          }
        }
        values[node][column] = value;
        if (ties.width) ties[node][column] = count;
      }
    }
  }

  void write_totals(double* totals, int64_t parts) const {
    for (int64_t part = 1; part < parts; ++part) {
      for (int64_t i = 0; i < num_totals_; ++i) totals[i] += totals[part * num_totals_ + i];
    }
    for (int64_t i = 0; i < program_.count; ++i) {
      const Instruction& instruction = program_.instructions[i];
      if (instruction.operation < Operation::kTotal) continue;
      T* const out = static_cast<T*>(program_.tensors[instruction.output]);
      for (int64_t row = 0, width = instruction.width; row < instruction.rows; ++row) {
        std::copy_n(totals + sinks_[i].first_total + row * padded<T>(width), width,
                    out + row * width);
      }
    }
  }

  const Context& context_;
  const Layout& layout_;
  const ByRow& by_row_;
  const Program& program_;
  Buffer<Sink<T>> sinks_;
  Buffer<T> pieces_;
  int64_t num_totals_ = 0;
};

template <class T>
void aggregate(const Context& context, const Layout& layout, const Program& program) {
  Walk<T>(context, layout, program).run();
}

GRAPHFUSE_EXPORT_WIDE_KERNEL(aggregate)

}  // namespace graphfuse::GRAPHFUSE_ISA

GRAPHFUSE_END_SIMD
