// Runs the C interface without Python, so that it can be checked under sanitizers and emulators.
// Every array has its exact size, so a stray access lands outside it.
#include <cstdio>
#include <random>
#include <vector>

#include "api.cpp"

namespace {

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif
using Values = std::vector<double>;

std::mt19937 generator(0);
int passed = 0, failed = 0;

void expect(bool holds, const char* what, const Context& context) {
  ++(holds ? passed : failed);
  if (holds) return;
  std::printf("FAILED %s: %ld x %ld, dtype %d, isa %d\n", what, long{context.rows},
              long{context.width}, static_cast<int>(context.dtype), static_cast<int>(context.isa));
}

// Multiples of 1/8, which every storage type holds exactly.
Values draw(int64_t count, int low = -16, int high = 16) {
  Values values(count);
  for (double& value : values) value = std::uniform_int_distribution(low, high)(generator) / 8.0;
  return values;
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

  bool matches(const Values& expected) const {
    const double tolerance = width() == 8 ? 1e-11 : width() == 4 ? 1e-5 : 1e-2;
    double largest = 0;
    for (double value : expected) largest = std::max(largest, std::abs(value));
    for (size_t i = 0; i < expected.size(); ++i) {
      if (!(std::abs(at(i) - expected[i]) <= tolerance * largest)) return false;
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

DType compute(const Context& context) {
  return context.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

// A random matrix with a hub, and the plain way to apply it.
struct Matrix {
  Matrix(int32_t nodes, int64_t count, bool weighted)
      : nodes(nodes), weights(weighted ? draw(count, 1, 8) : Values(count, 1)) {
    for (int64_t edge = 0; edge < count; ++edge) {
      rows.push_back(edge % 2 ? generator() % nodes : 0);
      columns.push_back(generator() % nodes);
    }
  }

  EdgeList edges() const { return {rows.data(), columns.data(), int64_t(rows.size()), nodes}; }

  // M z + h_gain * h
  Values apply(const Values& z, const Values& h, double h_gain, int64_t width) const {
    Values out(z.size()), sums = column_sums(z, width);
    for (size_t i = 0; i < z.size(); ++i) {
      out[i] =
          kGain * diagonal[i / width] * z[i] + left[i / width] * sums[i % width] + h_gain * h[i];
    }
    for (size_t edge = 0; edge < rows.size(); ++edge) {
      const double entry = kGain * row_scale[rows[edge]] * weights[edge] * col_scale[columns[edge]];
      for (int64_t d = 0; d < width; ++d)
        out[rows[edge] * width + d] += entry * z[columns[edge] * width + d];
    }
    return out;
  }

  Values column_sums(const Values& z, int64_t width) const {
    Values sums(width);
    for (size_t i = 0; i < z.size(); ++i) sums[i % width] += right[i / width] * z[i];
    return sums;
  }

  static constexpr double kGain = 1.0 / 64;
  int32_t nodes;
  std::vector<int32_t> rows, columns;
  Values weights, row_scale = draw(nodes, 1, 8), col_scale = draw(nodes, 1, 8);
  Values diagonal = draw(nodes), left = draw(nodes, -1, 1), right = draw(nodes, -1, 1);
};

void check_propagation(const Context& context, int64_t num_edges, LayoutOptions options) {
  const int64_t width = context.width, size = context.rows * width;
  const DType wide = compute(context);
  const Matrix matrix(context.rows, num_edges, options.edge_ids);
  const EdgeList edges = matrix.edges();
  Layout* layout = nullptr;
  expect(gf_build_layout(&edges, &options, context.threads, &layout) == kOk, "layout", context);

  Array weights(wide, matrix.weights), arranged(wide, options.edge_ids ? layout->slots : 0);
  if (options.edge_ids) gf_arrange_weights(&context, layout, weights.data(), arranged.data());
  Array row_scale(wide, matrix.row_scale), col_scale(wide, matrix.col_scale);
  Array diagonal(wide, matrix.diagonal), left(wide, matrix.left), right(wide, matrix.right);
  const Operator op{layout,
                    arranged.data(),
                    row_scale.data(),
                    col_scale.data(),
                    diagonal.data(),
                    left.data(),
                    right.data(),
                    Matrix::kGain,
                    128,
                    options.cluster_rows > 0};
  const Values x = draw(size);
  Array input(context.dtype, x), out(context.dtype, size);
  Values expected = matrix.apply(x, x, 0.5, width);
  if (options.renumber) {
    const double coefficients[] = {0.25, 0.5, 1};
    gf_iterate(&context, &op, input.data(), coefficients, 2, out.data());
    expected = matrix.apply(expected, x, 0.25, width);
  } else {
    const Groups whole{nullptr, 1};
    Array sums(wide, width), stats(wide, 3 * context.rows), centered(wide, width);
    gf_column_sums(&context, input.data(), right.data(), &whole, nullptr, sums.data());
    const Step step{input.data(), out.data(),   nullptr, sums.data(), nullptr, input.data(),
                    0.5,          stats.data(), nullptr, nullptr,     1e-5,    centered.data(),
                    0.6};
    gf_step(&context, &op, &step);
  }
  expect(out.matches(expected), options.renumber ? "iterate" : "step", context);
  gf_free_layout(layout);
}

void check_edge_values(const Context& context) {
  const Matrix matrix(context.rows, 50, true);
  const EdgeList edges = matrix.edges();
  const Values x = draw(context.rows * context.width);
  Values dots(edges.size), expected_degrees(context.rows), found_degrees(context.rows);
  for (int64_t edge = 0; edge < edges.size; ++edge) {
    expected_degrees[edges.rows[edge]] += matrix.weights[edge];
    for (int64_t d = 0; d < context.width; ++d) {
      dots[edge] +=
          x[edges.rows[edge] * context.width + d] * x[edges.columns[edge] * context.width + d];
    }
  }
  Array input(context.dtype, x), out(compute(context), edges.size),
      weights(compute(context), matrix.weights);
  gf_edge_dots(&context, &edges, input.data(), input.data(), out.data());
  expect(out.matches(dots), "edge_dots", context);
  gf_degrees(&context, &edges, weights.data(), found_degrees.data());
  expect(found_degrees == expected_degrees, "degrees", context);
  Array scales(compute(context), context.rows);
  gf_dropout_scales(&context, -1, 3, 0.0, scales.data());
  expect(scales.matches(Values(context.rows, 1)), "dropout_scales", context);
}

// With e = gamma = 0 and no shift, ResNorm and its gradient are the identity.
void check_norm(const Context& context, bool grouped) {
  const int64_t rows = context.rows, width = context.width;
  const Values x = draw(rows * width), grad = draw(rows * width);
  Values expected(2 * rows);
  for (int64_t i = 0; i < rows * width; ++i) expected[i / width] += x[i];
  for (int64_t row = 0; row < rows; ++row) {
    expected[row] /= width;
    for (int64_t d = 0; d < width; ++d)
      expected[rows + row] += std::pow(x[row * width + d] - expected[row], 2);
    expected[rows + row] = std::sqrt(expected[rows + row] / width + 1e-5);
  }
  std::vector<int64_t> ids(rows);
  for (int64_t& id : ids) id = generator() % 3;
  const Groups groups{grouped ? ids.data() : nullptr, grouped ? 4 : 1};
  const DType wide = compute(context);
  Array input(context.dtype, x), incoming(context.dtype, grad), out(context.dtype, rows * width);
  Array moments(wide, 2 * rows), dots(wide, 3 * rows), map(wide, 3 * rows), back(wide, 3 * rows);
  Array ones(wide, Values(rows, 1)), total(wide, Values(rows * width)),
      sums(wide, groups.size * width);
  std::vector<Summary> summary(groups.size);
  std::vector<SharedGrad> shared(groups.size);
  const Norm norm{moments.data(), summary.data(), groups, 0, 0, false};

  gf_moments(&context, input.data(), 1e-5, moments.data());
  expect(moments.matches(expected), "moments", context);
  gf_summarize(&context, moments.data(), &groups, summary.data());
  gf_forward_affine(&context, &norm, map.data());
  const Affine forward{input.data(), map.data(), nullptr, nullptr, nullptr, out.data()};
  gf_affine(&context, &forward);
  expect(out.matches(x), "resnorm", context);
  gf_row_dots(&context, incoming.data(), input.data(), moments.data(), dots.data());
  gf_summarize_grad(&context, &norm, map.data(), dots.data(), shared.data());
  gf_backward_affine(&context, &norm, map.data(), dots.data(), shared.data(), back.data());
  const Affine backward{input.data(), back.data(),  incoming.data(),
                        ones.data(),  total.data(), out.data()};
  gf_affine(&context, &backward);
  expect(out.matches(grad) && total.matches(grad), "resnorm backward", context);

  Values expected_sums(groups.size * width);
  for (int64_t i = 0; i < rows * width; ++i)
    expected_sums[group_of(groups, i / width) * width + i % width] += x[i];
  gf_column_sums(&context, input.data(), ones.data(), &groups, map.data(), sums.data());
  expect(sums.matches(expected_sums), "column_sums", context);
}

void check_malformed_graphs() {
  const int32_t good[] = {0, 1, 2}, too_large[] = {0, 3, 1}, negative[] = {0, 1, INT32_MIN};
  const EdgeList graphs[] = {{good, too_large, 3, 3}, {negative, good, 3, 3},
                             {good, good, 3, 0},      {good, good, -1, 3},
                             {good, good, 3, -3},     {good, good, 1LL << 31, 3}};
  for (const EdgeList& edges : graphs) {
    for (const LayoutOptions options : {LayoutOptions{0, 2, 1, 1}, LayoutOptions{2, 0, 0, 1}}) {
      Layout* layout = nullptr;
      const Status status = gf_build_layout(&edges, &options, 2, &layout);
      expect(status == kInvalidArgument && !layout, "malformed graph", Context{});
    }
  }
}

}  // namespace

int main() {
  check_malformed_graphs();
  const LayoutOptions layouts[] = {{0, 0, 0, 0}, {0, 0, 1, 1},  {0, 4, 0, 1},
                                   {0, 4, 1, 0}, {16, 0, 0, 0}, {16, 0, 1, 1}};
  for (int isa = 0; isa <= gf_best_isa(); ++isa) {
    for (int dtype = 0; dtype < 4; ++dtype) {
      for (const int64_t width : {1, 3, 7, 16, 23, 47, 137}) {
        for (const int64_t rows : {1, 70}) {
          const Context context{rows, width, DType{dtype}, Isa{isa}, 2};
          check_edge_values(context);
          check_norm(context, false);
          check_norm(context, true);
          for (const LayoutOptions& options : layouts) {
            for (const int64_t edges : {0, 1200}) check_propagation(context, edges, options);
          }
        }
      }
    }
    // Large enough for the panels to be prefetched and streamed.
    check_propagation({70'000, 32, DType::kFloat32, Isa{isa}, 2}, 100'000, {0, 128, 1, 0});
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed != 0;
}
