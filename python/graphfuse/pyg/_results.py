"""What `cached=True` keeps in SGConv and SSGConv: one result, for as long as it is right.

Entries live outside the layers, so that copies and pickles do not carry them.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .._graph.cache import Stamp, stamp_of, vouches
from .._graph.view import GraphView
from .._torch import is_traced


class _Entry(NamedTuple):
    stamps: list[Stamp | None]
    settings: Hashable
    result: Tensor


_entries: WeakKeyDictionary[nn.Module, _Entry] = WeakKeyDictionary()


def reuse(
    layer: nn.Module, x: Tensor, graph: GraphView, settings: Hashable, compute: Callable[[], Tensor]
) -> Tensor:
    """`compute()`, or its last result if x, the graph and `settings` are provably unchanged."""
    inputs = [x, graph.edges] if graph.weight is None else [x, graph.edges, graph.weight]
    if is_traced(x):
        return compute()
    if any(tensor.requires_grad for tensor in inputs):
        forget(layer)  # fused optimisers skip the version counter
        return compute()
    stamps, settings = [stamp_of(tensor) for tensor in inputs], (settings, graph.rule, len(inputs))
    entry = _entries.get(layer)
    if entry and entry.settings == settings and all(map(vouches, entry.stamps, stamps)):
        return entry.result
    del entry
    forget(layer)  # free the old result before making the new one
    with torch.inference_mode(False):  # training may want to save it for backward later
        result = compute()
    _entries[layer] = _Entry(stamps, settings, result)
    return result


def forget(layer: nn.Module) -> None:
    _entries.pop(layer, None)
