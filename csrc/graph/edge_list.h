// Passes over the caller's own arrays, which may have any strides: copying edges, and comparing.
#pragma once

#include "core/context.h"

namespace graphfuse {

// [rows, columns] integers of 4 or 8 bytes. Strides count elements.
struct Strided {
  const void* data;
  int64_t element_bytes;
  int64_t row_stride;
  int64_t column_stride;
};

struct EdgeCounts {
  int64_t sources, targets;  // one more than the largest id; above 2^31 if one does not fit 31 bits
  int64_t loops;
};

// Copies [2, size] ids to `out`, whose contents mean nothing unless the counts are in range.
EdgeCounts copy_edges(const Strided& index, int64_t size, int threads, int32_t* out);

// Writes the ids of the edges from a node to itself, ascending.
void find_loops(const int32_t* edges, int64_t size, int64_t* out);

// Whether two arrays hold the same integers. Floats of one width can be compared as their bits.
bool are_equal(const Strided& a, const Strided& b, int64_t rows, int64_t columns, int threads);

}  // namespace graphfuse
