// The elementwise operations of a program.
#pragma once

#include "core/math.h"

namespace graphfuse::GRAPHFUSE_ISA {

// Calls body(function) with the function on vectors that an elementwise operation is. The lambdas
// capture, or GCC would also convert them to pointers, and compile those for the baseline.
template <class T, class Body>
GRAPHFUSE_INLINE void with_function(Operation operation, const Body& body) {
  using V = Vec<T>;
  switch (operation) {
    case Operation::kNegate:
      return body([&](V a) GRAPHFUSE_INLINE_LAMBDA { return -a; });
    case Operation::kRelu:
      return body([&](V a) GRAPHFUSE_INLINE_LAMBDA { return a < 0 ? V{} : a; });
    case Operation::kExp:
      return body([&](V a) GRAPHFUSE_INLINE_LAMBDA { return exponential(a); });
    case Operation::kExpm1:
      return body([&](V a) GRAPHFUSE_INLINE_LAMBDA { return expm1_of_negative(a); });
    case Operation::kLog:
      return body([&](V a) GRAPHFUSE_INLINE_LAMBDA { return logarithm(a); });
    case Operation::kLog1p:
      return body([&](V a) GRAPHFUSE_INLINE_LAMBDA {
        const V sum = 1 + a, kept = sum - 1;  // a / kept undoes the rounding of the sum
        return kept == 0 ? a : logarithm(sum) * (kept == a ? splat<T>(1) : a / kept);
      });
    case Operation::kSqrt:
      return body([&](V a) GRAPHFUSE_INLINE_LAMBDA {
        for (int lane = 0; lane < kLanes<T>; ++lane) a[lane] = std::sqrt(a[lane]);
        return a;
      });
    case Operation::kSigmoid:
      return body([&](V a) GRAPHFUSE_INLINE_LAMBDA {
        const V small = exp_of_negative(a < 0 ? a : -a);
        return (a < 0 ? small : splat<T>(1)) / (1 + small);
      });
    case Operation::kTanh:
      return body([&](V a) GRAPHFUSE_INLINE_LAMBDA {
        const V excess = expm1_of_negative(2 * (a < 0 ? a : -a)), negative = excess / (2 + excess);
        return a < 0 ? negative : -negative;
      });
    case Operation::kNormalCdf:
      return body([&](V a) GRAPHFUSE_INLINE_LAMBDA {
        return normal_cdf(a, exp_of_negative(a * a * T{-0.5}));
      });
    case Operation::kAdd:
      return body([&](V a, V b) GRAPHFUSE_INLINE_LAMBDA { return a + b; });
    case Operation::kSubtract:
      return body([&](V a, V b) GRAPHFUSE_INLINE_LAMBDA { return a - b; });
    case Operation::kMultiply:
      return body([&](V a, V b) GRAPHFUSE_INLINE_LAMBDA { return a * b; });
    case Operation::kDivide:
      return body([&](V a, V b) GRAPHFUSE_INLINE_LAMBDA { return a / b; });
    case Operation::kLess:
      return body([&](V a, V b) GRAPHFUSE_INLINE_LAMBDA { return a < b ? splat<T>(1) : V{}; });
    case Operation::kEqual:
      return body([&](V a, V b) GRAPHFUSE_INLINE_LAMBDA { return a == b ? splat<T>(1) : V{}; });
    case Operation::kGate:
      return body([&](V a, V b) GRAPHFUSE_INLINE_LAMBDA { return b <= 0 ? V{} : a; });
    case Operation::kWhere:
      return body([&](V a, V b, V c) GRAPHFUSE_INLINE_LAMBDA { return a != 0 ? b : c; });
    default:
      require(false, "an unknown operation");
  }
}

}  // namespace graphfuse::GRAPHFUSE_ISA
