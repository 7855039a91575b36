"""What a back end does for edge_softmax."""

import functools
from typing import Protocol

from torch import Tensor

from ..._graph.structure import Adjacency


class EdgeSoftmaxKernels(Protocol):
    def softmax(self, adjacency: Adjacency, score: Tensor, grad: Tensor | None) -> Tensor:
        """The weights p, or given `grad`, p (grad - the sum of p grad over the target's edges).

        All are contiguous [E, H] in one dtype, in the order of the edges. A score of -inf has
        p = 0, even if all of a target's are.
        """


@functools.cache
def edge_softmax_kernels(backend: str) -> EdgeSoftmaxKernels:
    if backend == "cpp":
        from . import cpp

        return cpp
    if backend == "triton":
        from graphfuse_triton import edge_softmax

        return edge_softmax
    from . import plain

    return plain
