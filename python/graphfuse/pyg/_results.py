"""What `cached=True` keeps in SGConv and SSGConv: one result, for as long as it is right.

Entries live outside the layers, so that copies and pickles do not carry them.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .._graph import snapshots
from .._graph.cache import Stamp, stamp_of, vouches
from .._graph.view import GraphView
from .._torch import is_traced


class _Entry(NamedTuple):
    settings: Hashable
    graph: GraphView  # of snapshots, which nobody can edit
    x_stamp: Stamp | None
    x_copy: Tensor | None
    result: Tensor

    def serves(self, x: Tensor, graph: GraphView) -> bool:
        return (
            _is_same(self.graph.edges, graph.edges)
            and _is_same(self.graph.weight, graph.weight)
            and (vouches(self.x_stamp, stamp_of(x)) or _is_same(self.x_copy, x))
        )


_entries: WeakKeyDictionary[nn.Module, _Entry] = WeakKeyDictionary()


def reuse(
    layer: nn.Module, x: Tensor, graph: GraphView, settings: Hashable, compute: Callable[[], Tensor]
) -> Tensor:
    """`compute()`, or its last result if x, the graph and `settings` are provably unchanged."""
    if is_traced(x):
        return compute()
    if x.requires_grad or graph.learns_weight():
        forget(layer)  # fused optimisers skip the version counter
        return compute()
    entry, settings = _entries.get(layer), (settings, graph.rule)
    if entry and entry.settings == settings and entry.serves(x, graph):
        _entries[layer] = entry._replace(x_stamp=stamp_of(x))
        return entry.result
    # Most programs pass one tensor for ever, and need not pay for a copy of it.
    x_varies = entry is not None and not vouches(entry.x_stamp, stamp_of(x))
    del entry
    forget(layer)  # free the old result before making the new one
    with torch.inference_mode(False):  # training may want to save it for backward later
        result = compute()
    x_copy = x.clone() if x_varies and x.is_cpu else None
    _entries[layer] = _Entry(settings, graph, stamp_of(x), x_copy, result)
    return result


def forget(layer: nn.Module) -> None:
    _entries.pop(layer, None)


def _is_same(kept: Tensor | None, x: Tensor | None) -> bool:
    """Contents are compared on the CPU alone, since a GPU would have to be waited for."""
    if kept is None or x is None or kept is x:
        return kept is x
    is_alike = x.is_cpu and kept.dtype == x.dtype and kept.shape == x.shape
    return is_alike and snapshots.matches(kept.flatten(), x.flatten())
