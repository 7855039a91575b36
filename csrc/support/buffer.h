// An uninitialised, cache-line aligned array. Large ones lie on huge pages, which spares both page
// faults and the TLB misses of a random gather.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace graphfuse {

constexpr int kCacheLine = 64;

void* allocate(size_t bytes);  // throws std::bad_alloc
void release(void* memory, size_t bytes);

template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t size)
      : data_(static_cast<T*>(allocate(size * sizeof(T))), Release{size * sizeof(T)}) {}

  T* data() const { return data_.get(); }
  T& operator[](int64_t index) const { return data_.get()[index]; }
  int64_t bytes() const { return data_.get_deleter().bytes; }

 private:
  struct Release {
    size_t bytes;
    void operator()(T* memory) const { release(memory, bytes); }
  };
  std::unique_ptr<T, Release> data_{nullptr, Release{0}};
};

// Scratch memory that a thread keeps from one call to the next, up to kKeptBytes. Faulting in fresh
// pages would cost a small graph as much as all its steps.
class Workspace {
 public:
  static constexpr int64_t kKeptBytes = 128 << 20;

  explicit Workspace(int64_t bytes);
  ~Workspace();

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(memory_.data());
  }

 private:
  Buffer<std::byte> memory_;
};

}  // namespace graphfuse
