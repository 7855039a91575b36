// What the checks of every op share. They run the C interface without Python, so that it can be
// checked under sanitizers and emulators. Every array has its exact size, so a stray access lands
// outside it, and outputs start as NaN, so an unwritten element shows.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "core/buffer.h"
#include "graph/api.h"

// The first three arguments of a kernel.
#define CTX(context) context.rows, context.width, mode_of(context)

namespace graphfuse {

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif
using Values = std::vector<double>;

constexpr double kEps = 1e-5;
constexpr int64_t kSeed = 0x49E3779B97F4A7C1;
constexpr double kP = 0.25;

// Adds a check to those that main() runs in every dtype and instruction set, at several sizes.
bool add_check(void (*check)(const Context&));
// Adds one that runs once for each instruction set, on 32 x 8 floats, and may choose other sizes.
bool add_single_check(void (*check)(const Context&));
// Adds one that runs first, on 32 x 8, and must start no thread.
bool add_tiny_check(void (*check)(const Context&));

void expect(bool holds, const char* what, const Context& context);

// Multiples of 1/8, which every storage type holds exactly.
Values draw(int64_t count, int low = -16, int high = 16);
int32_t draw_below(int32_t limit);

inline int64_t mode_of(const Context& context) {
  return static_cast<int>(context.dtype) | static_cast<int>(context.isa) << 4 |
         context.threads << 8;
}

inline DType compute(const Context& context) {
  return context.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

// Values in one of the library's dtypes.
class Array {
 public:
  Array(DType dtype, const Values& values) : dtype_(dtype), bytes_(values.size() * width()) {
    for (size_t i = 0; i < values.size(); ++i) {
      const float single = values[i];
      const Half half = single;
      const auto* source = dtype == DType::kFloat64 ? reinterpret_cast<const char*>(&values[i])
                           : dtype == DType::kFloat16
                               ? reinterpret_cast<const char*>(&half)
                               : reinterpret_cast<const char*>(&single + 1) - width();
      std::memcpy(&bytes_[i * width()], source, width());
    }
  }
  Array(DType dtype, int64_t count) : Array(dtype, Values(count, NAN)) {}

  void* data() { return bytes_.data(); }

  Values values() const {
    Values result(bytes_.bytes() / width());
    for (size_t i = 0; i < result.size(); ++i) result[i] = at(i);
    return result;
  }

  // Each run of `run` values is judged against its own largest, so that a hub hides no other row.
  // `floor` stands for terms that cancelled.
  bool matches(const Values& expected, size_t run, double floor = 0.25) const {
    const double tolerance = width() == 8 ? 1e-11 : width() == 4 ? 5e-5 : 1e-2;
    if (expected.size() * width() != static_cast<size_t>(bytes_.bytes())) return false;
    for (size_t first = 0; first < expected.size(); first += run) {
      double largest = floor;
      for (size_t i = first; i < first + run; ++i)
        largest = std::max(largest, std::abs(expected[i]));
      for (size_t i = first; i < first + run; ++i) {
        if (!(std::abs(at(i) - expected[i]) <= tolerance * largest)) return false;
      }
    }
    return true;
  }

 private:
  size_t width() const { return dtype_ == DType::kFloat64 ? 8 : dtype_ == DType::kFloat32 ? 4 : 2; }

  double at(size_t i) const {
    double wide = 0;
    float single = 0;
    Half half = 0;
    auto* target = dtype_ == DType::kFloat64   ? reinterpret_cast<char*>(&wide)
                   : dtype_ == DType::kFloat16 ? reinterpret_cast<char*>(&half)
                                               : reinterpret_cast<char*>(&single + 1) - width();
    std::memcpy(target, &bytes_[i * width()], width());
    return wide + single + static_cast<float>(half);
  }

  DType dtype_;
  Buffer<char> bytes_;  // aligned, as streamed rows must be
};

// Random weighted edges. Half of them end in the last row or the first, which makes hubs.
struct Edges {
  Edges(int32_t num_rows, int32_t num_columns, int64_t size)
      : size(size), weights(draw(size, 1, 8)) {
    for (int64_t edge = 0; edge < size; ++edge) {
      rows.push_back(edge % 2 ? draw_below(num_rows) : edge % 16 ? num_rows - 1 : 0);
      columns.push_back(draw_below(num_columns));
    }
  }

  int64_t size;
  Values weights;
  std::vector<int32_t> rows, columns;
};

// Rows in three groups of four, in any order, or else all in one.
struct Batch {
  Batch(int64_t rows, bool grouped) : size(grouped ? 4 : 1), of_row(rows) {
    for (int64_t& id : of_row) id = grouped ? draw_below(3) : 0;
  }
  const int64_t* ids() const { return size > 1 ? of_row.data() : nullptr; }

  int64_t size;
  std::vector<int64_t> of_row;
};

// Dropout's factor for an element, given kSeed and kP.
double plain_factor(uint64_t index);

// Plain loops for what both ResNorm and a step compute.
Values plain_affine(const Values& x, const Values& affine, int64_t width);
Values plain_moments(const Values& x, int64_t width);
Values plain_dots(const Values& grad, const Values& x, const Values& mean, int64_t width);

}  // namespace graphfuse
