"""The six layers. Each `forward` has a fused form, and PyG's form for per-edge messages."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric import nn as pyg
from torch_geometric.typing import SparseTensor
from torch_geometric.utils import is_torch_sparse_tensor, to_edge_index
from torch_geometric.utils.sparse import set_sparse_value

from .._ops.propagate.schedule import Schedule
from . import _results
from ._base import FusedLayer, is_watched, run

_ONE_HOP = Schedule([0.0, 1.0])


class APPNP(FusedLayer, pyg.APPNP):
    """PyG's `APPNP`. `alpha` is the teleport probability. Each hop draws a fresh dropout mask."""

    __module__ = "graphfuse.pyg"  # pickles name the public path

    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        K, alpha, dropout = self.K, self.alpha, self.dropout if self.training else 0.0
        if self._fuses(x, edge_index, edge_weight):
            if 0 < alpha < 1:  # keeps every step at the scale of x, which float16 needs
                schedule = Schedule.gcn_plus(K, (1 - alpha) / alpha, 0.0, None, dropout)
            else:
                lower = [alpha * (1 - alpha) ** k for k in range(K)]
                schedule = Schedule.polynomial([*lower, (1 - alpha) ** K], dropout)
            return self._fused(x, edge_index, edge_weight, schedule)

        normalized, h = self._normalized(x, edge_index, edge_weight), x
        for _ in range(K):
            adjacency, weight = _drop_edges(*normalized, dropout, x) if dropout else normalized
            x = self.propagate(adjacency, x=x, edge_weight=weight) * (1 - alpha) + alpha * h
        return x


class GCNConv(FusedLayer, pyg.GCNConv):
    """PyG's `GCNConv`. It propagates at the smaller of its two widths."""

    __module__ = "graphfuse.pyg"

    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        if isinstance(x, (tuple, list)):
            return super().forward(x, edge_index, edge_weight)  # raises PyG's own error
        if not self._fuses(x, edge_index, edge_weight):
            adjacency, weight = self._normalized(x, edge_index, edge_weight)
            out = self.propagate(adjacency, x=self.lin(x), edge_weight=weight)
            return out if self.bias is None else out + self.bias

        graph = self._view(x, edge_index, edge_weight)
        dtype = self._weight_dtype(x, edge_index, edge_weight)
        widens = x.shape[-1] < self.out_channels
        if widens and _commutes(self.lin, x, dtype) and self.lin.bias is None:
            return functional.linear(run(x, graph, _ONE_HOP, dtype), self.lin.weight, self.bias)
        return _add_bias(run(self.lin(x), graph, _ONE_HOP, dtype), self.bias)


class GCN2Conv(FusedLayer, pyg.GCN2Conv):
    """PyG's `GCN2Conv`."""

    __module__ = "graphfuse.pyg"

    def forward(
        self, x: Tensor, x_0: Tensor, edge_index: Any, edge_weight: Tensor | None = None
    ) -> Tensor:
        if self._fuses(x, edge_index, edge_weight):
            x = self._fused(x, edge_index, edge_weight, Schedule([0.0, 1.0 - self.alpha]))
        else:
            adjacency, weight = self._normalized(x, edge_index, edge_weight)
            x = self.propagate(adjacency, x=x, edge_weight=weight) * (1 - self.alpha)
        if x_0.shape[0] != x.shape[0]:  # backward would copy even a whole slice
            x_0 = x_0[: x.shape[0]]

        if self.weight2 is not None:
            return self._mix(x, self.weight1) + self._mix(self.alpha * x_0, self.weight2)
        if isinstance(self.alpha, Tensor):
            return self._mix(x + self.alpha * x_0, self.weight1)
        return self._mix(x.add_(x_0, alpha=self.alpha), self.weight1)

    def _mix(self, x: Tensor, weight: Tensor) -> Tensor:
        return torch.addmm(x, x, weight, beta=1.0 - self.beta, alpha=self.beta)


class LGConv(FusedLayer, pyg.LGConv):
    """PyG's `LGConv`."""

    __module__ = "graphfuse.pyg"

    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        if self._fuses(x, edge_index, edge_weight):
            return self._fused(x, edge_index, edge_weight, _ONE_HOP)
        adjacency, weight = self._normalized(x, edge_index, edge_weight)
        return self.propagate(adjacency, x=x, edge_weight=weight)


class _PolynomialThenLinear(FusedLayer):
    """lin(sum_k c[k] P^k x), for the coefficients c of a subclass."""

    def _coefficients(self) -> list[float]:
        raise NotImplementedError

    def _by_messages(self, x: Tensor, adjacency: Any, weight: Tensor | None) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        if not self._fuses(x, edge_index, edge_weight):
            adjacency, weight = self._normalized(x, edge_index, edge_weight)
            return self.lin(self._by_messages(x, adjacency, weight))

        coefficients = self._coefficients()
        schedule = Schedule.polynomial(coefficients)
        graph = self._view(x, edge_index, edge_weight)
        dtype = self._weight_dtype(x, edge_index, edge_weight)
        if self.cached:
            settings = (*coefficients, dtype)
            h = _results.reuse(self, x, graph, settings, lambda: run(x, graph, schedule, dtype))
            return self.lin(h)
        # Projecting first adds a propagation to backward, so it must at least halve the width.
        if 2 * self.out_channels <= x.shape[-1] and _commutes(self.lin, x, dtype):
            out = run(functional.linear(x, self.lin.weight), graph, schedule, dtype)
            return _add_bias(out, self.lin.bias)
        return self.lin(run(x, graph, schedule, dtype))


class SGConv(_PolynomialThenLinear, pyg.SGConv):
    """PyG's `SGConv`. `cached=True` reuses P^K x only while x and the graph are unchanged."""

    __module__ = "graphfuse.pyg"

    def _coefficients(self) -> list[float]:
        return [0.0] * self.K + [1.0]

    def _by_messages(self, x: Tensor, adjacency: Any, weight: Tensor | None) -> Tensor:
        for _ in range(self.K):
            x = self.propagate(adjacency, x=x, edge_weight=weight)
        return x


class SSGConv(_PolynomialThenLinear, pyg.SSGConv):
    """PyG's `SSGConv`. `cached=True` reuses the sum only while x and the graph are unchanged."""

    __module__ = "graphfuse.pyg"

    def _coefficients(self) -> list[float]:
        return [self.alpha] + [(1 - self.alpha) / self.K for _ in range(self.K)]

    def _by_messages(self, x: Tensor, adjacency: Any, weight: Tensor | None) -> Tensor:
        h = x * self.alpha
        for coefficient in self._coefficients()[1:]:
            x = self.propagate(adjacency, x=x, edge_weight=weight)
            h = h + coefficient * x
        return h


def _commutes(lin: Any, x: Tensor, weight_dtype: torch.dtype | None) -> bool:
    """Whether `lin` may change places with the propagation, with nothing but rounding to show."""
    return (
        type(lin) is pyg.Linear
        and not is_watched(lin)  # lazy widths are set by a hook
        and x.layout == torch.strided
        and weight_dtype in (None, x.dtype)
        and (x.is_meta or not torch.is_autocast_enabled(x.device.type))
    )


def _add_bias(out: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return out
    return out.add_(bias) if bias.dtype == out.dtype else out + bias


def _drop_edges(
    adjacency: Any, weight: Tensor | None, p: float, x: Tensor
) -> tuple[Any, Tensor | None]:
    if is_torch_sparse_tensor(adjacency):
        return set_sparse_value(adjacency, functional.dropout(to_edge_index(adjacency)[1], p)), None
    if isinstance(adjacency, SparseTensor):
        values = functional.dropout(to_edge_index(adjacency)[1], p)
        return adjacency.set_value(values, layout="coo"), None
    weight = x.new_ones(adjacency.shape[1]) if weight is None else weight
    return adjacency, functional.dropout(weight, p)
