"""Which layers `graphfuse.accelerate` swaps for drop-ins, and how. It captures the others."""

from collections.abc import Iterator

from torch import nn
from torch_geometric.nn import MessagePassing

from .. import pyg as drop_ins
from .._graph.formats import is_a
from .._ops.propagate.pyg_guard import is_listener
from . import _obstacles
from ._base import FusedLayer
from ._captured import capture

_FUSED = {cls._pyg_class: cls for cls in (getattr(drop_ins, name) for name in drop_ins.__all__)}
_PYG_CACHES = ("_cached_edge_index", "_cached_adj_t", "_cached_x", "_cached_h")


def accelerate_layers(model: nn.Module) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Swaps or captures each graph layer. Gives its path, and how it now differs from PyG."""
    for path, layer in model.named_modules():
        if not isinstance(layer, MessagePassing) or is_listener(layer):
            continue
        fused = type(layer) if isinstance(layer, FusedLayer) else _FUSED.get(_own_class(layer))
        if fused is None or not _can_serve(fused, layer):
            capture(layer)
        elif fused is not type(layer):
            _swap(layer)
        yield path, tuple(_differences(layer))


def _own_class(layer: MessagePassing) -> type:
    """`fully_shard` gives a module a new class, with the module's own as its last base."""
    is_sharded = any(
        is_a(layer, f"torch.distributed.{home}", "FSDPModule")
        for home in ("fsdp", "_composable.fsdp")  # the second before torch 2.6
    )
    return type(layer).__bases__[-1] if is_sharded else type(layer)


def _can_serve(fused: type[FusedLayer], layer: MessagePassing) -> bool:
    is_replaced = "forward" in vars(layer) and fused is not type(layer)
    has_reduction = _obstacles.reduction(layer) in fused._reductions
    return has_reduction and not (is_replaced or fused._has_own_stage)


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


def _differences(layer: MessagePassing) -> Iterator[str]:
    if isinstance(layer, drop_ins.APPNP) and layer.dropout > 0:
        yield "edge dropout draws a fresh mask at each hop, where PyG's compounds"
    if isinstance(layer, FusedLayer) and getattr(layer, "cached", False):
        caches_x = isinstance(layer, (drop_ins.SGConv, drop_ins.SSGConv))
        inputs = "x or the graph" if caches_x else "the graph"
        yield f"cached=True notices when {inputs} changes, where PyG keeps the first"
