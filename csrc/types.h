// The arguments of the C interface. python/graphfuse/_backends/cpp/native.py mirrors these structs,
// and python/graphfuse/_primitives.py says what each kernel computes.
//
// Matrices are contiguous [rows, width] in the storage type. Vectors are in the compute type:
// double for double, else float. An affine map is [3, rows]: center, scale, offset.
#pragma once

#include <cstdint>

namespace graphfuse {

enum class DType : int32_t { kFloat32, kFloat64, kFloat16, kBFloat16 };
enum class Isa : int32_t { kBaseline, kAvx2, kAvx512 };

struct Context {
  int64_t rows;
  int64_t width;
  DType dtype;
  Isa isa;
  int32_t threads;
};

struct Groups {
  const int64_t* ids;  // null when all rows are one group
  int64_t size;
};

struct Layout;

// gain * (diag(row_scale) A diag(col_scale) + diag(diagonal)) + left right^T
struct Operator {
  const Layout* layout;
  const void* weights;  // one for each slot of the layout; null for ones
  const void* row_scale;
  const void* col_scale;
  const void* diagonal;
  const void* left;  // null without a rank-one term
  const void* right;
  double gain;
  int64_t panel_bytes;  // of one row of a packed panel
  int32_t streams;      // a step on whole rows should write them past the cache
};

struct Step {
  const void* z;
  void* out;
  const void* affine;  // this and all pointers below may be null
  const void* sums;    // [groups, width], for the rank-one term
  const int64_t* group_ids;
  const void* h;
  double h_gain;
  void* stats;  // the [2, rows] moments of out, or its [3, rows] dots with dot_x
  const void* dot_x;
  const void* dot_mean;
  double eps;
  void* centered_sums;  // [width]: sum of (out - mean) / nstd^power
  double power;
};

struct Affine {
  const void* x;
  const void* affine;
  const void* grad;  // this and all below but out may be null
  const void* grad_scale;
  void* total;
  void* out;
};

struct Summary {
  double total, peak, ties, rows;  // of NStd over a group
};

struct Norm {
  const void* moments;  // [2, rows]
  const Summary* summary;
  Groups groups;
  double e;
  double gamma;
  int32_t shift;
};

}  // namespace graphfuse
