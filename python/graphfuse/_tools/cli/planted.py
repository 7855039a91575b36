"""A random graph with communities, for the demo and the benchmarks."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def planted_edges(
    rng: np.random.Generator,
    block: NDArray[np.integer],
    weight: NDArray[np.floating],
    pairs: int,
    affinity: float,
) -> Tensor:
    """Draw both ends by weight, the second from the first one's block with chance `affinity`."""
    num_nodes, members = len(block), np.argsort(block, kind="stable")
    # A node holds lottery tickets in proportion to its weight, each block's side by side.
    shares = np.maximum(1, np.rint(weight * 32 / weight.mean())).astype(np.int64)
    tickets = np.repeat(members.astype(np.int32), shares[members])
    sizes = np.bincount(block, shares).astype(np.int64)
    starts = sizes.cumsum() - sizes

    first = tickets[rng.integers(len(tickets), size=pairs)].astype(np.int64)
    inside, own = rng.random(pairs) < affinity, block[first]
    draw = (rng.random(pairs) * np.where(inside, sizes[own], len(tickets))).astype(np.int64)
    second = tickets[draw + np.where(inside, starts[own], 0)].astype(np.int64)
    del inside, own, draw

    distinct = first != second
    first, second = first[distinct], second[distinct]
    keys = np.concatenate([first * num_nodes + second, second * num_nodes + first])
    del first, second
    keys.sort()
    keys = keys[np.diff(keys, prepend=-1) != 0]
    edges = np.empty((2, len(keys)), np.int64)
    np.divmod(keys, num_nodes, out=(edges[0], edges[1]))
    return torch.from_numpy(edges)
