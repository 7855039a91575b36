"""`SpmmKernels` in Triton."""

from torch import Tensor

from graphfuse._core.tensors import compute_dtype
from graphfuse._graph.structure import Adjacency
from graphfuse._ops.spmm.spec import Maxima, count_heads

from ..core.edge_dots import edge_dots
from .traversal import Reduction, traverse


def add_up(adjacency: Adjacency, transposed: bool, x: Tensor, scale: Tensor | None) -> Tensor:
    reduction = (
        Reduction("sum", col_scale=scale) if transposed else Reduction("sum", row_scale=scale)
    )
    return traverse(adjacency, transposed, x, reduction)


def maximum(
    adjacency: Adjacency, x: Tensor, sign: float, keep: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    shape, dtype = (adjacency.structure.size[1], x.shape[1]), compute_dtype(x.dtype)
    peaks, ties = (x.new_empty(shape, dtype=dtype) if keep else None for _ in range(2))
    reduction = Reduction("max", sign, out_peaks=peaks, out_ties=ties)
    return traverse(adjacency, False, x, reduction), peaks, ties


def maximum_gradient(adjacency: Adjacency, x: Tensor, shares: Tensor, maxima: Maxima) -> Tensor:
    reduction = Reduction("max gradient", maxima.sign, peaks=maxima.peaks, tie_shares=shares)
    return traverse(adjacency, True, x, reduction)


def weight_gradient(
    adjacency: Adjacency, x: Tensor, shares: Tensor, maxima: Maxima | None
) -> Tensor:
    heads, peaks, factors = count_heads(adjacency), None, None
    width = x.shape[1] // heads
    if maxima is not None and adjacency.weight is not None:
        peaks, factors = (
            maxima.peaks.view(-1, width),
            adjacency.weight.to(shares.dtype) * maxima.sign,
        )
    at_ends = shares.view(-1, width), x.view(-1, width)
    return edge_dots(adjacency.structure.edges, *at_ends, heads, peaks, factors).view(-1, heads)
