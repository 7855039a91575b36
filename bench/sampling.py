"""Mini-batches, as a neighbour sampler gives them."""

import torch


def sampled_block(graph, seeds, fan_outs):
    """As PyG's NeighborLoader gives it: every hop's edges in local ids, and the count of nodes."""
    source, target = graph.edge_index[:, torch.randperm(graph.num_edges)].cpu()
    target, order = target.sort(stable=True)
    source, rank = source[order], torch.arange(len(target)) - torch.searchsorted(target, target)
    nodes = frontier = torch.randperm(graph.num_nodes)[:seeds]
    hops = []
    for fan_out in fan_outs:
        chosen = torch.isin(target, frontier) & (rank < fan_out)
        hops.append(torch.stack([source[chosen], target[chosen]]))
        reached = source[chosen].unique()
        frontier = reached[~torch.isin(reached, nodes)]
        nodes = torch.cat([nodes, frontier])
    local = torch.empty(graph.num_nodes, dtype=torch.int64)
    local[nodes] = torch.arange(len(nodes))
    edges = local[torch.cat(hops, 1)]
    return edges[:, edges[1].argsort(stable=True)], len(nodes), len(nodes) - len(frontier)


def sorted_as_csr(edges, size):
    """PyG's `adj_t`, of this size, for edges that are sorted by target."""
    offsets = torch.searchsorted(edges[1], torch.arange(size[0] + 1, device=edges.device))
    ones = torch.ones(edges.shape[1], device=edges.device)
    return torch.sparse_csr_tensor(offsets, edges[0], ones, size, check_invariants=False)
