// An Epilogue on one vector, for any pass to call. `at` is the index of the first lane among all
// the elements of the tensor. A *.simd.cpp file includes dropout/api.h ahead of this header.
#pragma once

#include "core/math.h"

namespace graphfuse::GRAPHFUSE_ISA {

// The hash of python/graphfuse/_ops/dropout/mask.py.
template <class T>
class DropoutMask {
 public:
  DropoutMask(int64_t seed, double p)
      : offset_(seed),
        key_(seed >> 32),
        threshold_(std::min<int64_t>(p * 0x1p32, UINT32_MAX) + INT32_MIN),
        scale_(p < 1 ? 1 / (1 - p) : 0) {}

  // 0 for an element that is dropped, else 1 / (1 - p).
  GRAPHFUSE_INLINE Vec<T> factors(int64_t at) const {
    const uint32_t low = at, key = key_ + static_cast<uint32_t>(at >> 32) * kStride;
    Bits lane, keys = Bits{} + key;
    for (int i = 0; i < kLanes<T>; ++i) lane[i] = i;
    if (__builtin_expect(low > UINT32_MAX - kLanes<T>, 0)) {  // some lanes carry into the high word
      keys = lane + low < low ? keys + kStride : keys;
    }
    Bits bits = lane * kStride + (low * kStride + offset_);
    bits = (bits ^ (bits >> 16) ^ keys) * 0x21F0AAADu;
    bits = (bits ^ (bits >> 15)) * 0x735A2D97u;
    bits = (bits ^ (bits >> 15)) * 0x31848BABu;
    const auto is_kept = bit_cast<SignedBits>(bits) >= threshold_;
    return __builtin_convertvector(is_kept, decltype(Vec<T>{} < 0)) ? splat(scale_) : Vec<T>{};
  }

 private:
  using Bits = typename VectorOf<uint32_t, 4 * kLanes<T>>::Type;
  using SignedBits = typename VectorOf<int32_t, 4 * kLanes<T>>::Type;
  static constexpr uint32_t kStride = 0x61C88647;

  uint32_t offset_, key_;
  int32_t threshold_;
  T scale_;
};

// The activation is chosen at run time: the branch is always predicted, and the passes wait for
// memory anyway. Comparisons are written so that a NaN goes where it does in torch.
template <class T>
class VectorEpilogue {
 public:
  explicit VectorEpilogue(const Epilogue& epilogue)
      : activation_(epilogue.activation),
        drops_(epilogue.seed),
        mask_(drops_ ? *epilogue.seed : 0, epilogue.p) {}

  GRAPHFUSE_INLINE Vec<T> operator()(Vec<T> x, int64_t at) const { return drop(activate(x), at); }

  // The gradient in x, from that in the result.
  GRAPHFUSE_INLINE Vec<T> gradient(Vec<T> grad, Vec<T> x, int64_t at) const {
    grad = drop(grad, at);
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

  GRAPHFUSE_INLINE Vec<T> activate(Vec<T> x) const {
    if (activation_ == Activation::kRelu) return x < 0 ? Vec<T>{} : x;
    if (activation_ == Activation::kNone) return x;
    if (activation_ == Activation::kLeakyRelu) return x > 0 ? x : x * kLeak;
    if (activation_ == Activation::kElu) return x > 0 ? x : expm1_of_negative(x);
    return x * normal_cdf(x, bell_of(x));
  }

  // A product, so that dropout hides no NaN.
  GRAPHFUSE_INLINE Vec<T> drop(Vec<T> x, int64_t at) const {
    return drops_ ? x * mask_.factors(at) : x;
  }

  Activation activation_;
  bool drops_;
  DropoutMask<T> mask_;
};

}  // namespace graphfuse::GRAPHFUSE_ISA
