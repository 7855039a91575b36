// Fork-join over numbered tasks.
//
// Results never depend on the thread count: a task owns what it writes, and partial sums are kept
// per task and merged in task order.
#pragma once

#include <algorithm>
#include <cstdint>

namespace graphfuse {

// Rows in one task. It bounds the float32 drift of a task's column sums.
constexpr int32_t kTaskRows = 256;
// Edges in a task that does a few scalar operations for each.
constexpr int64_t kEdgesPerTask = 1 << 15;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Throws after Ctrl-C, or once another task has thrown. It is called before each task, so only a
// task that can take a good part of a second need call it.
void stop_if_asked();

void run_tasks(int64_t count, int threads, void (*run)(const void*, int64_t), const void* body);

// Calls body(task) for each task in [0, count), and passes on an exception if any threw.
template <class Body>
void parallel_for(int64_t count, int threads, const Body& body) {
  const auto run = [](const void* erased, int64_t task) {
    (*static_cast<const Body*>(erased))(task);
  };
  run_tasks(count, threads, run, &body);
}

// Calls body(begin, end) over [0, size), in ranges that start at multiples of `grain`.
template <class Body>
void parallel_ranges(int64_t size, int64_t grain, int threads, const Body& body) {
  parallel_for(ceil_div(size, grain), threads,
               [&](int64_t task) { body(task * grain, std::min(size, (task + 1) * grain)); });
}

// Rows in a task that streams over a matrix: enough elements to hide the cost of scheduling.
constexpr int64_t rows_per_task(int64_t width) { return ceil_div(1 << 15, width); }

}  // namespace graphfuse
