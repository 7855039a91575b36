"""What a back end does to build a graph."""

import functools
from typing import Any, Protocol

from torch import Tensor

from .structure import Adjacency, Structure


class GraphKernels(Protocol):
    def prepare(self, structure: Structure) -> None:
        """Do now whatever would otherwise make a later call wait for the device."""

    def degrees(self, adjacency: Adjacency) -> Tensor:
        """[T] in total_dtype: the row sums of A."""


@functools.cache
def graph_kernels(backend: str) -> GraphKernels:
    if backend == "cpp":
        from . import cpp

        return cpp
    if backend == "triton":
        from graphfuse_triton import graph

        return graph
    from . import plain

    return plain


def cpp_kernels() -> Any:
    """`cpp.py`, which has more than the protocol asks for."""
    return graph_kernels("cpp")
