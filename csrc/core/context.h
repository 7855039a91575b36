// What every kernel is told, and how a C entry point hands over to one.
//
// Matrices are contiguous [rows, width] in the storage type. Vectors are in the compute type:
// double for double, else float. An affine map is [3, rows]: center, scale, offset.
#pragma once

#include <cstdint>
#include <exception>

// The interface knows neither Python nor torch, so one build serves every version. Its arguments
// are int64_t, double or pointers, so that core/packed.h can pass them.
#define GRAPHFUSE_API extern "C" __attribute__((visibility("default")))

namespace graphfuse {

enum Status : int64_t { kOk, kOutOfMemory, kInvalidArgument, kInterrupted };
enum class DType : int32_t { kFloat32, kFloat64, kFloat16, kBFloat16 };
enum class Isa : int32_t { kBaseline, kAvx2, kAvx512 };

struct Context {
  // mode = dtype | isa << 4 | threads << 8. Refuses an Isa that this processor lacks.
  static Context decode(int64_t rows, int64_t width, int64_t mode);

  int64_t rows;
  int64_t width;
  DType dtype;
  Isa isa;
  int32_t threads;
};

// The graph of a batch that each row belongs to.
struct Groups {
  const int64_t* ids;  // null when all rows are one group
  int64_t size;
};

struct InvalidArgument {
  const char* what;
};

struct Interrupted {};  // see core/interrupt.h

// Unless `holds`, the entry point returns kInvalidArgument.
inline void require(bool holds, const char* what) {
  if (!holds) throw InvalidArgument{what};
}

// No exception may cross into the caller.
template <class Body>
Status guarded(const Body& body) {
  try {
    body();
    return kOk;
  } catch (const InvalidArgument&) {
    return kInvalidArgument;
  } catch (const Interrupted&) {
    return kInterrupted;
  } catch (const std::exception&) {  // bad_alloc, or a container's length_error
    return kOutOfMemory;
  }
}

// Calls body(context).
template <class Body>
Status guarded(int64_t rows, int64_t width, int64_t mode, const Body& body) {
  return guarded([&] { body(Context::decode(rows, width, mode)); });
}

// Calls body(context, as), where as(pointer) casts to the compute type.
template <class Body>
Status typed(int64_t rows, int64_t width, int64_t mode, const Body& body) {
  return guarded(rows, width, mode, [&](const Context& context) {
    if (context.dtype == DType::kFloat64) {
      body(context, [](void* pointer) { return static_cast<double*>(pointer); });
    } else {
      body(context, [](void* pointer) { return static_cast<float*>(pointer); });
    }
  });
}

}  // namespace graphfuse
