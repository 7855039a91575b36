#include <numeric>

#include "check.h"
#include "graph/layout.h"

namespace graphfuse {
namespace {

void check_degrees(const Context& context) {
  const Edges edges(context.rows, 5, 50);
  Values sums(context.rows), counts(context.rows), found(context.rows, NAN);
  for (int64_t edge = 0; edge < edges.size; ++edge) {
    sums[edges.rows[edge]] += edges.weights[edge];
    ++counts[edges.rows[edge]];
  }
  Array weights(compute(context), edges.weights);
  gf_degrees(CTX(context), edges.rows.data(), edges.size, weights.data(), found.data());
  expect(found == sums, "weighted degrees", context);
  gf_degrees(CTX(context), edges.rows.data(), edges.size, nullptr, found.data());
  expect(found == counts, "degrees", context);
  std::vector<int32_t> both = edges.columns;
  both.insert(both.end(), edges.rows.begin(), edges.rows.end());
  for (double& count : counts) count = count ? 1 / count : 1;
  Array inverses(compute(context), context.rows);
  gf_inverse_counts(CTX(context), both.data(), edges.size, inverses.data());
  expect(inverses.matches(counts, 1, 0), "inverse counts", context);
  gf_degrees(CTX(context), nullptr, 0, nullptr, found.data());
  expect(found == Values(context.rows), "degrees without edges", context);
}

// Over several tasks, from pairs of 64-bit ids.
void check_edge_lists(const Context& context) {
  constexpr int64_t kSize = 70'001;
  std::vector<int64_t> pairs(2 * kSize), expected_loops;
  for (int64_t edge = 0; edge < kSize; ++edge) {
    pairs[2 * edge] = draw_below(30);
    pairs[2 * edge + 1] = draw_below(20);
    if (pairs[2 * edge] == pairs[2 * edge + 1]) expected_loops.push_back(edge);
  }
  std::vector<int32_t> edges(2 * kSize, -1);
  const Strided given{pairs.data(), 8, 1, 2}, copy{edges.data(), 4, kSize, 1};
  EdgeCounts counts{};
  gf_copy_edges(&given, kSize, context.threads, edges.data(), &counts);
  expect(counts.sources == 30 && counts.targets == 20, "counts of nodes", context);
  std::vector<int64_t> loops(counts.loops);
  gf_find_loops(edges.data(), kSize, loops.data());
  expect(loops == expected_loops, "loops", context);

  bool is_equal = false;
  gf_are_equal(&given, &copy, 2, kSize, context.threads, &is_equal);
  expect(is_equal, "a copy is equal", context);
  for (const int64_t bad : {int64_t{-1}, int64_t{1} << 31, edges.back() + (int64_t{1} << 32)}) {
    pairs.back() = bad;
    gf_are_equal(&given, &copy, 2, kSize, context.threads, &is_equal);
    expect(!is_equal, "an edit is seen", context);
    std::vector<int32_t> unused(2 * kSize);
    gf_copy_edges(&given, kSize, context.threads, unused.data(), &counts);
    expect(counts.sources == 30 && counts.targets > INT32_MAX, "an id out of range", context);
  }
}

// Only communities that lie scattered are worth another order.
void check_clustering(const Context& context) {
  constexpr int32_t kNodes = 2048, kCommunities = 128, kSize = 16 * kNodes;
  const auto is_reordered = [&](const auto& neighbour_of) {
    std::vector<int32_t> rows(kSize), columns(kSize), nodes(kNodes);
    for (int32_t edge = 0; edge < kSize; ++edge)
      columns[edge] = neighbour_of(rows[edge] = edge % kNodes);
    const auto layout = build_layout({rows.data(), columns.data(), kSize, kNodes, kNodes},
                                     {0, 4, false, false}, context.threads);
    const int32_t* order = layout->by_row->order.data();
    std::iota(nodes.begin(), nodes.end(), 0);
    expect(std::is_permutation(nodes.begin(), nodes.end(), order), "a permutation", context);
    return !std::is_sorted(order, order + kNodes);
  };
  const auto scattered = [](int32_t node) {
    return node % kCommunities + kCommunities * draw_below(16);
  };
  expect(is_reordered(scattered), "scattered communities", context);
  expect(!is_reordered([](int32_t node) { return node / 16 * 16 + draw_below(16); }),
         "communities in order", context);
  expect(!is_reordered([](int32_t) { return draw_below(kNodes); }), "no communities", context);
}

void check_refusals(const Context& context) {
  const int32_t good[] = {0, 1, 2}, large[] = {0, 3, 1}, negative[] = {0, 1, INT32_MIN};
  const auto refuses = [&](const char* what, auto... arguments) {
    Layout* layout = nullptr;
    const Status status = gf_build_layout(arguments..., 1, context.threads, &layout);
    expect(status == kInvalidArgument && !layout, what, context);
  };
  for (const int64_t block_rows : {0, 2}) {
    refuses("column beyond S", good, large, 3, 4, 3, block_rows, 0, 0);
    refuses("row beyond T", large, good, 3, 3, 4, block_rows, 0, 0);
    refuses("negative id", negative, good, 3, 3, 3, block_rows, 2, 1);
    refuses("no nodes", good, good, 3, 0, 0, block_rows, 0, 0);
    refuses("negative size", good, good, -1, 3, 3, block_rows, 0, 0);
    refuses("negative T", good, good, 3, -3, 3, block_rows, 0, 0);
    refuses("S beyond 32 bits", good, good, 3, 3, (1LL << 32) + 3, block_rows, 0, 0);
    refuses("too many edges", good, good, 1LL << 31, 3, 3, block_rows, 0, 0);
    refuses("clustered rectangle", good, good, 3, 3, 4, block_rows, 2, 0);
    refuses("renumbered rectangle", good, good, 3, 4, 3, block_rows, 0, 1);
  }
  refuses("block beyond 16 bits", good, good, 3, 3, 3, (1 << 16) + 1, 0, 0);

  Layout* layout = nullptr;
  gf_build_layout(good, good, 3, 3, 3, 0, 0, 0, 0, 1, &layout);
  float weights[3] = {};
  expect(gf_arrange_weights(CTX(context), layout, weights, weights) == kInvalidArgument,
         "weights without edge ids", context);
  gf_free_layout(layout);
  double degrees[3];
  for (const int64_t mode : {4, 3 << 4}) {
    expect(gf_degrees(3, 0, mode, good, 3, nullptr, degrees) == kInvalidArgument, "mode", context);
  }
}

[[maybe_unused]] const bool kAdded[] = {
    add_check(check_degrees), add_tiny_check(check_degrees), add_single_check(check_edge_lists),
    add_single_check(check_clustering), add_single_check(check_refusals)};

}  // namespace
}  // namespace graphfuse
