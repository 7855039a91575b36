// Runs the checks that the other files of this folder add.
#include "check.h"

#include <cstdio>
#include <filesystem>
#include <random>

#include "core/api.h"

namespace graphfuse {
namespace {

struct Checks {
  std::vector<void (*)(const Context&)> everywhere, single, tiny;
};

Checks& checks() {
  static Checks all;  // made on first use, since other files add to it before main()
  return all;
}

std::mt19937 generator(0);
int passed = 0, failed = 0;

int64_t running_threads() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
}

}  // namespace

bool add_check(void (*check)(const Context&)) {
  checks().everywhere.push_back(check);
  return true;
}

bool add_single_check(void (*check)(const Context&)) {
  checks().single.push_back(check);
  return true;
}

bool add_tiny_check(void (*check)(const Context&)) {
  checks().tiny.push_back(check);
  return true;
}

void expect(bool holds, const char* what, const Context& context) {
  ++(holds ? passed : failed);
  if (holds) return;
  std::printf("FAILED %s: %ld x %ld, dtype %d, isa %d\n", what, long{context.rows},
              long{context.width}, static_cast<int>(context.dtype), static_cast<int>(context.isa));
}

Values draw(int64_t count, int low, int high) {
  Values values(count);
  for (double& value : values) value = std::uniform_int_distribution(low, high)(generator) / 8.0;
  return values;
}

int32_t draw_below(int32_t limit) { return generator() % limit; }

double plain_factor(uint64_t index) {
  uint32_t bits = index * 0x61C88647 + kSeed;
  bits ^= bits >> 16 ^ static_cast<uint32_t>((index >> 32) * 0x61C88647 + (kSeed >> 32));
  for (const uint32_t multiplier : {0x21F0AAAD, 0x735A2D97}) {
    bits *= multiplier;
    bits ^= bits >> 15;
  }
  return bits * 0x31848BABu + 0x80000000u >= kP * 0x1p32 ? 1 / (1 - kP) : 0;
}

Values plain_affine(const Values& x, const Values& affine, int64_t width) {
  const size_t rows = x.size() / width;
  Values out(x.size());
  for (size_t i = 0; i < x.size(); ++i) {
    const size_t row = i / width;
    out[i] = (x[i] - affine[row]) * affine[rows + row] + affine[2 * rows + row];
  }
  return out;
}

Values plain_moments(const Values& x, int64_t width) {
  const size_t rows = x.size() / width;
  Values out(2 * rows);
  for (size_t row = 0; row < rows; ++row) {
    double sum = 0, squares = 0;
    for (int64_t d = 0; d < width; ++d) sum += x[row * width + d];
    out[row] = sum / width;
    for (int64_t d = 0; d < width; ++d) squares += std::pow(x[row * width + d] - out[row], 2);
    out[rows + row] = std::sqrt(squares / width + kEps);
  }
  return out;
}

Values plain_dots(const Values& grad, const Values& x, const Values& mean, int64_t width) {
  const size_t rows = x.size() / width;
  Values out(3 * rows);
  for (size_t i = 0; i < x.size(); ++i) {
    const size_t row = i / width;
    out[row] += grad[i];
    out[rows + row] += grad[i] * (x[i] - mean[row]);
    out[2 * rows + row] += x[i] - mean[row];
  }
  return out;
}

}  // namespace graphfuse

int main() {
  using namespace graphfuse;
  const int64_t threads = running_threads();
  for (int isa = 0; isa <= gf_best_isa(); ++isa) {
    const Context context{32, 8, DType::kFloat32, Isa{isa}, 2};
    for (const auto check : checks().tiny) check(context);
    expect(running_threads() == threads, "a tiny call starts no thread", context);
  }
  for (int isa = 0; isa <= gf_best_isa(); ++isa) {
    for (const auto check : checks().single) check({32, 8, DType::kFloat32, Isa{isa}, 2});
    for (int dtype = 0; dtype < 4; ++dtype) {
      for (const int64_t width : {1, 3, 7, 16, 23, 47, 137}) {
        for (const int64_t rows : {1, 70}) {
          for (const auto check : checks().everywhere)
            check({rows, width, DType{dtype}, Isa{isa}, 2});
        }
      }
    }
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed != 0;
}
