// An Epilogue on vectors, for any pass to call. A *.simd.cpp file includes dropout/api.h first.
#pragma once

#include "core/math.h"
#include "dropout/mask.h"

namespace graphfuse::GRAPHFUSE_ISA {

// The mask of consecutive elements whose indices have the same high word.
template <class T>
class MaskStream {
 public:
  GRAPHFUSE_INLINE MaskStream(int64_t seed, int64_t first)
      : key_(Bits{} + static_cast<uint32_t>((seed >> 32) + (first >> 32) * kMaskStride)) {
    for (int lane = 0; lane < kLanes<T>; ++lane) counter_[lane] = lane * kMaskStride;
    counter_ += static_cast<uint32_t>(first) * kMaskStride + static_cast<uint32_t>(seed);
  }

  // All ones in the lanes of the next vector that are dropped.
  GRAPHFUSE_INLINE auto next(int32_t threshold) {
    const Bits bits = mask_hash(counter_, key_);
    counter_ += kLanes<T> * kMaskStride;
    return __builtin_convertvector(bit_cast<SignedBits>(bits), decltype(Vec<T>{} < 0)) < threshold;
  }

 private:
  using Bits = typename VectorOf<uint32_t, 4 * kLanes<T>>::Type;
  using SignedBits = typename VectorOf<int32_t, 4 * kLanes<T>>::Type;

  Bits key_, counter_{};
};

// Dropout is a product, so that it hides no NaN, and comparisons are written so that a NaN goes
// where it does in torch. The activation is chosen at run time, by branches that are always
// predicted: five copies of every pass would take long to compile.
template <class T>
class VectorEpilogue {
 public:
  explicit VectorEpilogue(const Epilogue& epilogue)
      : activation_(epilogue.activation),
        drops_(epilogue.seed),
        seed_(drops_ ? *epilogue.seed : 0),
        threshold_(mask_threshold(epilogue.p)),
        kept_scale_(kept_scale(epilogue.p)) {}

  // Calls visit(at, lanes, factors) for each vector of the elements in [begin, end). A factor is 0
  // for an element that is dropped, else 1 / (1 - p).
  template <class Visit>
  GRAPHFUSE_INLINE void for_each_vector_of(int64_t begin, int64_t end, const Visit& visit) const {
    while (begin < end) {
      const int64_t stop = std::min(end, (begin | UINT32_MAX) + 1);
      MaskStream<T> mask(seed_, begin);
      for_each_vector<T>(stop - begin, [&](int64_t offset, auto lanes) GRAPHFUSE_INLINE_LAMBDA {
        Vec<T> factors = splat(T{1});
        if (drops_) factors = mask.next(threshold_) ? Vec<T>{} : splat(kept_scale_);
        visit(begin + offset, lanes, factors);
      });
      begin = stop;
    }
  }

  GRAPHFUSE_INLINE Vec<T> activate(Vec<T> x) const {
    if (activation_ == Activation::kRelu) return x < 0 ? Vec<T>{} : x;
    if (activation_ == Activation::kNone) return x;
    if (activation_ == Activation::kLeakyRelu) return x > 0 ? x : x * kLeak;
    if (activation_ == Activation::kElu) return x > 0 ? x : expm1_of_negative(x);
    return x * normal_cdf(x, bell_of(x));
  }

  // The gradient in x, from that in activate(x).
  GRAPHFUSE_INLINE Vec<T> gradient(Vec<T> grad, Vec<T> x) const {
    if (activation_ == Activation::kRelu) return x <= 0 ? Vec<T>{} : grad;
    if (activation_ == Activation::kNone) return grad;
    if (activation_ == Activation::kLeakyRelu) return x > 0 ? grad : grad * kLeak;
    if (activation_ == Activation::kElu) return x > 0 ? grad : grad * exp_of_negative(x);
    const Vec<T> bell = bell_of(x);
    return grad * mul_add(x * kPeakDensity, bell, normal_cdf(x, bell));
  }

 private:
  static constexpr T kLeak = 0.01, kPeakDensity = M_2_SQRTPI * M_SQRT1_2 / 2;

  static GRAPHFUSE_INLINE Vec<T> bell_of(Vec<T> x) { return exp_of_negative(x * x * T{-0.5}); }

  Activation activation_;
  bool drops_;
  int64_t seed_;
  int32_t threshold_;
  T kept_scale_;
};

}  // namespace graphfuse::GRAPHFUSE_ISA
