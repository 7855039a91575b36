#include "core/parallel.h"

#include <pthread.h>

#include <atomic>
#include <exception>
#include <memory>
#include <utility>

#include "core/interrupt.h"

#ifdef _OPENMP
extern "C" int omp_get_thread_num();  // Apple's Clang comes without <omp.h>
#endif

namespace graphfuse {
namespace {

// OpenMP's worker threads do not survive a fork, and the child would wait for them for ever.
bool forked = false;
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

// One thread's contiguous share of the tasks, on a cache line of its own.
struct alignas(64) Share {
  std::atomic<int64_t> next;
  int64_t end;
};

// Whether another thread of this thread's team has thrown. Null outside a team.
thread_local const std::atomic<bool>* team_has_failed = nullptr;

int thread_number() {
#ifdef _OPENMP
  return omp_get_thread_num();
#else
  return 0;
#endif
}

}  // namespace

void stop_if_asked() {
  if (team_has_failed && team_has_failed->load(std::memory_order_relaxed)) throw Interrupted{};
  check_signals();
}

void run_tasks(int64_t count, int threads, void (*run)(const void*, int64_t), const void* body) {
  if (threads <= 1 || count <= 1 || forked) {
    for (int64_t task = 0; task < count; ++task) {
      stop_if_asked();
      run(body, task);
    }
    return;
  }
  // Neighbouring tasks share cache lines and fresh pages, so each thread works through its own
  // share first, and only then helps with those of the others.
  const auto shares = std::make_unique<Share[]>(threads);
  for (int thread = 0; thread < threads; ++thread) {
    shares[thread].next = count * thread / threads;
    shares[thread].end = count * (thread + 1) / threads;
  }
  std::exception_ptr failure;
  std::atomic<bool> failed = false;
#pragma omp parallel num_threads(threads)
  {
    const auto* const outer = std::exchange(team_has_failed, &failed);
    try {
      for (int turn = 0; turn < threads; ++turn) {
        Share& share = shares[(thread_number() + turn) % threads];
        while (share.next.load(std::memory_order_relaxed) < share.end) {
          stop_if_asked();
          const int64_t task = share.next.fetch_add(1, std::memory_order_relaxed);
          if (task < share.end) run(body, task);
        }
      }
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
    team_has_failed = outer;
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace graphfuse
