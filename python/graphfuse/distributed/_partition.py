"""Which rank owns which nodes, and moving each edge to the owner of its target."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core import checks
from .._core.ranks import Ranks
from ._route import Route

_HASHED_EDGES = 1 << 22  # at a time, which bounds the temporaries
_MULTIPLIER = 0x2545F4914F6CDD1D


def checked_boundaries(boundaries: Sequence[int] | Tensor, num_ranks: int) -> tuple[int, ...]:
    if hasattr(boundaries, "tolist"):
        boundaries = boundaries.tolist()
    if not isinstance(boundaries, Sequence):
        raise TypeError(f"boundaries must be a sequence of integers, got {boundaries!r}")
    checked = tuple(checks.count("each of boundaries", value) for value in boundaries)
    if len(checked) != num_ranks + 1 or checked[0] != 0 or list(checked) != sorted(checked):
        raise ValueError(
            f"boundaries must be {num_ranks + 1} node ids for {num_ranks} ranks, from 0 to "
            f"num_nodes and never falling, got {list(checked)}"
        )
    return checked


def balanced_boundaries(
    ranks: Ranks, targets: Tensor, num_nodes: int, num_edges: int
) -> tuple[int, ...]:
    """The cuts nearest to equal shares of the edges, given this rank's sorted `targets`.

    Found by bisection, since a table of all N degrees would not shrink with the number of ranks.
    """
    if num_edges == 0 or ranks.size == 1:
        return tuple(num_nodes * rank // ranks.size for rank in range(ranks.size + 1))

    def edges_below(cuts: Tensor) -> Tensor:
        return ranks.sum(torch.searchsorted(targets, cuts.to(targets.dtype)))

    shares = torch.arange(1, ranks.size, device=targets.device) * num_edges // ranks.size
    low, high = torch.zeros_like(shares), torch.full_like(shares, num_nodes)
    for _ in range(num_nodes.bit_length()):
        middle = (low + high) // 2
        enough = edges_below(middle) >= shares
        low, high = low.where(enough, middle), middle.where(enough, high)
    cuts = low.where(shares - edges_below(low) < edges_below(high) - shares, high)
    return (0, *cuts.tolist(), num_nodes)


def count_by_owner(ids: Tensor, boundaries: Sequence[int]) -> Tensor:
    """[ranks]: how many of the sorted node `ids` each rank owns."""
    return torch.searchsorted(ids, ids.new_tensor(boundaries)).diff()


def sorted_by_target(index: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor]:
    """int32 edges whose order suits any boundaries, their weights, and where each stood."""
    index = index.int()
    order = index[1].argsort(stable=True)
    return index[:, order], None if weight is None else weight[order], order.int()


def fingerprint(index: Tensor, weight: Tensor | None) -> int:
    """A hash of int32 edges and their weights, which does not depend on their order."""
    total = 0
    for first in range(0, index.shape[1], _HASHED_EDGES):
        sources, targets = index[:, first : first + _HASHED_EDGES].long()
        bits = sources << 32 | targets
        if weight is not None:
            values = weight[first : first + _HASHED_EDGES].float().view(torch.int32)
            bits = bits * _MULTIPLIER + values
        for _ in range(2):
            bits = (bits ^ bits >> 31) * _MULTIPLIER
        total += int(bits.sum())
    return total % 2**64


def check_distinct(counts: Sequence[int], fingerprints: Sequence[int]) -> None:
    """The graph is the sum of the parts, so ranks that all load one file would multiply it."""
    first_with: dict[tuple[int, int], int] = {}
    for rank, part in enumerate(zip(counts, fingerprints, strict=True)):
        if counts[rank] and (first := first_with.setdefault(part, rank)) != rank:
            raise ValueError(
                f"the ranks {first} and {rank} gave the same edges, which would count twice; give "
                "each edge to one rank only, such as edge_index[:, rank::world_size]"
            )


def send_to_owners(
    ranks: Ranks, index: Tensor, order: Tensor, boundaries: Sequence[int]
) -> tuple[Tensor, Route]:
    """From `sorted_by_target`, the edges of all ranks that end at this rank's nodes.

    The route takes anything that has a row for each edge, as those were given, the same way.
    """
    sent, received = ranks.swap_counts(count_by_owner(index[1], boundaries))
    own = index.new_empty(2, sum(received))
    for ids, out in zip(index, own, strict=True):
        ranks.exchange(ids, sent, received, out)
    return own, Route(ranks, order, len(order), sent, received)
