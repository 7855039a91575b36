"""Giving one module, of any class, the methods of a mixin.

The module gets a subclass of its class, as under `fully_shard` or a parametrization. So it keeps
its Parameters, its hooks and every reference to it, and a copy calls its own methods.
"""

import contextlib
from collections.abc import Callable
from typing import Any, SupportsIndex, TypeVar

from torch import nn
from torch.nn.utils import parametrize

M = TypeVar("M", bound=nn.Module)


class Extension(nn.Module):
    """A mixin that adds no state."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        """The subclass cannot be imported, so a pickle names the mixins and the old class."""
        make, args, *rest = super().__reduce_ex__(protocol)  # type: ignore[str-unpack]
        mixins, own = _parts(type(self))
        args = tuple(own if x is type(self) else x for x in args)
        for mixin in mixins:
            make, args = mixin._added_to, (make, *args)
        return make, args, *rest

    @classmethod
    def _added_to(cls, make: Callable[..., nn.Module], *args: object) -> nn.Module:
        """Pickles call this, so it keeps its name and its arguments."""
        return extend(make(*args), cls)

    def __prepare_scriptable__(self) -> nn.Module:
        own = self._as_it_was()
        return own.__prepare_scriptable__() if hasattr(own, "__prepare_scriptable__") else own  # type: ignore[operator]

    def _as_it_was(self) -> nn.Module:
        """A module of the old class, with the very same attributes."""
        twin: nn.Module = object.__new__(own_class(self))
        object.__setattr__(twin, "__dict__", self.__dict__)
        return twin


def own_class(module: nn.Module) -> type:
    return _parts(type(module))[1]


def extend(module: M, mixin: type[Extension]) -> M:
    """A parametrization counts on being the last subclass, and some classes allow none."""
    if not (isinstance(module, mixin) or parametrize.is_parametrized(module)):
        own = type(module)
        found = (cls for cls in own.__subclasses__() if cls.__bases__ == (mixin, own))
        names = {name: getattr(own, name) for name in ("__module__", "__qualname__", "__doc__")}
        with contextlib.suppress(TypeError):
            module.__class__ = next(found, None) or type(own.__name__, (mixin, own), names)
    return module


def _parts(cls: type) -> tuple[list[type[Extension]], Any]:
    """The mixins, from the inside out, and the class that they were put on."""
    if len(cls.__bases__) != 2 or Extension not in cls.__bases__[0].__bases__:
        return [], cls
    mixins, own = _parts(cls.__bases__[1])
    return [*mixins, cls.__bases__[0]], own
