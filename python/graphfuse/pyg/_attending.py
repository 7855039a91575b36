"""What the attention layers share: when they fuse, and which edges they attend over."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import UninitializedParameter
from torch_geometric import EdgeIndex
from torch_geometric.typing import Size, SparseTensor
from torch_geometric.utils import add_self_loops, remove_self_loops

from .. import _checks, _torch
from .._graph import derived, formats, intake
from .._graph.edges import Edges
from .._graph.graph import Graph
from .._ops.attention.arguments import check_edge_term, check_nodes
from .._ops.attention.functions import attend
from .._ops.attention.kernels import Inputs
from .._ops.attention.wide_terms import is_wide
from . import _loop_attributes, _messages
from ._base import FusedLayer
from ._linear import is_bare
from ._obstacles import in_ends, is_matrix, stated_size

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
        return "the matrix holds edge features" if values is not None and values.dim() > 1 else None

    def _adds_loops(self) -> bool:
        return getattr(self, "add_self_loops", False)

    def _by_head(self, x: Tensor) -> Tensor:
        return x.view(-1, self.heads, self.out_channels)

    def _attend(
        self, inputs: Inputs, adjacency: Any, attr: Tensor | None, wants_weights: bool
    ) -> tuple[Tensor, Any]:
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

        # Compiled code would make the loops, and so lay them out, in every call. The op need not.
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
            options = {"drops_returned": drops, "new_loops": by_op}
            found = attend(
                self._kind, inputs, edges, wants_weights, (slope, dropout, 0.0), **options
            )
            out, weights = found if wants_weights else (found, None)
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
    layer: AttendingLayer,
    x: Tensor,
    num_targets: int,
    adjacency: Any,
    attr: Tensor | None,
    is_few: bool,
) -> Edges:
    """As given, without weights: PyG's attention ignores those of a matrix."""
    read = intake.as_given if is_few else intake.laid_out
    edges = read(x, adjacency, intake.Need(x.shape[0], num_targets, _NAMES))
    if attr is not None:
        _checks.same_device("edge_attr", attr, "x", x)
        if attr.shape[0] != edges.pairs.shape[1]:
            raise ValueError(
                f"edge_attr has {attr.shape[0]} rows, but there are {edges.pairs.shape[1]} edges"
            )
    if is_few and x.is_cpu and layer._adds_loops():  # a bad loop would be removed unnoticed
        formats.check_ids(edges.pairs, edges.size)
    if layer._adds_loops() and isinstance(adjacency, Tensor) and is_matrix(adjacency):
        return derived.without_duplicates(x, edges)  # PyG coalesces it on the way
    return edges


_untraced_edges = _torch.untraced(_edges)
