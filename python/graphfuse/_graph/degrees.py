"""How many edges each node has, at either end."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core import compat
from .structure import Structure


class Degrees(NamedTuple):
    counts: Tensor  # int64, for each node
    least: int
    largest: int
    largest_node: int


def degrees_of(structure: Structure) -> dict[str, Degrees]:
    """For "source" and for "target". The first call waits for the device."""

    @compat.fills_a_cache
    @torch.inference_mode(False)  # autograd may have to save the counts later
    def count(ids: Tensor, size: int) -> Degrees:
        counts = ids.bincount(minlength=max(size, 1))
        return Degrees(counts[:size], *compat.read_all([*counts.aminmax(), counts.argmax()]))

    both = structure.memo.remember(
        "degrees", lambda: list(map(count, structure.edges, structure.size))
    )
    return dict(zip(("source", "target"), both, strict=True))
