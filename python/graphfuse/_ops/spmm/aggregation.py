"""One reduction over one graph, and its gradients, written once for every back end."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._graph.kernels import cpp_kernels, graph_kernels
from ..._graph.structure import Adjacency, Structure
from ..._memory import empty
from ..._precision import compute_dtype
from ..library import Binding, Outputs
from .kernels import Maxima, spmm_kernels

SIGNS = {"max": 1.0, "min": -1.0}


class Aggregation(Binding):
    def __init__(self, backend: str, adjacency: Adjacency, reduce: str, dtype: torch.dtype) -> None:
        self.kernels, self.adjacency = spmm_kernels(backend), adjacency
        self.sign, self.scale = SIGNS.get(reduce), None
        if reduce == "mean":
            self.scale = inverse_counts(backend, compute_dtype(dtype), adjacency.structure)

    def forward(self, x: Tensor, keep: bool) -> tuple[Tensor, Any, Any]:
        """The result, and with `keep` a maximum's peaks and ties."""
        if self.sign is None:
            return self.add_up(x, False), None, None
        return self.kernels.maximum(self.adjacency, x, self.sign, keep)

    def add_up(self, x: Tensor, transposed: bool) -> Tensor:
        """A sum or a mean, or else its gradient in x."""
        return self.kernels.add_up(self.adjacency, transposed, x, self.scale)

    def gradients(
        self, grad: Tensor, x: Tensor, kept: Sequence[Any], for_x: bool, for_weight: bool
    ) -> Outputs:
        """In x and in the weights, as [E, H]. `kept` is the end of `forward`'s result."""
        dtype, maxima, d_x = compute_dtype(grad.dtype), None, None
        if self.sign is None:
            d_x = self.add_up(grad, True) if for_x else None
            shares = grad.to(dtype) if self.scale is None else grad * self.scale[:, None]
        else:
            peaks, ties = kept
            if peaks is None or peaks.numel() == 0:  # a program that was traced without gradients
                peaks, ties = self.forward(x, True)[1:]
            shares = torch.div(grad, ties, out=empty(grad, dtype=dtype))
            maxima = Maxima(self.sign, peaks.contiguous())
            if for_x:
                d_x = self.kernels.maximum_gradient(self.adjacency, x, shares, maxima)
        if not for_weight:
            return d_x, None
        return d_x, self.kernels.weight_gradient(self.adjacency, x, shares, maxima)


def inverse_counts(
    backend: str, dtype: torch.dtype, first: Structure, *others: Structure
) -> Tensor:
    """[T]: one over each target's count of edges in all the structures, or 1 if it has none."""

    def build() -> Tensor:
        if backend == "cpp" and not others:  # a small block would notice the torch ops below
            return cpp_kernels().inverse_counts(first, dtype)
        degrees = graph_kernels(backend).degrees
        counts = degrees(Adjacency.of(first))
        for other in others:
            counts += degrees(Adjacency.of(other))
        return counts.to(dtype).clamp_min_(1).reciprocal_()

    return first.memo.remember(("inverse counts", dtype, len(others)), build)
