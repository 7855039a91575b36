"""The simplified convolutions: a fixed polynomial of P, then one linear map."""

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric import nn as pyg
from torch_geometric.typing import Adj, OptTensor

from .._ops.propagate.spec import Schedule
from . import _results
from ._linear import add_bias, commutes
from ._normalized import NormalizedLayer, propagation


class _PolynomialThenLinear(NormalizedLayer):
    """lin(sum_k c[k] P^k x), for the coefficients c of a subclass."""

    def _coefficients(self) -> list[float]:
        raise NotImplementedError

    def _by_messages(self, x: Tensor, adjacency: Adj, weight: Tensor | None) -> Tensor:
        raise NotImplementedError

    def reset_parameters(self) -> None:
        super().reset_parameters()
        _results.forget(self)

    def forward(self, x: Tensor, edge_index: Adj, edge_weight: OptTensor = None) -> Tensor:
        if torch.jit.is_scripting():
            return self._pyg_forward(x, edge_index, edge_weight)
        return self._forward(x, edge_index, edge_weight)

    def _forward(self, x: Tensor, edge_index: Adj, edge_weight: OptTensor) -> Tensor:
        if not self._fuses(x, edge_index, edge_weight):
            adjacency, weight = self._normalized(x, edge_index, edge_weight)
            return self.lin(self._by_messages(x, adjacency, weight))

        coefficients = self._coefficients()
        schedule = Schedule.polynomial(coefficients)
        keeps = self.cached and _results.may_keep(x)
        edges, is_few = self._edges(x, edge_index, edge_weight, None if keeps else self.K)
        run = propagation(edges, is_few, dtype := self._weight_dtype(x, edge_index, edge_weight))
        if keeps and not (edges.weight is not None and edges.weight.requires_grad):
            settings = (*coefficients, dtype)
            return self.lin(_results.reuse(self, x, edges, settings, lambda: run(x, schedule)))
        # Projecting first adds a propagation to backward, so it must at least halve the width.
        if 2 * self.out_channels <= x.shape[-1] and commutes(self.lin, x, dtype):
            return add_bias(run(functional.linear(x, self.lin.weight), schedule), self.lin.bias)
        return self.lin(run(x, schedule))


class SGConv(_PolynomialThenLinear, pyg.SGConv):
    """PyG's `SGConv`. `cached=True` reuses P^K x only while x and the graph are unchanged."""

    __module__ = "graphfuse.pyg"

    def _coefficients(self) -> list[float]:
        return [0.0] * self.K + [1.0]

    def _by_messages(self, x: Tensor, adjacency: Adj, weight: Tensor | None) -> Tensor:
        for _ in range(self.K):
            x = self.propagate(adjacency, x=x, edge_weight=weight)
        return x


class SSGConv(_PolynomialThenLinear, pyg.SSGConv):
    """PyG's `SSGConv`. `cached=True` reuses the sum only while x and the graph are unchanged."""

    __module__ = "graphfuse.pyg"

    def _coefficients(self) -> list[float]:
        return [self.alpha] + [(1 - self.alpha) / self.K for _ in range(self.K)]

    def _by_messages(self, x: Tensor, adjacency: Adj, weight: Tensor | None) -> Tensor:
        h = x * self.alpha
        for coefficient in self._coefficients()[1:]:
            x = self.propagate(adjacency, x=x, edge_weight=weight)
            h = h + coefficient * x
        return h
