"""Files of named arrays: a .npz, a .mat, or the attributes of a PyG Data."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .edges import FileEdges, check_size

_CSR = ("data", "indices", "indptr", "shape")
_SCIPY = {"format", *_CSR, "row", "col", "coords", "offsets", "_is_array"}
_MATLAB = dict.fromkeys(["a", "adj", "adjacency", "network"], "adj_t")
_MATLAB |= {"x": "x", "attributes": "x", "y": "y", "label": "y", "group": "y"}


class Arrays:
    """Reads an array when it is asked for, and remembers those that never were."""

    def __init__(self, stored: Mapping[str, Any], npz: bytes = b"") -> None:
        self._stored, self._npz = stored, npz
        self.unused = set(stored)

    @classmethod
    def of_npz(cls, data: bytes) -> "Arrays":
        check_is_zip(data, "a .npz file")
        return cls(np.load(io.BytesIO(data), allow_pickle=False), data)

    @classmethod
    def of_array(cls, array: Any) -> "Arrays":
        """One array, whose shape tells what it is."""
        if getattr(array, "layout", torch.strided) != torch.strided:
            return cls({"adj_t": array})
        if array.ndim != 2 or list(array.shape).count(2) != 1:
            raise ValueError(
                f"one array must be edges of shape [2, E] or [E, 2], not {list(array.shape)}; "
                "save a matrix as a sparse one, or name the array edge_index in a .npz"
            )
        return cls({"edge_index" if len(array) == 2 else "edges": array})

    @classmethod
    def of_matlab(cls, data: bytes) -> "Arrays":
        """SuiteSparse keeps its variables in a struct, Problem."""
        import scipy.io
        import scipy.sparse

        loaded = scipy.io.loadmat(io.BytesIO(data), simplify_cells=True)
        loaded = loaded["Problem"] if isinstance(loaded.get("Problem"), dict) else loaded
        names = sorted((k for k in loaded if not k.startswith("__")), reverse=True)  # A after a
        stored = {_MATLAB.get(k.lower(), k): loaded[k] for k in names}
        if "adj_t" not in stored:
            square = [
                k for k, x in stored.items() if scipy.sparse.issparse(x) and len(set(x.shape)) == 1
            ]
            if len(square) != 1:
                raise ValueError(
                    f"expected one sparse square matrix, or one named A, in {sorted(stored)}"
                )
            stored["adj_t"] = stored.pop(square[0])
        return cls(stored | {"adj_t": scipy.sparse.coo_array(stored["adj_t"])})

    def take(self, *names: str) -> Any:
        """The first of these names that is stored, as NumPy's array or SciPy's; or else None."""
        for name in names:
            if name in self.unused:
                self.unused.remove(name)
                return _as_array(name, self._stored)
            if self.unused.issuperset(f"{name}_{part}" for part in _CSR):  # as Coauthor stores one
                import scipy.sparse

                *parts, shape = (self.take(f"{name}_{part}") for part in _CSR)
                matrix = scipy.sparse.csr_array(tuple(parts), shape=tuple(shape))
                matrix.check_format()
                return matrix
        return None

    def take_graph(self) -> FileEdges:
        if self._npz and "format" in self.unused:
            import scipy.sparse

            self.unused -= _SCIPY
            return _of_matrix(scipy.sparse.load_npz(io.BytesIO(self._npz)))
        if (index := self.take("edge_index")) is not None:
            return self._of_index(_ids("edge_index", index, ends_axis=0))
        if (matrix := self.take("adj_t")) is not None:
            return _of_matrix(matrix)
        if (pairs := self.take("edges")) is not None:
            return _listed_once(self._of_index(_ids("edges", pairs, ends_axis=1)))
        if (matrix := self.take("adj")) is not None:
            return _listed_once(_of_matrix(matrix))
        raise ValueError(
            "expected a matrix from scipy.sparse.save_npz, or an array named edge_index, edges or "
            f"adj_data, found {sorted(self._stored)}"
        )

    def _of_index(self, index: np.ndarray) -> FileEdges:
        stated = self.take("num_nodes")
        if stated is None:
            count = int(index.max(initial=0)) + 1 if index.size else 0
        elif stated.size == 1 and stated.item() >= 0 and stated.item() % 1 == 0:
            count = int(stated.item())
        else:
            raise ValueError(f"num_nodes must be one whole number, 0 or more, got {stated}")
        check_size(count, count, index.shape[1])
        weight = self.take("edge_weight", "edge_weights", "weights", "weight")
        weight = None if weight is None else torch.tensor(weight)
        pairs = torch.from_numpy(index.astype(np.int64))
        return FileEdges(pairs, weight, None if stated is None else count)


def check_is_zip(data: bytes, kind: str) -> None:
    if not data.startswith(b"PK"):
        raise ValueError(f"it is not a zip archive, as {kind} is")
    if b"PK\x05\x06" not in data[-(2**16) - 22 :]:  # the record that ends an archive
        raise ValueError("it is truncated")


def _as_array(name: str, stored: Mapping[str, Any]) -> Any:
    try:
        value = stored[name]
    except ValueError as error:
        raise ValueError(f"{name} must be a plain array, not Python objects: {error}") from error
    if not isinstance(value, Tensor):
        return value if hasattr(value, "tocoo") else np.asarray(value)
    value = value.detach().float() if value.dtype == torch.bfloat16 else value.detach()
    if value.layout == torch.strided:
        return value.numpy()
    import scipy.sparse

    entries = value.to_sparse_coo().coalesce()
    parts = entries.values().numpy(), tuple(entries.indices().numpy())
    return scipy.sparse.coo_array(parts, shape=tuple(value.shape))


def _ids(name: str, ids: np.ndarray, ends_axis: int) -> np.ndarray:
    if ids.dtype.kind not in "iu" or ids.ndim != 2 or ids.shape[ends_axis] != 2:
        raise ValueError(
            f"{name} must be integers of shape {'[E, 2]' if ends_axis else '[2, E]'}, got "
            f"{ids.dtype} of shape {list(ids.shape)}"
        )
    return ids.T if ends_axis else ids


def _of_matrix(matrix: Any) -> FileEdges:
    if isinstance(matrix, np.ndarray):
        raise ValueError("its adjacency matrix is dense; store it as a sparse one")
    check_size(matrix.shape[0], matrix.shape[-1], matrix.nnz)
    return FileEdges.of_matrix(matrix)


def _listed_once(graph: FileEdges) -> FileEdges:
    """Undirected data sets are stored so. One that lists some pair both ways is directed."""
    is_loop = graph.pairs[0] == graph.pairs[1]
    return graph._replace(undirected=not (graph.has_reverse() & ~is_loop).any())
