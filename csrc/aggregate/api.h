// The C interface of aggregate. In python/graphfuse/_ops/aggregate/, message/program.py says what
// each operation computes, and cpp.py mirrors Instruction.
#pragma once

#include "core/context.h"

namespace graphfuse {

struct Layout;

enum class Operation : int64_t {
  // Loads
  kSource,
  kTarget,
  kEdge,
  kConstant,
  kLiteral,
  kMask,
  kLookUp,
  kProject,
  // Changes of width
  kRepeat,
  kSum,
  // Elementwise
  kNegate,
  kRelu,
  kExp,
  kExpm1,
  kLog,
  kLog1p,
  kSqrt,
  kSigmoid,
  kTanh,
  kNormalCdf,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kLess,
  kEqual,
  kGate,
  kWhere,
  // Sinks: for each node, for each edge, and over all edges
  kAddUp,
  kMaximum,
  kStore,
  kDots,
  kTotal,
  kOuter,
  kScatter,
};

struct Instruction {
  Operation operation;
  int64_t width;
  int64_t rows;          // of a matrix, a table or a total
  int64_t arguments[3];  // earlier instructions; 0 beyond those that it takes
  int64_t operands[2];   // among the tensors
  int64_t output;        // a sink's place among the tensors; a maximum's ties come next
  int64_t slot;          // where a tile's values lie; values that are dead give their slots away
  int64_t is_invariant;  // the same for every edge
  double value;
};

// Runs `count` instructions on every edge. `rows` counts the nodes that are walked, and `width` is
// that of the widest value. The layout is by row, with edge ids. The tensors are float32 or
// float64, but for a mask's seed.
GRAPHFUSE_API Status gf_aggregate(int64_t rows, int64_t width, int64_t mode, const Layout* layout,
                                  int64_t by_source, const Instruction* instructions, int64_t count,
                                  void* const* tensors);
GRAPHFUSE_API int64_t gf_instruction_size();

}  // namespace graphfuse
