"""`EdgeSoftmaxKernels` on the CPU: call csrc/edge_softmax/."""

from torch import Tensor

from ..._core.cpp import kernel
from ..._core.tensors import empty, widened
from ..._graph.cpp import layout_of
from ..._graph.structure import Adjacency

_softmax = kernel("edge_softmax")


def softmax(adjacency: Adjacency, score: Tensor, grad: Tensor | None) -> Tensor:
    structure, wide = adjacency.structure, widened(score)
    layout, out = layout_of(structure, False, (0, 0, False), True), empty(wide)
    grad = None if grad is None else widened(grad)
    _softmax((structure.size[1], score.shape[1]), wide.dtype, layout, wide, grad, out)
    return out.to(score.dtype)
