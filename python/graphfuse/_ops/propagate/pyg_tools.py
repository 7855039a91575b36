"""PyG's explainers and `to_hetero` pass over any layer that is no MessagePassing, in silence.

They offer no hook. All that such a layer sees of them is that they list the model's modules.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..._graph.formats import is_a

_PACKAGES = ("torch.", "torch_geometric.")
_MASKS_EDGES = ("set_masks", "set_hetero_masks", "_train_explainer")  # the last is GraphMask's
_CONVERTS = ("to_hetero", "to_hetero_with_bases")


class WithoutMessages(nn.Module):
    """A module that follows edges but is no MessagePassing layer. It refuses those tools."""

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        if not torch.compiler.is_compiling():
            _refuse_pygs_tools(type(self).__name__)
        return super().named_modules(*args, **kwargs)


def _refuse_pygs_tools(name: str) -> None:
    frame, is_inside_layer = sys._getframe(2), False
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_PACKAGES):
        function = frame.f_code.co_name
        if function == "named_modules":
            holder = frame.f_locals.get("self")
            is_inside_layer |= is_a(holder, "torch_geometric.nn", "MessagePassing")
        elif function in _MASKS_EDGES:
            raise TypeError(
                f"an explainer's edge mask would not reach {name}, as it is no MessagePassing "
                "layer; use those of graphfuse.pyg, such as APPNP, which honour the mask"
            )
        elif function in _CONVERTS and not is_inside_layer:
            raise TypeError(
                f"{function} would not sum the results of {name} over the relations, as it is no "
                "MessagePassing layer; use graphfuse.pyg.APPNP, and FusedResNorm after it"
            )
        frame = frame.f_back
