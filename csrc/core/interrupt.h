// Lets Ctrl-C stop a long call. Python only notes a signal, and runs its handler when asked to.
#pragma once

#include "core/context.h"

namespace graphfuse {

// Functions of Python's stable ABI. They come by address, so that the library links to no Python.
struct Interpreter {
  int (*take_gil)();                            // PyGILState_Ensure
  void (*release_gil)(int);                     // PyGILState_Release
  int (*run_signal_handlers)();                 // PyErr_CheckSignals
  void (*fetch_error)(void**, void**, void**);  // PyErr_Fetch
  void (*restore_error)(void*, void*, void*);   // PyErr_Restore
};

// From now on, calls on the thread `main_thread` (a pthread_t) may end with kInterrupted.
GRAPHFUSE_API Status gf_watch_signals(const Interpreter* interpreter, uint64_t main_thread);
// After kInterrupted, and with the GIL held: raises what the signal's handler raised.
GRAPHFUSE_API Status gf_raise_interruption();

// Throws Interrupted if a signal's handler raised. It costs about as much as reading the clock.
void check_signals();

}  // namespace graphfuse
