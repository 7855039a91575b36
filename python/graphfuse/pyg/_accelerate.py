"""`graphfuse.accelerate`."""

import logging
from collections.abc import Iterator

from torch import nn
from torch_geometric import nn as pyg

from ._base import FusedLayer, needs_messages, sums
from ._layers import APPNP, GCN2Conv, GCNConv, LGConv, SGConv, SSGConv

_log = logging.getLogger("graphfuse")

_FUSED = {
    pyg.APPNP: APPNP,
    pyg.GCNConv: GCNConv,
    pyg.GCN2Conv: GCN2Conv,
    pyg.LGConv: LGConv,
    pyg.SGConv: SGConv,
    pyg.SSGConv: SSGConv,
}
_PYG_CACHES = ("_cached_edge_index", "_cached_adj_t", "_cached_x", "_cached_h")


def swap_layers(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    layers = [pair for pair in model.named_modules() if isinstance(pair[1], pyg.MessagePassing)]
    for path, layer in layers:
        name = f"{path or 'the model'} ({type(layer).__name__})"
        if reason := _why_left(layer):
            _log.info("left %s: %s", name, reason)
            continue
        _swap(layer)
        _log.info("swapped %s", name)
        if reason := needs_messages(layer):
            _log.info("%s takes PyG's path for as long as %s", name, reason)
        for change in _changes(layer):
            _log.warning("%s now differs from PyG: %s", name, change)

    if any(isinstance(layer, FusedLayer) for _, layer in layers):
        _log.info("swapped layers refuse edge_weight beside a sparse matrix, where PyG ignores it")
    else:
        _log.warning("accelerate found no layer to swap in %s", type(model).__name__)
    return model


def _why_left(layer: pyg.MessagePassing) -> str | None:
    if isinstance(layer, FusedLayer):
        return "it is fused already"
    if type(layer) not in _FUSED:
        is_subclass = isinstance(layer, tuple(_FUSED))
        return "a subclass may compute something else" if is_subclass else "it has no fused form"
    if not sums(layer):
        return f"aggr={layer.aggr!r} needs per-edge messages"
    if "forward" in vars(layer):
        return "its forward was replaced"
    return None


def _swap(layer: pyg.MessagePassing) -> None:
    # The object stays, and with it its Parameters, its hooks and every reference to it.
    layer.__class__ = _FUSED[type(layer)]
    for cache in _PYG_CACHES:
        if hasattr(layer, cache):
            setattr(layer, cache, None)


def _changes(layer: FusedLayer) -> Iterator[str]:
    if isinstance(layer, APPNP) and layer.dropout > 0:
        yield "edge dropout draws a fresh mask at each hop, where PyG's compounds"
    if getattr(layer, "cached", False):
        inputs = "x or the graph" if isinstance(layer, (SGConv, SSGConv)) else "the graph"
        yield f"cached=True notices when {inputs} changes, where PyG keeps the first"
