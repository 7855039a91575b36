// Runs a program on a tile of edges, one instruction at a time, so that choosing the operation
// costs little and the values stay in L1.
//
// A value is a pointer to a row for each edge. A load only sets those pointers, unless its rows
// end in a part of a vector. So every other row is whole vectors, with anything in the padding.
#pragma once

#include "aggregate/elementwise.h"
#include "core/chunks.h"
#include "dropout/mask.h"

namespace graphfuse::GRAPHFUSE_ISA {

constexpr int kMostTileEdges = 32;

struct Tile {
  int count = 0;
  int32_t sources[kMostTileEdges], targets[kMostTileEdges], ids[kMostTileEdges];
  int64_t places[kMostTileEdges];  // the node that is walked, or past the nodes, a hub's piece
};

template <class T>
constexpr int64_t padded(int64_t width) {
  return ceil_div(width, kLanes<T>) * kLanes<T>;
}

// A table with a row for each node, and then for each piece of a hub.
template <class T>
struct ByPlace {
  T *nodes, *pieces;
  int64_t num_nodes, width;

  T* operator[](int64_t place) const {
    return place < num_nodes ? nodes + place * width : pieces + (place - num_nodes) * width;
  }
};

// Where one instruction's results go, if it is a sink for nodes or for all edges.
template <class T>
struct Sink {
  ByPlace<T> values, ties;
  int64_t first_total;  // among the totals of all sinks, whose rows are padded
};

// Takes in a value that occurs `count` times. A NaN becomes the peak, and stays.
template <class V>
GRAPHFUSE_INLINE void offer(V& peak, V& ties, V value, V count) {
  ties = value > peak ? count : value == peak ? ties + count : ties;
  peak = value > peak ? value : value == value ? peak : value;
}

template <class T>
class Interpreter {
 public:
  // A tile has at most `height` edges. Sinks over all edges add to `totals`.
  Interpreter(const Program& program, const Sink<T>* sinks, T* totals, int height, int64_t widest)
      : program_(program), sinks_(sinks), totals_(totals), values_(program.count) {
    int64_t slots = 0;
    for (int64_t i = 0; i < program.count; ++i) {
      slots = std::max(slots, program.instructions[i].slot + 1);
    }
    // Slots that lay a multiple of 4 KB apart would make loads wait for unrelated stores.
    slot_size_ = height * padded<T>(widest) + 5 * kCacheLine / sizeof(T);
    scratch_ = Buffer<T>(slots * slot_size_);
    std::fill_n(scratch_.data(), slots * slot_size_, T{0});
    for (int64_t i = 0; i < program.count; ++i) {
      const Instruction& instruction = program.instructions[i];
      const int64_t stride = instruction.is_invariant ? 0 : padded<T>(instruction.width);
      for (int edge = 0; edge < height; ++edge)
        values_[i][edge] = slot(instruction) + edge * stride;
      if (!instruction.is_invariant) continue;
      execute(i, Tile{1, {}, {}, {}, {}});
      std::fill_n(&values_[i][0], height, values_[i][0]);
    }
  }

  // Asks for the rows that a tile will gather. GCC would drop a call that only prefetches.
  GRAPHFUSE_INLINE void prefetch_for(const Tile& tile) const {
    const Operation far_end = program_.by_source ? Operation::kTarget : Operation::kSource;
    const int32_t* const others = program_.by_source ? tile.targets : tile.sources;
    for (int64_t i = 0; i < program_.count; ++i) {
      const Instruction& instruction = program_.instructions[i];
      const bool projects = instruction.operation == Operation::kProject;
      const bool by_id = projects || instruction.operation == Operation::kEdge;
      if (!by_id && instruction.operation != far_end) continue;
      const int64_t width = projects ? instruction.rows : instruction.width;
      const int32_t* const ids = by_id ? tile.ids : others;
      for (int edge = 0; edge < tile.count; ++edge) {
        prefetch(operand(instruction, 0) + ids[edge] * width, width * sizeof(T));
      }
    }
  }

  void run(const Tile& tile) {
    for (int64_t i = 0; i < program_.count; ++i) {
      if (!program_.instructions[i].is_invariant) execute(i, tile);
    }
  }

 private:
  using Rows = const T* [kMostTileEdges];

  T* slot(const Instruction& instruction) const {
    return scratch_.data() + instruction.slot * slot_size_;
  }
  const T* operand(const Instruction& instruction, int which) const {
    return static_cast<const T*>(program_.tensors[instruction.operands[which]]);
  }
  const T* const* argument(const Instruction& instruction, int which) const {
    return values_[instruction.arguments[which]];
  }

  void execute(int64_t index, const Tile& tile) {
    const Instruction& instruction = program_.instructions[index];
    if (instruction.operation <= Operation::kSum) return produce(instruction, tile, values_[index]);
    if (instruction.operation >= Operation::kAddUp)
      return consume(instruction, tile, sinks_[index]);
    with_function<T>(instruction.operation,
                     [&](auto function) { map(instruction, tile.count, function); });
  }

  template <class Function>
  void map(const Instruction& instruction, int count, Function function) const {
    const int64_t stride = padded<T>(instruction.width);
    const T* const* const as = argument(instruction, 0);
    const T* const* const bs = argument(instruction, 1);
    const T* const* const cs = argument(instruction, 2);
    T* out = slot(instruction);
    for (int edge = 0; edge < count; ++edge, out += stride) {
      const T *const a = as[edge], *const b = bs[edge], *const c = cs[edge];
      fill_row(out, stride, [&](int64_t i) GRAPHFUSE_INLINE_LAMBDA {
        if constexpr (std::is_invocable_v<Function, Vec<T>>) {
          return function(load(a + i));
        } else if constexpr (std::is_invocable_v<Function, Vec<T>, Vec<T>>) {
          return function(load(a + i), load(b + i));
        } else {
          return function(load(a + i), load(b + i), load(c + i));
        }
      });
    }
  }

  // Stores make(i) at out + i for each whole vector of a row, and returns where those end. Four
  // are made before any is stored, so that their long chains of arithmetic overlap.
  template <class Make>
  static GRAPHFUSE_INLINE int64_t fill_row(T* out, int64_t width, const Make& make) {
    constexpr int kTogether = 4;
    int64_t i = 0;
    for (; i + kTogether * kLanes<T> <= width; i += kTogether * kLanes<T>) {
      Vec<T> made[kTogether];
      GRAPHFUSE_UNROLL
      for (int v = 0; v < kTogether; ++v) made[v] = make(i + v * kLanes<T>);
      GRAPHFUSE_UNROLL
      for (int v = 0; v < kTogether; ++v) store(out + i + v * kLanes<T>, made[v]);
    }
    for (; i + kLanes<T> <= width; i += kLanes<T>) store(out + i, make(i));
    return i;
  }

  // The loads, and the changes of width.
  void produce(const Instruction& instruction, const Tile& tile, Rows& value) {
    const int64_t width = instruction.width, stride = padded<T>(width), rows = instruction.rows;
    const T* const* const input = argument(instruction, 0);
    const int64_t input_width = program_.instructions[instruction.arguments[0]].width;
    const auto for_each_edge = [count = tile.count, out = slot(instruction), stride](auto body) {
      for (int edge = 0; edge < count; ++edge) body(edge, out + edge * stride);
    };
    const auto gather = [&](auto row_of) {
      for_each_edge([&, matrix = operand(instruction, 0)](int edge, T* out) {
        const T* const row = matrix + row_of(edge) * width;
        if (width == stride) return void(value[edge] = row);
        for_each_vector<T>(width, [&](int64_t i, auto n) { store(out + i, load(row + i, n)); });
      });
    };
    switch (instruction.operation) {
      case Operation::kSource:
        return gather([&](int edge) { return tile.sources[edge]; });
      case Operation::kTarget:
        return gather([&](int edge) { return tile.targets[edge]; });
      case Operation::kEdge:
        return gather([&](int edge) { return tile.ids[edge]; });
      case Operation::kConstant:
        return gather([](int) { return 0; });
      case Operation::kLookUp:
        return gather([&](int edge) { return static_cast<int64_t>(*input[edge]); });
      case Operation::kLiteral:
        return for_each_edge([&](int, T* out) { std::fill_n(out, stride, instruction.value); });
      case Operation::kMask: {
        const auto seed = static_cast<const int64_t*>(program_.tensors[instruction.operands[0]]);
        return for_each_edge([&, mask = Mask<T>(*seed, instruction.value)](int edge, T* out) {
          const uint64_t first = tile.ids[edge] * width;
          for (int64_t i = 0; i < stride; ++i) out[i] = mask.factor(first + i) != 0;
        });
      }
      case Operation::kProject: {
        const T *const features = operand(instruction, 0), *const matrix = operand(instruction, 1);
        return for_each_chunk<T>(width, [&](auto chunk) {
          for_each_edge([&](int edge, T* out) {
            const T* const own = features + tile.ids[edge] * rows;
            combine(chunk, input[edge], out, rows, [=](int64_t feature) {
              return std::pair{own[feature], matrix + feature * width};
            });
          });
        });
      }
      case Operation::kRepeat:
        return for_each_edge([&, times = width / input_width](int edge, T* out) {
          for (int64_t head = 0; head < input_width; ++head, out += times) {
            const Vec<T> one = splat(input[edge][head]);
            for_each_vector<T>(times, [&](int64_t i, auto n) { store(out + i, one, n); });
          }
        });
      default:
        return for_each_edge([&, terms = input_width / width](int edge, T* out) {
          for (int64_t head = 0; head < width; ++head) {
            const T* const from = input[edge] + head * terms;
            out[head] =
                sum_over_row<T>(terms, [&](int64_t i, auto n) { return load(from + i, n); });
          }
        });
    }
  }

  void consume(const Instruction& instruction, const Tile& tile, const Sink<T> sink) {
    const int64_t width = instruction.width, stride = padded<T>(width), rows = instruction.rows;
    const T* const* const input = argument(instruction, 0);
    T* const out = static_cast<T*>(program_.tensors[instruction.output]);
    T* const total = totals_ + sink.first_total;
    const auto for_each_edge = [count = tile.count, input](auto body) {
      for (int edge = 0; edge < count; ++edge) body(edge, input[edge]);
    };
    switch (instruction.operation) {
      case Operation::kAddUp:
        return for_each_edge(
            [&](int edge, const T* row) { add_to(sink.values[tile.places[edge]], row, width); });
      case Operation::kMaximum:
        return for_each_edge([&](int edge, const T* row) {
          offer_to(sink.values[tile.places[edge]], sink.ties[tile.places[edge]], row, width);
        });
      case Operation::kStore:
        return for_each_edge([&](int edge, const T* row) {
          T* const to = out + tile.ids[edge] * width;
          for_each_vector<T>(width, [&](int64_t i, auto n) { store(to + i, load(row + i), n); });
        });
      case Operation::kDots:
        return for_each_edge([&](int edge, const T* row) {
          for (int64_t feature = 0; feature < rows; ++feature) {
            const T* const line = operand(instruction, 0) + feature * width;
            out[tile.ids[edge] * rows + feature] = sum_over_row<T>(
                width, [&](int64_t i, auto n) { return load(row + i) * load(line + i, n); });
          }
        });
      case Operation::kTotal:
        return for_each_edge([&](int, const T* row) { add_to(total, row, stride); });
      case Operation::kScatter:
        return for_each_edge([&, indices = argument(instruction, 1)](int edge, const T* row) {
          add_to(total + static_cast<int64_t>(*indices[edge]) * stride, row, stride);
        });
      default:
        return for_each_chunk<T>(stride, [&](auto chunk) {
          for (int64_t feature = 0; feature < rows; ++feature) {
            const T* const column = operand(instruction, 0) + feature;
            T* const line = total + feature * stride;
            combine(chunk, line, line, tile.count, [&](int64_t edge) {
              return std::pair{column[tile.ids[edge] * rows], input[edge]};
            });
          }
        });
    }
  }

  // In one chunk of columns, out = start + the sum of factor * row, where term(i) gives each pair.
  template <class Chunk, class Term>
  static GRAPHFUSE_INLINE void combine(Chunk chunk, const T* start, T* out, int64_t count,
                                       Term term) {
    Vec<T> sums[Chunk::kVectors];
    GRAPHFUSE_UNROLL
    for (int v = 0; v < Chunk::kVectors; ++v) sums[v] = load(start + chunk.column(v));
    for (int64_t i = 0; i < count; ++i) {
      const auto [factor, row] = term(i);
      GRAPHFUSE_UNROLL
      for (int v = 0; v < Chunk::kVectors; ++v) {
        sums[v] = mul_add(splat(factor), load(row + chunk.column(v), chunk.lanes), sums[v]);
      }
    }
    GRAPHFUSE_UNROLL
    for (int v = 0; v < Chunk::kVectors; ++v) store(out + chunk.column(v), sums[v]);
  }

  // A ragged end goes one by one here: the next edge could not read a masked store without a stall.
  static GRAPHFUSE_INLINE void add_to(T* sums, const T* row, int64_t width) {
    int64_t i = fill_row(sums, width, [&](int64_t at) { return load(sums + at) + load(row + at); });
    for (; i < width; ++i) sums[i] += row[i];
  }

  static GRAPHFUSE_INLINE void offer_to(T* peaks, T* ties, const T* row, int64_t width) {
    int64_t i = 0;
    for (; i + kLanes<T> <= width; i += kLanes<T>) {
      Vec<T> peak = load(peaks + i), count = load(ties + i);
      offer(peak, count, load(row + i), splat<T>(1));
      store(peaks + i, peak);
      store(ties + i, count);
    }
    for (; i < width; ++i) offer(peaks[i], ties[i], row[i], T{1});
  }

  const Program& program_;
  const Sink<T>* sinks_;
  T* totals_;
  Buffer<Rows> values_;
  Buffer<T> scratch_;
  int64_t slot_size_;
};

}  // namespace graphfuse::GRAPHFUSE_ISA
