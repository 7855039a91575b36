"""`accelerate`, and its summary. `pyg/_swap.py` knows PyG's layers."""

import logging
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from ._core.public import public
from ._ops.dropout.api import FusedDropout

_log = logging.getLogger("graphfuse")
_NAMES_SHOWN = 4


class Fate(NamedTuple):
    """What became of one layer."""

    path: str
    layer: nn.Module
    is_fused: bool
    why_left: str | None = None
    caveats: tuple[str, ...] = ()


@public()
def accelerate(model: nn.Module, *, dropout: bool = False) -> nn.Module:
    """Swap the supported PyG layers of `model` for fused ones, in place, and return it.

    The layers keep their Parameters, so an existing optimiser goes on working. `dropout=True` also
    swaps each `nn.Dropout` for a `FusedDropout`, which changes the masks that a seed gives.

    >>> from torch_geometric.nn import GCNConv
    >>> type(gf.accelerate(GCNConv(16, 8)))
    <class 'graphfuse.pyg.GCNConv'>
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not isinstance(dropout, bool):
        raise TypeError(f"dropout must be True or False, got {dropout!r}; each layer keeps its p")
    fates: list[Fate] = []
    if not dropout or "torch_geometric" in sys.modules:  # otherwise the model has no PyG layer
        from .pyg._swap import swap_layers  # PyG is optional, and slow to import

        fates += map(Fate._make, swap_layers(model))
    if dropout:
        fates += _swap_dropouts(model)
    _report(model, fates)
    return model


def _swap_dropouts(model: nn.Module) -> Iterator[Fate]:
    for path, layer in model.named_modules():
        if isinstance(layer, FusedDropout):
            yield Fate(path, layer, True, "it is fused already")
        elif type(layer) is nn.Dropout and "forward" not in vars(layer):
            layer.__class__ = FusedDropout
            layer.activation = None  # type: ignore[assignment]
            yield Fate(path, layer, True)
        elif isinstance(layer, nn.Dropout):
            yield Fate(path, layer, False, "its forward may compute something else")


def _report(model: nn.Module, fates: list[Fate]) -> None:
    """Layers of one kind that had the same fate share a line."""
    paths: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for path, layer, _, why_left, caveats in fates:
        outcome = ("swapped ", "") if why_left is None else ("left ", f": {why_left}")
        for before, after in [outcome, *(("", f" {caveat}") for caveat in caveats)]:
            paths[before, type(layer).__name__, after].append(path or "the model")
    lines = ""
    for (before, kind, after), names in paths.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        lines += f"\n  {before}{', '.join(names[:_NAMES_SHOWN])}{more} ({kind}){after}"

    swapped = sum(fate.why_left is None for fate in fates)
    leaves_any = not all(fate.is_fused for fate in fates)
    total = f"swapped {swapped} of {len(fates)} layers"
    level = logging.WARNING if swapped and leaves_any else logging.INFO
    if not any(fate.is_fused for fate in fates):
        total, level = "found no layer to swap", logging.WARNING
    _log.log(level, "accelerate %s in %s%s", total, type(model).__name__, lines)
