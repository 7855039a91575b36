// The ceiling of a gather: rows of 128 bytes, added up in registers, and nothing else. It shares no
// code with csrc/. ceilings.py compiles it for the processor at hand.
#include <cstdint>
#include <thread>
#include <vector>

namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

typedef float Vec __attribute__((vector_size(kVectorBytes)));

constexpr int kVectorsPerRow = 128 / kVectorBytes;
constexpr int kChains = 8 / kVectorsPerRow;  // eight sums in all, to cover the latency of an add
constexpr int kAhead = 32;                   // rows

template <bool kPrefetches>
Vec sum_rows(const Vec* table, const uint32_t* ids, int64_t count) {
  Vec sums[kChains][kVectorsPerRow] = {};
  for (int64_t first = 0; first < count; first += kChains) {
#pragma GCC unroll 4
    for (int chain = 0; chain < kChains; ++chain) {
      if (kPrefetches) {
        const Vec* later = table + int64_t{ids[first + chain + kAhead]} * kVectorsPerRow;
        __builtin_prefetch(later);
        __builtin_prefetch(later + kVectorsPerRow / 2);
      }
      const Vec* row = table + int64_t{ids[first + chain]} * kVectorsPerRow;
#pragma GCC unroll 8
      for (int i = 0; i < kVectorsPerRow; ++i) sums[chain][i] += row[i];
    }
  }
  Vec total = {};
  for (const auto& chain : sums) {
    for (const Vec& sum : chain) total += sum;
  }
  return total;
}

}  // namespace

// Each thread goes `repeats` times through its own `count` ids, a multiple of 4. Returns the sum of
// all that was read. After the last thread's ids come at least kAhead more, which are not summed.
extern "C" double gather(const void* table, const uint32_t* ids, int64_t count, int64_t repeats,
                         int64_t threads, int64_t prefetches) {
  const auto sum = prefetches ? sum_rows<true> : sum_rows<false>;
  std::vector<double> totals(threads);
  const auto work = [&](int64_t thread) {
    double total = 0;
    for (int64_t repeat = 0; repeat < repeats; ++repeat) {
      asm volatile("" ::: "memory");  // or the compiler could reuse the sum before
      const Vec sums = sum(static_cast<const Vec*>(table), ids + thread * count, count);
      for (int lane = 0; lane < kVectorBytes / 4; ++lane) total += sums[lane];
    }
    totals[thread] = total;
  };
  std::vector<std::thread> team;
  for (int64_t thread = 1; thread < threads; ++thread) team.emplace_back(work, thread);
  work(0);
  for (std::thread& member : team) member.join();
  double total = 0;
  for (double part : totals) total += part;
  return total;
}
