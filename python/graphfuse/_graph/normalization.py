"""Self loops and degrees: P = diag(row_scale) (A + diag(loops)) diag(col_scale)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .memo import Memo, memo_for
from .options import Rule
from .structure import Adjacency, Structure, graph_kernels

_UNNORMALIZED = {"missing": "normalization=None", "none": "normalization=None, or normalize=False"}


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
    backend: str, adjacency: Adjacency, rule: Rule, dtype: torch.dtype, *, wait: bool = False
) -> Normalized:
    structure, memo, kept = adjacency.structure, adjacency.memo, None
    if (loops := structure.loops) is not None and rule.loops in ("last", "replace"):
        kept = structure.memo.remember(("kept", rule.loops), lambda: _kept(structure, loops, rule))
    if kept is not None:  # the memo gets the parts: holding an Adjacency would make a cycle
        parts = memo.remember(("masked", rule.loops), lambda: _masked(adjacency, kept))
        adjacency = Adjacency(structure, *parts)

    def build() -> tuple[Tensor, ...]:
        degree = graph_kernels[backend].degrees(adjacency)
        return scales(adjacency, degree, rule, dtype, wait=wait).unbind()

    return Normalized(adjacency, rule.normalization, kept, *memo.remember((rule, dtype), build))


def scales(matrix: Adjacency, degree: Tensor, rule: Rule, dtype: torch.dtype, wait: bool) -> Tensor:
    """[4, N]: the vectors of `Normalized`, from each row's sum before loops are added."""
    structure, out = matrix.structure, degree.new_empty(4, len(degree), dtype=dtype)
    added: Tensor | float = 0.0 if rule.loops == "none" else rule.fill
    if structure.loops is not None and rule.loops in ("missing", "last"):
        has_loop = structure.edges[0, structure.loops].long()
        added = torch.full_like(degree, rule.fill).index_fill_(0, has_loop, 0.0)
    degree = degree + added
    if matrix.weight is not None:
        check_degrees(degree, rule, wait=wait)
    inverse = degree.reciprocal_().nan_to_num_(math.nan, 0.0, 0.0)
    if rule.normalization == "sym":
        root = inverse.sqrt()
        return torch.stack([root, root, inverse * added, inverse], out=out)
    ones = torch.ones_like(inverse)
    row = inverse if rule.normalization == "rw" else ones
    return torch.stack([row, ones, row * added, inverse], out=out)


def check_degrees(degree: Tensor, rule: Rule, *, wait: bool = False) -> None:
    """Refuses a finite negative degree. A GPU is not waited for unasked: there "sym" gives NaN."""
    if rule.normalization is None or not (wait or degree.is_cpu):
        return
    if ((degree < 0) & (degree > -math.inf)).any():
        raise ValueError(
            "edge_weight gives a node a negative degree, which cannot be normalised; for signed "
            f"weights use {_UNNORMALIZED.get(rule.loops, 'a layer with normalize=False')}"
        )


def _kept(structure: Structure, dropped: Tensor, rule: Rule) -> Tensor | None:
    if rule.loops == "last":
        nodes, order = structure.edges[0, dropped].sort(stable=True)
        dropped = dropped[order[:-1][nodes[:-1] == nodes[1:]]]
    if len(dropped) == 0:
        return None
    return torch.ones_like(structure.edges[0], dtype=torch.bool).index_fill_(0, dropped, False)


def _masked(adjacency: Adjacency, kept: Tensor) -> tuple[Tensor, Memo]:
    return kept.float() if adjacency.weight is None else adjacency.weight * kept, memo_for(kept)
