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

// An uninitialised array for the length of a call. A small one lies on the stack, since on a tiny
// graph the allocator costs as much as the arithmetic. Like a Buffer, an empty one has no address.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t size)
      : heap_(size * sizeof(T) > kStackBytes ? size : 0),
        data_(size == 0 || heap_.data() ? heap_.data() : reinterpret_cast<T*>(stack_)) {}
  Scratch(const Scratch&) = delete;

  T* data() const { return data_; }
  T& operator[](int64_t index) const { return data_[index]; }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr size_t kStackBytes = 1;  // only on the heap would it see an overrun
#else
  static constexpr size_t kStackBytes = 2048;
#endif
  Buffer<T> heap_;
  T* data_;
  alignas(kCacheLine) mutable std::byte stack_[kStackBytes];
};

// Memory that a thread keeps from one call to the next, up to kKeptBytes. Faulting in fresh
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
