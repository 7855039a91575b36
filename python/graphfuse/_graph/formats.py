"""Reading every accepted adjacency format as a list of edges."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core import checks, compat
from .structure import Bounds, Edges, Size

MAX_COUNT = 2**31 - 1  # ids and edge offsets are 32-bit
_INFERRED_NODES, _INFERRED_NODES_PER_EDGE = 10_000_000, 100  # docs/limits.md states both


class Batch(NamedTuple):
    ids: Tensor  # [N]: each node's graph
    size: int | None  # the number of graphs, if it is known


def read(
    adjacency: object, size: Bounds = (None, None), names: tuple[str, str] | None = None
) -> Edges:
    """The result may share memory with the user's object, and its ids are not yet checked.

    `size` is as the caller knows it, by these `names`, for formats that give only a lower bound.
    """
    if is_a(adjacency, "torch_geometric", "EdgeIndex"):
        return _from_pyg_index(adjacency, size, names)
    edges = _from_other(adjacency, size)
    if edges.weight is not None:
        check_weight_form(edges.weight, edges.pairs)
    return edges


def read_weighted(adjacency: object, weight: object, size: Bounds = (None, None)) -> Edges:
    edges = read(adjacency, size)
    if weight is None:
        return edges
    return edges.with_weight(given_weight(weight, edges, adjacency))


def given_weight(
    edge_weight: object, edges: Edges, adjacency: object, heads: int | None = None
) -> Tensor:
    """`edge_weight` as [E] or [E, heads], if the `edges` of `adjacency` have no weights."""
    if edges.weight is not None:
        raise ValueError(
            f"edge_weight was given beside a {type(adjacency).__name__} that has weights of "
            "its own; put the weights in one place"
        )
    weight = without_unit_axis(as_tensor(edge_weight), heads)
    check_weight_form(weight, edges.pairs, heads)
    return weight


def without_unit_axis(weight: Tensor, heads: int | None = None) -> Tensor:
    """DGL's weights are [E, 1] or [E, H, 1], and PyG takes the first too."""
    if not isinstance(weight, Tensor) or weight.dim() < 2 or weight.layout != torch.strided:
        return weight
    if heads is not None and weight.dim() == 3 and weight.shape[2] == 1:
        weight = weight[..., 0]
    return weight[:, 0] if weight.shape[1:] == (1,) else weight


def check_weight_form(weight: object, edges: Tensor, heads: int | None = None) -> None:
    if not isinstance(weight, Tensor) or weight.is_complex() or weight.layout != torch.strided:
        got = f"{weight.layout} {weight.dtype}" if isinstance(weight, Tensor) else type(weight)
        raise TypeError(f"edge_weight must be a dense real tensor, got {got}")
    has_heads = heads is not None and weight.dim() == 2
    if weight.shape != ((edges.shape[1], heads) if has_heads else (edges.shape[1],)):
        by_head = "" if heads is None else f"or [{edges.shape[1]}, {heads}] for each head too, "
        raise ValueError(
            f"edge_weight must have shape [{edges.shape[1]}], one value for each edge, "
            f"{by_head}got {list(weight.shape)}"
        )
    checks.same_device("edge_weight", weight, "the graph", edges)


def unless_ones(weight: Tensor | None) -> Tensor | None:
    """None for fixed weights that are all 1, since the kernels are faster without."""
    if weight is None or weight.requires_grad or torch.jit.is_tracing():
        return weight
    return None if (weight == 1).all() else weight


def side(size: Size) -> int:
    if size[0] != size[1]:
        raise ValueError(
            f"a propagation needs a square graph, [N, N], but this one is rectangular, with "
            f"{size[0]} sources and {size[1]} targets"
        )
    return size[0]


def check_counts(num_edges: int, size: Size | None) -> None:
    if num_edges > MAX_COUNT:
        raise ValueError(f"a graph must have fewer than 2^31 edges, got {num_edges}")
    if size is not None and max(size) > MAX_COUNT:
        raise ValueError(f"num_nodes must be below 2^31, got {max(size)}")


def inferred_size(num_nodes: int, num_edges: int) -> Size:
    """The size for a largest id of `num_nodes` - 1, unless that id is more likely a label."""
    if num_nodes > (limit := max(_INFERRED_NODES, _INFERRED_NODES_PER_EDGE * num_edges)):
        raise ValueError(
            f"edge_index has the node id {num_nodes - 1}, but with {num_edges} edges the limit is "
            f"{limit} nodes unless their number is stated; renumber the nodes from 0, as "
            "edge_index.unique(return_inverse=True)[1] does, or if that many are meant, pass "
            f"Graph(edge_index, num_nodes={num_nodes})"
        )
    return num_nodes, num_nodes


def settled_size(edges: Tensor, size: Bounds) -> Size:
    """`size`, or where no features tell how many sources there are, one that holds the ids."""
    num_sources, num_targets = size
    if num_targets is None:
        return check_ids(edges, None)[0]
    if num_sources is not None:
        return num_sources, num_targets
    (count, _), _ = check_ids(edges, None, is_part=True)
    if count <= num_targets:
        return num_targets, num_targets
    return inferred_size(count, edges.shape[1])[0], num_targets


def check_ids(
    edges: Tensor, size: Size | None, *also: Tensor, is_part: bool = False
) -> tuple[Size, list[int]]:
    """The size, by default one more than the largest id; and `also`, read in the same wait.

    A part of a graph may have few edges for its ids, so `inferred_size` is left to the caller.
    """
    check_counts(edges.shape[1], size)
    if edges.numel() == 0:
        return size or (0, 0), [int(count) for count in also]
    ends = {"node": edges}
    if size is not None and size[0] != size[1]:
        ends = {"source": edges[0], "target": edges[1]}
    found = compat.read_all([*(limit for ids in ends.values() for limit in ids.aminmax()), *also])
    for i, name in enumerate(ends):
        low, high = found[2 * i : 2 * i + 2]
        if low < 0:
            raise ValueError(f"edge_index has the {name} id {low}; ids must be 0 or more")
        if high >= (MAX_COUNT if size is None else size[i]):
            if size is None:
                rule = "num_nodes must be below 2^31; number the nodes from 0"
            elif name != "node":
                rule = f"there are {size[0]} sources, in row 0, and {size[1]} targets, in row 1"
            else:
                rule = f"num_nodes (the rows of the features) is {size[i]}; ids must be below it"
                if edges[0].max() < size[0]:
                    rule += ". A rectangular graph needs its own count of targets, num_targets"
            raise ValueError(f"edge_index has the {name} id {high}, but {rule}")
    if size is None:
        size = (high + 1, high + 1) if is_part else inferred_size(high + 1, edges.shape[1])
    return size, found[2 * len(ends) :]


def is_a(value: object, module: str, name: str) -> bool:
    """isinstance without the import: nobody holds an object of a library that is not loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_scipy(value: object) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(value)


def batch_of(adjacency: Any) -> Batch | None:
    """Each node's graph, if `adjacency` is a batch of PyG's or DGL's with more than one."""
    if is_a(adjacency, "torch_geometric.data", "Data") and adjacency.batch is not None:
        size = getattr(adjacency, "num_graphs", None)
        return None if size == 1 else Batch(adjacency.batch, size)
    if is_a(adjacency, "dgl", "DGLGraph") and adjacency.batch_size > 1 and adjacency.is_homogeneous:
        counts, num_nodes = adjacency.batch_num_nodes(), adjacency.num_nodes()
        return Batch(torch.repeat_interleave(counts, output_size=num_nodes), adjacency.batch_size)
    return None


def _from_other(adjacency: Any, size: Bounds) -> Edges:
    if isinstance(adjacency, Tensor) and adjacency.layout != torch.strided:
        return _from_torch_sparse(adjacency)
    if isinstance(adjacency, (Tensor, np.ndarray)):
        return Edges(checks.edge_index(as_tensor(adjacency)))
    is_pair = isinstance(adjacency, (tuple, list)) and len(adjacency) == 2
    if is_pair and all(isinstance(ids, (Tensor, np.ndarray)) for ids in adjacency):
        sources, targets = map(as_tensor, adjacency)
        if sources.dim() != 1 or sources.shape != targets.shape:
            shapes = f"{list(sources.shape)} and {list(targets.shape)}"
            raise ValueError(f"a (source, target) pair must be two vectors [E], got {shapes}")
        return Edges(
            torch.stack([checks.edge_index(ids.expand(2, -1))[0] for ids in (sources, targets)])
        )
    if is_a(adjacency, "torch_geometric.data", "Data"):
        return _from_data(adjacency, size)
    if is_a(adjacency, "torch_sparse", "SparseTensor"):
        rows, columns, values = adjacency.coo()
        return Edges(torch.stack([columns, rows]), values, _size(adjacency.sparse_sizes()))
    if is_a(adjacency, "dgl", "DGLGraph"):
        if len(adjacency.canonical_etypes) != 1:
            raise ValueError("a DGL graph must have one edge type; pass graph[edge_type]")
        source, _, target = adjacency.canonical_etypes[0]
        stated = adjacency.num_src_nodes(source), adjacency.num_dst_nodes(target)
        *ends, ids = adjacency.edges(form="all", order=None)  # only COO can sort by id itself
        stored = torch.stack(ends)
        return Edges(torch.empty_like(stored).index_copy_(1, ids.long(), stored), None, stated)
    if is_scipy(adjacency):
        return _from_scipy(adjacency)
    if is_a(adjacency, "networkx", "Graph"):
        raise TypeError(
            f"adjacency is a networkx {type(adjacency).__name__}; pass "
            "networkx.to_scipy_sparse_array(graph).T, whose rows are in the order of graph.nodes"
        )
    raise TypeError(
        "adjacency must be an edge_index tensor, a (source, target) pair, a sparse matrix (torch, "
        f"torch_sparse or SciPy), a PyG Data or a DGL graph, got {type(adjacency).__name__}"
    )


def as_tensor(array: Any) -> Tensor:
    is_numpy = isinstance(array, np.ndarray)
    return torch.from_numpy(np.require(array, requirements=["C", "W"])) if is_numpy else array


def _from_pyg_index(edge_index: Any, size: Bounds, names: tuple[str, str] | None) -> Edges:
    # Its sizes are only lower bounds: PyG fills in each on demand, from the largest id it sees.
    edges, (S, T) = checks.edge_index(edge_index.as_tensor()), edge_index.sparse_size()
    if names is not None:
        if (
            size[0] is not None
            and size[1] is not None
            and ((S or 0) > size[0] or (T or 0) > size[1])
        ):
            raise ValueError(
                f"the EdgeIndex has sparse_size {(S, T)}, but {names[0]} has {size[0]} rows and "
                f"{names[1]}, by default as many, is {size[1]}; neither may be smaller"
            )
        return Edges(edges)
    if size[0] is None and (S is None) != (T is None):
        size, _ = check_ids(edges, None)
    if size[0] is not None and size[1] is not None and size[0] != size[1]:
        return Edges(edges, None, (max(S or 0, size[0]), max(T or 0, size[1])))
    known = [count for count in (S, T, *size) if count is not None]
    return Edges(edges, None, (max(known), max(known)) if known else None)


def _from_data(data: Any, size: Bounds) -> Edges:
    adjacency = data.edge_index if data.edge_index is not None else getattr(data, "adj_t", None)
    if adjacency is None:
        raise ValueError("the Data object has neither edge_index nor adj_t")
    found = read_weighted(adjacency, data.edge_weight, size)
    # Without one of these keys, `data.num_nodes` is a guess from the largest id.
    keys = data.keys()
    is_stated = any(key in ("x", "feat", "pos", "batch", "n_id") or "node" in key for key in keys)
    is_square = found.size is None or found.size[0] == found.size[1]
    holder = data.stores[0] if torch.compiler.is_compiling() else data  # Dynamo fails on Data's
    return found._replace(size=(holder.num_nodes,) * 2) if is_stated and is_square else found


def _size(shape: Sequence[int]) -> Size:
    if len(shape) != 2:
        raise ValueError(f"an adjacency matrix must have two dimensions, got shape {list(shape)}")
    if max(shape) > MAX_COUNT:
        raise ValueError(f"num_nodes must be below 2^31, got a matrix of shape {list(shape)}")
    return int(shape[1]), int(shape[0])


def _from_torch_sparse(matrix: Tensor) -> Edges:
    size = _size(matrix.shape)
    if matrix.layout == torch.sparse_csr:
        edges = _expand(matrix.crow_indices(), matrix.col_indices(), size[1]).flip(0)
    elif matrix.layout == torch.sparse_csc:
        edges = _expand(matrix.ccol_indices(), matrix.row_indices(), size[0])
    elif matrix.layout == torch.sparse_coo and matrix.sparse_dim() == 2:
        edges = compat.stored_indices(matrix).flip(0)
        return Edges(edges, _coo_values(matrix, edges, size), size)
    else:
        raise TypeError(f"a torch matrix must be plain COO, CSR or CSC, got {matrix.layout}")
    return Edges(edges, matrix.values(), size)


def _coo_values(matrix: Tensor, edges: Tensor, size: Size) -> Tensor:
    """In the stored order, although only a coalesced matrix has differentiable values."""
    if matrix.is_coalesced() or not matrix.requires_grad:
        return matrix.values() if matrix.requires_grad else compat.stored_values(matrix)
    check_ids(edges, size)  # coalescing trusts the ids
    _, entry, copies = (edges[1] * size[0] + edges[0]).unique(
        return_inverse=True, return_counts=True
    )
    merged = matrix.coalesce().values()
    return compat.stored_values(matrix) + ((merged - merged.detach()) / copies)[entry]


def _expand(offsets: Tensor, minor: Tensor, lines: int) -> Tensor:
    """[2, E]: the major and the minor index of each entry of a compressed matrix."""
    if len(offsets) != lines + 1:
        problem = f"there are {len(offsets)}"
    elif offsets[0] != 0 or offsets[-1] != len(minor):
        problem = f"they go from {int(offsets[0])} to {int(offsets[-1])}"
    elif (offsets[1:] < offsets[:-1]).any():
        problem = "they decrease"
    else:
        return torch.stack([torch.repeat_interleave(offsets.diff(), output_size=len(minor)), minor])
    raise ValueError(
        f"malformed CSR or CSC matrix: its {lines + 1} offsets must rise from 0 to the number of "
        f"entries, {len(minor)}, but {problem}"
    )


def _from_scipy(matrix: Any) -> Edges:
    """An edge for each nonzero, so that equal matrices are equal graphs.

    In a torch matrix a stored zero stays an edge, since it may be learnt.
    """
    stored = _scipy_as_stored(matrix)
    if stored.pairs.numel() == 0:
        return stored
    check_ids(stored.pairs, stored.size)  # SciPy would not check the ids
    merged = matrix.tocsr(copy=True)
    # An edit may have outdated these flags.
    merged.has_sorted_indices = merged.has_canonical_format = False
    merged.sum_duplicates()
    merged.eliminate_zeros()
    return stored if merged.nnz == stored.pairs.shape[1] else _scipy_as_stored(merged)


def _scipy_as_stored(matrix: Any) -> Edges:
    size, by_rows = _size(matrix.shape), matrix.format == "csr"
    if by_rows or matrix.format == "csc":  # SciPy's own conversion trusts the offsets
        edges = _expand(as_tensor(matrix.indptr), as_tensor(matrix.indices), size[by_rows])
        return Edges(edges.flip(0) if by_rows else edges, as_tensor(matrix.data), size)
    matrix = matrix.tocoo()
    edges = torch.stack([as_tensor(matrix.col), as_tensor(matrix.row)])
    return Edges(edges, as_tensor(matrix.data), size)
