"""What the attention layers share: when they fuse, and which edges they attend over."""

import torch
from torch import Tensor
from torch.nn import UninitializedParameter
from torch_geometric import EdgeIndex
from torch_geometric.typing import Adj, OptTensor, Size, SparseTensor
from torch_geometric.utils import add_self_loops, remove_self_loops

from .._core import checks, compat
from .._graph import derived, formats, intake
from .._graph.graph import Graph
from .._graph.structure import Edges
from .._ops.attention.api import attend, draw_settings, is_wide
from .._ops.attention.op import check_edge_term, check_nodes
from .._ops.attention.spec import Inputs
from . import _loop_attributes, _messages
from ._base import FusedLayer
from ._linear import is_bare
from ._obstacles import in_ends, is_matrix, stated_size

Weights = tuple[Tensor, OptTensor] | None  # if they are wanted: the edge_index, and its weights
_NAMES = ("x", "the number of targets")


class AttendingLayer(FusedLayer):
    _kind: str

    def _fuses(
        self,
        x: Tensor,
        adjacency: Adj,
        target: OptTensor,
        size: Size,
        attr: OptTensor,
        wants_weights: bool,
    ) -> bool:
        reason = self._obstacle(x, adjacency, None) or self._in_operands(target, attr)
        reason = reason or self._in_edges(x, adjacency, target, size, attr, wants_weights)
        return self._decide(reason, x, adjacency, None)

    def _in_operands(self, target: OptTensor, attr: OptTensor) -> str | None:
        return None

    def _in_edges(
        self,
        x: Tensor,
        adjacency: Adj,
        target: OptTensor,
        size: Size,
        attr: OptTensor,
        wants_weights: bool,
    ) -> str | None:
        if target is None and isinstance(adjacency, EdgeIndex):
            return "the number of targets is unknown"  # added loops may raise that number
        if reason := in_ends(self, x, target, adjacency, size):
            return reason
        if attr is not None and not _fits(attr, adjacency):
            return "edge_attr is not a dense floating-point tensor, [E] or [E, F]"
        if not is_matrix(adjacency):
            return None
        if wants_weights or (attr is not None and self._adds_loops()):
            return "PyG has rules of its own for the entries of a matrix"
        values = adjacency.storage.value() if isinstance(adjacency, SparseTensor) else None
        return "the matrix holds edge features" if values is not None and values.dim() > 1 else None

    def _adds_loops(self) -> bool:
        return getattr(self, "add_self_loops", False)

    def _by_head(self, x: Tensor) -> Tensor:
        return x.view(-1, self.heads, self.out_channels)

    def _attend(
        self, inputs: Inputs, adjacency: Adj, attr: Tensor | None, wants_weights: bool
    ) -> tuple[Tensor, Weights]:
        """PyG's `propagate` with the heads joined, and if wanted its edge_index and weights.

        `inputs` has no edge term yet.
        """
        value, target = inputs.value, inputs.target
        check_nodes(self._kind, inputs)
        loops = getattr(self, "add_self_loops", ...)
        intake.options_of(adjacency).check_layer(self, ..., loops)
        is_few = _messages.are_few(value, adjacency, self.heads * self.out_channels)
        read = _untraced_edges if is_matrix(adjacency) else _edges
        given = read(self, value, target.shape[0], adjacency, attr, is_few)

        # Compiled code would add the loops and lay them out in every call, so the op adds them.
        by_op = torch.compiler.is_compiling() and self._adds_loops() and not wants_weights
        by_op = by_op and self.flow == "source_to_target"
        edges, looped = given, None
        if self._adds_loops() and (attr is not None or not by_op):
            looped = derived.with_new_loops(value, given)
            edges = given if by_op else looped.edges
        if self.flow != "source_to_target":
            edges = derived.turned_round(value, edges)
        if attr is not None:
            attr, proj = self._edge_term(attr, looped)
            inputs = inputs._replace(edge_attr=attr, edge_proj=proj)
            check_edge_term(inputs, (looped.edges if looped else edges).pairs)

        slope, dropout = getattr(self, "negative_slope", None), self.dropout * self.training
        drops = self._kind != "dot"  # whether returned weights are those after dropout
        if is_few:
            out, *both = _messages.attend(edges, self._kind, inputs, slope, dropout)
            weights = both[drops].to(out.dtype) if wants_weights else None
        else:
            settings = draw_settings(self._kind, value, slope, dropout)
            out, weights = attend(
                inputs, edges, settings, wants_weights, drops_weights=drops, new_loops=by_op
            )
        out = out.flatten(1) if self.concat else out.mean(1)
        if not wants_weights:
            return out, None
        index = (
            adjacency if isinstance(adjacency, Tensor) else given.pairs.to(torch.int64, copy=True)
        )
        if self._adds_loops():  # PyG's own calls, which also keep what an EdgeIndex knows
            count = min(value.shape[0], target.shape[0])
            index = add_self_loops(remove_self_loops(index)[0], num_nodes=count)[0]
        return out, (index, weights)

    def _edge_term(
        self, attr: Tensor, looped: derived.Looped | None
    ) -> tuple[Tensor, Tensor | None]:
        """The op's edge_attr and edge_proj. `lin_edge` is called only if that could be noticed."""
        lin, width = self.lin_edge, attr.shape[1:].numel()
        if isinstance(getattr(lin, "weight", None), UninitializedParameter):  # edge_dim=-1
            lin(attr.new_empty(0, width))
        proj = None
        if is_bare(lin) and lin.bias is None and lin.weight.shape[1] == width:
            proj = self._as_term(lin.weight.t().unflatten(1, (self.heads, -1)))
        matrix = proj.flatten(1) if proj is not None and is_wide(proj) else None
        if looped is not None:
            attr = _loop_attributes.extend(attr, looped, self.fill_value, matrix)
        elif matrix is not None:
            attr = attr @ matrix
        attr = attr[:, None] if attr.dim() == 1 else attr
        if proj is None:
            return self._as_term(self._by_head(lin(attr))), None
        return (attr, proj) if matrix is None else (attr.view(-1, *proj.shape[1:]), None)

    def _as_term(self, projected: Tensor) -> Tensor:
        """The linear map from `lin_edge`'s result, [..., H, C], to the edge term."""
        return projected


def count_targets(x: Tensor, adjacency: Adj, size: Size) -> int:
    """T, for a call whose targets have no features."""
    if (stated := stated_size(adjacency, size)[1]) is not None:
        return stated
    return adjacency.num_targets if isinstance(adjacency, Graph) else x.shape[0]


def _fits(attr: Tensor, adjacency: Adj) -> bool:
    is_dense = isinstance(attr, Tensor) and attr.layout == torch.strided and not attr.is_nested
    if not is_dense or attr.dtype not in checks.FEATURE_DTYPES or compat.has_own_ops(attr):
        return False
    if attr.dim() not in (1, 2) or 0 in attr.shape[1:]:
        return False
    # PyG broadcasts a single row, and its GATConv takes an empty vector for any edge_dim.
    return isinstance(adjacency, Graph) or (attr.shape[0] != 1 and attr.shape != (0,))


def _edges(
    layer: AttendingLayer,
    x: Tensor,
    num_targets: int,
    adjacency: Adj,
    attr: Tensor | None,
    is_few: bool,
) -> Edges:
    """As given, without weights: PyG's attention ignores those of a matrix."""
    read = intake.as_given if is_few else intake.edges_for
    edges = read(x, adjacency, intake.Need(x.shape[0], num_targets, _NAMES))
    if attr is not None:
        checks.same_device("edge_attr", attr, "x", x)
        if attr.shape[0] != edges.pairs.shape[1]:
            raise ValueError(
                f"edge_attr has {attr.shape[0]} rows, but there are {edges.pairs.shape[1]} edges"
            )
    if is_few and x.is_cpu and layer._adds_loops():  # a bad loop would be removed unnoticed
        formats.check_ids(edges.pairs, edges.size)
    if layer._adds_loops() and isinstance(adjacency, Tensor) and is_matrix(adjacency):
        return derived.without_duplicates(x, edges)  # PyG coalesces it on the way
    return edges


_untraced_edges = compat.untraced(_edges)
