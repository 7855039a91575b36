"""What a public function or module owes to pickle, torch.fx and TorchScript."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from torch import Tensor, nn
from torch.fx import Proxy, Tracer

from . import compat

P = ParamSpec("P")
T = TypeVar("T")


def public(module: str = "graphfuse") -> Callable[[T], T]:
    """Make pickles name a function or class by its public module, so that its file may move."""

    def rename(value: T) -> T:
        value.__module__ = module
        return value

    return rename


def leaf(function: Callable[P, T]) -> Callable[P, T]:
    """Makes torch.fx record a call as one node, since the checks in it need real tensors."""

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        for value in (*args, *kwargs.values()) if kwargs else args:
            if type(value) is not Tensor and isinstance(value, Proxy):
                return record(value, call, args, kwargs)
        return function(*args, **kwargs)

    # torch.compile counts recompilations by code object, so each wrapper gets its own.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return functools.update_wrapper(call, function)


def record(
    proxy: Proxy, function: Callable[..., T], args: tuple[object, ...], kwargs: dict[str, object]
) -> T:
    """What `leaf` does, for a function that cannot be wrapped."""
    tracer: Any = proxy.tracer
    if is_from_to_hetero(proxy):
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        if any(isinstance(given.get(name), Proxy) for name in ("graph", "adjacency")):
            raise TypeError(
                f"to_hetero would not sum the results of {function.__name__} over the relations; "
                "call it inside a MessagePassing layer, or use one from graphfuse.pyg"
            )
    kind, target = "call_function", function
    if args and isinstance(module := args[0], nn.Module):
        if module is tracer.root:  # no node can name the root
            target, args = lambda *rest, **named: function(module, *rest, **named), args[1:]
        elif type(module).forward is function and not compat.has_hooks(module):
            # Hooks and a subclass's forward have been traced already, and must not run twice.
            kind, target, args = "call_module", tracer.path_of_module(module), args[1:]
    named = {name: _argument(tracer, value) for name, value in kwargs.items()}
    return tracer.create_proxy(kind, target, tuple(_argument(tracer, x) for x in args), named)


def _argument(tracer: Tracer, value: object) -> object:
    """What fx has no notation for, such as a Graph, is kept as it keeps a constant tensor."""
    if value is None or isinstance(value, (Proxy, Tensor, nn.Module, int, float, str, tuple, list)):
        return value
    setattr(tracer.root, name := tracer.get_fresh_qualname("_graph_constant"), value)
    return tracer.create_proxy("get_attr", name, (), {})


def is_from_to_hetero(value: object) -> bool:
    return isinstance(value, Proxy) and type(value.tracer).__module__ == "torch_geometric.nn.fx"


def check_format(kind: str, found: int, supported: int) -> None:
    if found > supported:
        raise ValueError(
            f"this {kind} was saved in format {found}, but this graphfuse reads formats up to "
            f"{supported}; upgrade graphfuse"
        )


class FusedModule(nn.Module):
    """Stamps pickles with a format version, and turns TorchScript away."""

    # Format 2 added options that format 1's reader would ignore. A class attribute gives each one
    # its default. torch puts the version in a state_dict's metadata too.
    _version = 2

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_format_version": FusedModule._version}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(type(self).__name__, state.pop("_format_version"), FusedModule._version)
        super().__setstate__(state)

    def __prepare_scriptable__(self) -> nn.Module:
        raise RuntimeError(
            f"{type(self).__name__} does not support TorchScript; use torch.compile or torch.export"
        )
