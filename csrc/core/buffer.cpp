#include "core/buffer.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>
#include <utility>

namespace graphfuse {
namespace {

constexpr size_t kHugePage = 2 << 20;
constexpr int64_t kHugeFrom = 512 << 10;  // for a Workspace, which is kept

std::align_val_t alignment(size_t bytes) {
  return std::align_val_t{bytes >= 2 * kHugePage ? kHugePage : kCacheLine};
}

thread_local Buffer<std::byte> kept;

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

Workspace::Workspace(int64_t bytes) : memory_(std::exchange(kept, {})) {
  if (memory_.bytes() >= bytes) return;
  memory_ = {};  // first, so that the two never add up
  // On small pages a block's lines fall unevenly into L2's sets, and evict each other.
  memory_ = Buffer<std::byte>(bytes < kHugeFrom ? bytes : std::max<int64_t>(bytes, 2 * kHugePage));
}

Workspace::~Workspace() {
  if (memory_.bytes() <= kKeptBytes) kept = std::move(memory_);
}

}  // namespace graphfuse
