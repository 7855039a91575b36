"""Reading every accepted adjacency format as a list of edges."""

import sys
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import _checks

MAX_COUNT = 2**31 - 1  # ids and edge offsets are 32-bit


class EdgeList(NamedTuple):
    """May share memory with the user's object. Ids and weights are not yet checked."""

    index: Tensor  # type: ignore[assignment]  # [2, E], row 0 the source
    weight: Tensor | None = None
    num_nodes: int | None = None  # where the format states it


def read(
    adjacency: Any, edge_weight: Tensor | None = None, num_nodes: int | None = None
) -> EdgeList:
    """`num_nodes` is N as the caller knows it, for formats that give only a lower bound."""
    edges = _dispatch(adjacency, num_nodes)
    if edge_weight is not None:
        if edges.weight is not None:
            raise ValueError(
                f"edge_weight was given beside a {type(adjacency).__name__} that has weights of "
                "its own; put the weights in one place"
            )
        edges = edges._replace(weight=edge_weight)
    if edges.weight is not None:
        check_weight_form(edges.weight, edges.index)
    return edges


def check_weight_form(weight: Any, index: Tensor) -> None:
    if not isinstance(weight, Tensor) or weight.is_complex() or weight.layout != torch.strided:
        got = f"{weight.layout} {weight.dtype}" if isinstance(weight, Tensor) else type(weight)
        raise TypeError(f"edge_weight must be a dense real tensor, got {got}")
    if weight.shape != (index.shape[1],):
        raise ValueError(
            f"edge_weight must have shape [{index.shape[1]}], one value for each edge, "
            f"got {list(weight.shape)}"
        )
    _checks.same_device("edge_weight", weight, "the graph", index)


def checked_num_nodes(index: Tensor, num_nodes: int | None) -> int:
    """Check the ids, and return N: as given, or one more than the largest id."""
    if index.shape[1] > MAX_COUNT:
        raise ValueError(f"a graph must have fewer than 2^31 edges, got {index.shape[1]}")
    low, high = map(int, torch.aminmax(index)) if index.numel() else (0, -1)
    if low < 0:
        raise ValueError(f"edge_index has the node id {low}; ids must be 0 or more")
    if num_nodes is None:
        if high >= MAX_COUNT:
            raise ValueError(
                f"edge_index has the node id {high}, but num_nodes must be below 2^31; "
                "number the nodes from 0"
            )
        return high + 1
    if num_nodes > MAX_COUNT:
        raise ValueError(f"num_nodes must be below 2^31, got {num_nodes}")
    if high >= num_nodes:
        raise ValueError(
            f"edge_index has the node id {high}, but num_nodes (the rows of the features) is "
            f"{num_nodes}; ids must be below it"
        )
    return num_nodes


def is_a(value: Any, module: str, name: str) -> bool:
    """isinstance without the import: nobody holds an object of a library that is not loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _dispatch(adjacency: Any, num_nodes: int | None) -> EdgeList:
    if isinstance(adjacency, Tensor):
        if adjacency.layout != torch.strided:
            return _from_torch_sparse(adjacency)
        if type(adjacency) is not Tensor and is_a(adjacency, "torch_geometric", "EdgeIndex"):
            return _from_edge_index(adjacency.as_tensor())._replace(  # type: ignore[attr-defined]
                num_nodes=_edge_index_size(adjacency, num_nodes)
            )
        return _from_edge_index(adjacency)
    if is_a(adjacency, "torch_geometric.data", "Data"):
        return _from_data(adjacency, num_nodes)
    if is_a(adjacency, "torch_sparse", "SparseTensor"):
        rows, columns, values = adjacency.coo()
        return EdgeList(torch.stack([columns, rows]), values, _side(adjacency.sparse_sizes()))
    if is_a(adjacency, "dgl", "DGLGraph"):
        if not adjacency.is_homogeneous:
            raise ValueError("a DGL graph must have one node type and one edge type, and no blocks")
        return EdgeList(torch.stack(adjacency.edges()), None, adjacency.num_nodes())
    if "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(adjacency):
        return _from_scipy(adjacency)
    raise TypeError(
        "adjacency must be an edge_index tensor, a sparse matrix (torch, torch_sparse or SciPy), "
        f"a PyG Data or a DGL graph, got {type(adjacency).__name__}"
    )


def _from_edge_index(index: Tensor) -> EdgeList:
    if index.dtype not in _checks.INDEX_DTYPES:
        raise TypeError(
            f"edge_index must be int32 or int64, got {index.dtype}; convert ids with .long(), "
            "or a dense matrix with .to_sparse()"
        )
    if index.dim() != 2 or index.shape[0] != 2:
        raise ValueError(
            f"edge_index must have shape [2, E], got {list(index.shape)}; "
            "transpose a list of pairs with .t()"
        )
    return EdgeList(index)


def _edge_index_size(edge_index: Any, num_nodes: int | None) -> int | None:
    # Only lower bounds: PyG fills in each side on demand, from the largest id that it sees.
    sides = [side for side in edge_index.sparse_size() if side is not None]
    if num_nodes is None and len(sides) == 1:
        num_nodes = checked_num_nodes(edge_index.as_tensor(), None)
    return max(sides if num_nodes is None else [*sides, num_nodes], default=None)


def _from_data(data: Any, num_nodes: int | None) -> EdgeList:
    adjacency = data.edge_index if data.edge_index is not None else getattr(data, "adj_t", None)
    if adjacency is None:
        raise ValueError("the Data object has neither edge_index nor adj_t")
    edges = read(adjacency, data.edge_weight, num_nodes)
    # Without one of these keys, `data.num_nodes` is a guess from the largest id.
    keys = data.keys()
    is_stated = any(key in ("x", "feat", "pos", "batch", "n_id") or "node" in key for key in keys)
    return edges._replace(num_nodes=data.num_nodes) if is_stated else edges


def _side(shape: Any) -> int:
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(f"an adjacency matrix must be square, [N, N], got shape {list(shape)}")
    if shape[0] > MAX_COUNT:
        raise ValueError(f"num_nodes must be below 2^31, got a matrix of shape {list(shape)}")
    return int(shape[0])


def _from_torch_sparse(matrix: Tensor) -> EdgeList:
    side = _side(matrix.shape)
    if matrix.layout == torch.sparse_csr:
        index = _expand(matrix.crow_indices(), matrix.col_indices(), side).flip(0)
    elif matrix.layout == torch.sparse_csc:
        index = _expand(matrix.ccol_indices(), matrix.row_indices(), side)
    elif matrix.layout == torch.sparse_coo and matrix.sparse_dim() == 2:
        return EdgeList(matrix._indices().flip(0), _coo_values(matrix, side), side)
    else:
        raise TypeError(f"a torch matrix must be plain COO, CSR or CSC, got {matrix.layout}")
    return EdgeList(index, matrix.values(), side)


def _coo_values(matrix: Tensor, side: int) -> Tensor:
    """In the stored order, although only a coalesced matrix has differentiable values."""
    if not matrix.requires_grad:
        return matrix._values()
    if matrix.is_coalesced():
        return matrix.values()
    rows, columns = index = matrix._indices()
    checked_num_nodes(index, side)  # coalescing trusts the ids
    _, entry, duplicates = (rows * side + columns).unique(return_inverse=True, return_counts=True)
    merged = matrix.coalesce().values()
    return matrix._values() + ((merged - merged.detach()) / duplicates)[entry]


def _expand(offsets: Tensor, minor: Tensor, side: int) -> Tensor:
    """[2, E]: the major and the minor index of each entry of a compressed matrix."""
    if len(offsets) != side + 1:
        problem = f"there are {len(offsets)}"
    elif offsets[0] != 0 or offsets[-1] != len(minor):
        problem = f"they go from {int(offsets[0])} to {int(offsets[-1])}"
    elif (offsets[1:] < offsets[:-1]).any():
        problem = "they decrease"
    else:
        major = torch.repeat_interleave(offsets.diff(), output_size=len(minor))
        return torch.stack([major, minor])
    raise ValueError(
        f"malformed CSR or CSC matrix: its {side + 1} offsets must rise from 0 to the number of "
        f"entries, {len(minor)}, but {problem}"
    )


def _from_scipy(matrix: Any) -> EdgeList:
    def tensor(array: Any) -> Tensor:
        return torch.from_numpy(np.require(array, requirements=["C", "W"]))

    side = _side(matrix.shape)
    if matrix.format in ("csr", "csc"):  # SciPy's own conversion trusts the offsets
        index = _expand(tensor(matrix.indptr), tensor(matrix.indices), side)
        index = index.flip(0) if matrix.format == "csr" else index
    else:
        matrix = matrix.tocoo()
        index = torch.stack([tensor(matrix.col), tensor(matrix.row)])
    return EdgeList(index, tensor(matrix.data), side)
