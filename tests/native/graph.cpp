#include "check.h"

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
  gf_degrees(CTX(context), nullptr, 0, nullptr, found.data());
  expect(found == Values(context.rows), "degrees without edges", context);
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

[[maybe_unused]] const bool kAdded[] = {add_check(check_degrees), add_tiny_check(check_degrees),
                                        add_single_check(check_refusals)};

}  // namespace
}  // namespace graphfuse
