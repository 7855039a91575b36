"""Generated stand-ins for well-known graphs, for the benchmarks and the tests.

Each is an int64 edge_index: symmetric, sorted, without loops or duplicates. `scale` multiplies the
node count and keeps the mean degree, as far as a small graph can hold it.
"""

import numpy as np
import torch
from torch import Tensor

from graphfuse._tools.cli.planted import planted_edges

_SPECIES = (25449, 18108, 13015, 24679, 19354, 21236, 4125, 6568)  # those of ogbn-proteins


def proteins_like(scale: float = 1.0, seed: int = 0, density: float = 1.0) -> Tensor:
    """132,534 nodes in eight blocks, 79M edges, median degree 380."""
    rng = np.random.default_rng(seed)
    block = np.repeat(np.arange(len(_SPECIES)), [max(1, round(n * scale)) for n in _SPECIES])
    weight = np.minimum(rng.lognormal(0, 1, len(block)), 26)
    return planted_edges(rng, block, weight, round(42.3e6 * scale * density), 0.79)


def arxiv_like(scale: float = 1.0, seed: int = 0) -> Tensor:
    """169,343 nodes in 40 scattered communities, 2.3M edges, hubs of about 10,000."""
    return _long_tailed(seed, round(169_343 * scale), 6.9, 40, 1.15, 1000, scattered=True)


def web_like(scale: float = 1.0, seed: int = 0) -> Tensor:
    """325,557 nodes in runs of consecutive ids, 5.5M edges, hubs of about 18,000."""
    return _long_tailed(seed, round(325_557 * scale), 9.2, 60, 1.5, 2000, scattered=False)


def cora_like(scale: float = 1.0, seed: int = 0) -> Tensor:
    """2,708 nodes in 7 scattered communities, 10,500 edges, hubs of about 150."""
    return _long_tailed(seed, round(2_708 * scale), 1.97, 7, 0.6, 45, scattered=True)


def tolokers_like(scale: float = 1.0, seed: int = 0) -> Tensor:
    """11,758 nodes in 10 scattered communities, 1.0M edges, hubs of about 2,000."""
    return _long_tailed(seed, round(11_758 * scale), 47, 10, 1.3, 30, scattered=True)


def physics_like(scale: float = 1.0, seed: int = 0) -> Tensor:
    """34,493 nodes in 5 scattered communities, 0.5M edges, hubs of about 400."""
    return _long_tailed(seed, round(34_493 * scale), 7.2, 5, 0.8, 27, scattered=True)


def communities(num_nodes: int, degree: int, scale: float = 1.0, seed: int = 0) -> Tensor:
    """A social network: communities of 1,000 consecutive ids, with log-normal degrees."""
    rng, count = np.random.default_rng(seed), round(num_nodes * scale)
    block, weight = np.arange(count) // 1000, rng.lognormal(0, 0.8, count)
    return planted_edges(rng, block, weight, count * degree // 2, 0.7)


def mesh(scale: float = 1.0) -> Tensor:
    """160,000 nodes on a square grid of triangles, 1M edges."""
    side = round(400 * scale**0.5)
    ids = torch.arange(side * side).view(side, side)
    ends = (ids[:, :-1], ids[:, 1:]), (ids[:-1], ids[1:]), (ids[:-1, :-1], ids[1:, 1:])
    return _both_ways(torch.cat([torch.stack(pair).flatten(1) for pair in ends], 1))


def star(scale: float = 1.0) -> Tensor:
    """One hub and 500,000 leaves."""
    leaves = torch.arange(1, round(500_000 * scale) + 1)
    return _both_ways(torch.stack([torch.zeros_like(leaves), leaves]))


def _both_ways(pairs: Tensor) -> Tensor:
    both = torch.cat([pairs, pairs.flip(0)], 1)
    return both[:, (both[0] * (both.max() + 1) + both[1]).argsort()]


def _long_tailed(
    seed: int,
    num_nodes: int,
    pairs_per_node: float,
    communities: int,
    sigma: float,
    hub: float,
    *,
    scattered: bool,
) -> Tensor:
    rng = np.random.default_rng(seed)
    block = np.arange(num_nodes) * communities // num_nodes
    weight = rng.lognormal(0, sigma, num_nodes)
    hubs = rng.choice(num_nodes, min(num_nodes, 20), replace=False)
    weight[hubs] = hub * weight.mean() / np.arange(1, len(hubs) + 1)  # Zipf's law at the top
    block = rng.permutation(block) if scattered else block
    return planted_edges(rng, block, weight, round(num_nodes * pairs_per_node), 0.65)
