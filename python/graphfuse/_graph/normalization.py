"""Self loops and degrees: P = diag(row_scale) (A + diag(loops)) diag(col_scale)."""

from enum import Enum
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .. import _checks
from .kernels import graph_kernels
from .memo import Memo, memo_for
from .structure import Adjacency, Structure

# "missing" is graphfuse's rule. The other three are PyG's, one for each of its formats.
Loops = Literal[
    "none",
    "missing",  # a node without a loop gets one
    "last",  # the same, and of a node's duplicate loops only the last counts
    "replace",  # every node gets a loop, and existing ones do not count
    "add",  # every node gets a loop, on top of existing ones
]
_UNNORMALIZED = {"missing": "normalization=None", "none": "normalization=None, or normalize=False"}


class Rule(NamedTuple):
    normalization: str | None
    loops: Loops
    fill: float = 1.0  # the weight of an added loop

    @staticmethod
    def of(normalization: str | None, self_loops: bool) -> "Rule":
        if normalization not in ("sym", "rw", None):
            raise ValueError(f"normalization must be 'sym', 'rw' or None, got {normalization!r}")
        return Rule(normalization, "missing" if self_loops else "none")


class _Unstated(Enum):  # Dynamo can trace an Enum as a default, but no other object
    """A default that can be told from the same value given by name. A signature shows the value."""

    SYM = "sym"
    LOOPS = True

    def __repr__(self) -> str:
        return repr(self.value)


UNSTATED_SYM: Any = _Unstated.SYM
UNSTATED_LOOPS: Any = _Unstated.LOOPS


def read_options(normalization: Any, self_loops: Any) -> tuple[str | None, bool, str]:
    """A graph's two options, and in words those that were asked for by name and change edges."""
    values, named = [], []
    for name, given in (("normalization", normalization), ("self_loops", self_loops)):
        values.append(given.value if isinstance(given, _Unstated) else given)
        if not isinstance(given, _Unstated) and given:
            named.append(f"{name}={given!r}")
    return values[0], values[1], " and ".join(named)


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
        degree = graph_kernels(backend).degrees(adjacency)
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
    if rule.normalization is not None and matrix.weight is not None:
        _checks.require(
            degree >= 0,
            "edge_weight gives a node a negative degree, which cannot be normalised; for signed "
            f"weights use {_UNNORMALIZED.get(rule.loops, 'a layer with normalize=False')}",
            wait=wait,
        )
    inverse = degree.reciprocal_().nan_to_num_(posinf=0.0, neginf=0.0)
    if rule.normalization == "sym":
        root = inverse.sqrt()
        return torch.stack([root, root, inverse * added, inverse], out=out)
    ones = torch.ones_like(inverse)
    row = inverse if rule.normalization == "rw" else ones
    return torch.stack([row, ones, row * added, inverse], out=out)


def _kept(structure: Structure, dropped: Tensor, rule: Rule) -> Tensor | None:
    if rule.loops == "last":
        nodes, order = structure.edges[0, dropped].sort(stable=True)
        dropped = dropped[order[:-1][nodes[:-1] == nodes[1:]]]
    if len(dropped) == 0:
        return None
    return torch.ones_like(structure.edges[0], dtype=torch.bool).index_fill_(0, dropped, False)


def _masked(adjacency: Adjacency, kept: Tensor) -> tuple[Tensor, Memo]:
    return kept.float() if adjacency.weight is None else adjacency.weight * kept, memo_for(kept)
