"""`graphfuse.accelerate`."""

import logging
from collections import defaultdict
from collections.abc import Iterator

from torch import nn
from torch_geometric.nn import MessagePassing

from .. import pyg as drop_ins
from .._graph.formats import is_a
from . import _obstacles
from ._base import FusedLayer

_log = logging.getLogger("graphfuse")

_FUSED = {cls._pyg_class: cls for cls in (getattr(drop_ins, name) for name in drop_ins.__all__)}
_PYG_CACHES = ("_cached_edge_index", "_cached_adj_t", "_cached_x", "_cached_h")
_NAMES_SHOWN = 4


class _Summary:
    """Layers that had the same fate share a line."""

    def __init__(self) -> None:
        self._paths: dict[tuple[str, str], list[str]] = defaultdict(list)

    def add(self, line: str, path: str, layer: nn.Module) -> None:
        """`line` has {} where the layers go."""
        self._paths[line, type(layer).__name__].append(path or "the model")

    def __str__(self) -> str:
        lines = []
        for (line, kind), paths in self._paths.items():
            more = f" and {len(paths) - _NAMES_SHOWN} more" if len(paths) > _NAMES_SHOWN else ""
            layers = f"{', '.join(paths[:_NAMES_SHOWN])}{more} ({kind})"
            lines.append("\n  " + line.replace("{}", layers, 1))
        return "".join(lines)


def swap_layers(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    layers = [pair for pair in model.named_modules() if isinstance(pair[1], MessagePassing)]
    summary, swapped, has_caveats = _Summary(), 0, False
    for path, layer in layers:
        if reason := _why_left(layer):
            summary.add(f"left {{}}: {reason}", path, layer)
            has_caveats |= not isinstance(layer, FusedLayer)
            continue
        _swap(layer)
        swapped += 1
        summary.add("swapped {}", path, layer)
        for caveat in _caveats(layer):
            summary.add(f"{{}} {caveat}", path, layer)
            has_caveats = True

    outcome = f"swapped {swapped} of {len(layers)} PyG layers"
    level = logging.WARNING if swapped and has_caveats else logging.INFO
    if not any(isinstance(layer, FusedLayer) for _, layer in layers):
        outcome, level = "found no layer to swap", logging.WARNING
    _log.log(level, "accelerate %s in %s%s", outcome, type(model).__name__, str(summary))
    return model


def _own_class(layer: MessagePassing) -> type:
    """`fully_shard` gives a module a new class, with the module's own as its last base."""
    is_sharded = any(
        is_a(layer, f"torch.distributed.{home}", "FSDPModule")
        for home in ("fsdp", "_composable.fsdp")  # the second before torch 2.6
    )
    return type(layer).__bases__[-1] if is_sharded else type(layer)


def _why_left(layer: MessagePassing) -> str | None:
    if isinstance(layer, FusedLayer):
        return "it is fused already"
    if (fused := _FUSED.get(_own_class(layer))) is None:
        is_subclass = isinstance(layer, tuple(_FUSED))
        return "a subclass may compute something else" if is_subclass else "it has no fused form"
    if _obstacles.reduction(layer) not in fused._reductions:
        return f"aggr={layer.aggr!r} needs per-edge messages"
    if "forward" in vars(layer):
        return "its forward was replaced"
    return None


def _swap(layer: MessagePassing) -> None:
    cls, own = type(layer), _own_class(layer)
    fused = _FUSED[own]
    if cls is not own:
        fused = type(cls.__name__, (*cls.__bases__[:-1], fused), dict(vars(cls)))
    # The object stays, and with it its Parameters, its hooks and every reference to it.
    layer.__class__ = fused
    for cache in _PYG_CACHES:
        if hasattr(layer, cache):
            setattr(layer, cache, None)


def _caveats(layer: FusedLayer) -> Iterator[str]:
    if reason := _obstacles.in_layer(layer, layer._reductions):
        yield f"takes PyG's path for as long as {reason}"
    differs = "now differs from PyG"
    if isinstance(layer, drop_ins.APPNP) and layer.dropout > 0:
        yield f"{differs}: edge dropout draws a fresh mask at each hop, where PyG's compounds"
    if getattr(layer, "cached", False):
        caches_x = isinstance(layer, (drop_ins.SGConv, drop_ins.SSGConv))
        inputs = "x or the graph" if caches_x else "the graph"
        yield f"{differs}: cached=True notices when {inputs} changes, where PyG keeps the first"
