#include "core/interrupt.h"

#include <pthread.h>

#include <atomic>
#include <chrono>

namespace graphfuse {
namespace {

using Clock = std::chrono::steady_clock;
// Taking the GIL from a busy thread takes 5 ms.
constexpr std::chrono::milliseconds kInterval{200};

Interpreter python;
std::atomic<uint64_t> watched_thread = 0;  // the only one that touches the variables below
Clock::time_point next_check;
void *error_type, *error_value, *error_traceback;

uint64_t this_thread() { return (uint64_t)pthread_self(); }  // an integer or a pointer

// The thread that forks is the child's main thread.
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] {
  if (watched_thread) watched_thread = this_thread();
});

}  // namespace

Status gf_watch_signals(const Interpreter* interpreter, uint64_t main_thread) {
  python = *interpreter;
  watched_thread = main_thread;
  return kOk;
}

Status gf_raise_interruption() {
  python.restore_error(error_type, error_value, error_traceback);
  return kInterrupted;
}

void check_signals() {
  if (this_thread() != watched_thread || Clock::now() < next_check) return;
  const int state = python.take_gil();
  const bool raised = python.run_signal_handlers() != 0;
  if (raised) python.fetch_error(&error_type, &error_value, &error_traceback);
  python.release_gil(state);
  next_check = Clock::now() + kInterval;
  if (raised) throw Interrupted{};
}

}  // namespace graphfuse
