// Kernels with one scalar per edge.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "graph/layout.h"
#include "support/parallel.h"

namespace graphfuse {

constexpr int64_t kEdgesPerTask = 1 << 15;

// Row sums of A, in the order of the edges. `weights` may be null.
template <class T>
void degrees(const EdgeList& edges, const T* weights, double* out) {
  std::fill_n(out, edges.num_nodes, 0.0);
  for (int64_t edge = 0; edge < edges.size; ++edge) {
    out[edges.rows[edge]] += weights ? weights[edge] : 1;
  }
}

// Weights from the order of the edges to that of the layout's slots.
template <class T>
void arrange_weights(const Layout& layout, const T* weights, T* out, int threads) {
  parallel_ranges(layout.slots, kEdgesPerTask, threads, [&](int64_t begin, int64_t end) {
    for (int64_t slot = begin; slot < end; ++slot) {
      out[slot] = layout.edge_ids[slot] < 0 ? 1 : weights[layout.edge_ids[slot]];
    }
  });
}

inline uint32_t scramble(uint32_t bits) {
  for (int round = 0; round < 2; ++round) bits = (bits ^ (bits >> 16)) * 0x45D9F3Bu;
  return bits ^ (bits >> 16);
}

// A hash of (seed, stream, index), so that backward can draw the same mask again.
template <class T>
void dropout_scales(uint64_t seed, uint32_t stream, int64_t count, double p, T* out, int threads) {
  const uint32_t low = seed, key = scramble(static_cast<uint32_t>(seed >> 32) + stream);
  const auto threshold = static_cast<uint32_t>(std::nearbyint(p * (1 << 24)));
  const T kept = p < 1 ? 1 / (1 - p) : 0;
  parallel_ranges(count, kEdgesPerTask, threads, [=](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const uint32_t bits = scramble(scramble(static_cast<uint32_t>(index) ^ low) ^ key);
      out[index] = (bits >> 8) >= threshold ? kept : 0;
    }
  });
}

}  // namespace graphfuse
