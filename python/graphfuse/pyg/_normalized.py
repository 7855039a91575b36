"""The layers that propagate by PyG's `gcn_norm`, and its rules for each format."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.typing import Adj, OptTensor, SparseTensor

from .._core.compat import tracks_gradients
from .._graph import intake
from .._graph.graph import Graph
from .._graph.options import Rule
from .._graph.structure import Edges
from .._ops.propagate import api
from .._ops.propagate.spec import Schedule
from . import _messages
from ._base import FusedLayer
from ._obstacles import in_size, is_matrix

Propagation = Callable[[Tensor, Schedule], Tensor]  # on one graph; the result is a new tensor


class NormalizedLayer(FusedLayer):
    def _fuses(self, x: Tensor, adjacency: Adj, edge_weight: OptTensor) -> bool:
        return self._decide(self._obstacle(x, adjacency, edge_weight), x, adjacency, edge_weight)

    def _obstacle(self, x: Tensor, adjacency: Adj, edge_weight: OptTensor) -> str | None:
        if isinstance(getattr(self, "alpha", None), Tensor):
            return "alpha is a tensor"
        return super()._obstacle(x, adjacency, edge_weight) or in_size(x, adjacency)

    def _options(self) -> tuple[bool, bool, bool]:
        """normalize, add_self_loops and improved, for layers that lack some of them too."""
        return (
            getattr(self, "normalize", True),
            getattr(self, "add_self_loops", False),
            getattr(self, "improved", False),
        )

    def _rule(self, adjacency: Adj, edge_weight: Tensor | None) -> Rule:
        """What `gcn_norm` does to this format. A Graph counts as the edge_index that it holds."""
        normalize, add_self_loops, improved = self._options()
        if not (normalize and add_self_loops):
            return Rule("sym" if normalize else None, "none")
        fill = 2.0 if improved else 1.0
        if is_matrix(adjacency):
            return Rule("sym", "replace" if isinstance(adjacency, SparseTensor) else "add", fill)
        is_graph = isinstance(adjacency, Graph)
        is_weighted = adjacency._is_weighted if is_graph else edge_weight is not None
        return Rule("sym", "last", fill if is_weighted else 1.0)

    def _edges(
        self, x: Tensor, adjacency: Adj, edge_weight: OptTensor, hops: int | None
    ) -> tuple[Edges, bool]:
        """`read_square` with this layer's Rule. Edges that go by messages are normalised."""
        rule = self._rule(adjacency, edge_weight)
        intake.options_of(adjacency).check_layer(self, rule.normalization, rule.loops != "none")
        given, is_few = read_square(self, x, adjacency, edge_weight, hops)
        edges = Edges(given.pairs, given.weight, given.size, given.layout, rule)
        if not is_few:
            return edges, False
        dtype = self._weight_dtype(x, adjacency, edge_weight) or x.dtype
        return _messages.normalized(edges, torch.promote_types(dtype, x.dtype)), True

    def _propagation(
        self, x: Tensor, adjacency: Adj, edge_weight: OptTensor, hops: int = 1
    ) -> Propagation:
        """For calls that take so many `hops` each."""
        edges, is_few = self._edges(x, adjacency, edge_weight, hops)
        return propagation(edges, is_few, self._weight_dtype(x, adjacency, edge_weight))

    def _weight_dtype(
        self, x: Tensor, adjacency: Adj, edge_weight: Tensor | None
    ) -> torch.dtype | None:
        """The dtype of the factors by which PyG multiplies messages, if it does."""
        if getattr(self, "K", 1) == 0:
            return None
        if edge_weight is not None:
            return edge_weight.dtype
        return x.dtype if self._options()[0] and not is_matrix(adjacency) else None

    def _normalized(
        self, x: Tensor, adjacency: Adj, edge_weight: Tensor | None
    ) -> tuple[Adj, OptTensor]:
        """The arguments of `propagate`. Never cached, so never stale."""
        normalize, add_self_loops, improved = self._options()
        if not (normalize and isinstance(adjacency, (Tensor, SparseTensor))):
            return adjacency, edge_weight
        if isinstance(x, (tuple, list)):
            raise ValueError(
                f"{type(self).__name__} got a pair (x_source, x_target), but cannot normalise a "
                "bipartite graph; number all nodes together and pass one tensor x, or normalise "
                "edge_weight yourself and use LGConv(normalize=False)"
            )
        size = x.size(self.node_dim)
        out = gcn_norm(adjacency, edge_weight, size, improved, add_self_loops, self.flow, x.dtype)
        return (out, None) if isinstance(adjacency, SparseTensor) else out

    def _fused(
        self, x: Tensor, adjacency: Adj, edge_weight: Tensor | None, schedule: Schedule
    ) -> Tensor:
        hops = len(schedule.coefficients) - 1
        return self._propagation(x, adjacency, edge_weight, hops)(x, schedule)


def read_square(
    layer: FusedLayer, x: Tensor, adjacency: Adj, edge_weight: Tensor | None, hops: int | None
) -> tuple[Edges, bool]:
    """The edges in the layer's direction, and whether they go by messages.

    With `hops` None they never do.
    """
    if edge_weight is not None and isinstance(adjacency, Graph):
        raise ValueError("edge_weight was given beside a Graph; use graph.with_weights(w)")
    need, reverse = intake.Need.square(x), layer.flow != "source_to_target"
    width = x.shape[:-2].numel() * x.shape[-1]
    if hops is not None and _messages.are_few(x, adjacency, width, hops):
        return intake.as_given(x, adjacency, need, edge_weight, reverse), True
    return intake.edges_for(x, adjacency, need, edge_weight, reverse), False


def propagation(edges: Edges, is_few: bool, weight_dtype: torch.dtype | None) -> Propagation:
    def run(x: Tensor, schedule: Schedule) -> Tensor:
        if weight_dtype is not None and weight_dtype != x.dtype:  # PyG's messages are promoted
            x = x.to(torch.promote_types(x.dtype, weight_dtype))
        if is_few:
            return _messages.iterate(edges, x, schedule)
        # For learnt weights backward reads x, which `x += layer(x)` must not reach.
        return api.apply(x.clone() if tracks_gradients(edges.weight) else x, edges, schedule)[0]

    return run
