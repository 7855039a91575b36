"""A PyG Data or an edge_index from `torch.save`, read without running any code that it names."""

import io
import pickle
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import serialization

from .arrays import Arrays, check_is_zip


def load(data: bytes) -> Arrays:
    if torch.__version__ < "2.6":  # CVE-2025-32434
        raise ValueError("a .pt file could run code before torch 2.6; save its arrays as a .npz")
    check_is_zip(data, "a file from torch.save since version 1.6")
    with _allowing_data(), torch.sparse.check_sparse_tensor_invariants():
        try:
            saved = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:  # torch's own message advises an unsafe load
            names = serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
            raise ValueError(
                f"it holds {', '.join(sorted(names)) or 'objects'}, and loading that could run "
                "code; save one Data of tensors, with torch.save(data, path)"
            ) from error
    if isinstance(saved, torch.Tensor):
        return Arrays.of_array(saved)
    if isinstance(saved, (tuple, list)) and saved and not any(map(_is_graph, saved[1:])):
        saved = saved[0]  # a data set of one graph, as in PyG's processed/data.pt
    if not _is_graph(saved):
        raise ValueError(f"expected one PyG Data, but it holds a {type(saved).__name__}")
    items = (saved if isinstance(saved, dict) else saved.to_dict()).items()
    stored = {str(name): value for name, value in items if value is not None}
    if "edge_index" in stored and isinstance(x := stored.get("x"), torch.Tensor):
        stored.setdefault("num_nodes", len(x))
    return Arrays(stored)


@contextmanager
def _allowing_data() -> Iterator[None]:
    from torch_geometric.data.data import Data, DataEdgeAttr, DataTensorAttr
    from torch_geometric.data.storage import AttrType, GlobalStorage

    before = serialization.get_safe_globals()  # with PyG's EdgeIndex, now that it is imported
    serialization.clear_safe_globals()
    serialization.add_safe_globals(
        [
            *(allowed for allowed in before if allowed is not defaultdict),
            *(Data, DataEdgeAttr, DataTensorAttr, GlobalStorage, AttrType),
            # A transformed Data holds a cache of this type, which torch refuses to fill.
            (lambda _: {}, "collections.defaultdict"),
        ]
    )
    try:
        yield
    finally:
        serialization.clear_safe_globals()
        serialization.add_safe_globals(before)


def _is_graph(value: object) -> bool:
    from torch_geometric.data import Data

    return isinstance(value, (Data, dict))
