"""GCNConv and the layers like it.

A call that cannot be fused runs PyG's `propagate` here, without PyG's stale cache of the graph.
"""

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric import nn as pyg
from torch_geometric.typing import Adj, OptTensor, SparseTensor
from torch_geometric.utils import is_torch_sparse_tensor, to_edge_index
from torch_geometric.utils.sparse import set_sparse_value

from .._ops.propagate.spec import ONE_HOP, Schedule
from ._linear import add_bias, commutes
from ._normalized import NormalizedLayer, propagation


class APPNP(NormalizedLayer, pyg.APPNP):
    """PyG's `APPNP`. `alpha` is the teleport probability. Each hop draws a fresh dropout mask."""

    __module__ = "graphfuse.pyg"  # pickles name the public path

    def forward(self, x: Tensor, edge_index: Adj, edge_weight: OptTensor = None) -> Tensor:
        if torch.jit.is_scripting():
            return self._pyg_forward(x, edge_index, edge_weight)
        return self._forward(x, edge_index, edge_weight)

    def _forward(self, x: Tensor, edge_index: Adj, edge_weight: OptTensor) -> Tensor:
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


class GCNConv(NormalizedLayer, pyg.GCNConv):
    """PyG's `GCNConv`. It propagates at the smaller of its two widths."""

    __module__ = "graphfuse.pyg"

    def forward(self, x: Tensor, edge_index: Adj, edge_weight: OptTensor = None) -> Tensor:
        if torch.jit.is_scripting():
            return self._pyg_forward(x, edge_index, edge_weight)
        return self._forward(x, edge_index, edge_weight)

    def _forward(self, x: Tensor, edge_index: Adj, edge_weight: OptTensor) -> Tensor:
        if isinstance(x, (tuple, list)):
            return self._pyg_forward(x, edge_index, edge_weight)  # raises PyG's own error
        dtype = self._weight_dtype(x, edge_index, edge_weight)
        widens = commutes(self.lin, x, dtype) and x.shape[-1] < self.out_channels
        if widens and self.lin.bias is None and self._fuses(x, edge_index, edge_weight):
            h = self._fused(x, edge_index, edge_weight, ONE_HOP)
            return functional.linear(h, self.lin.weight, self.bias)

        h = self.lin(x)  # dense, even if x is not
        if self._fuses(h, edge_index, edge_weight):
            edges, is_few = self._edges(h, edge_index, edge_weight, 1)
            return add_bias(propagation(edges, is_few, dtype)(h, ONE_HOP), self.bias)
        adjacency, weight = self._normalized(x, edge_index, edge_weight)
        out = self.propagate(adjacency, x=h, edge_weight=weight)
        return out if self.bias is None else out + self.bias


class GCN2Conv(NormalizedLayer, pyg.GCN2Conv):
    """PyG's `GCN2Conv`."""

    __module__ = "graphfuse.pyg"

    def forward(
        self, x: Tensor, x_0: Tensor, edge_index: Adj, edge_weight: OptTensor = None
    ) -> Tensor:
        if torch.jit.is_scripting():
            return self._pyg_forward(x, x_0, edge_index, edge_weight)
        return self._forward(x, x_0, edge_index, edge_weight)

    def _forward(self, x: Tensor, x_0: Tensor, edge_index: Adj, edge_weight: OptTensor) -> Tensor:
        if fuses := self._fuses(x, edge_index, edge_weight):
            x = self._fused(x, edge_index, edge_weight, Schedule([0.0, 1.0 - self.alpha]))
        else:
            adjacency, weight = self._normalized(x, edge_index, edge_weight)
            x = self.propagate(adjacency, x=x, edge_weight=weight) * (1 - self.alpha)
        if not fuses or x_0.shape[0] != x.shape[0]:  # backward would copy even a whole slice
            x_0 = x_0[: x.size(0)]

        if self.weight2 is not None:
            return self._mix(x, self.weight1) + self._mix(self.alpha * x_0, self.weight2)
        x = x.add_(x_0, alpha=self.alpha) if fuses else x.add_(self.alpha * x_0)
        return self._mix(x, self.weight1)

    def _mix(self, x: Tensor, weight: Tensor) -> Tensor:
        return torch.addmm(x, x, weight, beta=1.0 - self.beta, alpha=self.beta)


class LGConv(NormalizedLayer, pyg.LGConv):
    """PyG's `LGConv`."""

    __module__ = "graphfuse.pyg"

    def forward(self, x: Tensor, edge_index: Adj, edge_weight: OptTensor = None) -> Tensor:
        if torch.jit.is_scripting():
            return self._pyg_forward(x, edge_index, edge_weight)
        if self._fuses(x, edge_index, edge_weight):
            return self._fused(x, edge_index, edge_weight, ONE_HOP)
        adjacency, weight = self._normalized(x, edge_index, edge_weight)
        return self.propagate(adjacency, x=x, edge_weight=weight)


def _drop_edges(
    adjacency: Adj, weight: Tensor | None, p: float, x: Tensor
) -> tuple[Adj, OptTensor]:
    if is_torch_sparse_tensor(adjacency):
        return set_sparse_value(adjacency, functional.dropout(to_edge_index(adjacency)[1], p)), None
    if isinstance(adjacency, SparseTensor):
        values = functional.dropout(to_edge_index(adjacency)[1], p)
        return adjacency.set_value(values, layout="coo"), None
    weight = x.new_ones(adjacency.shape[1]) if weight is None else weight
    return adjacency, functional.dropout(weight, p)
