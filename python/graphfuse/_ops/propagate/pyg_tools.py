"""PyG's explainers and `to_hetero` pass over any layer that is no MessagePassing, in silence.

They offer no hook. All that such a layer sees of them is that they list the model's modules.
"""

import sys

from torch import nn

from ..._advice import warn_once
from ..._graph.formats import is_a

_PACKAGES = ("torch.", "torch_geometric.")
_MASKS_EDGES = ("set_masks", "set_hetero_masks", "_train_explainer")  # the last is GraphMask's
_CONVERTS = ("to_hetero", "to_hetero_with_bases")


def answer_caller(layer: nn.Module) -> None:
    """For `layer.named_modules` to call."""
    frame, name, is_inside_layer = sys._getframe(2), type(layer).__name__, False
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_PACKAGES):
        function = frame.f_code.co_name
        if function == "named_modules":
            holder = frame.f_locals.get("self")
            is_inside_layer |= is_a(holder, "torch_geometric.nn", "MessagePassing")
        elif function in _MASKS_EDGES:
            warn_once(
                f"{name} ignores an explainer's edge mask, so the explanation leaves out its "
                "edges; graphfuse.pyg.APPNP honours the mask",
                about=layer,
            )
        elif function in _CONVERTS and not is_inside_layer:
            raise TypeError(
                f"{function} would not sum the results of {name} over the relations, as it is no "
                "MessagePassing layer; use graphfuse.pyg.APPNP, and FusedResNorm after it"
            )
        frame = frame.f_back
