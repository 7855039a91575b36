"""The layers that reduce over each target's sources, on square or bipartite graphs."""

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric import nn as pyg
from torch_geometric.typing import Adj, OptPairTensor, OptTensor, Size, SparseTensor

from .._core import compat
from .._core.compat import is_eager, tracks_gradients
from .._graph import intake
from .._graph.graph import Graph
from .._ops.spmm import api as spmm
from . import _messages
from ._base import FusedLayer
from ._linear import add_bias, add_linear, commutes, own_result
from ._obstacles import REDUCTIONS, ends, in_ends, is_matrix, stated_size

# A CPU's matrix product does about this many multiply-adds while a gather fetches one element.
_PRODUCTS_PER_GATHER = 12


class _Aggregating(FusedLayer):
    _reductions = ("sum", "mean", "max", "min")
    _uses_sparse_tensor_values = False  # all of PyG's layers use a torch matrix's values

    def _fuses(
        self, x: Tensor, adjacency: Adj, weight: OptTensor, target: OptTensor, size: Size
    ) -> bool:
        reason = self._obstacle(x, adjacency, weight) or in_ends(self, x, target, adjacency, size)
        return self._decide(reason, x, adjacency, weight)

    def _obstacle(self, x: Tensor, adjacency: Adj, edge_weight: OptTensor) -> str | None:
        if reason := super()._obstacle(x, adjacency, edge_weight):
            return reason
        if x.dim() > 2 and 0 in x.shape[:-2]:
            return "x is an empty batch"
        if is_matrix(adjacency) and not self.fuse:  # PyG then has other rules for its values
            return "its fuse is False"
        return None

    def _maps_the_root(self, x: Tensor, target: OptTensor) -> bool:
        """Whether a linear map reads and saves all of x anyway."""
        return target is x and getattr(self, "root_weight", hasattr(self, "lin_root"))

    def _aggregate(
        self, x: Tensor, target: OptTensor, adjacency: Adj, edge_weight: OptTensor, size: Size
    ) -> Tensor:
        """PyG's `propagate`. The result is a new tensor."""
        if x.dim() > 2:  # [B, S, D] runs as [S, B * D], since no reduction mixes columns
            x = x.movedim(-2, 0)
            out = self._aggregate(x.flatten(1), target, adjacency, edge_weight, size)
            return out.unflatten(1, x.shape[1:]).movedim(0, -2).contiguous()
        reduce, num_targets = REDUCTIONS[self.aggr], _num_targets(target, adjacency, size)
        if isinstance(edge_weight, Tensor):
            x = x.to(torch.promote_types(x.dtype, edge_weight.dtype))
        need = intake.Need(x.shape[0], num_targets, ("x", "the number of targets"))
        reverse = self.flow != "source_to_target"
        if _messages.are_few(x, adjacency, x.shape[1]):
            return _messages.reduce(
                intake.as_given(x, adjacency, need, edge_weight, reverse), x, reduce
            )
        if isinstance(adjacency, SparseTensor):
            if adjacency.has_value() and not self._uses_sparse_tensor_values:
                adjacency = adjacency.set_value(None, layout=None)
        elif reduce != "sum" and isinstance(adjacency, Tensor) and adjacency.is_sparse:
            adjacency = adjacency.coalesce()  # duplicate entries are one edge to PyG
        edges = intake.edges_for(x, adjacency, need, edge_weight, reverse)
        if (reduce in ("max", "min") or tracks_gradients(edges.weight)) and tracks_gradients(
            x, edges.weight
        ):
            # Backward reads x where PyG's reads a copy, so `x += layer(x)` must not reach it.
            x = x if self._maps_the_root(x, target) else x.clone()
        return spmm.apply(x, edges, reduce, states_targets=num_targets is not None)

    def _aggregate_linear(
        self,
        lin: pyg.Linear,
        x: Tensor,
        target: OptTensor,
        adjacency: Adj,
        edge_weight: OptTensor,
        size: Size,
    ) -> Tensor:
        """`lin` of `_aggregate`, in whichever order is cheaper. The result is a new tensor."""
        graph = target, adjacency, edge_weight, size
        if (
            self.out_channels < x.shape[-1]
            and REDUCTIONS[self.aggr] in ("sum", "mean")
            and commutes(lin, x, getattr(edge_weight, "dtype", None))
            and _pays_to_project(
                x, self.out_channels, adjacency, _num_targets(target, adjacency, size)
            )
            and (self._maps_the_root(x, target) or not _may_spoil(lin.weight, x))
        ):
            return add_bias(self._aggregate(functional.linear(x, lin.weight), *graph), lin.bias)
        return own_result(lin, self._aggregate(x, *graph))


class SAGEConv(_Aggregating, pyg.SAGEConv):
    """PyG's `SAGEConv`."""

    __module__ = "graphfuse.pyg"

    def forward(self, x: Tensor | OptPairTensor, edge_index: Adj, size: Size = None) -> Tensor:
        if torch.jit.is_scripting():
            return self._pyg_forward(x, edge_index, size)
        source, target = ends(x)
        if not self._fuses(source, edge_index, None, target, size):
            return self._pyg_forward(x, edge_index, size)
        if self.project and hasattr(self, "lin"):
            source = self.lin(source).relu()
        out = self._aggregate_linear(self.lin_l, source, target, edge_index, None, size)
        if self.root_weight and target is not None:
            lin = self.lin_r
            out = add_linear(out, lin, target, lin)
        return functional.normalize(out, p=2.0, dim=-1) if self.normalize else out


class GraphConv(_Aggregating, pyg.GraphConv):
    """PyG's `GraphConv`."""

    __module__ = "graphfuse.pyg"
    _uses_sparse_tensor_values = True

    def forward(
        self,
        x: Tensor | OptPairTensor,
        edge_index: Adj,
        edge_weight: OptTensor = None,
        size: Size = None,
    ) -> Tensor:
        if torch.jit.is_scripting():
            return self._pyg_forward(x, edge_index, edge_weight, size)
        source, target = ends(x)
        if not self._fuses(source, edge_index, edge_weight, target, size):
            return self._pyg_forward(x, edge_index, edge_weight, size)
        out = self._aggregate_linear(self.lin_rel, source, target, edge_index, edge_weight, size)
        return out if target is None else add_linear(out, self.lin_root, target, self.lin_root)


class GINConv(_Aggregating, pyg.GINConv):
    """PyG's `GINConv`."""

    __module__ = "graphfuse.pyg"

    def forward(self, x: Tensor | OptPairTensor, edge_index: Adj, size: Size = None) -> Tensor:
        if torch.jit.is_scripting():
            return self._pyg_forward(x, edge_index, size)
        source, target = ends(x)
        if not self._fuses(source, edge_index, None, target, size):
            return self._pyg_forward(x, edge_index, size)
        out = self._aggregate(source, target, edge_index, None, size)
        return self.nn(out if target is None else _add_scaled(out, 1 + self.eps, target))


def _num_targets(target: Tensor | None, adjacency: Adj, size: Size) -> int | None:
    return stated_size(adjacency, size)[1] if target is None else target.shape[-2]


def _pays_to_project(x: Tensor, width: int, adjacency: Adj, num_targets: int | None) -> bool:
    """Narrowing x first saves on each edge, but maps every source rather than every target."""
    num_edges = num_sources = x.shape[-2]  # where they are not at hand, one for each source
    if isinstance(adjacency, Graph):
        num_edges, num_targets = adjacency.num_edges, adjacency.num_targets
    elif isinstance(adjacency, Tensor) and not is_matrix(adjacency):
        num_edges = adjacency.shape[-1]
    if num_targets is None or compat.surely(num_sources <= num_targets):
        return True
    cost = (num_sources - num_targets) * x.shape[-1] * width
    return compat.surely(cost < _PRODUCTS_PER_GATHER * num_edges * (x.shape[-1] - width))


def _may_spoil(weight: Tensor, x: Tensor) -> bool:
    """Whether a row that no edge reads may hold a NaN, which the weight's gradient would get."""
    return tracks_gradients(weight) and not (x.is_cpu and is_eager(x) and x.sum().isfinite())


def _add_scaled(out: Tensor, scale: Tensor | float, x: Tensor) -> Tensor:
    """`out + scale * x`. May overwrite `out`."""
    if isinstance(scale, Tensor) and is_eager(out, scale, x):
        is_alike = scale.dtype == x.dtype == out.dtype and x.shape == out.shape
        if is_alike and scale.shape == (1,):
            return out.addcmul_(scale, x)
    return out + scale * x
