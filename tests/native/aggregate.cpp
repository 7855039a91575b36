// The interpreter against plain loops, on a program that has every kind of load and of sink.
#include "aggregate/api.h"

#include "check.h"

namespace graphfuse {
namespace {

void check_program(const Context& context) {
  if (context.dtype > DType::kFloat64) return;
  constexpr int64_t kSources = 30, kEdges = 1500, kFeatures = 3;
  const int64_t width = context.width;
  const Edges edges(context.rows, kSources, kEdges);
  const Values x = draw(kSources * width), own = draw(context.rows * width);
  const Values features = draw(kEdges * kFeatures), table = draw(kFeatures * width);
  Values kinds(kEdges);
  for (double& kind : kinds) kind = draw_below(kFeatures);

  // In the order of the sinks below.
  const int64_t per_node = context.rows * width, per_table = kFeatures * width;
  Values sums(per_node), peaks(per_node, -INFINITY), ties(per_node), stored(kEdges * width);
  Values dots(kEdges * kFeatures), total(width), outer(per_table), scattered(per_table);
  for (int64_t edge = 0; edge < kEdges; ++edge) {
    const int64_t row = edges.rows[edge] * width, kind = kinds[edge] * width;
    double head_sum = 0;
    for (int64_t i = 0; i < width; ++i) head_sum += own[row + i];
    for (int64_t i = 0; i < width; ++i) {
      double value = x[edges.columns[edge] * width + i];
      for (int f = 0; f < kFeatures; ++f)
        value += features[edge * kFeatures + f] * table[f * width + i];
      value = plain_factor(edge * width + i) != 0 ? value + head_sum : table[kind + i];
      sums[row + i] += value;
      ties[row + i] = value > peaks[row + i] ? 1 : ties[row + i] + (value == peaks[row + i]);
      peaks[row + i] = std::max(peaks[row + i], value);
      stored[edge * width + i] = value;
      total[i] += value;
      scattered[kind + i] += value;
      for (int f = 0; f < kFeatures; ++f) {
        dots[edge * kFeatures + f] += value * table[f * width + i];
        outer[f * width + i] += value * features[edge * kFeatures + f];
      }
    }
  }

  const std::vector<Values> expected = {sums, peaks, ties, stored, dots, total, outer, scattered};
  std::vector<Array> arrays;
  for (const Values& input : {x, own, features, table, kinds})
    arrays.emplace_back(context.dtype, input);
  for (const Values& output : expected) arrays.emplace_back(context.dtype, output.size());
  std::vector<void*> tensors;
  for (Array& array : arrays) tensors.push_back(array.data());
  int64_t seed = kSeed;
  tensors.push_back(&seed);

  using O = Operation;
  const Instruction program[] = {
      {O::kSource, width, 1, {}, {0}, 0, 0, 0, 0},
      {O::kProject, width, kFeatures, {0}, {2, 3}, 0, 1, 0, 0},
      {O::kTarget, width, 1, {}, {1}, 0, 2, 0, 0},
      {O::kSum, 1, 1, {2}, {}, 0, 3, 0, 0},
      {O::kRepeat, width, 1, {3}, {}, 0, 4, 0, 0},
      {O::kAdd, width, 1, {1, 4}, {}, 0, 1, 0, 0},
      {O::kEdge, 1, 1, {}, {4}, 0, 5, 0, 0},
      {O::kLookUp, width, kFeatures, {6}, {3}, 0, 6, 0, 0},
      {O::kMask, width, 1, {}, {13}, 0, 7, 0, kP},
      {O::kWhere, width, 1, {8, 5, 7}, {}, 0, 8, 0, 0},
      {O::kAddUp, width, 1, {9}, {}, 5, 0, 0, 0},
      {O::kMaximum, width, 1, {9}, {}, 6, 0, 0, 0},
      {O::kStore, width, 1, {9}, {}, 8, 0, 0, 0},
      {O::kDots, width, kFeatures, {9}, {3}, 9, 0, 0, 0},
      {O::kTotal, width, 1, {9}, {}, 10, 0, 0, 0},
      {O::kOuter, width, kFeatures, {9}, {2}, 11, 0, 0, 0},
      {O::kScatter, width, kFeatures, {9, 6}, {}, 12, 0, 0, 0},
  };
  Layout* layout = nullptr;
  gf_build_layout(edges.rows.data(), edges.columns.data(), kEdges, context.rows, kSources, 0, 0, 0,
                  1, 2, &layout);
  gf_aggregate(CTX(context), layout, 0, program, std::size(program), tensors.data());
  gf_free_layout(layout);
  expect(arrays[6].values() == peaks, "aggregate's peaks", context);
  for (const int output : {0, 2, 3, 4, 5, 6, 7}) {
    expect(arrays[5 + output].matches(expected[output], expected[output].size()),
           "aggregate's sinks", context);
  }
}

const bool kAdded = add_check(check_program);

}  // namespace
}  // namespace graphfuse
