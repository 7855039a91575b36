"""Self loops and degrees: P = diag(row_scale) (A + diag(loops)) diag(col_scale)."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .. import _checks
from .._primitives import Adjacency, Backend, Memo, Structure
from .snapshots import loop_edges

# "missing" is graphfuse's rule. The other three are PyG's, one for each of its formats.
Loops = Literal[
    "none",
    "missing",  # a node without a loop gets one
    "last",  # the same, and of a node's duplicate loops only the last counts
    "replace",  # every node gets a loop, and existing ones do not count
    "add",  # every node gets a loop, on top of existing ones
]


class Rule(NamedTuple):
    normalization: str | None
    loops: Loops
    fill: float = 1.0  # the weight of an added loop


class Normalized(NamedTuple):
    """P, with per-node vectors in one dtype. Added loops are never stored as edges."""

    adjacency: Adjacency
    normalization: str | None
    kept: Tensor | None  # bool [E], if the rule drops any edge; `adjacency` gives those weight 0
    row_scale: Tensor
    col_scale: Tensor
    diagonal: Tensor  # what the added loops contribute to P
    inverse_degree: Tensor


def normalize(
    backend: Backend, adjacency: Adjacency, rule: Rule, dtype: torch.dtype, *, wait: bool = False
) -> Normalized:
    structure, memo = adjacency.structure, adjacency.memo
    kept = structure.memo.remember(("kept", rule.loops), lambda: _kept(structure, rule.loops))
    if kept is not None:
        weight = adjacency.weight
        masked = memo.remember(
            ("masked", rule.loops),
            lambda: (kept.float() if weight is None else weight * kept, Memo()),
        )
        adjacency = Adjacency(structure, *masked)

    def build() -> tuple[Tensor, ...]:
        degree = memo.remember(("degree", rule.loops), lambda: backend.degrees(adjacency))
        loops = added_loops(structure, rule, degree)
        degree = degree + loops
        if rule.normalization is not None and adjacency.weight is not None:
            _checks.require(
                degree >= 0,
                "edge_weight gives a node a negative degree, which cannot be normalised; "
                "use normalization=None for signed weights",
                wait=wait,
            )
        return tuple(vector.to(dtype) for vector in scales(degree, loops, rule.normalization))

    return Normalized(adjacency, rule.normalization, kept, *memo.remember((rule, dtype), build))


def added_loops(structure: Structure, rule: Rule, like: Tensor) -> Tensor:
    loops = torch.full_like(like, 0.0 if rule.loops == "none" else rule.fill)
    if rule.loops in ("missing", "last"):
        loops.index_fill_(0, structure.edges[0, loop_edges(structure)].long(), 0.0)
    return loops


def scales(degree: Tensor, loops: Tensor, normalization: str | None) -> tuple[Tensor, ...]:
    """The four vectors of `Normalized`."""
    inverse = degree.reciprocal().masked_fill_(degree == 0, 0.0)
    if normalization == "sym":
        row = col = inverse.sqrt()
    else:
        col = torch.ones_like(degree)
        row = inverse if normalization == "rw" else col
    return row, col, row * loops * col, inverse


def _kept(structure: Structure, loops: Loops) -> Tensor | None:
    if loops not in ("last", "replace"):
        return None
    dropped = loop_edges(structure)
    if loops == "last":
        nodes, order = structure.edges[0, dropped].sort(stable=True)
        dropped = dropped[order[:-1][nodes[:-1] == nodes[1:]]]
    if len(dropped) == 0:
        return None
    return torch.ones_like(structure.edges[0], dtype=torch.bool).index_fill_(0, dropped, False)
