// Label propagation with a cap on cluster size, on ever coarser graphs. Each level merges the
// clusters of the last, and the order is a walk of that tree, so it suits every level of cache.
#include "graph/clustering.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "graph/counting_sort.h"

namespace graphfuse {
namespace {

constexpr int kRounds = 3;
constexpr int kGrowth = 4;           // of the cap, from one level to the next
constexpr uint32_t kSampled = 32;    // a hub's further neighbours say little more about its place
constexpr int kCachedClusters = 16;  // so many of the smallest clusters stay in the cache together

// A graph whose nodes stand for `size` original nodes each, and whose links for `weight` edges.
struct Level {
  struct Link {
    int32_t node, weight;
  };
  std::vector<uint32_t> offsets{0};
  std::vector<Link> links;
  std::vector<int32_t> size;

  int32_t num_nodes() const { return static_cast<int32_t>(size.size()); }
  int64_t total_weight() const {
    return std::accumulate(links.begin(), links.end(), int64_t{0},
                           [](int64_t sum, Link link) { return sum + link.weight; });
  }
};

// Adds up link weights by label.
class Tally {
 public:
  explicit Tally(int32_t labels) : weights_(labels), seen_(labels + 1) {}

  void add(const Level& level, int32_t node, const std::vector<int32_t>& labels) {
    if (++calls_ % 1024 == 0) stop_if_asked();
    for (uint32_t slot = level.offsets[node]; slot < level.offsets[node + 1]; ++slot) {
      const int32_t label = labels[level.links[slot].node];
      seen_[count_] = label;
      count_ += weights_[label] == 0;
      weights_[label] += level.links[slot].weight;
    }
  }

  // Calls visit(label, weight) for each label that was added, and starts afresh.
  template <class Visit>
  void drain(const Visit& visit) {
    for (int32_t i = 0; i < count_; ++i) {
      visit(seen_[i], weights_[seen_[i]]);
      weights_[seen_[i]] = 0;
    }
    count_ = 0;
  }

 private:
  std::vector<int32_t> weights_, seen_;
  int32_t count_ = 0;
  uint32_t calls_ = 0;
};

Level sample(const Csr& graph) {
  Level level;
  level.size.assign(graph.num_nodes(), 1);
  level.links.reserve(
      std::min<int64_t>(graph.offsets.back(), int64_t{kSampled} * graph.num_nodes()));
  for (int32_t node = 0; node < graph.num_nodes(); ++node) {
    if (node % 1024 == 0) stop_if_asked();
    const uint32_t stride = ceil_div(graph.degree(node), kSampled);
    for (uint32_t slot = graph.offsets[node]; slot < graph.offsets[node + 1]; slot += stride) {
      level.links.push_back({static_cast<int32_t>(graph.columns[slot]), 1});
    }
    level.offsets.push_back(level.links.size());
  }
  return level;
}

// The links whose ends are at least `distance` apart in the order of the nodes.
int64_t count_far_links(const Level& level, int64_t distance) {
  int64_t count = 0;
  for (int32_t node = 0; node < level.num_nodes(); ++node) {
    for (uint32_t slot = level.offsets[node]; slot < level.offsets[node + 1]; ++slot) {
      count += std::abs(level.links[slot].node - node) >= distance;
    }
  }
  return count;
}

// Moves each node to the cluster that it has most links to, among those that have room.
std::vector<int32_t> propagate_labels(const Level& level, int64_t cap) {
  std::vector<int32_t> labels(level.num_nodes()), filled = level.size;
  std::iota(labels.begin(), labels.end(), 0);
  Tally tally(level.num_nodes());
  for (int round = 0; round < kRounds; ++round) {
    for (int32_t node = 0; node < level.num_nodes(); ++node) {
      int32_t best = labels[node], best_weight = 0;
      filled[best] -= level.size[node];
      tally.add(level, node, labels);
      tally.drain([&](int32_t label, int32_t weight) {
        if (weight > best_weight && filled[label] + level.size[node] <= cap) {
          best = label;
          best_weight = weight;
        }
      });
      labels[node] = best;
      filled[best] += level.size[node];
    }
  }
  return labels;
}

// Renames the labels 0, 1, ... in order of first appearance, and returns their number.
int32_t compact(std::vector<int32_t>& labels) {
  std::vector<int32_t> names(labels.size(), -1);
  int32_t count = 0;
  for (int32_t& label : labels) {
    if (names[label] < 0) names[label] = count++;
    label = names[label];
  }
  return count;
}

// The graph of the clusters.
Level contract(const Level& fine, const std::vector<int32_t>& labels, int32_t clusters) {
  std::vector<int32_t> members(fine.num_nodes());
  const auto starts = counting_sort(
      fine.num_nodes(), clusters, 1, [&](int64_t node) { return labels[node]; },
      [&](int64_t node, uint32_t slot) { members[slot] = node; });
  Level coarse;
  coarse.size.resize(clusters);
  Tally tally(clusters);
  for (int32_t cluster = 0; cluster < clusters; ++cluster) {
    for (uint32_t slot = starts[cluster]; slot < starts[cluster + 1]; ++slot) {
      coarse.size[cluster] += fine.size[members[slot]];
      tally.add(fine, members[slot], labels);
    }
    tally.drain([&](int32_t other, int32_t weight) {
      if (other != cluster) coarse.links.push_back({other, weight});
    });
    coarse.offsets.push_back(coarse.links.size());
  }
  return coarse;
}

}  // namespace

void order_by_cluster(const Csr& graph, int32_t cluster_rows, int32_t* order) {
  const int32_t num_nodes = graph.num_nodes();
  std::vector<int32_t> cluster_of(num_nodes), sorted(num_nodes);
  std::iota(cluster_of.begin(), cluster_of.end(), 0);
  std::iota(order, order + num_nodes, 0);
  Level level = sample(graph);
  // An order must bring a quarter of the links into the cache, beyond one for each node: it costs
  // that much to visit the nodes out of turn.
  const int64_t cached_rows = int64_t{kCachedClusters} * cluster_rows;
  const int64_t far_links_allowed =
      count_far_links(level, cached_rows) - level.total_weight() / 4 - num_nodes;
  if (far_links_allowed < 0) return;
  for (int64_t cap = cluster_rows; cap < num_nodes; cap *= kGrowth) {
    std::vector<int32_t> labels = propagate_labels(level, cap);
    const int32_t clusters = compact(labels);
    for (int32_t& cluster : cluster_of) cluster = labels[cluster];
    counting_sort(
        num_nodes, clusters, 1, [&](int64_t row) { return cluster_of[order[row]]; },
        [&](int64_t row, uint32_t slot) { sorted[slot] = order[row]; });
    std::copy(sorted.begin(), sorted.end(), order);
    level = contract(level, labels, clusters);
    if (cap == cached_rows && level.total_weight() > far_links_allowed) {
      return std::iota(order, order + num_nodes, 0);
    }
  }
}

}  // namespace graphfuse
