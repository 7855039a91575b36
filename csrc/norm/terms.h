// ResNorm's arithmetic on per-node scalars, between its passes over the features.
// m is a row's mean and s its NStd; p and t are the sums of grad and of grad * (x - m).
#pragma once

#include <algorithm>
#include <cmath>

#include "core/buffer.h"
#include "core/parallel.h"
#include "norm/api.h"

namespace graphfuse {

constexpr int64_t kNodesPerTask = 1 << 12;

struct Norm {
  const void* moments;  // [2, rows]
  const Summary* summary;
  Groups groups;
  double e;
  double gamma;
  bool shift;
};

inline int64_t group_of(const Groups& groups, int64_t row) {
  return groups.ids ? groups.ids[row] : 0;
}

inline void merge(Summary& into, const Summary& part) {
  into.total += part.total;
  into.rows += part.rows;
  if (part.peak == into.peak) {
    into.ties += part.ties;
  } else if (part.peak > into.peak || std::isnan(part.peak)) {
    into.peak = part.peak;
    into.ties = part.ties;
  }
}

inline void merge(SharedGrad& into, const SharedGrad& part) {
  into.average += part.average;
  into.peak += part.peak;
}

// Merges term(row) over the rows of each group.
template <class Value, class Term>
void reduce_groups(const Context& context, const Groups& groups, Value* out, const Term& term) {
  std::fill_n(out, groups.size, Value{});
  if (groups.ids) {
    for (int64_t row = 0; row < context.rows; ++row) merge(out[groups.ids[row]], term(row));
    return;
  }
  const int64_t tasks = ceil_div(context.rows, kNodesPerTask);
  const Scratch<Value> parts(tasks);
  parallel_ranges(context.rows, kNodesPerTask, context.threads, [&](int64_t begin, int64_t end) {
    Value part{};
    for (int64_t row = begin; row < end; ++row) merge(part, term(row));
    parts[begin / kNodesPerTask] = part;
  });
  for (int64_t task = 0; task < tasks; ++task) merge(*out, parts[task]);
}

template <class T>
void summarize_groups(const Context& context, const T* moments, const Groups& groups,
                      Summary* out) {
  const T* s = moments + context.rows;
  reduce_groups(context, groups, out, [=](int64_t row) { return Summary{s[row], s[row], 1, 1}; });
}

// y = (x - center) * scale + offset. With center = m, a constant row loses nothing to cancellation.
template <class T>
void forward_affine(const Context& context, const Norm& norm, T* affine) {
  const int64_t rows = context.rows;
  const T *m = static_cast<const T*>(norm.moments), *s = m + rows;
  const T exponent = -(norm.e + norm.gamma);
  const Scratch<T> numerators(norm.groups.size);
  for (int64_t group = 0; group < norm.groups.size; ++group) {
    numerators[group] = std::pow(norm.summary[group].total / norm.summary[group].rows, norm.gamma);
  }
  parallel_ranges(rows, kNodesPerTask, context.threads, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t group = group_of(norm.groups, row);
      const T scale = numerators[group] * std::pow(s[row], exponent);
      const T peak = norm.summary[group].peak;
      affine[row] = norm.shift ? m[row] : 0;
      affine[rows + row] = scale;
      affine[2 * rows + row] = norm.shift ? scale * (s[row] / peak) * m[row] : 0;
    }
  });
}

// One row's scalars in backward, widened: the terms of the gradient in s nearly cancel.
struct RowTerms {
  template <class T>
  RowTerms(const Norm& norm, const T* affine, const T* dots, int64_t rows, int64_t row)
      : m(static_cast<const T*>(norm.moments)[row]),
        s(static_cast<const T*>(norm.moments)[rows + row]),
        scale(affine[rows + row]),
        offset(affine[2 * rows + row]),
        p(dots[row]),
        grad_dot_y(scale * dots[rows + row] + (scale * (m - affine[row]) + offset) * p) {}

  double m, s, scale, offset, p, grad_dot_y;
};

template <class T>
void summarize_grad(const Context& context, const Norm& norm, const T* affine, const T* dots,
                    SharedGrad* out) {
  reduce_groups(context, norm.groups, out, [&](int64_t row) {
    const RowTerms terms(norm, affine, dots, context.rows, row);
    return SharedGrad{terms.grad_dot_y, terms.offset * terms.p};
  });
  for (int64_t group = 0; group < norm.groups.size; ++group) {
    // A term that is switched off must not carry a NaN from one row to the others.
    const Summary& summary = norm.summary[group];
    out[group] = {norm.gamma ? norm.gamma * out[group].average * summary.rows / summary.total : 0,
                  norm.shift ? -out[group].peak / summary.peak : 0};
  }
}

// dx = scale * grad + (x - m) * d_s / (D s) + d_m / D, less the mean that rounding left in x - m.
template <class T>
void backward_affine(const Context& context, const Norm& norm, const T* affine, const T* dots,
                     const SharedGrad* shared, T* out) {
  struct Factors {
    double from_average, from_peak, inverse_peak;
  };
  const Scratch<Factors> factors(norm.groups.size);
  for (int64_t group = 0; group < norm.groups.size; ++group) {
    const Summary& summary = norm.summary[group];
    factors[group] = {shared[group].average / summary.rows, shared[group].peak / summary.ties,
                      1 / summary.peak};
  }
  const int64_t rows = context.rows;
  const double inverse_width = 1.0 / context.width;
  parallel_ranges(rows, kNodesPerTask, context.threads, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const RowTerms terms(norm, affine, dots, rows, row);
      const int64_t group = group_of(norm.groups, row);
      const auto [from_average, from_peak, inverse_peak] = factors[group];
      const double inverse_s = 1 / terms.s, peak = norm.summary[group].peak;
      double d_m = 0, d_s = from_average - (norm.e + norm.gamma) * terms.grad_dot_y * inverse_s;
      if (norm.shift) {
        const double common = terms.scale * terms.p * inverse_peak;
        d_m = common * (terms.s - peak);
        d_s += common * terms.m + (terms.s == peak ? from_peak : 0);
      }
      const double slope = d_s * inverse_s * inverse_width;
      out[row] = terms.m;
      out[rows + row] = slope;
      out[2 * rows + row] = (d_m - slope * dots[2 * rows + row]) * inverse_width;
    }
  });
}

}  // namespace graphfuse
