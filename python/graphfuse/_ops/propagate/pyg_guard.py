"""PyG's explainers and `to_hetero` silently pass over any layer that is no MessagePassing."""

import functools
import sys
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ..._core.public import is_from_to_hetero

_listeners: WeakKeyDictionary[nn.Module, nn.Module] = WeakKeyDictionary()


class WithoutMessages(nn.Module):
    """A module that follows edges but is no MessagePassing layer. It refuses those two tools."""

    def __call__(self, *args: object, **kwargs: object) -> Any:
        for value in (*args[:1], *kwargs.values()):
            if is_from_to_hetero(value):
                raise TypeError(
                    f"to_hetero would not sum the results of {type(self).__name__} over the "
                    "relations, as it is no MessagePassing layer; use graphfuse.pyg.APPNP, and "
                    "FusedResNorm after it"
                )
        return super().__call__(*args, **kwargs)

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        """An explainer masks each MessagePassing layer that it finds here, so a listener is one."""
        memo = set() if memo is None else memo
        yield from super().named_modules(memo, prefix, remove_duplicate)
        if "torch_geometric.nn" in sys.modules and not torch.compiler.is_compiling():
            path = f"{prefix}._mask_listener".lstrip(".")
            yield from self._mask_listener.named_modules(memo, path, remove_duplicate)

    @property
    def _mask_listener(self) -> nn.Module:
        """It is no child, so that copies, pickles and the repr do not have it."""
        if self not in _listeners:
            _listeners[self] = _listener_class()(type(self).__name__)
        return _listeners[self]


def is_listener(module: nn.Module) -> bool:
    return type(module) is _listener_class()


@functools.cache
def _listener_class() -> type[nn.Module]:
    from torch_geometric.nn import MessagePassing

    class MaskListener(MessagePassing):
        in_channels = out_channels = 1  # GraphMask reads these before it sets `explain`

        def __init__(self, owner: str) -> None:
            self.owner = owner
            super().__init__()

        def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
            """It never propagates, so PyG need not generate code for it."""

        @MessagePassing.explain.setter
        def explain(self, is_explained: bool | None) -> None:
            if is_explained:
                raise TypeError(
                    f"an explainer's edge mask would not reach {self.owner}, as it is no "
                    "MessagePassing layer; use those of graphfuse.pyg, such as APPNP, which honour "
                    "the mask"
                )

    return MaskListener
