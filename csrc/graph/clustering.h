// An order of the nodes in which neighbours lie close together, so that a gather hits the cache.
#pragma once

#include <cstdint>
#include <vector>

#include "core/buffer.h"

namespace graphfuse {

struct Csr {
  std::vector<uint32_t> offsets;
  Buffer<uint32_t> columns;

  int32_t num_nodes() const { return static_cast<int32_t>(offsets.size() - 1); }
  uint32_t degree(int32_t node) const { return offsets[node + 1] - offsets[node]; }
};

// Writes a permutation of the nodes to `order`, cluster after cluster. It leaves them in their own
// order if that is about as good, or if the graph has no clusters to speak of.
void order_by_cluster(const Csr& graph, int32_t cluster_rows, int32_t* order);

}  // namespace graphfuse
