// Loops over per-node scalars, a vector of nodes at a time, in double.
#pragma once

#include "core/vec.h"

namespace graphfuse::GRAPHFUSE_ISA {

using Wide = Vec<double>;

constexpr int64_t kNodesPerTask = 1 << 12;

// `count` consecutive nodes, and their entries in tables of T that are [k, rows].
template <class T>
struct Nodes {
  int64_t rows, first;
  int count;
  const int64_t* ids;  // as in Groups

  GRAPHFUSE_INLINE Wide read(const void* table, int k) const {
    Stored values{};
    copy(&values, static_cast<const T*>(table) + k * rows + first);
    return __builtin_convertvector(values, Wide);
  }
  GRAPHFUSE_INLINE void write(void* table, int k, Wide wide) const {
    const Stored values = __builtin_convertvector(wide, Stored);
    copy(static_cast<T*>(table) + k * rows + first, &values);
  }
  // value(group) for each node.
  template <class Value>
  GRAPHFUSE_INLINE Wide by_group(const Value& value) const {
    if (!ids) return splat(value(0));
    Wide values{};
    for (int lane = 0; lane < count; ++lane) values[lane] = value(ids[first + lane]);
    return values;
  }

  using Stored = typename VectorOf<T, kLanes<double> * sizeof(T)>::Type;

  GRAPHFUSE_INLINE void copy(void* to, const void* from) const {
    count == kLanes<double> ? std::memcpy(to, from, sizeof(Stored))
                            : std::memcpy(to, from, count * sizeof(T));
  }
};

template <class T, class Body>
GRAPHFUSE_INLINE void visit_nodes(int64_t rows, const Groups& groups, int64_t begin, int64_t end,
                                  const Body body) {
  Nodes<T> nodes{rows, begin, kLanes<double>, groups.ids};
  for (; nodes.first + kLanes<double> <= end; nodes.first += kLanes<double>) body(nodes);
  if ((nodes.count = end - nodes.first)) body(nodes);
}

// Calls body(nodes) over all rows.
template <class T, class Body>
void for_all_nodes(const Context& context, const Groups& groups, const Body& body) {
  parallel_ranges(context.rows, kNodesPerTask, context.threads,
                  [&](int64_t begin, int64_t end) __attribute__((flatten)) {
                    visit_nodes<T>(context.rows, groups, begin, end, body);
                  });
}

template <class V>
GRAPHFUSE_INLINE void merge(SummaryOf<V>& into, const SummaryOf<V>& part) {
  const auto takes_over = (part.peak > into.peak) | (part.peak != part.peak);
  into.total += part.total;
  into.rows += part.rows;
  into.ties = takes_over ? part.ties : into.ties + (part.peak == into.peak ? part.ties : V{});
  into.peak = takes_over ? part.peak : into.peak;
}

template <class V>
GRAPHFUSE_INLINE void merge(SharedGradOf<V>& into, const SharedGradOf<V>& part) {
  into.average += part.average;
  into.peak += part.peak;
}

GRAPHFUSE_INLINE Summary lane_of(const SummaryOf<Wide>& all, int lane) {
  return {all.total[lane], all.peak[lane], all.ties[lane], all.rows[lane]};
}

GRAPHFUSE_INLINE SharedGrad lane_of(const SharedGradOf<Wide>& all, int lane) {
  return {all.average[lane], all.peak[lane]};
}

// Merges term(nodes) over the nodes of each group. A Value<Wide> holds a Value<double> in each
// lane, and a Value of zeros changes nothing when merged.
template <class T, template <class> class Value, class Term>
void reduce_groups(const Context& context, const Groups& groups, Value<double>* out,
                   const Term& term) {
  std::fill_n(out, groups.size, Value<double>{});
  const auto add_lanes = [&](Value<double>* into, const Nodes<T>& nodes, const Value<Wide>& terms) {
    for (int lane = 0; lane < nodes.count; ++lane) {
      merge(into[nodes.ids ? nodes.ids[nodes.first + lane] : 0], lane_of(terms, lane));
    }
  };
  if (groups.ids) {
    return visit_nodes<T>(context.rows, groups, 0, context.rows,
                          [&](const Nodes<T>& nodes) { add_lanes(out, nodes, term(nodes)); });
  }
  const int64_t tasks = ceil_div(context.rows, kNodesPerTask);
  const Scratch<Value<double>> parts(tasks);
  const auto task = [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    Value<double> part{};
    Value<Wide> lanes{};
    visit_nodes<T>(context.rows, groups, begin, end, [&](const Nodes<T>& nodes) {
      nodes.count == kLanes<double> ? merge(lanes, term(nodes))
                                    : add_lanes(&part, nodes, term(nodes));
    });
    for (int lane = 0; lane < kLanes<double>; ++lane) merge(part, lane_of(lanes, lane));
    parts[begin / kNodesPerTask] = part;
  };
  parallel_ranges(context.rows, kNodesPerTask, context.threads, task);
  for (int64_t index = 0; index < tasks; ++index) merge(*out, parts[index]);
}

}  // namespace graphfuse::GRAPHFUSE_ISA
