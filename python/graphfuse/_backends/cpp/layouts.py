"""Native layouts, built on first use and kept with their graph."""

import ctypes
import weakref
from typing import Any

import torch
from torch import Tensor

from ... import _memory
from ..._primitives import Adjacency, Operator, Structure
from . import native, plan
from .native import address

CACHES = plan.Caches(max(native.cache_bytes(1), 32 << 10), max(native.cache_bytes(2), 256 << 10))


class Layout:
    def __init__(self, edges: Any, options: Any) -> None:
        self.handle = ctypes.c_void_p()
        native.build_layout(edges, options, torch.get_num_threads(), ctypes.byref(self.handle))
        # Not at exit, when a daemon thread may still be inside a kernel.
        weakref.finalize(self, native.free_layout, self.handle).atexit = False


def edge_list(edges: Tensor, num_nodes: int, transposed: bool = False) -> Any:
    count, source = edges.shape[1], address(edges) or 0
    target = source + count * edges.element_size()
    rows, columns = (source, target) if transposed else (target, source)
    return native.EdgeList(rows, columns, count, num_nodes)


def bind(operator: Operator, x: Tensor, steps: int) -> Any:
    """The native form of `operator`, laid out for `steps` steps on matrices like x."""
    adjacency, structure = operator.adjacency, operator.adjacency.structure
    row_bytes = x.shape[1] * x.element_size()
    chosen = plan.choose(structure.num_nodes, structure.edges.shape[1], row_bytes, steps, CACHES)
    key = ("cpp", operator.transposed, *chosen[:3], adjacency.weight is not None)
    layout = structure.memo.remember(key, lambda: _build(structure, *key[1:]))
    dtype = operator.row_scale.dtype
    weights = adjacency.memo.remember((key, dtype), lambda: _arrange(adjacency, layout, dtype))
    vectors = operator.row_scale, operator.col_scale, operator.diagonal, operator.left
    return native.Operator(
        layout.handle,
        *map(address, (weights, *vectors, operator.right)),
        operator.gain,
        chosen.panel_bytes,
        chosen.streams,
    )


def _build(structure: Structure, transposed: bool, *options: int) -> Layout:
    edges = edge_list(structure.edges, structure.num_nodes, transposed)
    return Layout(edges, native.LayoutOptions(*options))


def _arrange(adjacency: Adjacency, layout: Layout, dtype: torch.dtype) -> Tensor | None:
    if adjacency.weight is None:
        return None
    weight = adjacency.weight.to(dtype)
    out = _memory.empty(weight, (native.layout_slots(layout.handle),))
    native.arrange_weights(
        native.context(0, 0, dtype), layout.handle, address(weight), address(out)
    )
    return out
