#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/parallel.h"

namespace graphfuse {

// Calls place(item, slot) for each item in [0, size), with slots in the order of key(item), which
// lies in [0, bins). Returns the first slot of each bin, then `size`.
//
// The sort is stable, so the result is the same however many threads share it.
template <class Key, class Place>
std::vector<uint32_t> counting_sort(int64_t size, int64_t bins, int threads, const Key& key,
                                    const Place& place) {
  // Each part keeps a counter for every bin, which only enough items repay.
  const int64_t parts = std::clamp<int64_t>(size / std::max<int64_t>(bins, 1 << 14), 1, threads);
  std::vector<uint32_t> cursors(parts * bins), starts(bins + 1);
  const auto for_each_item = [&](const auto& visit) {
    parallel_for(parts, threads, [&](int64_t part) {
      uint32_t* own = cursors.data() + part * bins;
      const int64_t end = size * (part + 1) / parts;
      for (int64_t item = size * part / parts; item < end;) {
        const int64_t pause = std::min(end, item + kEdgesPerTask);
        for (; item < pause; ++item) visit(item, own[key(item)]++);
        if (item < end) stop_if_asked();
      }
    });
  };

  for_each_item([](int64_t, uint32_t) {});
  for (int64_t bin = 0; bin < bins; ++bin) {
    uint32_t next = starts[bin];
    for (int64_t part = 0; part < parts; ++part) {
      const uint32_t count = cursors[part * bins + bin];
      cursors[part * bins + bin] = next;
      next += count;
    }
    starts[bin + 1] = next;
  }
  for_each_item(place);
  return starts;
}

}  // namespace graphfuse
