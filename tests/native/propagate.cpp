#include "check.h"
#include "propagate/api.h"

namespace graphfuse {
namespace {

constexpr double kGain = 1.0 / 64, kPower = 0.6;

struct Options {
  int64_t block_rows, cluster_rows, renumber, weighted;
};

// A random operator with context.rows targets, in the library's form and as plain loops.
class Matrix {
 public:
  Matrix(const Context& context, int32_t sources, int64_t num_edges, Options options,
         bool has_diagonal)
      : width_(context.width),
        weighted_(options.weighted),
        edges_(context.rows, sources, num_edges),
        row_scale_(compute(context), draw(context.rows, 1, 8)),
        col_scale_(compute(context), draw(sources, has_diagonal ? 1 : 0, 8)),
        diagonal_(compute(context), draw(has_diagonal ? context.rows : 0)),
        left_(compute(context), draw(context.rows, -1, 1)),
        right_(compute(context), draw(sources, -1, 1)),
        arranged_(compute(context), 0) {
    const Status status =
        gf_build_layout(edges_.rows.data(), edges_.columns.data(), num_edges, context.rows, sources,
                        options.block_rows, options.cluster_rows, options.renumber, weighted_,
                        context.threads, &layout_);
    expect(status == kOk, "layout", context);
    if (weighted_) {
      arranged_ = Array(compute(context), gf_layout_slots(layout_));
      Array weights(compute(context), edges_.weights);
      Context one_head = context;
      one_head.width = 1;
      gf_arrange_weights(CTX(one_head), layout_, weights.data(), arranged_.data());
    }
    op = {layout_,
          arranged_.data(),
          row_scale_.data(),
          col_scale_.data(),
          diagonal_.data(),
          left_.data(),
          right_.data(),
          kGain,
          128,
          options.weighted,
          options.block_rows > 0 && context.dtype == DType::kBFloat16};
  }
  ~Matrix() { gf_free_layout(layout_); }

  // M z + h_gain * h, where each target takes the rank-one term from its group's row of `sums`.
  Values apply(const Values& z, const Values& sums, const Batch& batch, const Values& h,
               double h_gain) const {
    const Values row_scale = row_scale_.values(), col_scale = col_scale_.values();
    const Values diagonal = diagonal_.values(), left = left_.values();
    Values out(h.size());
    for (size_t i = 0; i < out.size(); ++i) {
      const size_t row = i / width_;
      out[i] = left[row] * sums[batch.of_row[row] * width_ + i % width_] + h_gain * h[i];
      if (op.diagonal) out[i] += kGain * diagonal[row] * z[i];
    }
    for (int64_t edge = 0; edge < edges_.size; ++edge) {
      const int64_t row = edges_.rows[edge], column = edges_.columns[edge];
      const double entry =
          kGain * row_scale[row] * (weighted_ ? edges_.weights[edge] : 1) * col_scale[column];
      double* to = &out[row * width_];
      const double* from = &z[column * width_];
      for (int64_t d = 0; d < width_; ++d) to[d] += entry * from[d];
    }
    return out;
  }

  Values column_sums(const Values& z) const {
    const Values right = right_.values();
    Values sums(width_);
    for (size_t i = 0; i < z.size(); ++i) sums[i % width_] += right[i / width_] * z[i];
    return sums;
  }

  Operator op;

 private:
  int64_t width_;
  bool weighted_;
  Edges edges_;
  Array row_scale_, col_scale_, diagonal_, left_, right_, arranged_;
  Layout* layout_ = nullptr;
};

Status bare_step(const Context& context, const Operator& op, const void* z, void* out) {
  return gf_step(CTX(context), &op, z, out, nullptr, nullptr, nullptr, nullptr, 0, nullptr, nullptr,
                 nullptr, 0, nullptr, 0);
}

// A step alone, as in ResNorm's forward, and as in its backward.
void check_step(const Context& context, int32_t sources, int64_t num_edges, Options options,
                bool has_diagonal) {
  const int64_t rows = context.rows, width = context.width, size = rows * width;
  const DType wide = compute(context);
  const Matrix matrix(context, sources, num_edges, options, has_diagonal);
  const Batch whole(rows, false), batch(rows, true);
  const Values z = draw(sources * width), h = draw(size), affine = draw(3 * sources);
  const Values sums = draw(batch.size * width), mean = draw(rows);
  Array input(context.dtype, z), mixed(context.dtype, h), out(context.dtype, size);
  bare_step(context, matrix.op, input.data(), out.data());
  expect(out.matches(matrix.apply(z, Values(width), whole, h, 0), width), "bare step", context);

  Array map(wide, affine), rank_one(wide, sums), moments(wide, 2 * rows), centered(wide, width);
  out = Array(context.dtype, size);
  gf_step(CTX(context), &matrix.op, input.data(), out.data(), map.data(), rank_one.data(),
          batch.ids(), mixed.data(), 0.5, moments.data(), nullptr, nullptr, kEps, centered.data(),
          kPower);
  expect(out.matches(matrix.apply(plain_affine(z, affine, width), sums, batch, h, 0.5), width),
         "step with affine", context);
  const Values stored = out.values(), found = moments.values();
  expect(moments.matches(plain_moments(stored, width), 1), "a step's moments", context);
  Values expected(width);
  for (int64_t row = 0; row < rows; ++row) {
    const double scale = std::pow(found[rows + row], -kPower);
    for (int64_t d = 0; d < width; ++d)
      expected[d] += (stored[row * width + d] - found[row]) * scale;
  }
  expect(centered.matches(expected, width, 1), "a step's centered sums", context);

  Array means(wide, mean), dots(wide, 3 * rows);
  out = Array(context.dtype, size);
  gf_step(CTX(context), &matrix.op, input.data(), out.data(), nullptr, rank_one.data(), nullptr,
          nullptr, 0, dots.data(), mixed.data(), means.data(), 0, nullptr, 0);
  expect(out.matches(matrix.apply(z, sums, whole, h, 0), width), "step with dots", context);
  expect(dots.matches(plain_dots(out.values(), h, mean, width), 1, width), "a step's dots",
         context);
}

void check_iterate(const Context& context, int64_t num_edges, Options options, bool has_diagonal) {
  const Matrix matrix(context, context.rows, num_edges, options, has_diagonal);
  const Batch whole(context.rows, false);
  const Values x = draw(context.rows * context.width), coefficients{0.25, 0.5, 1};
  Values z = x;
  for (const int power : {1, 0})
    z = matrix.apply(z, matrix.column_sums(z), whole, x, coefficients[power]);
  Array input(context.dtype, x), out(context.dtype, x.size());
  gf_iterate(CTX(context), &matrix.op, input.data(), coefficients.data(), 2, out.data());
  // The rank-one term brings the rounding of a sum over all rows to each of them.
  expect(out.matches(z, context.width, std::sqrt(context.rows)), "iterate", context);
}

void check_square(const Context& context) {
  for (const int64_t edges : {0, 1300}) {
    check_step(context, context.rows, edges, {0, 0, 0, 0}, true);
    check_step(context, context.rows, edges, {0, 4, 0, 1}, false);
    check_step(context, context.rows, edges, {16, 0, 0, 1}, true);
    check_iterate(context, edges, {0, 0, 1, 1}, true);
    check_iterate(context, edges, {0, 4, 1, 0}, false);
    check_iterate(context, edges, {16, 0, 0, 1}, true);
  }
}

// With 1 and 70 targets, these are S = 1, T = 1, S < T and S > T.
void check_rectangular(const Context& context) {
  for (const int32_t sources : {1, 21, 100}) {
    for (const int64_t edges : {0, 1300}) {
      for (const int64_t block_rows : {0, 16}) {
        check_step(context, sources, edges, {block_rows, 0, 0, draw_below(2)}, false);
      }
    }
  }
}

void check_column_sums(const Context& context, bool grouped) {
  const int64_t rows = context.rows, width = context.width;
  const Batch batch(rows, grouped);
  const Values x = draw(rows * width), weights = draw(rows), affine = draw(3 * rows);
  const Values mapped = plain_affine(x, affine, width);
  Values expected(batch.size * width);
  for (int64_t i = 0; i < rows * width; ++i) {
    expected[batch.of_row[i / width] * width + i % width] += weights[i / width] * mapped[i];
  }
  const DType wide = compute(context);
  Array input(context.dtype, x), by_row(wide, weights), map(wide, affine),
      out(wide, expected.size());
  gf_column_sums(CTX(context), input.data(), by_row.data(), batch.ids(), batch.size, map.data(),
                 out.data());
  expect(out.matches(expected, width), "column_sums", context);
}

void check_edge_dots(const Context& context, int32_t sources, int64_t num_edges) {
  const int64_t width = context.width;
  const Edges edges(context.rows, sources, num_edges);
  const Values a = draw(context.rows * width), b = draw(sources * width);
  Values expected(num_edges);
  for (int64_t edge = 0; edge < num_edges; ++edge) {
    for (int64_t d = 0; d < width; ++d) {
      expected[edge] += a[edges.rows[edge] * width + d] * b[edges.columns[edge] * width + d];
    }
  }
  Array at_target(context.dtype, a), at_source(context.dtype, b), out(compute(context), num_edges);
  gf_edge_dots(CTX(context), edges.rows.data(), edges.columns.data(), num_edges, at_target.data(),
               at_source.data(), out.data());
  expect(out.matches(expected, 1), "edge_dots", context);
}

void check_small_kernels(const Context& context) {
  for (const bool grouped : {false, true}) check_column_sums(context, grouped);
  for (const int64_t edges : {0, 50}) check_edge_dots(context, 9, edges);
}

void check_tiny(const Context& context) {
  check_small_kernels(context);
  for (const int64_t block_rows : {0, 32}) {
    check_step(context, context.rows, 200, {block_rows, 0, 0, 1}, true);
    check_iterate(context, 200, {block_rows, 0, 1, 1}, true);
  }
}

void check_large(const Context& tiny) {
  const auto sized = [&](int64_t rows, int64_t width) {
    return Context{rows, width, tiny.dtype, tiny.isa, tiny.threads};
  };
  // Panels this large are prefetched and streamed.
  check_iterate(sized(70'000, 32), 100'000, {0, 128, 1, 0}, true);
  // Several tasks and tiles, two hubs, and more columns than 16 bits can name.
  for (const int64_t block_rows : {0, 1 << 16}) {
    check_step(sized(700, 5), 70'000, 12'000, {block_rows, 0, 0, 1}, false);
    check_step(sized(9000, 5), 300, 12'000, {block_rows, 0, 0, 0}, false);
  }
}

// A refused call touches no matrix, so none is passed.
void check_refusals(const Context& context) {
  const auto refuses = [&](const char* what, Status status) {
    expect(status == kInvalidArgument, what, context);
  };
  const auto iterate = [&](const Matrix& matrix) {
    return gf_iterate(CTX(context), &matrix.op, nullptr, nullptr, 2, nullptr);
  };
  const auto step = [&](const Matrix& matrix) {
    return bare_step(context, matrix.op, nullptr, nullptr);
  };
  Context other = context;
  ++other.rows;
  refuses("iterate on a rectangle", iterate(Matrix(context, 5, 9, {2, 0, 0, 0}, false)));
  refuses("iterate by node", iterate(Matrix(context, context.rows, 9, {0, 0, 0, 0}, true)));
  Matrix by_row(context, context.rows, 9, {0, 0, 1, 0}, true);
  by_row.op.gathers_halves = true;
  refuses("halves by row", iterate(by_row));
  refuses("step on renumbered rows", step(Matrix(context, context.rows, 9, {0, 0, 1, 0}, true)));
  refuses("diagonal of a rectangle", step(Matrix(context, 5, 9, {0, 0, 0, 0}, true)));
  refuses("layout of another size", step(Matrix(other, 5, 9, {0, 0, 0, 0}, false)));
  expect(gf_operator_bytes() == 11 * 8, "an Operator is eleven words", context);
}

[[maybe_unused]] const bool kAdded[] = {
    add_check(check_square),    add_check(check_rectangular),  add_check(check_small_kernels),
    add_tiny_check(check_tiny), add_single_check(check_large), add_single_check(check_refusals)};

}  // namespace
}  // namespace graphfuse
