#include "graph/edge_list.h"

#include <algorithm>
#include <atomic>
#include <type_traits>

#include "core/buffer.h"
#include "core/parallel.h"

namespace graphfuse {
namespace {

// Calls body(at), where at(column) reads that row. Common strides get loops that vectorise.
template <class Body>
auto with_row(const Strided& array, int64_t row, const Body& body) {
  require(array.element_bytes == 4 || array.element_bytes == 8, "unknown integer type");
  const auto with_type = [&](const auto* data) {
    data += row * array.row_stride;
    const int64_t stride = array.column_stride;
    if (stride == 0) return body([value = *data](int64_t) { return value; });
    if (stride == 1) return body([data](int64_t column) { return data[column]; });
    return body([data, stride](int64_t column) { return data[column * stride]; });
  };
  return array.element_bytes == 4 ? with_type(static_cast<const int32_t*>(array.data))
                                  : with_type(static_cast<const int64_t*>(array.data));
}

// Returns a count of EdgeCounts.
int64_t copy_ids(const Strided& index, int64_t row, int64_t begin, int64_t end, int32_t* out) {
  return with_row(index, row, [=](const auto at) {
    std::make_unsigned_t<decltype(at(0))> bits = 0;  // of any id; a negative one sets the highest
    for (int64_t edge = begin; edge < end; ++edge) {
      bits |= at(edge);
      out[edge] = at(edge);
    }
    int32_t largest = 0;
    for (int64_t edge = begin; edge < end; ++edge) largest = std::max(largest, out[edge]);
    return bits >> 31 ? int64_t{1} << 32 : int64_t{largest} + 1;
  });
}

}  // namespace

EdgeCounts copy_edges(const Strided& index, int64_t size, int threads, int32_t* out) {
  const int64_t tasks = ceil_div(size, kEdgesPerTask);
  const Scratch<EdgeCounts> parts(tasks);
  parallel_ranges(size, kEdgesPerTask, threads, [&](int64_t begin, int64_t end) {
    const int64_t sources = copy_ids(index, 0, begin, end, out);
    const int64_t targets = copy_ids(index, 1, begin, end, out + size);
    int32_t loops = 0;
    for (int64_t edge = begin; edge < end; ++edge) loops += out[edge] == out[size + edge];
    parts[begin / kEdgesPerTask] = {sources, targets, loops};
  });
  EdgeCounts total{};
  for (int64_t task = 0; task < tasks; ++task) {
    const auto [sources, targets, loops] = parts[task];
    total = {std::max(total.sources, sources), std::max(total.targets, targets),
             total.loops + loops};
  }
  return total;
}

void find_loops(const int32_t* edges, int64_t size, int64_t* out) {
  for (int64_t edge = 0; edge < size; ++edge) {
    if (edges[edge] == edges[size + edge]) *out++ = edge;
  }
}

bool are_equal(const Strided& a, const Strided& b, int64_t rows, int64_t columns, int threads) {
  std::atomic<bool> differ = false;
  parallel_ranges(columns, kEdgesPerTask, threads, [&](int64_t begin, int64_t end) {
    for (int64_t row = 0; row < rows && !differ; ++row) {
      with_row(a, row, [&](const auto left) {
        with_row(b, row, [&](const auto right) {
          decltype(left(0) ^ right(0)) bits = 0;
          for (int64_t column = begin; column < end; ++column) bits |= left(column) ^ right(column);
          if (bits) differ = true;
        });
      });
    }
  });
  return !differ;
}

}  // namespace graphfuse
