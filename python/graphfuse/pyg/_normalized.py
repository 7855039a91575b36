"""The layers that propagate by PyG's `gcn_norm`, and its rules for each format."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.typing import SparseTensor

from .._advice import warn_once
from .._graph.graph import Graph
from .._graph.normalization import Rule
from .._graph.view import GraphView, laid_out
from .._ops.propagate import calls
from .._ops.propagate.schedule import Schedule
from ._base import FusedLayer
from ._obstacles import as_vector, in_size, is_matrix

ONE_HOP = Schedule([0.0, 1.0])


class NormalizedLayer(FusedLayer):
    def _obstacle(self, x: Tensor, adjacency: Any, edge_weight: Any, *_: Any) -> str | None:
        if isinstance(getattr(self, "alpha", None), Tensor):
            return "alpha is a tensor"
        return in_size(x, adjacency)

    def _options(self) -> tuple[bool, bool, bool]:
        """normalize, add_self_loops and improved, for layers that lack some of them too."""
        return (
            getattr(self, "normalize", True),
            getattr(self, "add_self_loops", False),
            getattr(self, "improved", False),
        )

    def _rule(self, adjacency: Any, edge_weight: Tensor | None) -> Rule:
        """What `gcn_norm` does to this format."""
        normalize, add_self_loops, improved = self._options()
        if not (normalize and add_self_loops):
            return Rule("sym" if normalize else None, "none")
        fill = 2.0 if improved else 1.0
        if isinstance(adjacency, Graph):
            return Rule("sym", "missing", fill)
        if is_matrix(adjacency):
            return Rule("sym", "replace" if isinstance(adjacency, SparseTensor) else "add", fill)
        return Rule("sym", "last", 1.0 if edge_weight is None else fill)

    def _view(self, x: Tensor, adjacency: Any, edge_weight: Tensor | None) -> GraphView:
        rule, edge_weight = self._rule(adjacency, edge_weight), as_vector(edge_weight)
        graph = laid_out(x, adjacency, edge_weight, rule, reverse=self.flow != "source_to_target")
        if graph.rule != rule:
            self._warn_of_overridden(rule, graph.rule)
        return graph

    def _warn_of_overridden(self, own: Rule, graphs: Rule) -> None:
        remedy = "" if own.fill != 1 else f"build the Graph with {_as_options(own)}, or "
        warn_once(
            f"this {type(self).__name__} was given a Graph with {_as_options(graphs)}, which holds "
            f"instead of the layer's own options; for those, {remedy}pass the edge_index",
            self,
        )

    def _weight_dtype(
        self, x: Tensor, adjacency: Any, edge_weight: Tensor | None
    ) -> torch.dtype | None:
        """The dtype of the factors by which PyG multiplies messages, if it does."""
        if getattr(self, "K", 1) == 0:
            return None
        if edge_weight is not None:
            return edge_weight.dtype
        return x.dtype if self._options()[0] and not is_matrix(adjacency) else None

    def _normalized(
        self, x: Tensor, adjacency: Any, edge_weight: Tensor | None
    ) -> tuple[Any, Tensor | None]:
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
        self, x: Tensor, adjacency: Any, edge_weight: Tensor | None, schedule: Schedule
    ) -> Tensor:
        graph = self._view(x, adjacency, edge_weight)
        return run(x, graph, schedule, self._weight_dtype(x, adjacency, edge_weight))


def run(
    x: Tensor, graph: GraphView, schedule: Schedule, weight_dtype: torch.dtype | None
) -> Tensor:
    """`schedule` on x, in the dtype that PyG's messages would have. The result is a new tensor."""
    if weight_dtype is not None and weight_dtype != x.dtype:
        x = x.to(torch.promote_types(x.dtype, weight_dtype))
    return calls.apply(x, graph, schedule)[0]


def _as_options(rule: Rule) -> str:
    return f"normalization={rule.normalization!r}, self_loops={rule.loops != 'none'}"
