"""What the attention layers share: when they fuse, and which edges they attend over."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import UninitializedParameter
from torch_geometric import EdgeIndex
from torch_geometric.typing import Size, SparseTensor
from torch_geometric.utils import add_self_loops, remove_self_loops

from .. import _checks, _torch
from .._graph import derived, rectangular
from .._graph.graph import Graph
from .._ops.attention.arguments import graph_for
from .._ops.attention.functions import attend
from .._ops.attention.kernels import Inputs
from . import _loop_attributes
from ._base import FusedLayer
from ._linear import is_bare
from ._obstacles import in_ends, in_values, is_matrix, stated_size

_NAMES = ("x", "the number of targets")


class AttendingLayer(FusedLayer):
    """`_fuses` takes the target's features, `size`, `edge_attr` and whether weights are wanted."""

    _kind: str

    def _obstacle(self, x: Tensor, adjacency: Any, edge_weight: Any, *others: Any) -> str | None:
        target, size, attr, wants_weights = others
        if target is None and isinstance(adjacency, EdgeIndex):
            return "the number of targets is unknown"  # its loops may add some
        if reason := in_ends(self, x, target, adjacency, size):
            return reason
        if attr is not None and not _fits(attr, adjacency):
            return "edge_attr is not a dense floating-point tensor, [E] or [E, F]"
        if not is_matrix(adjacency):
            return None
        if wants_weights or (attr is not None and self._adds_loops()):
            return "PyG has rules of its own for the entries of a matrix"
        values = adjacency.storage.value() if isinstance(adjacency, SparseTensor) else None
        if values is not None and values.dim() > 1:
            return "the matrix holds edge features"
        return in_values(adjacency, None, signed=True)

    def _adds_loops(self) -> bool:
        return getattr(self, "add_self_loops", False)

    def _by_head(self, x: Tensor) -> Tensor:
        return x.view(-1, self.heads, self.out_channels)

    def _attend(
        self, nodes: tuple[Any, ...], adjacency: Any, attr: Tensor | None, wants_weights: bool
    ) -> tuple[Tensor, Any]:
        """PyG's `propagate` with the heads joined, and if wanted its edge_index and weights.

        `nodes` are the first four of the op's `Inputs`.
        """
        value, _, target, _ = nodes
        read = _untraced_edges if is_matrix(adjacency) else _edges
        given, edges, attr = read(self, value, target.shape[0], adjacency, attr)
        inputs = Inputs(*nodes, *((None, None) if attr is None else self._edge_term(attr)))
        numbers = getattr(self, "negative_slope", None), self.dropout if self.training else 0.0, 0.0
        result = attend(self._kind, inputs, edges, wants_weights, *numbers, self._kind != "dot")
        out, weights = result if wants_weights else (result, None)
        out = out.flatten(1) if self.concat else out.mean(1)
        if not wants_weights:
            return out, None
        index = adjacency if isinstance(adjacency, Tensor) else given.to(torch.int64, copy=True)
        if self._adds_loops():  # PyG's own calls, which also keep what an EdgeIndex knows
            count = min(value.shape[0], target.shape[0])
            index = add_self_loops(remove_self_loops(index)[0], num_nodes=count)[0]
        return out, (index, weights)

    def _edge_term(self, attr: Tensor) -> tuple[Tensor, Tensor | None]:
        """The op's edge_attr and edge_proj. `lin_edge` is called only if that could be noticed."""
        lin, attr = self.lin_edge, attr[:, None] if attr.dim() == 1 else attr
        if isinstance(getattr(lin, "weight", None), UninitializedParameter):  # edge_dim=-1
            lin(attr[:0])
        if is_bare(lin) and lin.bias is None and lin.weight.shape[1] == attr.shape[1]:
            return attr, self._as_term(lin.weight.t().unflatten(1, (self.heads, -1)))
        return self._as_term(self._by_head(lin(attr))), None

    def _as_term(self, projected: Tensor) -> Tensor:
        """The linear map from `lin_edge`'s result, [..., H, C], to the edge term."""
        return projected


def count_targets(x: Tensor, adjacency: Any, size: Size) -> int:
    """Where the targets have no features."""
    if (stated := stated_size(adjacency, size)[1]) is not None:
        return stated
    return adjacency.num_targets if isinstance(adjacency, Graph) else x.shape[0]


def _fits(attr: Any, adjacency: Any) -> bool:
    is_dense = isinstance(attr, Tensor) and attr.layout == torch.strided and not attr.is_nested
    if not is_dense or attr.dtype not in _checks.FEATURE_DTYPES or _torch.has_own_ops(attr):
        return False
    if attr.dim() not in (1, 2) or 0 in attr.shape[1:]:
        return False
    # PyG broadcasts a single row, and its GATConv takes an empty vector for any edge_dim.
    return isinstance(adjacency, Graph) or (attr.shape[0] != 1 and attr.shape != (0,))


def _edges(
    layer: AttendingLayer, x: Tensor, num_targets: int, adjacency: Any, attr: Tensor | None
) -> tuple[Tensor, rectangular.Edges, Tensor | None]:
    """The pairs as given; and the edges to attend over, with their attributes."""
    edges = given = rectangular.laid_out(x, graph_for(adjacency, attr), None, num_targets, _NAMES)
    if attr is not None:
        _checks.same_device("edge_attr", attr, "x", x)
        if attr.shape[0] != given.pairs.shape[1]:
            raise ValueError(
                f"edge_attr has {attr.shape[0]} rows, but there are {given.pairs.shape[1]} edges"
            )
    if layer._adds_loops():
        if isinstance(adjacency, Tensor) and is_matrix(adjacency):  # PyG coalesces it on the way
            edges = derived.without_duplicates(x, edges)
        looped = derived.with_new_loops(x, edges)
        edges = looped.edges
        attr = None if attr is None else _loop_attributes.extend(attr, looped, layer.fill_value)
    if layer.flow != "source_to_target":
        edges = derived.turned_round(x, edges)
    # The layer ignores a matrix's values as PyG does, but is told of a Graph's weights.
    weight = given.weight if isinstance(adjacency, Graph) else None
    return given.pairs, rectangular.Edges(edges.pairs, weight, *edges[2:]), attr


_untraced_edges = _torch.untraced(_edges)
