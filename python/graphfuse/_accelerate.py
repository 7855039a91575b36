"""`accelerate`. `pyg/_swap.py` knows PyG's layers."""

import logging
import sys

from torch import nn

from ._core.public import public
from ._ops.dropout.api import FusedDropout
from ._ops.dropout.calls import reach_calls

_log = logging.getLogger("graphfuse")


@public()
def accelerate(model: nn.Module, *, dropout: bool = False) -> nn.Module:
    """Run the MessagePassing layers of `model` on the fused kernels, in place, and return it.

    The layers keep their Parameters, so an existing optimiser goes on working. `dropout=True` also
    fuses `nn.Dropout`, and `F.dropout` on the CPU, which changes the masks that a seed gives.
    `graphfuse.summary` tells how each layer then runs.

    >>> from torch_geometric.nn import GCNConv
    >>> type(gf.accelerate(GCNConv(16, 8)))
    <class 'graphfuse.pyg.GCNConv'>
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not isinstance(dropout, bool):
        raise TypeError(f"dropout must be True or False, got {dropout!r}; each layer keeps its p")
    layers = {}
    if not dropout or "torch_geometric" in sys.modules:  # otherwise the model has no PyG layer
        from .pyg._swap import accelerate_layers  # PyG is optional, and slow to import

        layers = dict(accelerate_layers(model))
    for path, differences in layers.items():
        for difference in differences:
            _log.info("%s now differs from PyG: %s", path or "the model", difference)
    if dropout:
        _fuse_dropout(model)
    elif not layers:
        _log.warning("accelerate found no MessagePassing layer in %s", type(model).__name__)
    return model


def _fuse_dropout(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Dropout and "forward" not in vars(layer):
            layer.__class__ = FusedDropout
            layer.activation = None  # type: ignore[assignment]
    reach_calls(model)
