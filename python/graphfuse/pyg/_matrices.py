"""A captured layer's sparse matrix: its products, and its entries as edges."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing
from torch_geometric.typing import Adj, OptTensor, SparseTensor

from .._core import checks, compat, outcomes
from .._graph import formats
from .._ops.spmm.api import spmm
from . import _obstacles

_PRODUCTS = (
    *(torch.sparse.mm, torch.spmm, torch.mm, torch.matmul),
    *(Tensor.mm, Tensor.matmul, Tensor.__matmul__),
)


def edges_of(graph: Adj) -> tuple[Tensor, int] | None:
    """Some of its ids and its count of edges, if it is a graph that the kernels can read."""
    if isinstance(graph, EdgeIndex):
        graph = graph.as_tensor()
    if isinstance(graph, SparseTensor):
        return graph.storage.col(), graph.nnz()
    if type(graph) is not Tensor or graph.dim() != 2:
        return None
    if graph.layout == torch.strided:
        is_index = graph.dtype in checks.INDEX_DTYPES and len(graph) == 2
        return (graph, graph.shape[1]) if is_index else None
    if _obstacles.in_graph(graph, None):
        return None
    values = compat.stored_values(graph) if graph.is_sparse else graph.values()
    return values, len(values)


def as_edge_index(
    layer: MessagePassing, matrix: Adj, kwargs: dict[str, Any]
) -> tuple[Tensor, dict[str, Any]] | None:
    """The arguments under which `propagate` does what it would do for the matrix."""
    if isinstance(matrix, EdgeIndex):
        return matrix.as_tensor(), kwargs | {"size": matrix.sparse_size()}
    asked = set(layer.inspector.get_flat_param_names(["message", "update"]))
    missing = {name for name in ("edge_attr", "edge_type") if kwargs.get(name) is None}
    is_own = type(layer).aggregate is not MessagePassing.aggregate or "aggregate" in vars(layer)
    is_sum = _obstacles.reduction(layer) in ("sum", "mean") and not is_own
    if not is_sum or asked & {"adj_t", "edge_index", "ptr", *missing}:
        return None
    if isinstance(matrix, SparseTensor):
        values = matrix.storage.value()
    elif matrix.layout == torch.sparse_csr or (matrix.is_sparse and matrix.is_coalesced()):
        values = matrix.values()
    else:
        return None
    if layer.flow != "source_to_target" or (values is not None and values.dim() != 1):
        return None
    edges = formats.read(matrix)
    is_weighted = "edge_weight" in asked and kwargs.get("edge_weight") is None
    named = {"size": edges.size} | ({"edge_weight": values} if is_weighted else {})
    return edges.pairs.long(), kwargs | named


@contextlib.contextmanager
def products_with(matrix: Adj) -> Iterator[None]:
    """Inside, a product of a sparse matrix and features runs as `spmm`."""
    with _Products(matrix) as mode:
        yield
    outcomes.note(*mode.outcome)


class _Products(compat.OwnMode):
    def __init__(self, matrix: Adj) -> None:
        super().__init__()
        self._matrix = matrix
        self.outcome = outcomes.AS_IT_WAS, "it takes no sum or mean with a matrix of fixed values"

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if found := self._product(function, args, kwargs or {}):
            graph, x, reduce = found
            if graph is not None and reduce in ("sum", "mean") and _are_features(x, graph):
                self.outcome = outcomes.FUSED, ""
                return spmm(graph, x, reduce)
        return function(*args, **(kwargs or {}))

    def _product(
        self, function: Callable[..., object], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Adj | None, Tensor, str] | None:
        name = getattr(function, "__name__", "")
        if name in ("spmm_sum", "spmm_mean") and function.__module__.endswith("torch_sparse"):
            _, offsets, columns, values, *_, x = args
            return self._own(offsets, columns, values), x, name.removeprefix("spmm_")
        if function not in _PRODUCTS or len(args) < 2 or set(kwargs) - {"reduce"}:
            return None
        matrix, x, reduce, *_ = *args, kwargs.get("reduce", "sum")
        if matrix.layout == torch.strided or matrix.dtype != x.dtype or not edges_of(matrix):
            return None
        if matrix.layout != torch.sparse_csr:
            return (matrix, x, reduce) if reduce == "sum" and not matrix.requires_grad else None
        own = self._own(matrix.crow_indices(), matrix.col_indices(), matrix.values())
        return None if matrix.requires_grad else matrix if own is None else own, x, reduce

    def _own(self, offsets: Tensor, columns: Tensor, values: OptTensor) -> Adj | None:
        """The layer's SparseTensor, if these are its arrays. Unlike them, it keeps its layout."""
        if not isinstance(matrix := self._matrix, SparseTensor) or matrix.requires_grad():
            return None
        *ids, own_values = matrix.csr()
        if not all(a.is_set_to(b) for a, b in zip(ids, (offsets, columns), strict=True)):
            return None
        if own_values is None or values is None:
            is_same = own_values is None and formats.unless_ones(values) is None
        else:
            is_same = not values.requires_grad and own_values.to(values.dtype).equal(values)
        return matrix if is_same else None


def _are_features(x: Tensor, matrix: Adj) -> bool:
    is_plain = checks.is_floating(x) and compat.is_eager(x) and x.dim() == 2 and x.numel() > 0
    return is_plain and len(x) == matrix.size(1) and not torch.is_autocast_enabled(x.device.type)
