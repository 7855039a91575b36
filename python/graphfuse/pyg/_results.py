"""What `cached=True` keeps in SGConv and SSGConv: one result, for as long as it is right.

Entries live outside the layers, so that copies and pickles do not carry them.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .._core import compat
from .._graph import cache
from .._graph.structure import Adjacency, Edges


class _Entry(NamedTuple):
    settings: Hashable
    inputs: tuple[Tensor | None, ...]  # copies of x, the edges and the weights
    result: Tensor


_entries: WeakKeyDictionary[nn.Module, _Entry] = WeakKeyDictionary()


def may_keep(x: Tensor) -> bool:
    return not (x.requires_grad or compat.is_traced(x) or compat.is_capturing(x))


def reuse(
    layer: nn.Module, x: Tensor, graph: Edges, settings: Hashable, compute: Callable[[], Tensor]
) -> Tensor:
    """`compute()`, or its last result if x, the graph and `settings` are all equal."""
    entry, settings = _entries.get(layer), (settings, graph.rule, x.dtype)
    if entry is not None and entry.settings == settings:
        pairs = zip(entry.inputs, (x, graph.pairs, graph.weight), strict=True)
        if all(cache.are_equal([(kept, given) for kept, given in pairs if kept is not given])):
            return entry.result
    del entry
    forget(layer)  # free the old result before making the new one
    with torch.inference_mode(False):  # training may want to save it for backward later
        result = compute()
    is_snapshot = isinstance(graph.layout, Adjacency)
    weight = graph.weight if is_snapshot or graph.weight is None else graph.weight.clone()
    _entries[layer] = _Entry(settings, (x.clone(), graph.pairs, weight), result)
    return result


def forget(layer: nn.Module) -> None:
    _entries.pop(layer, None)
