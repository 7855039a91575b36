// A second door to a C entry point, which takes all of its arguments as one array of 8-byte slots.
// ctypes charges for each argument, and on a small graph that comes to more than the kernel.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "core/context.h"

namespace graphfuse {

// As Python's `struct` module spells a slot.
template <class T>
constexpr char slot_format() {
  static_assert(sizeof(T) == 8);
  return std::is_pointer_v<T> ? 'P' : std::is_same_v<T, double> ? 'd' : 'q';
}

template <class... Arguments>
const char* packed_format(Status (*)(Arguments...)) {
  static constexpr char kFormat[] = {slot_format<Arguments>()..., '\0'};
  return kFormat;
}

template <class T>
T read_slot(const char* slots, size_t index) {
  T value;
  std::memcpy(&value, slots + 8 * index, sizeof value);
  return value;
}

template <class... Arguments, size_t... kIndex>
Status call_packed(Status (*entry)(Arguments...), const char* slots,
                   std::index_sequence<kIndex...>) {
  return entry(read_slot<Arguments>(slots, kIndex)...);
}

template <class... Arguments>
Status call_packed(Status (*entry)(Arguments...), const char* slots) {
  return call_packed(entry, slots, std::index_sequence_for<Arguments...>{});
}

}  // namespace graphfuse

// Python asks for the format, so the two sides cannot disagree on a signature.
#define GRAPHFUSE_PACKED(entry)                                               \
  GRAPHFUSE_API const char* entry##_format() { return packed_format(entry); } \
  GRAPHFUSE_API Status entry##_packed(const char* slots) { return call_packed(entry, slots); }
