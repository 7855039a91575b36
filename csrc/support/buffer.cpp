#include "support/buffer.h"

#include <sys/mman.h>

#include <new>

namespace graphfuse {
namespace {

constexpr size_t kHugePage = 2 << 20;

std::align_val_t alignment(size_t bytes) {
  return std::align_val_t{bytes >= 2 * kHugePage ? kHugePage : kCacheLine};
}

}  // namespace

void* allocate(size_t bytes) {
  if (bytes == 0) return nullptr;
  void* memory = ::operator new(bytes, alignment(bytes));
#ifdef MADV_HUGEPAGE
  if (bytes >= 2 * kHugePage) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return memory;
}

void release(void* memory, size_t bytes) { ::operator delete(memory, alignment(bytes)); }

}  // namespace graphfuse
