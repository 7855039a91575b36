// api.h describes the arguments.
#pragma once

#include <limits>

#include "aggregate/api.h"
#include "core/dispatch.h"

namespace graphfuse {

struct Program {
  const Instruction* instructions;
  int64_t count;
  void* const* tensors;
  bool by_source;
};

GRAPHFUSE_DECLARE_KERNEL(aggregate, const Layout&, const Program&)

}  // namespace graphfuse
