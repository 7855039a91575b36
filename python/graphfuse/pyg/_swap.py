"""Which of PyG's layers `graphfuse.accelerate` swaps, and how."""

from collections.abc import Iterator

from torch import nn
from torch_geometric.nn import MessagePassing

from .. import pyg as drop_ins
from .._graph.formats import is_a
from .._ops.propagate.pyg_guard import is_listener
from . import _obstacles
from ._attention_base import AttendingLayer
from ._base import FusedLayer

_FUSED = {cls._pyg_class: cls for cls in (getattr(drop_ins, name) for name in drop_ins.__all__)}
_PYG_CACHES = ("_cached_edge_index", "_cached_adj_t", "_cached_x", "_cached_h")


def swap_layers(
    model: nn.Module,
) -> Iterator[tuple[str, nn.Module, bool, str | None, tuple[str, ...]]]:
    """For each graph layer: its path, itself, whether it is now fused, why it was left, caveats."""
    for path, layer in model.named_modules():
        if not isinstance(layer, MessagePassing) or is_listener(layer):
            continue
        if reason := _why_left(layer):
            yield path, layer, isinstance(layer, FusedLayer), reason, ()
        else:
            _swap(layer)
            yield path, layer, True, None, tuple(_caveats(layer))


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
    if isinstance(layer, AttendingLayer) and layer.dropout > 0:
        yield f"{differs}: a seed gives its attention dropout other masks"
    if getattr(layer, "cached", False):
        caches_x = isinstance(layer, (drop_ins.SGConv, drop_ins.SSGConv))
        inputs = "x or the graph" if caches_x else "the graph"
        yield f"{differs}: cached=True notices when {inputs} changes, where PyG keeps the first"
