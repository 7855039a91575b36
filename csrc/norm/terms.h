// ResNorm's arithmetic on per-node scalars, between its passes over the features.
// m is a row's mean, s its NStd, and p the sum of its gradient. All is in double, since the terms
// of the gradient in s nearly cancel.
#pragma once

#include "core/math.h"
#include "norm/nodes.h"

namespace graphfuse::GRAPHFUSE_ISA {

// s^exponent as a T, for an s >= 0 that is a T, and an exponent in [-2, 0].
template <class T>
GRAPHFUSE_INLINE Wide power(Wide s, double exponent) {
  if constexpr (std::is_same_v<T, double>) {
    for (int lane = 0; lane < kLanes<double>; ++lane) s[lane] = std::pow(s[lane], exponent);
    return s;
  } else {
    using Bits = VectorOf<uint64_t, kVectorBytes>::Type;
    constexpr double kRounder = 0x1.8p52;  // adding it leaves a whole number in the low bits
    // s = 2^k * f with f near 1, and log f = 2 artanh z. Both series are good to 1e-9.
    const Bits biased = bit_cast<Bits>(s * M_SQRT2) >> 52;
    const Wide k = bit_cast<Wide>(bit_cast<Bits>(splat(kRounder)) + biased) - (kRounder + 1023);
    const Wide f = s * bit_cast<Wide>((2046 - biased) << 52), z = (f - 1) / (f + 1);
    const Wide log_f = z * horner(z * z, 2 / 9., 2 / 7., 2 / 5., 2 / 3., 2);
    const Wide log2 = exponent * mul_add(log_f, splat(M_LOG2E), k);
    const Wide whole = log2 + (kRounder + 1023), r = (log2 - (whole - (kRounder + 1023))) * M_LN2;
    const Wide exp_r =
        horner(r, 1 / 40320., 1 / 5040., 1 / 720., 1 / 120., 1 / 24., 1 / 6., 0.5, 1, 1);
    const Wide result = bit_cast<Wide>(bit_cast<Bits>(whole) << 52) * exp_r;
    if (exponent == 0) return splat(1.0);
    return s == 0 ? splat(HUGE_VAL) : s == HUGE_VAL ? Wide{} : result;
  }
}

template <class S, class T = Compute<S>>
void summarize(const Context& context, const void* moments, const Groups& groups, Summary* out) {
  reduce_groups<T>(context, groups, out, [=](const Nodes<T>& nodes) {
    const Wide s = nodes.read(moments, 1);
    return SummaryOf<Wide>{s, s, splat(1.0), splat(1.0)};
  });
}

// y = (x - center) * scale + offset. With center = m, a constant row loses nothing to cancellation.
template <class S, class T = Compute<S>>
void forward_affine(const Context& context, const Norm& norm, void* out) {
  const Scratch<double> table(norm.groups.size);
  double* numerators = table.data();
  for (int64_t group = 0; group < norm.groups.size; ++group) {
    numerators[group] = std::pow(norm.summary[group].total / norm.summary[group].rows, norm.gamma);
  }
  for_all_nodes<T>(context, norm.groups, [=](const Nodes<T>& nodes) {
    const Wide m = nodes.read(norm.moments, 0), s = nodes.read(norm.moments, 1);
    const Wide numerator = nodes.by_group([=](int64_t group) { return numerators[group]; });
    const Wide peak = nodes.by_group([=](int64_t group) { return norm.summary[group].peak; });
    const Wide scale = numerator * power<T>(s, -(norm.e + norm.gamma));
    nodes.write(out, 0, norm.shift ? m : Wide{});
    nodes.write(out, 1, scale);
    nodes.write(out, 2, norm.shift ? scale * (s / peak) * m : Wide{});
  });
}

struct BackwardTerms {
  template <class T>
  GRAPHFUSE_INLINE BackwardTerms(const Nodes<T>& nodes, const void* moments, const void* affine,
                                 const void* dots)
      : m(nodes.read(moments, 0)),
        scale(nodes.read(affine, 1)),
        offset(nodes.read(affine, 2)),
        p(nodes.read(dots, 0)),
        grad_dot_y(scale * nodes.read(dots, 1) +
                   (scale * (m - nodes.read(affine, 0)) + offset) * p) {}

  Wide m, scale, offset, p, grad_dot_y;
};

template <class S, class T = Compute<S>>
void summarize_grad(const Context& context, const Norm& norm, const void* affine, const void* dots,
                    SharedGrad* out) {
  reduce_groups<T>(context, norm.groups, out, [=](const Nodes<T>& nodes) {
    const BackwardTerms terms(nodes, norm.moments, affine, dots);
    return SharedGradOf<Wide>{terms.grad_dot_y, terms.offset * terms.p};
  });
  for (int64_t group = 0; group < norm.groups.size; ++group) {
    // A term that is switched off must not carry a NaN from one row to the others.
    const Summary& summary = norm.summary[group];
    out[group] = {norm.gamma ? norm.gamma * out[group].average * summary.rows / summary.total : 0,
                  norm.shift ? -out[group].peak / summary.peak : 0};
  }
}

// dx = scale * grad + (x - m) * d_s / (D s) + d_m / D, less the mean that rounding left in x - m.
template <class S, class T = Compute<S>>
void backward_affine(const Context& context, const Norm& norm, const void* affine, const void* dots,
                     const SharedGrad* shared, void* out) {
  struct Factors {
    double from_average, from_peak, peak, inverse_peak;
  };
  const Scratch<Factors> table(norm.groups.size);
  Factors* factors = table.data();
  for (int64_t group = 0; group < norm.groups.size; ++group) {
    const Summary& summary = norm.summary[group];
    factors[group] = {shared[group].average / summary.rows, shared[group].peak / summary.ties,
                      summary.peak, 1 / summary.peak};
  }
  const double inverse_width = 1.0 / context.width;
  for_all_nodes<T>(context, norm.groups, [=](const Nodes<T>& nodes) {
    const auto factor = [&](double Factors::* which) {
      return nodes.by_group([=](int64_t group) { return factors[group].*which; });
    };
    const auto [m, scale, offset, p, grad_dot_y] = BackwardTerms(nodes, norm.moments, affine, dots);
    const Wide s = nodes.read(norm.moments, 1), inverse_s = 1 / s;
    Wide d_m{};
    Wide d_s = factor(&Factors::from_average) - (norm.e + norm.gamma) * grad_dot_y * inverse_s;
    if (norm.shift) {
      const Wide peak = factor(&Factors::peak), common = scale * p * factor(&Factors::inverse_peak);
      d_m = common * (s - peak);
      d_s += common * m + (s == peak ? factor(&Factors::from_peak) : Wide{});
    }
    const Wide slope = d_s * inverse_s * inverse_width;
    nodes.write(out, 0, m);
    nodes.write(out, 1, slope);
    nodes.write(out, 2, (d_m - slope * nodes.read(dots, 2)) * inverse_width);
  });
}

}  // namespace graphfuse::GRAPHFUSE_ISA
